"""From a graph and its inputs to counts, causes and findings."""
