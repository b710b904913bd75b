"""Convolution kernels for the CPU, and the protocol and registry that the GPU's share."""
