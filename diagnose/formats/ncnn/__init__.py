"""ncnn: a .param of layers, and a .bin whose layout follows from them. Reading it needs no ncnn."""

import re
from collections.abc import Mapping
from pathlib import Path

from layerlag.diagnose.formats.indexed import write_pair
from layerlag.diagnose.model.checkpoint import Checkpoint, Role
from layerlag.diagnose.model.network import Model


def recognises(path: Path, head: bytes) -> bool:
    """The same number starts the text and the binary form."""
    return bool(re.match(rb"(\xef\xbb\xbf)?\s*7767517(\s|$)|\xdd\x85\x76\x00", head))


def read(path: Path) -> Checkpoint:
    return read_pair(path).checkpoint


def write(checkpoint: Checkpoint, thresholds: Mapping[str, float], out: Path) -> list[Path]:
    return write_pair(checkpoint, thresholds, out, ".param")


def recognises_graph(path: Path, head: bytes) -> bool:
    return False


def graph_tensors(graph: Path) -> Mapping[str, Role]:
    return {name: tensor.role or "weight" for name, tensor in read(graph).tensors.items()}


def read_model(graph: Path, checkpoint: Checkpoint | None) -> Model:
    return read_pair(graph)


def read_pair(index: Path, values: Path | None = None) -> Model:
    from layerlag.diagnose.formats.ncnn.network import read_ncnn

    return read_ncnn(index, values)
