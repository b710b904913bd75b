"""The search for a faster model that is proven the same."""
