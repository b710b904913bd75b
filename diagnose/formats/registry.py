"""The list of model file formats, and the functions that a format's module must define.

To add a format, write a module in this package and add a line to FORMATS. The module must be quick to import,
because identifying a file may import every format's module.

A checkpoint is a model's stored tensors without its graph. A cleaned copy has its tiny weights set to zero.
"""

import os
import re
import shlex
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

from layerlag.diagnose.formats.extents import copy_patched
from layerlag.diagnose.formats.reader import read_head
from layerlag.diagnose.formats.validation import check_not_placeholder, companion
from layerlag.diagnose.model.checkpoint import Checkpoint, Role
from layerlag.diagnose.model.network import Model
from layerlag.diagnose.report.next_step import NextStep
from layerlag.kernels.errors import LayerlagError


class WeightsFormat(Protocol):
    """The functions of every format's module."""

    def recognises(self, path: Path, head: bytes) -> bool:
        """Whether the file, which starts with `head`, is of this format, even if it is damaged."""

    def read(self, path: Path) -> Checkpoint:
        """The tensors' names, shapes and offsets. Values are read later, when they are needed."""

    def write(self, checkpoint: Checkpoint, thresholds: Mapping[str, float], out: Path) -> list[Path]:
        """Copy the weights to `out`, and zero each named tensor's values below its threshold.

        Returns the files that were written, with `out` first.
        """

    def shard_paths(self, path: Path) -> list[Path]:
        """The other files of the checkpoint whose index or first part is `path`.

        Only a format with `has_shards` set needs this function.
        """


class GraphFormat(Protocol):
    """The functions of a format that has a graph.

    Only a format with `graph_naming` set needs all three. Any other needs only `read_model`.
    """

    def recognises_graph(self, path: Path, head: bytes) -> bool:
        """Whether the file is a graph of this format, even if it is damaged."""

    def graph_tensors(self, graph: Path) -> Mapping[str, Role]:
        """The name and role (such as "filters" or "statistic") of each stored tensor that the graph reads."""

    def read_model(self, graph: Path, checkpoint: Checkpoint | None) -> Model:
        """The graph with its weights.

        With no checkpoint, MXNet and Caffe graphs get seeded random weights. Other formats read their own.
        """


@dataclass(frozen=True)
class Format:
    """What is known about a format without importing its module, which is called `name`."""

    name: str
    # The usual endings of the files' names. They help to tell a damaged model from an unrelated file, and to
    # name a copy. The format itself is recognised by a file's content.
    suffixes: tuple[str, ...]
    # The name of the format whose graphs use these weights: "mxnet" for .npz, for example. None if layerlag
    # reads no graph for them.
    graph_format: str | None = None
    # Set if the graph is a separate file that is found from the weights file's name. The first item is a
    # regex for the end of the weights file's stem, and the second replaces that end: net-0010.params gives
    # net-symbol.json. A format with `text_suffix` leaves this unset, since it is opened by its graph file.
    graph_naming: tuple[str, str] | None = None
    # False for a format, such as .npy, whose files hold inputs as often as weights.
    is_model: bool = True
    # True for a format that models are converted to. In a folder with both, the original is chosen.
    is_converted: bool = False
    # For a format with a text graph and its weights in a .bin of the same name: the text file's suffix. The
    # format's module then defines only `recognises` and `read_pair`.
    text_suffix: str | None = None
    # True if a checkpoint may have several files.
    has_shards: bool = False
    # For a format whose graph layerlag doesn't run, or runs only with `--trust`: the template of the advice
    # that `no_graph_step` returns.
    no_graph: str = ""
    # True if the file holds code, so that it runs only with `--trust`.
    is_program: bool = False
    # An optional library that reading needs. Without it, a scan of a folder skips such files.
    library: str | None = None

    @property
    def weights(self) -> WeightsFormat:
        return self._functions(self.name)

    @property
    def graphs(self) -> GraphFormat:
        return self._functions(self.graph_format)

    def _functions(self, name: str | None) -> Any:
        module = import_module(f"{__package__}.{name}")
        if self.text_suffix:
            return TextAndBinFormat(self.text_suffix, module.recognises, module.read_pair)
        return module

    @property
    def holds_graph(self) -> bool:
        return self.graph_format is not None and self.graph_naming is None

    def graph_beside(self, weights: Path) -> Path | None:
        """The path where the framework's own loader looks for the graph of these weights."""
        if not self.graph_naming:
            return None
        ending, suffix = self.graph_naming
        return weights.with_name(re.sub(f"{ending}$", "", weights.stem) + suffix)


_SYMBOL = (r"-\d{4,}", "-symbol.json")
_GGUF = (
    "Its graph is in the program that loads it, so count that: layerlag run -- llama-cli -m {path} -p Hello"
)
_KERAS = (
    'Only Keras runs it: diagnose its model.export("model.onnx", format="onnx"), '
    "or count your program with layerlag run -- COMMAND"
)
_PROGRAM = "It is a program, and loading it can run any code. If you trust it: {diagnose_trusted}"

