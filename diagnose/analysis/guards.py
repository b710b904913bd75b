"""Finds the stored tensors that are small on purpose, and that cleaning must leave alone."""

from collections.abc import Iterable, Iterator

import onnx

from layerlag.diagnose.analysis import operators
from layerlag.diagnose.analysis.plan import Plan
from layerlag.diagnose.analysis.steps import attribute, standard_op
from layerlag.diagnose.graph import subgraphs

# The input at which zero is a pole, or the edge of the domain.
_SINGULAR_AT = {"Div": 1, "Mod": 1, "Reciprocal": 0, "Log": 0, "Sqrt": 0, "Pow": 0}
_BOUNDS = operators.COMPARISONS | {"Max", "Min"}
_OFFSETS = operators.names("Add Sub Sum")
_CARRIERS = operators.MOVES | _OFFSETS | operators.names("Abs Clip Max Min Mul Neg Pow Sqrt")
_LEAST_EPSILON = 1e-25


def guard_tensors(plan: Plan) -> set[str]:
    """Epsilons, divisors, bounds, quantisation scales and variances.

    A variance is a divisor where its epsilon is zero, and costs nothing elsewhere, since it is only added.
    """
    return _guards(plan) | _variances(plan)


def padded_variances(plan: Plan) -> set[str]:
    """The variances whose epsilon swallows a subnormal whole, so that zeroing one changes no bit."""
    return _variances(plan) - _guards(plan)


def _variances(plan: Plan) -> set[str]:
    nodes = _all_nodes(node.proto for node in plan.graph.nodes)
    names = [node.input[4] for node in nodes if standard_op(node) == "BatchNormalization"]
    return {tensor for name in names for tensor in plan.constants.sources(name)}


def _guards(plan: Plan) -> set[str]:
    nodes = list(_all_nodes(node.proto for node in plan.graph.nodes))
    guarded: set[str] = set()
    singular: set[str] = set()  # values that must not become zero
    for node in reversed(nodes):
        op = standard_op(node)
        if op in _SINGULAR_AT and not (op == "Pow" and _is_positive_power(node, plan)):
            singular.add(node.input[_SINGULAR_AT[op]])
        if op in _BOUNDS or "QLinear" in op or "uantize" in op:
            guarded.update(node.input[1:] if op.endswith("QuantizeLinear") else node.input)
        if op == "Clip":
            guarded.update(node.input[1:])
        if op == "BatchNormalization" and attribute(node, "epsilon", 1e-5) < _LEAST_EPSILON:
            guarded.add(node.input[4])
        if op in _CARRIERS and singular.intersection(node.output):
            constants = [name for name in node.input if name in plan.constants]
            # Once a constant offset or bound is found, what it protects is ordinary data.
            protects = constants and (op in _OFFSETS or op in ("Clip", "Max"))
            singular.update(constants if protects else node.input)
    return {tensor for name in guarded | singular for tensor in plan.constants.sources(name)}


def _is_positive_power(node: onnx.NodeProto, plan: Plan) -> bool:
    return node.input[1] in plan.graph.constants and bool((plan.constants.value(node.input[1]) >= 1).all())


def _all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        for body in subgraphs(node):
            yield from _all_nodes(body.node)
        yield node
