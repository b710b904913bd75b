"""The reports of `clean`: of a model that was run, and of weights that were not."""
