"""What the MXNet and Caffe lowerings share, in turning their layers into ONNX nodes."""
