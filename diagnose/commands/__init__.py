"""One module for each command. Each returns a report and prints nothing."""
