"""Running a graph in parts, within a memory budget."""
