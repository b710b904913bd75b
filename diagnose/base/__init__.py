"""Code that the other folders share: progress, output files, memory limits, imports and number formatting."""
