"""Advice for a torch module, measured in torch itself, in the caller's process."""
