"""Opens a model, a checkpoint or one array, and writes a cleaned copy, in which tiny weights are zero.

A checkpoint is a model's stored tensors without its graph. A `Source` describes where a model comes from, in
a small form that a worker process can receive and open.
"""

import dataclasses
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Protocol, cast

import numpy as np

from layerlag.diagnose.base.wording import listed
from layerlag.diagnose.formats.identify import identify, is_folder
from layerlag.diagnose.formats.locating import locate
from layerlag.diagnose.formats.names import without_mxnet_prefix
from layerlag.diagnose.formats.registry import TextAndBinFormat, cleaned_name
from layerlag.diagnose.model.checkpoint import Checkpoint
from layerlag.diagnose.model.network import Model
from layerlag.diagnose.report.next_step import NextStep
from layerlag.kernels.errors import LayerlagError


def open_model(path: Path, graph: Path | None = None) -> Model:
    """Open a model from any of its files, their common name prefix, or their folder.

    `graph` names the graph file, if that is separate from the weights. No tensor's values are read yet.
    """
    if graph and (text := identify(Path(graph))).format.text_suffix:
        values = None if is_folder(path) or Path(path) == text.path else Path(path)
        return cast(TextAndBinFormat, text.format.weights).read_pair(text.path, values)
    located = locate(Path(path), Path(graph) if graph else None)
    weights = located.weights
    checkpoint = weights.format.weights.read(weights.path) if weights else None
    if located.graph:
        model = located.graph.format.graphs.read_model(located.graph.path, checkpoint)
        files = dict.fromkeys([*model.checkpoint.companions, *([located.graph.path] if weights else [])])
        with_graph = dataclasses.replace(model.checkpoint, companions=tuple(files))
        model = dataclasses.replace(model, checkpoint=with_graph)
    elif weights and weights.format.holds_graph:
        model = weights.format.graphs.read_model(weights.path, checkpoint)
    else:
        assert checkpoint
        model = Model(checkpoint, None)
    return dataclasses.replace(model, notes=(*located.notes, *model.checkpoint.notes, *model.notes))


def open_checkpoint(path: Path) -> Checkpoint:
    """The tensors of one weights file, without its graph."""
    found = identify(Path(path))
    if found.is_graph:
        raise LayerlagError(f"{path} is a graph, and holds no tensors. Give the weights file.")
    return found.format.weights.read(found.path)


def read_array(spec: str) -> np.ndarray:
    """The array that `FILE[:KEY]` names. The key may be left out where the file holds one array."""
    path, key = split_key(os.fspath(spec))
    checkpoint = open_checkpoint(path)
    if key is None and len(checkpoint.tensors) == 1:
        return next(iter(checkpoint.tensors.values())).load()
    for name in (key, without_mxnet_prefix(key)) if key is not None else ():
        if name in checkpoint.tensors:
            return checkpoint.tensors[name].load()
    if not checkpoint.tensors:
        raise LayerlagError(f"{path} holds no arrays of numbers. Give a file that does.")
    fault = "holds several arrays" if key is None else f"has no array {key!r}"
    raise LayerlagError(
        f"{path} {fault}. Its keys are {listed(checkpoint.tensors, 20)}. "
        f"Name one, as in {path}:{next(iter(checkpoint.tensors))}"
    )


def split_key(spec: str) -> tuple[Path, str | None]:
    """Split `FILE[:KEY]`. Both parts may contain colons, so the file is the longest prefix that exists."""
    for end in reversed([index for index, char in enumerate(f"{spec}:") if char == ":"]):
        if os.path.lexists(spec[:end]):
            return Path(spec[:end]), spec[end + 1 :] or None
    return Path(spec), None


def write_cleaned(model: Model, thresholds: Mapping[str, float], out: Path) -> list[Path]:
    """Copy the model to `out`, and zero each named tensor's values that are below its threshold.

    The model's other files go beside `out`, under names derived from it. Returns every file written, with
    `out` first.
    """
    checkpoint = model.checkpoint
    found = identify(checkpoint.path)
    if found.is_graph:
        raise LayerlagError(f"{checkpoint.path} is a graph with no weights to clean. Give the weights file.")
    written = found.format.weights.write(checkpoint, thresholds, out)
    if model.network and (graph := found.format.graph_beside(out)):
        if graph == out:
            raise LayerlagError(f"{out.name} is needed for the graph's copy. Choose another -o.")
        written.append(shutil.copyfile(model.network.path, graph))
    return written


class Source(Protocol):
    @property
    def name(self) -> str:
        """The model's name in reports."""

    @property
    def engine(self) -> str | None:
        """The inference engine to use unless the user names another. None means the default engine."""

    @property
    def is_live(self) -> bool:
        """Whether the model is a Python object that runs in the caller's process."""

    def open(self) -> Model: ...

    def with_weights(self, path: Path) -> "Source":
        """The source of the cleaned copy that `formats.write_cleaned` wrote to `path`."""

    def clean_step(self, weights: Path) -> NextStep:
        """The `layerlag clean` command that a report suggests for this model.

        The command has no options for input data. Its output is named after the file `weights`, or after the
        folder if the model is a Hugging Face folder.
        """


@dataclass(frozen=True)
class FileSource:
    path: Path
    graph: Path | None = None
    engine = None
    is_live = False

    @property
    def name(self) -> str:
        return str(self.path)

    def open(self) -> Model:
        return open_model(self.path, self.graph)

    def with_weights(self, path: Path) -> "FileSource":
        model = self.open()
        graph = model.network.path if model.network else model.checkpoint.path
        return FileSource(path, None if graph == model.checkpoint.path else graph)

    def clean_step(self, weights: Path) -> NextStep:
        return NextStep("clean", str(self.path), {"output": cleaned_name(weights), "graph": self.graph})


def file_source(model: object, graph: str | PathLike[str] | None) -> FileSource:
    if not isinstance(model, str | PathLike):
        raise LayerlagError(
            f"Expected a model's path, and got {type(model).__name__}. Save it to a file first: "
            "only diagnose, compare, clean and assert_fast also take a torch.nn.Module."
        )
    return FileSource(Path(model), Path(graph) if graph else None)
