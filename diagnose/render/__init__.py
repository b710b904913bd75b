"""Reports as terminal text, HTML and traces."""
