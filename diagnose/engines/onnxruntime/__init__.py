"""ONNX Runtime: the default engine, and the one that runs single layers for every analysis."""
