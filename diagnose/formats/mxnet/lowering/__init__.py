"""MXNet symbols as graphs. `rules.RULES` lists the operators."""
