"""Finds suspects: the stored tensors and model inputs that hold small values, and so may be causing stalls.

A stall is an instruction that takes an Intel CPU's slow path on a subnormal. Guards, such as epsilons, are
not suspects: they are small on purpose, and must not be cleaned (have their small values set to zero).
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from layerlag.diagnose.execution.constants import Constants
from layerlag.diagnose.execution.plan import Plan
from layerlag.diagnose.execution.steps import Executor
from layerlag.diagnose.execution.walk import SMALL
from layerlag.diagnose.model import operators
from layerlag.diagnose.model.graph import Constant, Graph, Node, attribute, standard_op, subgraphs
from layerlag.diagnose.model.network import Model, NativeLayer, with_bodies
from layerlag.diagnose.model.values import Feeds
from layerlag.diagnose.subnormals.counted_model import CountedRun
from layerlag.kernels import floatbits
from layerlag.kernels.counting import holds_below, holds_subnormals

# For each operator, the input at which a zero gives an infinity or a NaN.
_POLES = {"Div": 1, "Mod": 1, "Reciprocal": 0, "Log": 0, "Pow": 0}
_BOUNDS = operators.COMPARISONS | {"Max", "Min"}
_OFFSETS = operators.names("Add Sub Sum")
_MOVES = operators.MOVES - {"Shape", "Size"}
# Operators through which a zero can reach a divisor.
_CARRIERS = _MOVES | _OFFSETS | operators.names("Abs Clip Max Min Mul Neg Pow Sqrt")
# A smaller BatchNorm epsilon does not protect against a variance of zero.
_LEAST_EPSILON = 1e-25
_ROLES = {
    "scale": "it is a quantisation scale",
    "aliased": "it shares its bytes with a tensor of another type",
}
_MOST_OPERANDS = 5


class Suspect(NamedTuple):
    name: str
    is_input: bool = False  # otherwise it is a stored tensor


def all_suspects(run: CountedRun) -> list[Suspect]:
    inputs = [Suspect(name, True) for name, value in run.feeds.items() if holds_below(value, SMALL)]
    return [*map(Suspect, suspects(run.plan, run.plan)), *inputs]


def clean_suspects(chosen: Sequence[Suspect], feeds: Feeds) -> tuple[dict[str, float], Feeds]:
    """The thresholds that clean the chosen tensors, and `feeds` with the chosen inputs cleaned."""
    inputs = {name: floatbits.clamp(feeds[name], SMALL) for name, is_input in chosen if is_input}
    thresholds = {name: SMALL for name, is_input in chosen if not is_input}
    return thresholds, {**feeds, **inputs} if inputs else feeds


def suspects(plan: Plan, whole: Plan) -> dict[str, str]:
    """Maps each stored tensor with small values that `plan` reads to the graph constant that holds it.

    Tensors that are small on purpose are left out. They are found in `whole`, of which `plan` may be a part.
    """
    read = {tensor for step in plan.steps for tensor in plan.tensors(step)} - guard_tensors(whole)
    constants = plan.graph.constants
    holders = {item.tensor: name for name, item in constants.items() if item.tensor and item.tensor in read}
    return {tensor: name for tensor, name in holders.items() if stores_below(plan, name, SMALL)}


def stores_below(plan: Plan, constant: str, threshold: float) -> bool:
    """Whether a graph constant has a nonzero value below `threshold`. It is never loaded whole."""
    return any(holds_below(chunk, threshold) for chunk in plan.graph.constants[constant].chunks())


def decayed_channels(values: np.ndarray, axes: tuple[int, ...]) -> tuple[int | None, list[int]]:
    """Picks the channel axis from `axes`, and returns it with the channels that hold the smallest values."""
    mask = floatbits.nonzero_below(values, floatbits.TINY)
    if not mask.any():
        mask = floatbits.nonzero_below(values, SMALL)
    candidates = [axis for axis in axes if axis < values.ndim and values.shape[axis] > 1]
    if not candidates:
        return None, []
    hit = {
        axis: np.moveaxis(mask, axis, 0).reshape(values.shape[axis], -1).any(axis=1) for axis in candidates
    }
    # Channels usually lie along the first axis, so prefer it unless nearly all its indices have small values.
    axis = candidates[0] if hit[candidates[0]].mean() < 0.9 else min(candidates, key=lambda a: hit[a].mean())
    return axis, np.flatnonzero(hit[axis]).tolist()


def guard_tensors(plan: Plan) -> set[str]:
    """The stored tensors that are never suspects.

    They are epsilons, divisors, bounds, quantisation scales, BatchNorm variances, and the tensors of layers
    that failed to run. A variance is either added to a much larger epsilon, which doesn't stall, or has no
    such epsilon and is then a divisor.
    """
    return _guards(plan) | _variances(plan)


def padded_variances(plan: Plan) -> set[str]:
    """The BatchNorm variances whose subnormals are safe to zero, since a much larger epsilon is added."""
    return _variances(plan) - _guards(plan)


def native_guards(model: Model) -> dict[str, str]:
    """The guards of a model that has no ONNX graph, each with the reason that it must be left as it is."""
    plan, tensors = _plan_for_guards(model), model.checkpoint.tensors
    reasons = dict.fromkeys(_guards(plan), "it is a divisor, an epsilon or a bound")
    return reasons | {name: _ROLES[item.role] for name, item in tensors.items() if item.role in _ROLES}


def _plan_for_guards(model: Model) -> Plan:
    """The model's native layers as ONNX nodes with the same connections. The result can't be run."""
    assert model.network and model.network.native_graph
    nodes = [_as_node(layer) for layer in with_bodies(model.network.native_graph.operations)]
    stored = {name: Constant.of(tensor) for name, tensor in model.checkpoint.tensors.items()}
    graph, constants = Graph(nodes, stored, [], [], {}), Constants(stored)
    for proto in (node.proto for node in nodes):
        if proto.op_type == "Cast" and proto.input[0] in constants and proto.output:
            constants.derive(proto.output[0], proto.input[:1], np.asarray)
    return Plan(graph, [], constants, Executor({}), folds=False)


def _as_node(layer: NativeLayer) -> Node:
    reads = [*layer.reads, *[""] * (_MOST_OPERANDS - len(layer.reads))]
    proto = onnx.helper.make_node(layer.onnx_op, reads, layer.writes, epsilon=layer.epsilon)
    return Node(layer.name, layer.op, proto)


def _variances(plan: Plan) -> set[str]:
    names = [node.input[4] for node in _nodes(plan) if standard_op(node) == "BatchNormalization"]
    return {tensor for name in names for tensor in plan.constants.sources(name)}


def _guards(plan: Plan) -> set[str]:
    nodes = _nodes(plan)
    epsilons = {name for name in _with_sources(nodes, _addends(nodes)) if _is_normal_scalar(name, plan)}
    names = epsilons | _with_sources(nodes, _limits(nodes)) | _divisors(nodes, plan)
    stored = (plan.graph.constants[name].tensor for name in names if name in plan.graph.constants)
    return {tensor for tensor in stored if tensor} | plan.unseen


def _addends(nodes: Sequence[onnx.NodeProto]) -> set[str]:
    return {name for node in nodes if standard_op(node) in _OFFSETS | {"Where"} for name in node.input}


def _limits(nodes: Sequence[onnx.NodeProto]) -> set[str]:
    """Bounds, the scales of quantised values, and values that are reinterpreted as integers."""
    names: set[str] = set()
    for node in nodes:
        op = standard_op(node)
        if op == "Clip" or op.endswith("QuantizeLinear"):
            names.update(node.input[1:])
        elif op in _BOUNDS or op == "BitCast" or "QLinear" in op or "uantize" in op:
            names.update(node.input)
    return names


def _with_sources(nodes: Sequence[onnx.NodeProto], names: set[str]) -> set[str]:
    """`names`, and the values from which they are made by casts, reshapes and other moves."""
    names = set(names)
    for node in reversed(nodes):
        if standard_op(node) in _MOVES and names.intersection(node.output):
            names.update(node.input)
    return names


def _divisors(nodes: Sequence[onnx.NodeProto], plan: Plan) -> set[str]:
    """The values that must not become zero, because a division, a Log or a Pow depends on them."""
    names: set[str] = set()
    for node in reversed(nodes):
        op = standard_op(node)
        if op in _POLES and not (op == "Pow" and _is_positive_power(node, plan)):
            names.add(node.input[_POLES[op]])
        if op == "BatchNormalization" and attribute(node, "epsilon", 1e-5) < _LEAST_EPSILON:
            names.add(node.input[4])
        if op in _CARRIERS and names.intersection(node.output):
            floors = node.input[1:2] if op == "Clip" else node.input if op in _OFFSETS | {"Max"} else []
            # A constant offset or floor keeps the result from zero, so the other operands may be cleaned.
            names.update([name for name in floors if name in plan.constants] or node.input)
    return names


def _is_normal_scalar(name: str, plan: Plan) -> bool:
    """Whether an added constant looks like an epsilon. A subnormal scalar is taken for a bias."""
    if name not in plan.graph.constants or math.prod(plan.constants.shape(name)) != 1:
        return False
    return not holds_subnormals(plan.constants.value(name))


def _is_positive_power(node: onnx.NodeProto, plan: Plan) -> bool:
    return node.input[1] in plan.graph.constants and bool((plan.constants.value(node.input[1]) > 0).all())


def _nodes(plan: Plan) -> list[onnx.NodeProto]:
    return list(_with_bodies(node.proto for node in plan.graph.nodes))


def _with_bodies(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        for body in subgraphs(node):
            yield from _with_bodies(body.node)
        yield node
