"""ONNX. Tensors are found and patched in the file's own bytes, so only running a model needs `onnx`."""

from collections.abc import Mapping
from pathlib import Path

from layerlag.diagnose.formats import wire
from layerlag.diagnose.formats.onnx.contents import data_files, read_entries
from layerlag.diagnose.formats.onnx.writing import write
from layerlag.diagnose.model.checkpoint import Checkpoint, Role
from layerlag.diagnose.model.network import Model

__all__ = ["graph_tensors", "read", "read_model", "recognises", "recognises_graph", "write"]

_IR_VERSION, _MODEL_VERSION = 1, 5
# The producer's name and version. A TensorFlow SavedModel and a Caffe solver's state have messages there.
_LABELS = (2, 3)
_NEWEST_PLAUSIBLE_IR = _HIGHEST_PLAUSIBLE_FIELD = 40


def recognises(path: Path, head: bytes) -> bool:
    found = wire.leading_fields(head)
    versions = [field.value for field in found if (field.number, field.kind) == (_IR_VERSION, wire.VARINT)]
    return (
        len(versions) == 1
        and 0 < versions[0] <= _NEWEST_PLAUSIBLE_IR
        and all(field.kind == wire.BYTES or field.number in (_IR_VERSION, _MODEL_VERSION) for field in found)
        and all(field.number <= _HIGHEST_PLAUSIBLE_FIELD for field in found)
        and all(wire.is_label(head, field) for field in found if field.number in _LABELS)
    )


def read(path: Path) -> Checkpoint:
    entries = read_entries(path)
    tensors = {entry.tensor.name: entry.tensor for entry in entries if entry.listed}
    return Checkpoint(path, "onnx", tensors, tuple(data_files(entries)))


def recognises_graph(path: Path, head: bytes) -> bool:
    return False  # the graph is never in a file apart from the weights


def graph_tensors(graph: Path) -> Mapping[str, Role]:
    return {name: tensor.role or "weight" for name, tensor in read(graph).tensors.items()}


def read_model(graph: Path, checkpoint: Checkpoint | None) -> Model:
    from layerlag.diagnose.formats.onnx.network import read_network

    return Model(checkpoint or read(graph), read_network(graph))
