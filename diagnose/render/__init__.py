"""Reports as terminal text, Markdown, HTML and traces."""
