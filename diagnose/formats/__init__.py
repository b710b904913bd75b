"""Model files: told apart by content, read lazily, and written as patched copies."""

from layerlag.diagnose.formats.opening import open_checkpoint, open_model, read_array, write_cleaned

__all__ = ["open_checkpoint", "open_model", "read_array", "write_cleaned"]
