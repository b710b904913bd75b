"""Files that appear whole or not at all, even after a crash."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from layerlag.kernels.text import encode


def move_into_place(moves: Mapping[Path, Path]) -> None:
    """Rename each file to its target, in order, once all of them are on the disk."""
    for source in moves:
        with source.open("rb") as file:
            os.fsync(file.fileno())
    for source, target in moves.items():
        source.replace(target)


def write_atomically(path: Path, text: str) -> None:
    """A file that is replaced keeps its permissions."""
    partial = path.with_name(f".layerlag-{os.urandom(6).hex()}.partial")
    try:
        partial.write_bytes(encode(text))
        if path.exists():
            shutil.copymode(path, partial)
        move_into_place({partial: path})
    finally:
        partial.unlink(missing_ok=True)
