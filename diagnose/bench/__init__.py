"""The experiments of `layerlag bench`. They run in a worker, since they load onnxruntime and drivers."""
