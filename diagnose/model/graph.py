"""The graph that ONNX, MXNet and Caffe models are read into: ONNX nodes, each labelled with its layer.

A stored tensor is one in the model's file, and to clean it is to set its tiny values to zero. An engine is a
runtime that runs the model, such as onnxruntime.
"""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from layerlag.diagnose.model import operators
from layerlag.diagnose.model.checkpoint import Tensor
from layerlag.diagnose.model.values import InputSpec, Shape, Skipped
from layerlag.kernels.floatbits import clamp, with_other_rounding
from layerlag.kernels.text import decode

_MAY_DRAW = operators.RANDOM | {"Dropout"}


@dataclass(frozen=True)
class Node:
    """One ONNX node. `layer` and `op` are the name and the type of its layer in the user's framework.

    A layer may become several nodes. Different layers have different names. The properties are cached, so
    edit a copy of `proto` and never `proto` itself.
    """

    layer: str
    op: str
    proto: onnx.NodeProto
    # If a large layer is split into tiles, the fraction of the layer's work that this node does.
    share: float = 1.0

    @cached_property
    def reads(self) -> list[str]:
        return values_read(self.proto)

    @cached_property
    def writes(self) -> list[str]:
        return [name for name in self.proto.output if name]

    @cached_property
    def op_type(self) -> str:
        return standard_op(self.proto)

    @cached_property
    def has_subgraph(self) -> bool:
        return any(subgraphs(self.proto))

    @cached_property
    def operator(self) -> tuple:
        """A key that two nodes share if they have the same operator, attributes and omitted outputs."""
        settings = sorted(entry.SerializeToString() for entry in self.proto.attribute)
        return self.op_type, self.proto.overload, tuple(map(bool, self.proto.output)), *settings


@dataclass(frozen=True)
class Constant:
    """A constant value of the graph, which `load` returns.

    If `tensor` is set, the constant is the stored tensor of that name, or a reshape or a slice of it. Any
    other computation on a stored tensor must be a node of the graph, so that zeroing a value of the tensor is
    the same as zeroing it in the constant.
    """

    load: Callable[[], np.ndarray]
    tensor: str | None = None
    # The stored tensor that this comes from, if any. It gives the dtype without reading the values.
    stored: Tensor | None = None
    shape: Shape = ()

    @classmethod
    def of(cls, stored: Tensor, shape: Shape | None = None, listed: bool = True) -> "Constant":
        """Makes a constant of a whole stored tensor, reshaped to `shape` if that is given.

        If `listed` is false, `tensor` is left unset, so that it is never cleaned or blamed for a slowdown.
        """
        view = stored.shape if shape is None else shape
        return cls(partial(reshaped, stored.load, view), stored.name if listed else None, stored, view)

    @property
    def is_part(self) -> bool:
        """Whether this is only a slice of its stored tensor."""
        return self.stored is not None and math.prod(self.shape) < self.stored.size

    def chunks(self) -> Iterator[np.ndarray]:
        """Yields the whole stored tensor as flat arrays, even if this constant is only a slice of it."""
        return self.stored.chunks() if self.stored else iter([self.load().ravel()])


@dataclass(frozen=True)
class Graph:
    """A model's nodes, in topological order.

    The values of ONNX Constant nodes and the weights of subgraphs have been moved to `constants`.
    """

    nodes: Sequence[Node]
    constants: Mapping[str, Constant]
    inputs: Sequence[InputSpec]
    outputs: Sequence[str]
    opsets: Mapping[str, int]
    functions: Sequence[onnx.FunctionProto] = ()
    skipped: Sequence[Skipped] = ()
    # The constants that the file also lists as inputs, so that a caller could override them. That keeps an
    # engine from folding or prepacking them.
    overridable: frozenset[str] = frozenset()
    # The inputs that a caller may leave out, each with the constant of the same name as its default. This
    # equals `overridable`, except that it is empty if the exporter merely listed every weight as an input.
    optional_inputs: frozenset[str] = frozenset()

    @cached_property
    def random_nodes(self) -> list[Node]:
        """The nodes that draw random numbers, themselves or in a subgraph or function."""
        suspects = (x for x in self.nodes if x.op_type in _MAY_DRAW or x.has_subgraph or self.functions)
        return [node for node in suspects if self._holds_draws(node.proto)]

    def draws(self, node: onnx.NodeProto) -> bool:
        """Whether the node is a random operator. A Dropout is one unless its training_mode is always off."""
        if (op := standard_op(node)) != "Dropout" or not (mode := "".join(node.input[2:])):
            return op in operators.RANDOM
        can_vary = mode not in self.constants or mode in self.optional_inputs
        return can_vary or bool(self.constants[mode].load().any())

    def _holds_draws(self, node: onnx.NodeProto) -> bool:
        called = (each for each in self.functions if (each.domain, each.name) == (node.domain, node.op_type))
        inner = chain(*(body.node for body in subgraphs(node)), *(function.node for function in called))
        return self.draws(node) or any(map(self._holds_draws, inner))

    def cleaned(self, thresholds: Mapping[str, float]) -> "Graph":
        """A copy in which each tensor in `thresholds` has its values below that threshold set to zero."""
        changed = {
            name: Constant(
                partial(_load_clamped, item.load, thresholds[item.tensor]), item.tensor, shape=item.shape
            )
            for name, item in self.constants.items()
            if item.tensor and item.tensor in thresholds
        }
        return replace(self, constants={**self.constants, **changed})

    def with_other_rounding(self, seed: int) -> "Graph":
        """A copy with each constant passed through `rounded_weight`, for measuring rounding noise."""
        changed = {
            name: replace(item, load=partial(rounded_weight, item.load, seed))
            for name, item in self.constants.items()
        }
        return replace(self, constants=changed)


