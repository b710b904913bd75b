"""Builds the reports of `diagnose`, `compare`, `replay` and `run`. Start reading at dispatch.py."""
