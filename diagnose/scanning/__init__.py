"""The steps of `scan`: find the files, count each one's tensors, and say what the counts mean."""
