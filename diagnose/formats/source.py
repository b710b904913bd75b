"""Where a model comes from, in a form that can be sent to a worker process."""

import sys
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Protocol

from layerlag.diagnose.model.network import Model
from layerlag.kernels.errors import LayerlagError


class Source(Protocol):
    @property
    def name(self) -> str:
        """What a report calls the model."""

    @property
    def folds(self) -> bool:
        """Whether its default engine folds BatchNorm and scales into the weights."""

    def open(self) -> Model: ...

    def with_weights(self, path: Path) -> "Source":
        """The same model, as `formats.write_cleaned` wrote it to `path`."""


@dataclass(frozen=True)
class FileSource:
    path: Path
    graph: Path | None = None
    folds: bool = True

    @property
    def name(self) -> str:
        return str(self.path)

    def open(self) -> Model:
        from layerlag.diagnose.formats import open_model

        return open_model(self.path, self.graph)

    def with_weights(self, path: Path) -> "FileSource":
        model = self.open()
        graph = model.network.path if model.network else model.checkpoint.path
        return FileSource(path, None if graph == model.checkpoint.path else graph)


def file_source(model: object, graph: str | PathLike[str] | None) -> FileSource:
    if not isinstance(model, str | PathLike):
        raise LayerlagError(
            f"Expected a model's path, and got {type(model).__name__}. Save it to a file first: "
            "only diagnose, "
            "clean and assert_fast also take a torch.nn.Module."
        )
    return FileSource(Path(model), Path(graph) if graph else None)


def is_module(model: object) -> bool:
    """Whether this is a live torch module. Never imports torch."""
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)
