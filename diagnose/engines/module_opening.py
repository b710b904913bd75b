"""How code outside engines/ opens a model that runs as a torch module. This file imports no engine."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from layerlag.diagnose.formats.source import Source
from layerlag.diagnose.inputs import ImageOptions, Inputs, Samples, Shapes

# Writes a copy of the model in which each named tensor's values below its threshold are zero, and returns
# the files. With no path, it changes the module in memory.
SaveFile = Callable[[Mapping[str, float], Path | None], list[Path]]
# The same for a model folder. It returns notes on the copy.
SaveFolder = Callable[[Mapping[str, float], Path], list[str]]


@dataclass(frozen=True, kw_only=True)
class ModuleRequest:
    """How the module is to be built and called. The fields mean what the options of those names mean."""

    factory: str | None = None  # the value of --module
    inputs: Inputs = None
    shape: Shapes = None
    image: ImageOptions = field(default_factory=ImageOptions)
    text: Sequence[str] = ()
    generate: int | None = None
    backward: bool = False
    optimizer: Any = None
    drop_in: bool = False


@dataclass(frozen=True)
class OpenedModule:
    source: Source
    samples: Samples
    files: Sequence[Path] = ()  # the files that the module was loaded from
    save: SaveFile | None = None
    saved_names: Mapping[str, str] = field(default_factory=dict)  # each tensor's name in the saved file
    save_folder: SaveFolder | None = None


def is_module(model: object) -> bool:
    """Whether `model` is a torch module in memory. This never imports torch."""
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def open_module(model: Any, request: ModuleRequest) -> AbstractContextManager[OpenedModule]:
    """`model` is a module, a `ModelFolder`, the path of a factory's weights, or the path of a program."""
    return import_module(".torch.opening", __package__).open_module(model, request)
