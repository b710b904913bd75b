"""Model folders as the Hugging Face libraries write them. Nothing here loads a model."""
