"""Where a model comes from, in a form that can be sent to a worker process."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from layerlag.diagnose.model import Model


class Source(Protocol):
    @property
    def name(self) -> str:
        """What a report calls the model."""

    @property
    def folds(self) -> bool:
        """Whether its default engine folds BatchNorm and scales into the weights."""

    def open(self) -> Model: ...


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
