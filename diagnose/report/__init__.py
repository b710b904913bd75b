"""Reports: plain typed data that commands return and renderers read."""