# Formats with a magic number come before the protobuf ones, which have none.
FORMATS = (
    Format("safetensors", (".safetensors",)),
    Format("gguf", (".gguf",), is_converted=True, has_shards=True, no_graph=_GGUF),
    Format(
        "keras",
        (".keras", ".weights.h5", ".weights.json"),
        is_converted=True,
        has_shards=True,
        no_graph=_KERAS,
        library="h5py",
    ),
    Format("pt2", (".pt2",), is_converted=True, is_program=True, no_graph=_PROGRAM),
    Format(
        "torchscript", (".torchscript", ".ptl", ".jit"), is_converted=True, is_program=True, no_graph=_PROGRAM
    ),
    Format("shards", (".index.json",), has_shards=True),
    Format("npy", (".npy",), is_model=False),
    Format(
        "torch", (".pt", ".pth", ".ckpt", ".pt.tar", ".pth.tar", "pytorch_model.bin", "adapter_model.bin")
    ),
    Format("npz", (".npz",), "mxnet", _SYMBOL, is_model=False),
    Format("mxnet", (".params", ".nd"), "mxnet", _SYMBOL),
    Format("tflite", (".tflite",), "tflite", is_converted=True),
    Format("openvino", ("openvino_model.xml",), "openvino", is_converted=True, text_suffix=".xml"),
    Format("ncnn", (".ncnn.param",), "ncnn", is_converted=True, text_suffix=".param"),
    Format("onnx", (".onnx",), "onnx"),
    Format("caffe", (".caffemodel",), "caffe", ("", ".prototxt")),
)


def no_graph_step(name: str, path: Path | str) -> str:
    """Say why layerlag doesn't run a file of the format `name`, and what to do. Empty for most formats."""
    step = next((entry.no_graph for entry in FORMATS if entry.name == name), "")
    trusted = NextStep("diagnose", str(path), {"trust": True})
    return step.format(path=shlex.quote(str(path)), diagnose_trusted=trusted)


def cleaned_name(weights: Path) -> str:
    """A name for the cleaned copy that keeps the ending by which a library finds or recognises the file."""
    suffixes = [re.escape(suffix) for entry in FORMATS for suffix in entry.suffixes if suffix[0] == "."]
    ending = "|".join([*suffixes, r"\.(safetensors|bin)\.index\.json", re.escape(weights.suffix)])
    # "-clean" goes before an epoch or a shard number: net-0010.params becomes net-clean-0010.params.
    return re.sub(rf"(-\d{{4,}}(-of-\d+)?)?({ending})$", r"-clean\g<0>", weights.name, count=1)


def is_named_like_a_model(path: Path, loosely: bool = False) -> bool:
    """Whether the name ends in a suffix of one of the FORMATS.

    `loosely` adds suffixes that other files have too, such as .bin.
    """
    suffixes = [suffix for entry in FORMATS for suffix in entry.suffixes]
    if loosely:
        suffixes += [".bin", ".h5", ".hdf5"]
        suffixes += [entry.graph_naming[1] for entry in FORMATS if entry.graph_naming]
    return path.name.lower().endswith(tuple(suffixes))


_HEAD_BYTES = 256


@dataclass(frozen=True)
class TextAndBinFormat:
    """Implements WeightsFormat and GraphFormat for a model that is a text graph and a .bin of weights."""

    suffix: str  # the text file's suffix
    recognises: Callable[[Path, bytes], bool]
    # Takes the paths of the text file and of the .bin. If the second is None, it reads the .bin that has the
    # same name as the text file.
    read_pair: Callable[[Path, Path | None], Model]

    def read(self, path: Path) -> Checkpoint:
        return self.read_pair(path, None).checkpoint

    def read_model(self, graph: Path, checkpoint: Checkpoint | None) -> Model:
        return self.read_pair(graph, None)

    def write(self, checkpoint: Checkpoint, thresholds: Mapping[str, float], out: Path) -> list[Path]:
        """`out` names either of the two files, and the other is written beside it."""
        is_bin = out.suffix.lower() == ".bin"
        text, values = (out.with_suffix(self.suffix), out) if is_bin else (out, out.with_suffix(".bin"))
        shutil.copyfile(checkpoint.path, text)
        if checkpoint.companions:
            copy_patched(checkpoint.companions[0], values, checkpoint, thresholds)
        else:
            values.touch()
        return [values, text] if is_bin else [text, values]


def sibling(path: Path, suffix: str) -> Path:
    """`path` with its suffix replaced. The new suffix is in capitals if the file exists only that way."""
    lower, upper = (path.with_name(path.stem + each) for each in (suffix, suffix.upper()))
    return upper if os.path.lexists(upper) and not os.path.lexists(lower) else lower


def find_bin(text: Path, named: Path | None, needed: bool) -> tuple[Path, ...]:
    """Return the weights file of the graph `text`: the file `named`, or else the .bin with the graph's name.

    The result is a tuple of that one path. It is empty if the graph has no weights (`needed` is false) and
    the file is missing or empty.
    """
    usual = named or sibling(text, ".bin")
    if not needed and not (os.path.isfile(usual) and usual.stat().st_size):  # noqa: PTH113
        return ()
    path = named or companion(text, usual.name, "weights file")
    if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises for a name that is too long
        raise LayerlagError(f"{path} is not a file. Give the .bin that holds the weights of {text.name}.")
    check_not_placeholder(path, read_head(path, _HEAD_BYTES))
    return (path,)
