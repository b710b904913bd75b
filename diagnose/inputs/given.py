"""Reads the arrays, files and folders that the user gives as inputs, before they are fitted to a model."""

import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from layerlag.diagnose.base.wording import listed
from layerlag.diagnose.formats.identify import UnknownFormatError, files_in, identify, is_folder
from layerlag.diagnose.formats.names import natural_key
from layerlag.diagnose.formats.registry import is_named_like_a_model
from layerlag.diagnose.formats.source import open_checkpoint, read_array, split_key
from layerlag.kernels.errors import LayerlagError
from layerlag.probes.arrays import as_array

_ARRAY_FORMATS = ("npy", "npz", "mxnet", "safetensors", "torch")


@dataclass(frozen=True)
class GivenValues:
    """The values that the user gave, by input name or under "" if no input was named. A Path is an image."""

    label: str
    values: Mapping[str, np.ndarray | Path]
    unused: tuple[str, ...] = ()  # arrays in the same file that match no input


def sources(given: Any, names: Collection[str], name: str = "") -> Iterator[GivenValues]:
    """Reads the values in `given`. `names` are the model's inputs, and `name` the one meant, if known."""
    if isinstance(given, str | os.PathLike):
        yield from _from_argument(os.fspath(given), names, name)
    elif isinstance(given, Mapping):
        yield _from_mapping(given, names)
    elif isinstance(given, list | tuple) and not name and not _is_numbers(given):
        for item in given:
            yield from sources(item, names)
    else:
        yield GivenValues("array", {name: _as_array(given)})


def input_files(given: Any) -> Iterator[Path]:
    """Yields every file that `sources` could read for `given`, without needing the model's input names."""
    if isinstance(given, str | os.PathLike):
        text = os.fspath(given)
        for start in (0, *(index + 1 for index, char in enumerate(text) if char == "=")):
            path = split_key(text[start:])[0]
            yield from filter(_is_input, files_in(path)) if is_folder(path) else [path]
    elif isinstance(given, Mapping | list | tuple) and not _is_numbers(given):
        for item in given.values() if isinstance(given, Mapping) else given:
            yield from input_files(item)


def _is_numbers(given: Any) -> bool:
    """Whether this is one array written as nested lists, and not a list of inputs."""
    while isinstance(given, list | tuple) and given:
        given = given[0]
    return isinstance(given, int | float)


def _as_array(given: Any) -> np.ndarray:
    try:
        # For a sparse or quantised tensor, `as_array` would return the storage and not the values.
        if getattr(given, "is_quantized", False) or "sparse" in str(getattr(given, "layout", "")):
            raise TypeError("it is a sparse or quantised tensor")
        return as_array(given)
    except (TypeError, ValueError) as error:
        raise LayerlagError(f"An input is not an array ({error}). Give a NumPy array or a path.") from None


def _from_mapping(given: Mapping[str, Any], names: Collection[str]) -> GivenValues:
    if unknown := [key for key in given if key not in names]:
        raise LayerlagError(f"The model has no input {listed(unknown)}. Its inputs are {listed(names)}.")
    parts = {key: list(sources(value, names, key)) for key, value in given.items()}
    if several := [key for key, found in parts.items() if len(found) != 1]:
        raise LayerlagError(
            f"{several[0]} is given several values. Give a list of dicts, one for each sample."
        )
    return GivenValues("arrays", {key: found[0].values[key] for key, found in parts.items()})


def _from_argument(text: str, names: Collection[str], name: str) -> Iterator[GivenValues]:
    """Reads an argument of the form `[NAME=]FILE[:KEY]`. An existing file may have = or : in its name."""
    path, key = split_key(text)
    if not name and not os.path.lexists(path) and "=" in text:
        prefixes = [known for known in names if text.startswith(f"{known}=")]
        if prefixes:
            name = max(prefixes, key=len)
            path, key = split_key(text := text[len(name) + 1 :])
        elif os.path.lexists(split_key(text.partition("=")[2])[0]):
            raise LayerlagError(
                f"--input names {text.partition('=')[0]!r}, and the model's inputs are {listed(names)}."
            )
    if key is not None:
        name = name or (key if key in names else "")
        yield GivenValues(f"{path.name}:{key}", {name: read_array(text)})
    elif is_folder(path):
        files = [file for file in sorted(files_in(path), key=natural_key) if _is_input(file)]
        if not files:
            raise LayerlagError(f"{path} holds no images or arrays. Give a folder that does, or a file.")
        yield from (_from_file(file, names, name) for file in files)
    else:
        yield _from_file(path, names, name)


def _is_input(path: Path) -> bool:
    try:
        return _holds_arrays(path)
    except LayerlagError:
        return _is_image(path) or is_named_like_a_model(path)


def _holds_arrays(path: Path) -> bool:
    found = identify(path)
    return found.format.name in _ARRAY_FORMATS and not found.is_graph


def _is_image(path: Path) -> bool:
    from layerlag.diagnose.inputs.images import is_image  # Pillow is slow to import

    return path.is_file() and is_image(path)


def _from_file(path: Path, names: Collection[str], name: str) -> GivenValues:
    try:
        is_arrays = _holds_arrays(path)
    except UnknownFormatError:
        is_arrays = False
    if not is_arrays and _is_image(path):
        return GivenValues(path.name, {name: path})
    if not is_arrays:
        raise LayerlagError(
            f"{path} is not an input that layerlag reads. Give a .npy, .npz or .params file, or an image. "
            "Text and audio need a model folder, with its tokenizer or preprocessor."
        )
    tensors = open_checkpoint(path).tensors
    if matched := [key for key in tensors if key == name or (key in names and not name)]:
        unused = tuple(key for key in tensors if key not in matched and not name)
        return GivenValues(path.name, {key: tensors[key].load() for key in matched}, unused)
    if not tensors:
        raise LayerlagError(f"{path} holds no arrays of numbers. Give a file that does.")
    if len(tensors) != 1:
        raise LayerlagError(
            f"{path} has the keys {listed(tensors)}, and the model's inputs are {listed(names)}. "
            "Name the arrays after the inputs, or pick one with --input NAME=FILE:KEY."
        )
    return GivenValues(path.name, {name: next(iter(tensors.values())).load()})
