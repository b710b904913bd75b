"""Propagates `Bounds` through a graph node by node, while running it on one input, the sample.

`Bounds` give the range of a value's magnitude on any input, and its errors: how far it can move when each
stored tensor is cleaned (has its values below a threshold set to zero). The propagation enters ONNX
functions, both branches of an If, and loops, which it extrapolates to any number of trips (iterations).
"""

from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import onnx
from onnx import numpy_helper

from layerlag.diagnose.base.memory import trim_heap
from layerlag.diagnose.base.progress import tracked
from layerlag.diagnose.base.wording import VALUE_SIZE
from layerlag.diagnose.cleaning.changes import ESTIMATE_SLACK
from layerlag.diagnose.cleaning.error_bounds import rules
from layerlag.diagnose.cleaning.error_bounds.bounds import (
    LARGEST_COUNT,
    ZERO,
    Bounds,
    Origin,
    either,
    exact,
    fit_to,
    from_sample,
    is_float,
    magnitudes,
    simplify,
    unbounded,
)
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.execution.constants import Constants, Thresholds
from layerlag.diagnose.execution.plan import Plan, infer_values, make_plan
from layerlag.diagnose.execution.steps import NodeFailed, Value
from layerlag.diagnose.experiments.differences import negligible, typical
from layerlag.diagnose.model.graph import attribute, rename_values, standard_op, values_read
from layerlag.diagnose.model.values import Feeds, InputSpec

Scope = MutableMapping[str, Bounds]
# If less than this fraction of an output is nonzero on the sample, its median may be zero on another input.
_NEARLY_HALF = 0.55

_CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})
# A function that takes a subgraph, the bounds of its inputs and `matches_sample`, and returns the bounds of
# its outputs. `matches_sample` is false inside a loop, where one trip's values are not typical of all.
RunBody = Callable[[onnx.GraphProto, Sequence[Bounds], bool], list[Bounds]]
# Bounds are propagated through at most _FOLLOWED_TRIPS trips of a loop. They are then extrapolated to
# _MOST_TRIPS, or to a Loop's constant trip limit if that is lower.
_FOLLOWED_TRIPS, _MOST_TRIPS = 24, LARGEST_COUNT
# If a bound changes by less than this fraction in one trip, the change is taken to be rounding.
_NOISE = 1e-5


def unsafe_tensors(plan: Plan, feeds: Feeds, thresholds: Thresholds, tolerance: float) -> dict[str, str]:
    """The tensors whose cleaning could move an output too far on another input, each with the reason."""
    with np.errstate(all="ignore"):
        return _Propagation(plan, thresholds, tolerance * ESTIMATE_SLACK).run(feeds)


