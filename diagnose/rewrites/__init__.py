"""Passes from a graph to one that computes the same, in which every node keeps its layer."""
