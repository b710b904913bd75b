"""The parts of the commands that run in the analysis worker, and put the reports together."""
