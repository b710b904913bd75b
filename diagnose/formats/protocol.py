"""What a format's module provides. It must be cheap to import: telling a file's format imports them all."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from layerlag.diagnose.model.checkpoint import Checkpoint, Role
from layerlag.diagnose.model.network import Model


class WeightsFormat(Protocol):
    def recognises(self, path: Path, head: bytes) -> bool:
        """Whether the file, which starts with `head`, is meant to be of this format, even if damaged."""

    def read(self, path: Path) -> Checkpoint:
        """The tensors' names and places. Values are read when they are asked for."""

    def write(self, checkpoint: Checkpoint, thresholds: Mapping[str, float], out: Path) -> list[Path]:
        """Copy the weights to `out`, clamping the named tensors. Returns the files written, `out` first."""


class Sharded(Protocol):
    def shard_paths(self, path: Path) -> list[Path]:
        """The other files that reading this one covers."""


class GraphFormat(Protocol):
    def recognises_graph(self, path: Path, head: bytes) -> bool:
        """Whether the file is meant to be a graph of this format, even if it is damaged."""

    def graph_tensors(self, graph: Path) -> Mapping[str, Role]:
        """The stored tensors that the graph reads, by name. Lowers nothing."""

    def read_model(self, graph: Path, checkpoint: Checkpoint | None) -> Model:
        """Bind the graph to its weights, or to seeded ones where there are none."""
