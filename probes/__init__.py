"""Measurements of an array, a callable or the machine."""
