"""A captured module, as the analysis worker opens it. Imports no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import onnx
from onnx import numpy_helper

from layerlag.diagnose.formats import open_checkpoint
from layerlag.diagnose.model.checkpoint import Checkpoint
from layerlag.diagnose.model.graph import Constant, Graph, Node
from layerlag.diagnose.model.network import Model, Network
from layerlag.diagnose.model.values import InputSpec, Shape, Skipped
from layerlag.kernels.errors import LayerlagError


@dataclass(frozen=True)
class Trace:
    """The graph that one set of input shapes gave. Its weights are inputs of the ONNX file."""

    path: Path
    inputs: Sequence[InputSpec]
    labels: Sequence[tuple[str, str]]  # the layer and the op of each node
    weights: Mapping[str, str]  # the stored tensor behind each of those inputs
    skipped: Sequence[Skipped]

    @property
    def shapes(self) -> dict[str, tuple[int | None, ...] | None]:
        return {spec.name: spec.shape for spec in self.inputs}


@dataclass(frozen=True)
class ModuleSource:
    name: str
    captured: Path  # a copy of its weights, by which the caller's process knows the module
    weights: Path  # that, or a cleaned copy
    traces: Sequence[Trace]
    format: str = "torch"
    notes: Sequence[str] = ()
    cure: str = "layerlag.diagnose.clean(module, inputs)"
    engine = "torch"
    is_live = True

    def open(self) -> Model:
        checkpoint = open_checkpoint(self.weights)
        inputs = [self._declared(spec) for spec in self.traces[0].inputs]
        network = Network(Path(self.name), inputs, partial(self._lower, checkpoint))
        return Model(replace(checkpoint, format=self.format), network, self.notes)

    def with_weights(self, path: Path) -> "ModuleSource":
        return replace(self, weights=path)

    def clean_command(self, weights: Path, flags: str) -> str:
        return self.cure

    def _declared(self, spec: InputSpec) -> InputSpec:
        agreed = all(trace.shapes[spec.name] == spec.shape for trace in self.traces)
        return InputSpec(spec.name, spec.dtype, spec.shape if agreed else None)

    def _lower(self, checkpoint: Checkpoint, shapes: Mapping[str, Shape]) -> Graph:
        wanted = {name: tuple(shape) for name, shape in shapes.items()}
        for trace in self.traces:
            if trace.shapes == wanted:
                return _graph(trace, checkpoint)
        raise LayerlagError(f"{self.name} was not run on inputs of shape {wanted}. Pass such an input.")


def _graph(trace: Trace, checkpoint: Checkpoint) -> Graph:
    model = onnx.load(trace.path)
    constants = {value: Constant.of(checkpoint.tensors[name]) for value, name in trace.weights.items()}
    nodes = []
    for proto, (layer, op) in zip(model.graph.node, trace.labels, strict=True):
        if proto.op_type == "Constant":
            constants[proto.output[0]] = Constant(partial(numpy_helper.to_array, proto.attribute[0].t))
        else:
            nodes.append(Node(layer, op, proto))
    outputs = [value.name for value in model.graph.output]
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    return Graph(nodes, constants, trace.inputs, outputs, opsets, skipped=trace.skipped)
