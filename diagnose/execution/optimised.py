"""How ONNX Runtime runs a graph: which operators it fuses, in which layout, and which run on integers.

The runtime itself is asked for its optimised graph, so that its rules need no copy here. The blocked layout
(NCHWc, which keeps the channels in vector-sized blocks) depends on the CPU, so it is predicted. A step is one
operator of a plan, and `lanes` is the number of floats in a vector.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from layerlag.diagnose.engines.onnx_models import numbered
from layerlag.diagnose.engines.onnxruntime.profiler import Attribution
from layerlag.diagnose.engines.onnxruntime.sessions import optimised
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.execution.constants import Constants
from layerlag.diagnose.execution.plan import Plan
from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.execution.walk import SMALL
from layerlag.diagnose.model import operators
from layerlag.diagnose.model.graph import (
    Constant,
    Graph,
    Node,
    rename_values,
    standard_op,
    to_onnx,
    values_read,
)
from layerlag.diagnose.model.values import InputSpec
from layerlag.kernels.counting import holds_below

_LARGEST_VISIBLE_CONSTANT = 1024

_NARROWEST_BLOCK = 8  # the blocked layout exists only for AVX2 and AVX-512
_CHANNEL_ALIGNMENT = 4
# The vector size of the elementwise kernels, which are compiled for SSE whatever the CPU offers.
NARROW_BYTES = 16
CONVOLUTIONS = operators.names("Conv com.microsoft.FusedConv")
_SUMS = operators.names("Add Sum")
_ANY_LAYOUT = operators.names(
    "Add Dropout Gelu HardSigmoid Identity Mul Relu Sigmoid Sum Tanh"
    " com.microsoft.Gelu com.microsoft.QuickGelu"
)
_POOLS = operators.names("AveragePool GlobalAveragePool GlobalMaxPool MaxPool")


def as_optimised(graph: Graph, constants: Constants) -> Graph:
    """The graph after the runtime's fusions and eliminations, or unchanged if the runtime rejects it.

    Large weights, and the other constants that `_may_show` rejects, are declared as inputs. So the runtime
    keeps their names, and can't fold BatchNorm or scales into them. `plan.fold` does that afterwards.
    """
    ahead: list[Node] = []
    running: list[Node] = []
    for node in graph.nodes:
        (ahead if any(name in constants for name in node.proto.output) else running).append(node)
    read = dict.fromkeys([*(name for node in running for name in values_read(node.proto)), *graph.outputs])
    specs = [constants.spec(name) for name in read if name in constants]
    shown = {
        spec.name: constants.value(spec.name)
        for spec in specs
        if spec.name not in graph.overridable and _may_show(spec, constants)
    }
    hidden = [spec for spec in specs if spec.name not in shown]
    stored = {name: Constant(value.copy) for name, value in shown.items()}
    skeleton = numbered(replace(graph, nodes=running, constants=stored, inputs=[*graph.inputs, *hidden]))
    try:
        result = optimised(to_onnx(skeleton))
    except (CannotRun, ValueError):
        return graph
    made = _new_constants(result.graph, shown)
    names = {name: f"{name}::optimised" for name in made if name in constants}
    for proto in result.graph.node:
        rename_values(proto, names)
    nodes = [*ahead, *_in_layers(result.graph.node, replace(skeleton, inputs=graph.inputs), running)]
    added = {names.get(name, name): Constant(partial(np.asarray, value)) for name, value in made.items()}
    opsets = {"com.microsoft": 1, **graph.opsets}
    return replace(graph, nodes=nodes, constants={**graph.constants, **added}, opsets=opsets)


def _may_show(spec: InputSpec, constants: Constants) -> bool:
    """Whether the runtime may see a constant's value. Its fusion rules need scalars and short tensors.

    A non-scalar with values near zero is hidden: once folded, it could not be blamed for a slowdown.
    """
    size = math.inf if spec.shape is None else math.prod(length or 0 for length in spec.shape)
    return size == 1 or (
        size <= _LARGEST_VISIBLE_CONSTANT and not holds_below(constants.value(spec.name), SMALL)
    )


def _new_constants(result: onnx.GraphProto, shown: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    values = {tensor.name: numpy_helper.to_array(tensor) for tensor in result.initializer}
    return {
        name: value
        for name, value in values.items()
        if name not in shown or (value.shape, value.tobytes()) != (shown[name].shape, shown[name].tobytes())
    }


def _in_layers(protos: Sequence[onnx.NodeProto], skeleton: Graph, originals: Sequence[Node]) -> list[Node]:
    """Labels each optimised node with the layer that it came from. An unchanged node stays the original."""
    unchanged = {wiring(node.proto): node for node in originals}
    layers = [node.layer for node in Attribution(skeleton, protos).profile({}).nodes]
    nodes, layer = [], originals[-1].layer if originals else ""
    for proto, own in zip(reversed(protos), reversed(layers), strict=True):
        layer = own or layer  # the nodes of an inlined function take the layer of its last node
        nodes.append(unchanged.get(wiring(proto)) or Node(layer, proto.op_type, proto))
    return nodes[::-1]


def wiring(node: onnx.NodeProto) -> tuple:
    """A key that changes if a node is replaced. It omits attributes, because the runtime adds defaults."""
    return node.op_type, tuple(node.input), tuple(node.output)


class Layout(NamedTuple):
    blocked: dict[str, int]  # the values kept in blocks of channels, and how many channels each has
    fused: set[Step]  # the activation functions and sums that are fused into a convolution


def runs_blocked(step: Step, weight_shape: tuple[int, ...], lanes: int) -> bool:
    """Whether a Conv gets a blocked kernel. The others are lowered to a matrix product."""
    if lanes < _NARROWEST_BLOCK or len(weight_shape) != 4 or not step.is_constant(1):
        return False
    filters, channels = weight_shape[:2]
    groups = step.attribute("group", 1)
    if groups == 1:
        return channels < lanes or channels % _CHANNEL_ALIGNMENT == 0
    if channels == 1 and filters == groups:
        return filters % _CHANNEL_ALIGNMENT == 0
    return channels % lanes == 0 and filters // groups % lanes == 0


def engine_layout(plan: Plan, lanes: int) -> Layout:
    readers = Counter([*plan.graph.outputs, *(name for step in plan.steps for name in step.reads)])
    layout = Layout({}, set())
    # Convolution outputs with one reader, which may yet be fused, each with the last operator applied to it.
    unfinished: dict[str, str] = {}
    for step in plan.steps:
        host = next((name for name in step.activations if _fuses(step, unfinished.get(name), layout)), None)
        if host:
            layout.fused.add(step)
        if channels := layout.blocked.get(host) if host else _blocked_channels(step, plan, layout, lanes):
            layout.blocked.update(dict.fromkeys(step.writes, channels))
        if plan.folds and (host or step.op_type == "Conv"):
            unfinished.update({name: step.op_type for name in step.writes if readers[name] == 1})
    return layout


def _fuses(step: Step, last: str | None, layout: Layout) -> bool:
    """Whether `step` is fused into a convolution, whose latest fused operator is `last`.

    A Conv fuses one Add or Sum, if both addends are in the blocked layout, and then one activation function.
    """
    if step.op_type in _SUMS:
        return last == "Conv" and len(step.reads) == 2 and all(name in layout.blocked for name in step.reads)
    if step.op_type not in operators.ACTIVATIONS or len(step.activations) > 1:
        return False
    if last in _SUMS:
        return step.op_type in _ANY_LAYOUT
    return last == "Conv" or (last, step.op_type) == ("Relu", "Clip")  # Relu and Clip become one Clip


def _blocked_channels(step: Step, plan: Plan, layout: Layout, lanes: int) -> int:
    """The number of channels in the step's output if that is in the blocked layout, and otherwise 0."""
    op = step.op_type
    if op in CONVOLUTIONS:
        shape = plan.constants.shape(step.proto.input[1]) if step.is_constant(1) else ()
        return shape[0] if runs_blocked(step, shape, lanes) else 0
    channels = [layout.blocked.get(name, 0) for name in step.proto.input]
    if op == "Mul" and len(step.constants) == 1 and not step.overridable:  # runs as a depthwise convolution
        scale = plan.constants.shape(*step.constants)
        return max(channels) if scale in ((max(channels), 1, 1), (1, max(channels), 1, 1)) else 0
    if not channels or not channels[0] or len(step.writes) != 1:
        return 0
    whole_blocks = all(count and count % lanes == 0 for count in channels)
    if op == "Concat":
        return sum(channels) if whole_blocks and step.attribute("axis") == 1 else 0
    if op in _POOLS:
        keeps = whole_blocks
    elif op in ("BatchNormalization", "Resize", "Upsample"):
        keeps = len(step.activations) == 1 and not step.overridable and step.attribute("mode") != "cubic"
    else:
        keeps = op in _ANY_LAYOUT and (op == "Dropout" or len(set(channels)) == 1)
    return channels[0] if keeps else 0


def integer_products(plan: Plan) -> set[Step]:
    """The convolutions and matrix products of two dequantised values. The engine runs them on integers."""
    nodes = [node.proto for node in plan.graph.nodes]
    dequantised = {node.output[0] for node in nodes if standard_op(node) == "DequantizeLinear"}
    products = [node for node in nodes if standard_op(node) in operators.PRODUCTS]
    outputs = {node.output[0] for node in products if dequantised.issuperset(node.input[:2])}
    return {
        step
        for step in plan.steps
        if outputs.intersection([*step.writes, *(n.proto.input[0] for n in step.folded)])
    }
