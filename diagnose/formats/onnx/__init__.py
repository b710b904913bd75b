"""Reads the tensors of ONNX files, and writes patched copies, in which tiny weights are zero.

Both work directly on the file's bytes, so the `onnx` package is imported only when the graph is needed.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from layerlag.diagnose.formats import protobuf
from layerlag.diagnose.formats.extents import copy_patched, write_patched
from layerlag.diagnose.formats.onnx.contents import TensorEntry, data_files, read_entries
from layerlag.diagnose.formats.protobuf import encode_bytes, splice
from layerlag.diagnose.formats.reader import Reader
from layerlag.diagnose.model.checkpoint import Checkpoint
from layerlag.diagnose.model.network import Model

_IR_VERSION, _MODEL_VERSION = 1, 5
# The fields for the producer's name and version, which are strings. A TensorFlow SavedModel and a Caffe
# solver's state also start with a small integer, but have nested messages in these fields.
_PRODUCER_FIELDS = (2, 3)
_NEWEST_PLAUSIBLE_IR = _HIGHEST_PLAUSIBLE_FIELD = 40


def recognises(path: Path, head: bytes) -> bool:
    """Protobuf has no magic number, so this checks that the first fields fit a ModelProto."""
    found = protobuf.leading_fields(head)
    versions = [each.value for each in found if (each.number, each.kind) == (_IR_VERSION, protobuf.VARINT)]
    return (
        len(versions) == 1
        and 0 < versions[0] <= _NEWEST_PLAUSIBLE_IR
        and all(each.kind == protobuf.BYTES or each.number in (_IR_VERSION, _MODEL_VERSION) for each in found)
        and all(each.number <= _HIGHEST_PLAUSIBLE_FIELD for each in found)
        and all(protobuf.looks_like_text(head, each) for each in found if each.number in _PRODUCER_FIELDS)
    )


@dataclass(frozen=True)
class _OnnxCheckpoint(Checkpoint):
    # Where each tensor is in the file. This is kept so that `read_model` need not search the file again.
    entries: list[TensorEntry] = field(default_factory=list, repr=False)


def read(path: Path) -> _OnnxCheckpoint:
    entries = read_entries(path)
    tensors = {entry.tensor.name: entry.tensor for entry in entries if entry.value}
    return _OnnxCheckpoint(path, "onnx", tensors, tuple(data_files(entries)), entries=entries)


def read_model(graph: Path, checkpoint: Checkpoint | None) -> Model:
    from layerlag.diagnose.formats.onnx.network import read_network

    own = checkpoint if isinstance(checkpoint, _OnnxCheckpoint) and checkpoint.path == graph else read(graph)
    return Model(checkpoint or own, read_network(graph, own.entries))


def write(checkpoint: Checkpoint, thresholds: Mapping[str, float], out: Path) -> list[Path]:
    """Write a patched copy. External data is copied too, and the model is edited to name the new files."""
    entries = read_entries(checkpoint.path)
    sources = data_files(entries)
    if not sources:
        return write_patched(checkpoint, thresholds, out)
    copies = {
        source: out.with_name(f"{out.name}.data" if len(sources) == 1 else f"{out.name}.{number}.data")
        for number, source in enumerate(sources)
    }
    for source, copy in copies.items():
        copy_patched(source, copy, checkpoint, thresholds)
    edits = [
        ((*entry.trail, external.entry), _location(external.entry.number, copies[external.path].name))
        for entry in entries
        if (external := entry.external)
    ]
    # Values are patched first, because editing the file names shifts their offsets.
    patched = out.with_name(f"{out.name}.patched")
    try:
        copy_patched(checkpoint.path, patched, checkpoint, thresholds)
        with Reader(patched) as reader, out.open("wb") as file:
            file.writelines(splice(reader, edits))
    finally:
        patched.unlink(missing_ok=True)
    return [out, *copies.values()]


def _location(number: int, name: str) -> bytes:
    return encode_bytes(number, encode_bytes(1, b"location") + encode_bytes(2, os.fsencode(name)))
