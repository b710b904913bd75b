"""The interface for opening a model as a PyTorch module. Importing this file doesn't import torch."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from layerlag.diagnose.formats.source import Source
from layerlag.diagnose.inputs import ImageOptions, Inputs, Samples, Shapes

# A function that takes a threshold for each tensor to change, and a path. It writes a copy of the model with
# the values below those thresholds set to zero, and returns the files written. With no path, it changes the
# module in memory.
SaveFile = Callable[[Mapping[str, float], Path | None], list[Path]]
# Like SaveFile, but it writes a copy of a model folder, and returns notes for the user.
SaveFolder = Callable[[Mapping[str, float], Path], list[str]]


@dataclass(frozen=True, kw_only=True)
class ModuleRequest:
    """How to build and call the module. Most fields hold the command-line option of the same name."""

    factory: str | None = None  # the value of --module, FILE:FUNCTION, which names the code that builds it
    inputs: Inputs = None
    shape: Shapes = None
    image: ImageOptions = field(default_factory=ImageOptions)
    text: Sequence[str] = ()
    generate: int | None = None
    backward: bool = False
    optimizer: Any = None
    drop_in: bool = False  # whether `optimize` is to write a Hugging Face folder that holds an ONNX file


@dataclass(frozen=True)
class OpenedModule:
    source: Source
    samples: Samples  # the inputs to run it on
    files: Sequence[Path] = ()  # the files that the module was loaded from
    save: SaveFile | None = None
    saved_names: Mapping[str, str] = field(default_factory=dict)  # each tensor's name in the saved file
    save_folder: SaveFolder | None = None


def is_module(model: object) -> bool:
    """Whether `model` is a torch module in memory. This never imports torch."""
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def open_module(model: Any, request: ModuleRequest) -> AbstractContextManager[OpenedModule]:
    """`model` is a module, a `ModelFolder`, a weights file for `factory`, or a .pt2 or TorchScript file."""
    return import_module(".torch.opening", __package__).open_module(model, request)
