"""A model in two files: its layers in text, and beside that a .bin of values with no header of its own."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from layerlag.diagnose.formats.companions import companion
from layerlag.diagnose.formats.extents import copy_patched
from layerlag.diagnose.formats.placeholders import check_not_placeholder
from layerlag.diagnose.model.checkpoint import Checkpoint
from layerlag.diagnose.model.network import Model
from layerlag.kernels.errors import LayerlagError

VALUES_SUFFIX = ".bin"
_HEAD_BYTES = 256


class Indexed(Protocol):
    def read_pair(self, index: Path, values: Path | None = None) -> Model:
        """`values` is for a .bin that is not named after the text."""


def values_files(index: Path, named: Path | None, needed: bool) -> tuple[Path, ...]:
    """The one that the user `named`, or else the one of the same name. A model with no weights needs none."""
    usual = named or index.with_name(index.stem + VALUES_SUFFIX)
    if not needed and not (os.path.isfile(usual) and usual.stat().st_size):  # noqa: PTH113
        return ()
    path = named or companion(index, usual.name, "weights file")
    if not os.path.isfile(path):  # noqa: PTH113 - unlike Path's, it is false for an overlong name
        raise LayerlagError(f"{path} is not a file. Give the .bin that holds the weights of {index.name}.")
    with path.open("rb") as file:
        check_not_placeholder(path, file.read(_HEAD_BYTES))
    return (path,)


def write_pair(checkpoint: Checkpoint, thresholds: Mapping[str, float], out: Path, suffix: str) -> list[Path]:
    """`out` names either file, and the other goes beside it. `suffix` is that of the text."""
    names_values = out.suffix.lower() == VALUES_SUFFIX
    index, values = (out.with_suffix(suffix), out) if names_values else (out, out.with_suffix(VALUES_SUFFIX))
    shutil.copyfile(checkpoint.path, index)
    if checkpoint.companions:
        copy_patched(checkpoint.companions[0], values, checkpoint, thresholds)
    else:
        values.touch()
    return [values, index] if names_values else [index, values]
