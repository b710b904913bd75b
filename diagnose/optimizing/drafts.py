"""The models that are written on the way, in one scratch folder."""

from itertools import count
from pathlib import Path

import onnx

from layerlag.diagnose.formats.onnx.saving import save
from layerlag.diagnose.formats.onnx.side_file import SideFile
from layerlag.diagnose.model.graph import Graph


class Drafts:
    def __init__(self, folder: Path) -> None:
        self.folder, self.weights, self._numbers = folder, SideFile(folder / "weights"), count()

    def write(self, graph: Graph, shell: onnx.ModelProto) -> Path:
        save(graph, shell, path := self.folder / f"{next(self._numbers)}.onnx", self.weights)
        return path
