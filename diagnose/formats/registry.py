"""Every format. A new one is a module in this package that follows protocol.py, and a line here."""

import re
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import cast

from layerlag.diagnose.formats.protocol import GraphFormat, WeightsFormat


@dataclass(frozen=True)
class Format:
    """`name` is the format's module. Suffixes never tell formats apart: see `is_named_like_a_model`."""

    name: str
    suffixes: tuple[str, ...]
    # The format of the graph that runs these weights.
    graph_format: str | None = None
    # For a graph in a file of its own: what the weights' stem ends in, and what replaces that in its name.
    graph_naming: tuple[str, str] | None = None
    # False for a container that as often holds inputs as weights.
    is_model: bool = True
    # True where a folder often has one beside the model that it was converted from, which is then meant.
    is_converted: bool = False
    # True where one file may stand for several. The module's `shard_paths(path)` lists the others.
    has_shards: bool = False
    # For weights that have no graph here: why, and how to learn what they cost. `{path}` is the file.
    no_graph: str = ""

    @property
    def weights(self) -> WeightsFormat:
        return cast(WeightsFormat, import_module(f"{__package__}.{self.name}"))

    @property
    def graphs(self) -> GraphFormat:
        return cast(GraphFormat, import_module(f"{__package__}.{self.graph_format}"))

    @property
    def holds_graph(self) -> bool:
        return self.graph_format is not None and self.graph_naming is None

    def graph_beside(self, weights: Path) -> Path | None:
        """Where the framework's own loader looks for the graph."""
        if not self.graph_naming:
            return None
        ending, suffix = self.graph_naming
        return weights.with_name(re.sub(f"{ending}$", "", weights.stem) + suffix)


_SYMBOL = (r"-\d{4,}", "-symbol.json")

# Formats with a magic number come before the protobuf ones, which have none.
FORMATS = (
    Format("safetensors", (".safetensors",)),
    Format("shards", (".index.json",), has_shards=True),
    Format("npy", (".npy",), is_model=False),
    Format(
        "torch", (".pt", ".pth", ".ckpt", ".pt.tar", ".pth.tar", "pytorch_model.bin", "adapter_model.bin")
    ),
    Format("npz", (".npz",), "mxnet", _SYMBOL, is_model=False),
    Format("mxnet", (".params", ".nd"), "mxnet", _SYMBOL),
    Format("onnx", (".onnx",), "onnx"),
    Format("caffe", (".caffemodel",), "caffe", ("", ".prototxt")),
)


def is_named_like_a_model(path: Path, loosely: bool = False) -> bool:
    """Whether an unreadable file in a folder is a damaged model, and not just some other file.

    `loosely` adds the names that models share with other files.
    """
    suffixes = [suffix for entry in FORMATS for suffix in entry.suffixes]
    if loosely:
        suffixes += [".bin", *(entry.graph_naming[1] for entry in FORMATS if entry.graph_naming)]
    return path.name.lower().endswith(tuple(suffixes))
