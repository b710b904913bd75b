"""ONNX. Tensors are found and patched in the file's own bytes, so only running a model needs `onnx`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from layerlag.diagnose.formats import wire
from layerlag.diagnose.formats.onnx.contents import TensorEntry, data_files, read_entries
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
    versions = [each.value for each in found if (each.number, each.kind) == (_IR_VERSION, wire.VARINT)]
    return (
        len(versions) == 1
        and 0 < versions[0] <= _NEWEST_PLAUSIBLE_IR
        and all(each.kind == wire.BYTES or each.number in (_IR_VERSION, _MODEL_VERSION) for each in found)
        and all(each.number <= _HIGHEST_PLAUSIBLE_FIELD for each in found)
        and all(wire.is_label(head, each) for each in found if each.number in _LABELS)
    )


@dataclass(frozen=True)
class _Indexed(Checkpoint):
    entries: list[TensorEntry] = field(default_factory=list, repr=False)  # so that the file is walked once


def read(path: Path) -> _Indexed:
    entries = read_entries(path)
    tensors = {entry.tensor.name: entry.tensor for entry in entries if entry.listed}
    return _Indexed(path, "onnx", tensors, tuple(data_files(entries)), entries=entries)


def recognises_graph(path: Path, head: bytes) -> bool:
    return False  # the graph is never in a file apart from the weights


def graph_tensors(graph: Path) -> Mapping[str, Role]:
    return {name: tensor.role or "weight" for name, tensor in read(graph).tensors.items()}


def read_model(graph: Path, checkpoint: Checkpoint | None) -> Model:
    from layerlag.diagnose.formats.onnx.network import read_network

    own = checkpoint if isinstance(checkpoint, _Indexed) and checkpoint.path == graph else read(graph)
    return Model(checkpoint or own, read_network(graph, own.entries))
