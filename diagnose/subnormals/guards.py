"""Finds the stored tensors that are small on purpose, and that cleaning must leave alone."""

import math
from collections.abc import Iterable, Iterator, Sequence

import onnx

from layerlag.diagnose.execution.plan import Plan
from layerlag.diagnose.model import operators
from layerlag.diagnose.model.graph import attribute, standard_op, subgraphs
from layerlag.kernels.counting import holds_below

# The input at which zero is a pole.
_POLES = {"Div": 1, "Mod": 1, "Reciprocal": 0, "Log": 0, "Pow": 0}
_BOUNDS = operators.COMPARISONS | {"Max", "Min"}
_OFFSETS = operators.names("Add Sub Sum")
_MOVES = operators.MOVES - {"Shape", "Size"}
_CARRIERS = _MOVES | _OFFSETS | operators.names("Abs Clip Max Min Mul Neg Pow Sqrt")
_LEAST_EPSILON = 1e-25


def guard_tensors(plan: Plan) -> set[str]:
    """Epsilons, divisors, bounds, quantisation scales, variances, and whatever a layer that can't run reads.

    A variance is a divisor where its epsilon is zero, and costs nothing elsewhere, since it is only added.
    """
    return _guards(plan) | _variances(plan)


def padded_variances(plan: Plan) -> set[str]:
    """The variances whose epsilon swallows a subnormal whole, so that zeroing one changes no bit."""
    return _variances(plan) - _guards(plan)


def _variances(plan: Plan) -> set[str]:
    names = [node.input[4] for node in _nodes(plan) if standard_op(node) == "BatchNormalization"]
    return {tensor for name in names for tensor in plan.constants.sources(name)}


def _guards(plan: Plan) -> set[str]:
    nodes = _nodes(plan)
    epsilons = {name for name in _moved_into(nodes, _added(nodes)) if _is_normal_scalar(name, plan)}
    names = epsilons | _moved_into(nodes, _limits(nodes)) | _divisors(nodes, plan)
    stored = (plan.graph.constants[name].tensor for name in names if name in plan.graph.constants)
    return {tensor for tensor in stored if tensor} | plan.unseen


def _added(nodes: Sequence[onnx.NodeProto]) -> set[str]:
    return {name for node in nodes if standard_op(node) in _OFFSETS | {"Where"} for name in node.input}


def _limits(nodes: Sequence[onnx.NodeProto]) -> set[str]:
    """Bounds, the scales of quantised values, and what is read as bits."""
    names: set[str] = set()
    for node in nodes:
        op = standard_op(node)
        if op == "Clip" or op.endswith("QuantizeLinear"):
            names.update(node.input[1:])
        elif op in _BOUNDS or op == "BitCast" or "QLinear" in op or "uantize" in op:
            names.update(node.input)
    return names


def _moved_into(nodes: Sequence[onnx.NodeProto], names: set[str]) -> set[str]:
    """`names`, and the values that become them by being cast, reshaped or the like."""
    names = set(names)
    for node in reversed(nodes):
        if standard_op(node) in _MOVES and names.intersection(node.output):
            names.update(node.input)
    return names


def _divisors(nodes: Sequence[onnx.NodeProto], plan: Plan) -> set[str]:
    """The values that must not become zero."""
    names: set[str] = set()
    for node in reversed(nodes):
        op = standard_op(node)
        if op in _POLES and not (op == "Pow" and _is_positive_power(node, plan)):
            names.add(node.input[_POLES[op]])
        if op == "BatchNormalization" and attribute(node, "epsilon", 1e-5) < _LEAST_EPSILON:
            names.add(node.input[4])
        if op in _CARRIERS and names.intersection(node.output):
            floors = node.input[1:2] if op == "Clip" else node.input if op in _OFFSETS | {"Max"} else []
            # Once a constant offset or floor is found, what it protects is ordinary data.
            names.update([name for name in floors if name in plan.constants] or node.input)
    return names


def _is_normal_scalar(name: str, plan: Plan) -> bool:
    """Nobody writes a subnormal epsilon, so such a scalar is a bias that decayed."""
    if name not in plan.graph.constants or math.prod(plan.constants.shape(name)) != 1:
        return False
    return not holds_below(plan.constants.value(name), 0.0)


def _is_positive_power(node: onnx.NodeProto, plan: Plan) -> bool:
    return node.input[1] in plan.graph.constants and bool((plan.constants.value(node.input[1]) > 0).all())


def _nodes(plan: Plan) -> list[onnx.NodeProto]:
    return list(_with_bodies(node.proto for node in plan.graph.nodes))


def _with_bodies(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        for body in subgraphs(node):
            yield from _with_bodies(body.node)
        yield node
