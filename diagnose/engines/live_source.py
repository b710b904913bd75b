"""Lets a worker process use a torch module that stays in the user's process, the caller.

The worker reads a saved copy of the weights, and asks the caller to trace the module into an ONNX graph. This
file does not import torch.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx
from onnx import numpy_helper

from layerlag.diagnose.engines.worker import call_in_caller, current_worker
from layerlag.diagnose.formats import open_checkpoint
from layerlag.diagnose.model.checkpoint import Checkpoint
from layerlag.diagnose.model.graph import Constant, Graph, Node
from layerlag.diagnose.model.network import Model, Network
from layerlag.diagnose.model.values import Feeds, InputSpec, Shape, Skipped
from layerlag.diagnose.report.next_step import NextStep

OpenAxes = Mapping[str, Sequence[int]]

# The modules that are open in this process, keyed by `ModuleSource.captured`.
LIVE: dict[Path, Any] = {}


@dataclass(frozen=True)
class Conversion:
    """A place where a module's code turns a tensor into a Python value."""

    place: str  # the file and the line number
    code: str  # the text of that line, where the file can be read
    branch: bool | None  # the value during tracing if it is a bool, as in `if x.any():`

    def __str__(self) -> str:
        return f"{self.place} (`{self.code}`)" if self.code else self.place


@dataclass(frozen=True)
class ModuleExport:
    """An ONNX graph that is to replace the module."""

    name: str
    graph: Graph
    outputs: Sequence[InputSpec]  # each one's usual shape is the one that it had during tracing
    # Tracing turns each conversion's result into a constant. Each key names an extra integer output of the
    # graph that shows whether the constant is right for the current input. For a bool, the output is its
    # current value. For any other result, it is the number of values that differ from the traced ones.
    conversions: Mapping[str, Conversion]


@dataclass(frozen=True)
class Trace:
    """The result of tracing a module on one input. Its weights are inputs of the ONNX file at `path`."""

    path: Path
    inputs: Sequence[InputSpec]
    labels: Sequence[tuple[str, str]]  # the layer and the op of each node
    weights: Mapping[str, str]  # for each weight input of the graph, the tensor's name in the module
    skipped: Sequence[Skipped]
    outputs: Sequence[InputSpec]
    conversions: Mapping[str, Conversion]  # as in ModuleExport


@dataclass(frozen=True)
class ModuleSource:
    """Stands for a module wherever a model file (a `Source`) is expected."""

    name: str
    captured: Path  # a copy of the module's weights, and the module's key in LIVE
    weights: Path  # `captured`, or a copy of it with tiny values zeroed
    inputs: Sequence[InputSpec]
    state: Collection[str] = ()  # the tensors that are not the module's weights, such as an optimiser's
    format: str = "torch"
    notes: Sequence[str] = ()
    cleaning: NextStep | None = None  # the `clean` command, for a module that was loaded from a file
    exports: bool = True  # whether `clean` may use its ONNX graph, or must check changes by running it
    # Whether a library such as transformers built it from a model folder. Such a module keeps no state.
    is_pretrained: bool = False
    engine = "torch"
    is_live = True

    def open(self) -> Model:
        checkpoint = open_checkpoint(self.weights)
        network = Network(Path(self.name), self.inputs, partial(self._lower, checkpoint))
        tensors = {
            name: replace(tensor, role="optimiser") if name in self.state else tensor
            for name, tensor in checkpoint.tensors.items()
        }
        return Model(replace(checkpoint, format=self.format, tensors=tensors), network, self.notes)

    def with_weights(self, path: Path) -> "ModuleSource":
        return replace(self, weights=path)

    def clean_step(self, weights: Path) -> NextStep:
        return self.cleaning or NextStep("clean", None)

    def export(self, feeds: Feeds, open_axes: OpenAxes) -> ModuleExport:
        """Traces the module on `feeds`. The graph assumes no length for the axes in `open_axes`."""
        trace = _call_live_module(self.captured, "export", feeds, open_axes)
        graph = _graph(trace, open_checkpoint(self.weights))
        return ModuleExport(self.name, graph, trace.outputs, trace.conversions)

    def _lower(self, checkpoint: Checkpoint, shapes: Mapping[str, Shape]) -> Graph:
        return _graph(_call_live_module(self.captured, "trace", shapes), checkpoint)


def _call_live_module(captured: Path, method: str, *args: object) -> Trace:
    """The module stays in the caller's process, so a worker sends the call back there."""
    if current_worker():
        return call_in_caller(partial(_call_live_module, captured, method, *args))
    return getattr(LIVE[captured], method)(*args)


def _graph(trace: Trace, checkpoint: Checkpoint) -> Graph:
    model = onnx.load(trace.path)
    constants = {value: Constant.of(checkpoint.tensors[name]) for value, name in trace.weights.items()}
    nodes = []
    for proto, (layer, op) in zip(model.graph.node, trace.labels, strict=True):
        if proto.op_type == "Constant":
            constants[proto.output[0]] = Constant(partial(numpy_helper.to_array, proto.attribute[0].t))
        else:
            nodes.append(Node(layer, op, proto))
    outputs = [spec.name for spec in trace.outputs]
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    return Graph(nodes, constants, trace.inputs, outputs, opsets, skipped=trace.skipped)
