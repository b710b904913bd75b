"""Which values to zero, and whether that is harmless."""
