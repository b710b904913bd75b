"""The comparison of two models by their outputs."""
