"""Progress, files that are written whole, and the wording of figures and names."""
