"""Where measurements that outlive a run are kept."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """$LAYERLAG_CACHE, or `layerlag` in the user's cache folder. It may not exist, or be writable."""
    if chosen := os.environ.get("LAYERLAG_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "layerlag"


def write_cached(path: Path, text: str) -> None:
    """Write a cache file whole or not at all."""
    partial = path.with_suffix(f".{os.getpid()}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        partial.write_text(text)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
