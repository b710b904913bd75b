"""The commands that take a model, as Python functions. Each checks its arguments and returns a report."""
