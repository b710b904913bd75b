"""TensorFlow Lite. Reading it needs no library, and only LiteRT runs it."""

from collections.abc import Mapping
from pathlib import Path

from layerlag.diagnose.formats.extents import write_patched as write
from layerlag.diagnose.model.checkpoint import Checkpoint, Role
from layerlag.diagnose.model.network import Model

__all__ = ["graph_tensors", "read", "read_model", "recognises", "recognises_graph", "write"]


def recognises(path: Path, head: bytes) -> bool:
    return head[3:8] == b"\x00TFL3"


def read(path: Path) -> Checkpoint:
    return read_model(path, None).checkpoint


def recognises_graph(path: Path, head: bytes) -> bool:
    return False


def graph_tensors(graph: Path) -> Mapping[str, Role]:
    return {name: tensor.role or "weight" for name, tensor in read(graph).tensors.items()}


def read_model(graph: Path, checkpoint: Checkpoint | None) -> Model:
    from layerlag.diagnose.formats.tflite.network import read_tflite

    return read_tflite(graph)
