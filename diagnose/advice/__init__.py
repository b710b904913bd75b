"""Why layers are slow for reasons other than subnormals, and what a change is measured to gain."""
