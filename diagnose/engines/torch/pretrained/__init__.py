"""The model of a Hugging Face folder, built by its own library and run as any other module."""