class _Propagation:
    def __init__(self, plan: Plan, thresholds: Thresholds, limit: float) -> None:
        self._thresholds, self._limit = thresholds, limit
        # A caller can replace an input's default value, so the default is treated as an input and not a
        # constant.
        self._settable, self._stored = rules.settable_constants(plan.graph), plan.constants
        graph = replace(
            plan.graph,
            inputs=[*plan.graph.inputs, *map(plan.constants.spec, self._settable)],
            constants={name: c for name, c in plan.graph.constants.items() if name not in self._settable},
        )
        self._plan = make_plan(graph, folds=False, executor=plan.executor)
        self._functions = {(f.domain, f.name, f.overload): f for f in plan.graph.functions}
        self._reasons: dict[str, str] = {}

    def run(self, feeds: Feeds) -> dict[str, str]:
        plan, outputs = self._plan, self._plan.graph.outputs
        steps = plan.leading_to(plan.producers[name] for name in outputs if name in plan.producers).steps
        last_use = {name: step for step in steps for name in step.activations}
        waiting = {step for step in steps if self._thresholds.keys() & plan.tensors(step)}
        scope = {name: from_sample(value) for name, value in feeds.items()}
        for name in self._settable:
            default = self._constant(name, self._stored)
            scope[name] = replace(from_sample(default.value), errors=default.errors)
        for name in outputs:
            if name in scope or self._thresholds.keys() & plan.constants.sources(name):
                self._check_output(name, self._operand(name, scope))
        for step in tracked(steps, "Bounding the change on other inputs"):
            if not waiting and not any(bounds.errors for bounds in scope.values()):
                break
            waiting.discard(step)
            trim_heap()
            try:
                self._propagate_node(step.proto, step.layer, scope, matches_sample=True)
            except (CannotRun, NodeFailed):
                # A layer fails only under --allow-partial. Its effect is unknown, so every tensor that would
                # change its operands is unsafe.
                moved = [tensor for name in step.reads if name in scope for tensor in scope[name].errors]
                self._mark_unbounded([*moved, *self._thresholds.keys() & plan.tensors(step)], step.layer)
            for name in step.writes:
                if name in outputs and name in scope:
                    self._check_output(name, scope[name])
            for name in (*step.activations, *step.writes):
                if last_use.get(name, step) is step:
                    scope.pop(name, None)
        return self._reasons

    @cached_property
    def _shapes(self) -> dict[str, InputSpec]:
        return infer_values(self._plan.graph, self._plan.constants, self._plan.graph.inputs)

    def _propagate_node(self, node: onnx.NodeProto, layer: str, scope: Scope, matches_sample: bool) -> None:
        operands = {name: self._operand(name, scope) for name in values_read(node)}
        outputs = self._plan.executor.run(node, {name: x.value for name, x in operands.items()}).outputs
        values = list(outputs.values())
        is_function = (node.domain, node.op_type, node.overload) in self._functions
        if is_function or standard_op(node) in _CONTROL_FLOW:
            run = partial(self._propagate_body, layer, operands, matches_sample)
            results = self._enter_subgraphs(node, operands, values, run)
        elif standard_op(node) in ("Shape", "Size"):
            results = [rules.shape_bounds(node, self._shapes.get(node.input[0]), values[0])]
        else:
            results = rules.output_bounds(node, operands, values, self._plan.executor)
        for name, result in zip(outputs, results, strict=True):
            if not result.is_constant:
                result = simplify(result, matches_sample)
            self._mark_unbounded(
                [key for key, error in result.errors.items() if np.isinf(error).any()], layer
            )
            errors = {tensor: error for tensor, error in result.errors.items() if tensor not in self._reasons}
            scope[name] = replace(result, errors=errors)

    def _enter_subgraphs(
        self, node: onnx.NodeProto, operands: Mapping[str, Bounds], values: list[Value], run: RunBody
    ) -> list[Bounds]:
        try:
            if function := self._functions.get((node.domain, node.op_type, node.overload)):
                results = run(_function_body(node, function), [operands[n] for n in node.input if n], True)
            else:
                results = _control_flow_bounds(node, operands, run)
        except (CannotRun, NodeFailed):  # for example, a branch meant for inputs of another shape
            return [unbounded(value, operands.values()) for value in values]
        used = [result for result, name in zip(results, node.output, strict=False) if name]
        return [fit_to(result, value) for result, value in zip(used, values, strict=True)]

    def _propagate_body(
        self,
        layer: str,
        outer: Mapping[str, Bounds],
        outer_matches_sample: bool,
        body: onnx.GraphProto,
        arguments: Sequence[Bounds],
        matches_sample: bool,
    ) -> list[Bounds]:
        local = {tensor.name: exact(numpy_helper.to_array(tensor)) for tensor in body.initializer}
        local.update(zip((value.name for value in body.input), arguments, strict=False))
        scope = ChainMap(local, dict(outer))
        for node in body.node:
            self._propagate_node(node, layer, scope, matches_sample and outer_matches_sample)
        return [self._operand(value.name, scope) for value in body.output]

    def _operand(self, name: str, scope: Scope) -> Bounds:
        if name in scope:
            return scope[name]
        if name not in self._plan.constants:
            raise CannotRun("its input comes from a layer that can't run")
        return self._constant(name, self._plan.constants)

    def _constant(self, name: str, constants: Constants) -> Bounds:
        """The bounds of a constant. Its errors are how far cleaning each stored tensor changes it."""
        value, errors = constants.value(name), {}
        for tensor in constants.sources(name):
            if tensor in self._thresholds and tensor not in self._reasons:
                cleaned = constants.value(name, {tensor: self._thresholds[tensor]})
                if cleaned is value or np.array_equal(cleaned, value):
                    continue
                is_comparable = is_float(value) and cleaned.shape == value.shape
                if is_comparable and np.isfinite(cleaned[cleaned != value]).all():
                    errors[tensor] = np.where(cleaned == value, 0, magnitudes(np.asarray(value - cleaned)))
                else:
                    self._mark_unbounded([tensor], name)
        return exact(value, errors)

    def _mark_unbounded(self, tensors: Sequence[str], layer: str) -> None:
        for tensor in tensors:
            self._reasons.setdefault(
                tensor, f"layerlag could not bound how much zeroing them would change {layer}"
            )

    def _check_output(self, name: str, output: Bounds) -> None:
        """Marks tensors as unsafe until the remaining errors of this output are within the limit."""
        if not output.errors:
            return
        if not is_float(output.value):
            self._mark_unbounded(list(output.errors), name)
            return
        usual = min(typical(output.value), float(np.median(output.low)))
        if np.count_nonzero(output.value) < _NEARLY_HALF * output.value.size:
            usual = 0.0
        scale = np.maximum(output.least, max(usual, negligible(output.value) / ESTIMATE_SLACK))
        changes = {tensor: np.where(error > 0, error / scale, 0) for tensor, error in output.errors.items()}
        worst = {tensor: float(change.max()) for tensor, change in changes.items()}
        # The tensors with the largest effect are marked first.
        for tensor in sorted(worst, key=worst.__getitem__, reverse=True):
            if np.max(sum(changes.values())) <= self._limit:
                break
            del changes[tensor]
            effect = f"move a value of {name} by {worst[tensor]:.2g} of {VALUE_SIZE}"
            self._reasons.setdefault(tensor, f"on another input, zeroing them could {effect}")


