"""Several layers that one can stand for."""
