"""Eager PyTorch, for single layers and for live modules, and the capture of a module as a graph."""
