"""Runs an ONNX graph one layer at a time, within a memory budget, the way that onnxruntime would."""
