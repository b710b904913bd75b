"""Opens a model folder: in torch through its library, or as the ONNX model that lies in it."""
