"""Low-level code for the other packages: flush-to-zero, counts of subnormals, convolutions, file writes."""
