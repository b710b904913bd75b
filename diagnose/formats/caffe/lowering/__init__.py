"""Caffe nets as graphs. `rules.RULES` lists the layer types."""
