"""Changing how many channels flow between layers, without changing what the model computes."""
