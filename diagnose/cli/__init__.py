"""The `layerlag` command line. app.py is the entry point, and verbs.py lists the commands."""
