"""Models and layers timed in paired rounds, in any engine."""
