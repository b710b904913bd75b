"""OpenVINO IR: an .xml of layers, and a .bin of values. Reading it needs no OpenVINO."""

import re
from collections.abc import Mapping
from pathlib import Path

from layerlag.diagnose.formats.indexed import write_pair
from layerlag.diagnose.formats.reader import ascii_of
from layerlag.diagnose.model.checkpoint import Checkpoint, Role
from layerlag.diagnose.model.network import Model


def recognises(path: Path, head: bytes) -> bool:
    start = r"\s*(<\?xml[^>]*>\s*)?(<!--((?!-->).)*-->\s*)*<net[\s>]"
    return bool(re.match(start, ascii_of(head), re.DOTALL))


def read(path: Path) -> Checkpoint:
    return read_pair(path).checkpoint


def write(checkpoint: Checkpoint, thresholds: Mapping[str, float], out: Path) -> list[Path]:
    return write_pair(checkpoint, thresholds, out, ".xml")


def recognises_graph(path: Path, head: bytes) -> bool:
    return False


def graph_tensors(graph: Path) -> Mapping[str, Role]:
    return {name: tensor.role or "weight" for name, tensor in read(graph).tensors.items()}


def read_model(graph: Path, checkpoint: Checkpoint | None) -> Model:
    return read_pair(graph)


def read_pair(index: Path, values: Path | None = None) -> Model:
    from layerlag.diagnose.formats.openvino.network import read_ir

    return read_ir(index, values)
