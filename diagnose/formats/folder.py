"""The model files of a folder."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from layerlag.diagnose.formats.identify import Identified, identify
from layerlag.diagnose.formats.names import natural_key
from layerlag.diagnose.formats.registry import is_named_like_a_model
from layerlag.diagnose.formats.shards import shard_paths
from layerlag.kernels.errors import LayerlagError


class Folder:
    """The weights and graphs among `paths`, in natural order, and the errors of damaged checkpoints."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.weights: list[Identified] = []
        self.graphs: list[Identified] = []
        self.errors: dict[Path, LayerlagError] = {}
        for path in sorted(paths, key=natural_key):
            try:
                found = identify(path)
                (self.graphs if found.is_graph else self.weights).append(found)
            except LayerlagError as error:
                if is_named_like_a_model(path):
                    self.errors[path] = error


def files_in(folder: Path) -> list[Path]:
    """Leaves out hidden files. Empty for a folder that can't be listed."""
    try:
        with os.scandir(folder) as entries:
            return [folder / entry.name for entry in entries if entry.name[0] != "." and not entry.is_dir()]
    except OSError:
        return []


def without_parts(files: Sequence[Identified]) -> list[Identified]:
    """Leaves out the shards that an index among `files` covers."""
    parts: set[Path] = set()
    for found in files:
        if found.format.name == "shards":
            with contextlib.suppress(LayerlagError):  # reported when the index is read
                parts.update(shard_paths(found.path))
    return [found for found in files if found.path not in parts or found.format.name == "shards"]