def _control_flow_bounds(node: onnx.NodeProto, operands: Mapping[str, Bounds], run: RunBody) -> list[Bounds]:
    """The bounds of an If, Loop or Scan's outputs. Their `value` fields need not be the real outputs."""
    given = [operands.get(name) for name in node.input]
    if node.op_type == "If":
        branches = (run(attribute(node, name), [], True) for name in ("then_branch", "else_branch"))
        return [either([a, fit_to(b, a.value)]) for a, b in zip(*branches, strict=True)]
    body = attribute(node, "body")
    if node.op_type == "Loop":
        limit, counters = given[0], [from_sample(np.array(0, np.int64)), from_sample(np.array(True))]
        trips = float(limit.value.item()) if limit and limit.origin == Origin.CONSTANT else _MOST_TRIPS
        states = [operands[name] for name in node.input[2:]]
        return _loop_bounds(lambda now: run(body, [*counters, *now], False)[1:], states, trips)
    if len(body.input) != len(given):
        raise CannotRun("it is the batched Scan of opset 8")
    count = len(given) - attribute(node, "num_scan_inputs")
    axes = attribute(node, "scan_input_axes") or [0] * (len(given) - count)
    rows = [_any_slice(operands[name], axis) for name, axis in zip(node.input[count:], axes, strict=True)]
    states = [operands[name] for name in node.input[:count]]
    results = _loop_bounds(lambda now: run(body, [*now, *rows], False), states, _MOST_TRIPS)
    stacked = attribute(node, "scan_output_axes") or [0] * (len(results) - count)
    return results[:count] + [
        x.across() if axis else x for x, axis in zip(results[count:], stacked, strict=True)
    ]


def _function_body(call: onnx.NodeProto, function: onnx.FunctionProto) -> onnx.GraphProto:
    """A function as a subgraph, with the call's attributes filled in and its omitted inputs removed."""
    passed = [name for name, given in zip(function.input, call.input, strict=False) if given]
    inputs, outputs = (
        [onnx.ValueInfoProto(name=name) for name in names] for names in (passed, function.output)
    )
    body = onnx.GraphProto(node=function.node, input=inputs, output=outputs)
    attributes = {entry.name: entry for entry in (*function.attribute_proto, *call.attribute)}
    for node in body.node:
        rename_values(node, {name: "" for name in function.input if name not in passed})
        for entry in [entry for entry in node.attribute if entry.ref_attr_name]:
            if (name := entry.name) and entry.ref_attr_name in attributes:
                entry.CopyFrom(attributes[entry.ref_attr_name])
                entry.name = name
            else:
                node.attribute.remove(entry)
    return body


def _any_slice(x: Bounds, axis: int) -> Bounds:
    row = x.across([axis]).map(lambda array: array.squeeze(axis))
    return replace(row, value=np.asarray(x.value.take(0, axis)), origin=Origin.SIGNAL)


def _loop_bounds(
    trip: Callable[[Sequence[Bounds]], list[Bounds]], states: Sequence[Bounds], trips: float
) -> list[Bounds]:
    """The bounds of a loop's states after up to `trips` trips, followed by those of its stacked outputs."""

    def advance(now: Sequence[Bounds]) -> list[Bounds]:
        return [either([old, fit_to(new, old.value)]) for old, new in zip(now, trip(now), strict=False)]

    history = [[replace(state, origin=Origin.SIGNAL) for state in states]]
    for _ in range(int(min(trips, _FOLLOWED_TRIPS))):
        history = [*history[-2:], advance(history[-1])]
    last = history[-1]
    if trips > _FOLLOWED_TRIPS:
        rest = min(trips, _MOST_TRIPS) - _FOLLOWED_TRIPS
        last = advance([_extrapolate(a, b, c, rest) for a, b, c in zip(*history, strict=True)])
    return [*last, *trip(last)[len(last) :]]


def _extrapolate(a: Bounds, b: Bounds, c: Bounds, trips: float) -> Bounds:
    """Extrapolates from the bounds of three successive trips to those after `trips` more.

    The growth is taken to be geometric if it is speeding up, and otherwise linear.
    """

    def extend(first: np.ndarray, second: np.ndarray, third: np.ndarray) -> np.ndarray:
        pace = third - second
        speeds_up = pace > second - first + _NOISE * third
        return np.where(speeds_up, third * (third / second) ** trips, third + pace * trips)

    errors = {
        tensor: extend(a.errors.get(tensor, ZERO), b.errors.get(tensor, ZERO), error)
        for tensor, error in c.errors.items()
    }
    low = np.where(c.low < b.low * (1 - _NOISE), 0, c.low)
    return replace(c, high=extend(a.high, b.high, c.high), low=low, errors=errors)
