"""Keras 2 and 3 weights: one HDF5 file, a .keras zip that holds one, or shards with a JSON index."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from layerlag.diagnose.base.libraries import import_optional
from layerlag.diagnose.formats import archive
from layerlag.diagnose.formats.reader import read_head, read_json
from layerlag.diagnose.formats.validation import ascii_of, companion, damaged
from layerlag.diagnose.model.checkpoint import Checkpoint, Tensor
from layerlag.kernels.errors import LayerlagError

_HDF5 = b"\x89HDF\r\n\x1a\n"
# Keras writes one of these names before any weight. An HDF5 file without them is not a Keras model.
_KERAS_NAMES = re.compile(rb"keras_version|layer_names|model_weights|[\x00\x04]vars")
_SNIFFED_BYTES = 1 << 16
_INDEX = re.compile(r'\s*\{.*"weight_map"\s*:\s*\{\s*"(/[^"]*)?/vars"', re.DOTALL)
_WEIGHTS = "model.weights.h5"


def recognises(path: Path, head: bytes) -> bool:
    if head.startswith(_HDF5):
        return bool(_KERAS_NAMES.search(read_head(path, _SNIFFED_BYTES)))
    if first := archive.first_member_name(head):
        is_keras = first == "metadata.json" and b"keras_version" in head
        return is_keras or _WEIGHTS in archive.member_names(path)
    return bool(_INDEX.match(ascii_of(head)))


def read(path: Path) -> Checkpoint:
    import_optional("h5py", f"{path} is a Keras file, and h5py", "keras")
    from layerlag.diagnose.formats.keras.datasets import read_datasets

    shards = shard_paths(path)
    tensors: dict[str, Tensor] = {}
    for file in shards or [path]:
        tensors |= read_datasets(file, _span(file))
    notes = () if tensors else (f"{path.name} holds no tensors.",)
    return Checkpoint(path, "keras", tensors, tuple(shards), notes)


def write(checkpoint: Checkpoint, thresholds: Mapping[str, float], out: Path) -> list[Path]:
    from layerlag.diagnose.formats.keras.datasets import write_datasets

    if not checkpoint.companions:
        write_datasets(checkpoint, _span(checkpoint.path), thresholds, out)
        return [out]
    stem = re.sub(r"(\.weights)?(\.json)?$", "", out.name, count=1)
    copies = {shard: f"{stem}_{number:05}.weights.h5" for number, shard in enumerate(checkpoint.companions)}
    for shard, name in copies.items():
        held = read(shard)
        write(held, {key: thresholds[key] for key in held.tensors if key in thresholds}, out.with_name(name))

    def new_name(name: str) -> str:
        return copies[companion(checkpoint.path, name, "shard")]

    # Keras 3.10 maps a layer to one file name, and later versions map it to a list of names. Keep the form
    # that the original has, because Keras 3.10 skips an entry that is a list.
    index = _index(checkpoint.path)
    index["weight_map"] = {
        group: new_name(names) if isinstance(names, str) else [*map(new_name, names)]
        for group, names in index["weight_map"].items()
    }
    out.write_text(json.dumps(index, indent=4))
    return [out, *map(out.with_name, copies.values())]


def shard_paths(path: Path) -> list[Path]:
    if read_head(path, len(_HDF5)).startswith((_HDF5, b"PK")):
        return []
    return sorted({companion(path, name, "shard") for name in _shard_names(_index(path)["weight_map"])})


def _index(path: Path) -> dict[str, Any]:
    match index := read_json(path):
        case {"weight_map": dict(places)}:
            if (names := _shard_names(places)) and all(isinstance(name, str) for name in names):
                return index
    raise damaged(path, "its weight_map does not map layers to files")


def _shard_names(weight_map: Mapping[str, Any]) -> list[Any]:
    return [name for names in weight_map.values() for name in (names if isinstance(names, list) else [names])]


def _span(path: Path) -> range:
    """The range of the file's bytes that is HDF5: all of them, or one member of a .keras zip."""
    if not archive.is_archive(path):
        return range(path.stat().st_size)
    member = next((member for member in archive.members(path) if member.info.filename == _WEIGHTS), None)
    if not member:
        raise LayerlagError(f"{path} has no {_WEIGHTS}. Load it in Keras, and save it again.")
    if member.compressed:
        raise LayerlagError(f"{path} was zipped again, with compression. Unzip it, and give its {_WEIGHTS}.")
    return member.span
