"""OpenVINO, in float32."""
