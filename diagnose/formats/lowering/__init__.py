"""Graphs of other frameworks, lowered to ONNX nodes."""
