"""The ranks and lengths that hold for every input that the model declares, and not only for the sample."""
