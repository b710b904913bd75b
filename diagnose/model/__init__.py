"""The types that every format is read into: checkpoints, tensors and graphs."""
