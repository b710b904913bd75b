"""The survey and the cure of a model that has an outline and no graph, so only its own engine runs it."""
