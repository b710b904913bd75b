"""Every format, and how a file's content picks one."""

from dataclasses import dataclass
from importlib import import_module
from typing import cast

from layerlag.diagnose.formats.protocol import GraphFormat, WeightsFormat


@dataclass(frozen=True)
class Format:
    """`name` is both the module in this package and the `format` of its checkpoints."""

    name: str
    # Only to decide which unreadable files of a folder are worth an error, never to tell formats apart.
    suffixes: tuple[str, ...]
    has_graph: bool = False

    @property
    def weights(self) -> WeightsFormat:
        return cast(WeightsFormat, import_module(f"{__package__}.{self.name}"))

    @property
    def graphs(self) -> GraphFormat:
        return cast(GraphFormat, self.weights)


# Formats with a magic number come before the protobuf ones, which have none.
FORMATS = (
    Format("safetensors", (".safetensors",)),
    Format("npy", (".npy",)),
    Format("npz", (".npz",)),
    Format("torch", (".pt", ".pth", ".ckpt")),
    Format("mxnet", (".params", ".nd"), has_graph=True),
    Format("onnx", (".onnx",), has_graph=True),
    Format("caffe", (".caffemodel",), has_graph=True),
)


def format_named(name: str) -> Format:
    return next(entry for entry in FORMATS if entry.name == name)
