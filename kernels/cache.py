"""The folder in which measurements are cached between runs."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Return $LAYERLAG_CACHE, or else ~/.cache/layerlag or its XDG equivalent. It may not exist yet."""
    if chosen := os.environ.get("LAYERLAG_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "layerlag"