def rounded_weight(load: Callable[[], np.ndarray], seed: int) -> np.ndarray:
    """Loads a weight and, if it is a matrix or a filter, moves its values by one ulp in random directions.

    A vector is left unchanged, since it may be a mean that must cancel another value exactly.
    """
    values = load()
    return with_other_rounding(values, seed) if values.squeeze().ndim > 1 else values


def _load_clamped(load: Callable[[], np.ndarray], threshold: float) -> np.ndarray:
    return clamp(load(), threshold)


class Producers:
    """Looks up the node that computes each value."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = nodes
        self._indices = {name: at for at, node in enumerate(nodes) for name in node.writes}

    def of(self, name: str) -> Node | None:
        return self._nodes[self._indices[name]] if name in self._indices else None

    def needed_for(self, names: Iterable[str], given: Container[str] = ()) -> list[Node]:
        """The nodes that compute `names`, in graph order, if the values in `given` are already known."""
        needed: set[int] = set()
        waiting = list(names)
        while waiting:
            name = waiting.pop()
            if name not in given and (at := self._indices.get(name)) is not None and at not in needed:
                needed.add(at)
                waiting += self._nodes[at].reads
        return [self._nodes[at] for at in sorted(needed)]


def reshaped(load: Callable[[], np.ndarray], shape: Shape) -> np.ndarray:
    """Loads an array and reshapes it. This is not a lambda because `Constant.load` must be picklable."""
    return load().reshape(shape)


def standard_op(node: onnx.NodeProto) -> str:
    """The operator's name, with its domain in front unless it is ONNX's own."""
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    for entry in node.attribute:
        if entry.name == name:
            value = helper.get_attribute_value(entry)
            return decode(value) if isinstance(value, bytes) else value
    return default


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for entry in node.attribute:
        if entry.HasField("g"):
            yield entry.g
        yield from entry.graphs


def values_read(node: onnx.NodeProto) -> list[str]:
    """The names that a node reads, each once: its inputs, then the outer values that its subgraphs use."""
    names = [name for name in node.input if name]
    for body in subgraphs(node):
        local = {value.name for value in body.input} | {tensor.name for tensor in body.initializer}
        local.update(name for inner in body.node for name in inner.output)
        read = [name for inner in body.node for name in values_read(inner)]
        names += [name for name in (*read, *(value.name for value in body.output)) if name not in local]
    return list(dict.fromkeys(names))


def rename_values(node: onnx.NodeProto, names: Mapping[str, str]) -> None:
    """Renames the values of a node and of its subgraphs, in place."""
    node.input[:] = [names.get(name, name) for name in node.input]
    node.output[:] = [names.get(name, name) for name in node.output]
    for body in subgraphs(node):
        for value in (*body.input, *body.output):
            value.name = names.get(value.name, value.name)
        for tensor in body.initializer:
            tensor.name = names.get(tensor.name, tensor.name)
        for inner in body.node:
            rename_values(inner, names)


def to_onnx(graph: Graph) -> onnx.ModelProto:
    """Builds a self-contained ONNX model. It copies every constant, so it suits graphs under 2 GB."""
    read = {name for node in graph.nodes for name in node.reads} | set(graph.outputs)
    inputs = [
        helper.make_tensor_value_info(spec.name, helper.np_dtype_to_tensor_dtype(spec.dtype), spec.shape)
        for spec in graph.inputs
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in graph.outputs]
    body = helper.make_graph([node.proto for node in graph.nodes], "layerlag", inputs, outputs)
    opsets = [helper.make_opsetid(domain, version) for domain, version in graph.opsets.items()]
    # The default IR version is the onnx package's newest, which the runtime may reject.
    ir_version = max(8, helper.find_min_ir_version_for(opsets, ignore_unknown=True))
    model = helper.make_model(body, opset_imports=opsets, ir_version=ir_version, functions=graph.functions)
    for name, constant in graph.constants.items():
        if name in read:
            model.graph.initializer.append(numpy_helper.from_array(constant.load(), name))
    return model
