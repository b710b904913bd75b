"""How often a model stalls, what that costs, and which stored tensors cause it."""
