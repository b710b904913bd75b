"""Activations and normalisations that an export spelled out in parts, known by what they compute."""
