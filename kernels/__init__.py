"""Arithmetic on arrays: FP mode and flags, census, counting and convolutions. Internal to layerlag."""
