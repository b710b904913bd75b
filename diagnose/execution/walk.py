"""Runs a plan one step (operator) at a time, together with any number of variations on that base run.

A variation changes which tiny values of the weights or inputs are set to zero. It is recomputed only where
it differs from the base run in a value near zero. Such values vanish into ordinary sums within a layer or
two, so hundreds of variations cost little more than one run. A call is one run of a step, with its inputs and
outputs. This file also runs the layers inside If, Loop and Scan nodes, and inlines the branch an If takes.
"""

from collections import ChainMap, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter

import numpy as np
import onnx
from onnx import helper, numpy_helper

from layerlag.diagnose.base.memory import trim_heap
from layerlag.diagnose.base.progress import tracked
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.execution.constants import Thresholds
from layerlag.diagnose.execution.plan import Plan, make_plan
from layerlag.diagnose.execution.steps import Call, Executor, NodeFailed, Result, Step, Value
from layerlag.diagnose.execution.tiles import tiled
from layerlag.diagnose.model.graph import (
    Constant,
    Graph,
    Node,
    Producers,
    attribute,
    rename_values,
    standard_op,
    values_read,
)
from layerlag.diagnose.model.values import Feeds, SizeMismatch
from layerlag.kernels import floatbits
from layerlag.kernels.census import census
from layerlag.kernels.counting import holds_below
from layerlag.kernels.errors import LayerlagError

# Magnitudes below this count as near zero. A product of five of them underflows in float32.
SMALL = 1e-8
# At most this many variations are followed through one value. In a residual network, each block's variations
# can reach every later block, so without a limit the work would grow with the square of the depth.
MOST_VARIATIONS_PER_VALUE = 8

# The stalls (slow instructions on subnormals) of these operators can be counted from their inputs alone.
_SIMULATED_PRODUCTS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})
# Exporters write a larger trip count than this for a loop that ends only by its condition.
_PLAUSIBLE_TRIPS = 1 << 24


@dataclass(frozen=True, eq=False)
class Variation:
    """How a run differs from the base run. A threshold of 0 leaves a tensor as it is stored."""

    name: str
    thresholds: Thresholds = field(default_factory=dict)
    feeds: Feeds = field(default_factory=dict)


@dataclass(frozen=True)
class Variant:
    """The call of one step under one variation. `path` lists the layers that carried the difference to it."""

    variation: Variation
    call: Call
    path: tuple[str, ...]


@dataclass(frozen=True)
class _Difference:
    value: Value
    path: tuple[str, ...]
    extent: int  # how many elements differ


class Walk:
    """Iterating gives each step's call and its variants. Activations are freed after their last use.

    `known` has the base run's results for some steps, from an earlier walk. Those steps are not run again.

    Set `for_counting` if the caller needs only the inputs of convolutions and matrix products. If such a
    step's base outputs are all far from zero, its variants are then not computed, since they would have no
    small differences to pass on. They get the base run's outputs and flags.
    """

    def __init__(
        self,
        plan: Plan,
        feeds: Feeds,
        stage: str,
        thresholds: Thresholds | None = None,
        variations: Sequence[Variation] = (),
        on_skip: Callable[[Step, str], None] | None = None,
        most_per_value: int = MOST_VARIATIONS_PER_VALUE,
        for_counting: bool = False,
        known: Mapping[Step, Result] | None = None,
    ) -> None:
        self._plan, self._stage, self._on_skip = plan, stage, on_skip
        self._most_per_value, self._for_counting = most_per_value, for_counting
        self._thresholds, self._known = dict(thresholds or {}), known or {}
        self._live: dict[str, Value] = dict(feeds)
        self._differences: defaultdict[str, dict[Variation, _Difference]] = defaultdict(dict)
        self._by_tensor: defaultdict[str, list[Variation]] = defaultdict(list)
        self._dropped: set[Variation] = set()
        self._blocked_by: dict[str, str] = {}
        for variation in variations:
            for tensor in variation.thresholds:
                self._by_tensor[tensor].append(variation)
            for name, value in variation.feeds.items():
                self._differences[name][variation] = _Difference(value, (), value.size)

    def drop(self, variation: Variation) -> None:
        self._dropped.add(variation)

    def __iter__(self) -> Iterator[tuple[Call, Iterator[Variant]]]:
        last_use = {name: step for step in self._plan.steps for name in step.activations}
        for step in tracked(self._plan.steps, self._stage):
            trim_heap()
            if call := self._base_call(step):
                self._live.update({name: value for name, value in call.outputs.items() if name in last_use})
                variants = self._variants(call, [name for name in step.writes if name in last_use])
                yield call, variants
                for _ in variants:  # later steps need the variants, even if the caller did not read them
                    pass
                del call, variants  # frees the step's inputs before the next step runs
            for name in step.activations:
                if last_use[name] is step:
                    self._live.pop(name, None)
                    self._differences.pop(name, None)

    def _base_call(self, step: Step) -> Call | None:
        blocker = next((self._blocked_by[name] for name in step.reads if name in self._blocked_by), None)
        try:
            if blocker is None:
                return self._call(step, self._live, self._thresholds, self._known.get(step))
            reason = f"depends on {blocker}"
        except CannotRun as error:
            reason = f"onnxruntime can't run {step.node.op}: {error}"
        if self._on_skip is None:
            raise LayerlagError(f"Layer {step.layer} did not run: {reason}.")
        self._blocked_by.update(dict.fromkeys(step.writes, blocker or step.layer))
        self._on_skip(step, reason)
        return None

    def _variants(self, base: Call, needed: Sequence[str]) -> Iterator[Variant]:
        step = base.step
        arriving = [variation for name in step.activations for variation in self._differences.get(name, ())]
        starting = [
            variation for name in self._plan.tensors(step) for variation in self._by_tensor.get(name, ())
        ]
        same_as = (
            base if self._for_counting and (starting or arriving) and _has_only_large_outputs(base) else None
        )
        for variation in dict.fromkeys(starting + arriving):
            if variation in self._dropped:
                continue
            changed = {
                name: self._differences[name][variation]
                for name in step.activations
                if variation in self._differences.get(name, ())
            }
            activations = ChainMap({name: change.value for name, change in changed.items()}, self._live)
            thresholds = ChainMap(dict(variation.thresholds), self._thresholds)
            try:
                call = self._call(step, activations, thresholds, same_as)
            except LayerlagError:  # the layer refuses a value that became zero, as Resize does for a scale
                continue
            path = (*min((change.path for change in changed.values()), key=len, default=()), step.layer)
            yield Variant(variation, call, path)
            for name in needed if variation not in self._dropped and not same_as else ():
                if extent := _small_differences(call.outputs[name], base.outputs[name]):
                    self._keep(name, variation, _Difference(call.outputs[name], path, extent))

    def _keep(self, name: str, variation: Variation, difference: _Difference) -> None:
        kept = self._differences[name]
        kept[variation] = difference
        if len(kept) > self._most_per_value:
            del kept[min(kept, key=lambda key: (kept[key].extent, -len(kept[key].path)))]

    def _call(
        self,
        step: Step,
        activations: Mapping[str, Value],
        thresholds: Thresholds,
        same_as: Call | Result | None,
    ) -> Call:
        values = {name: activations[name] for name in step.activations}
        try:
            values.update({name: self._plan.constants.value(name, thresholds) for name in step.constants})
            if same_as:
                return Call(step, values, same_as.outputs, same_as.flags, self._plan.executor)
            return self._plan.executor.call(step, values)
        except NodeFailed as error:
            shapes = ", ".join(str(list(getattr(values[name], "shape", ()))) for name in step.activations)
            raise SizeMismatch(
                f"Layer {step.layer} ({step.node.op}) failed on values of shape {shapes}: {error}. "
                "Check that --input or --shape is what the model expects.",
                *_size_hints(step, values),
            ) from None


def _size_hints(step: Step, values: Mapping[str, Value]) -> tuple[float, bool]:
    """Returns two hints about a step that failed.

    The first is the size of its input divided by the size that it needs, or 1 if that is unknown. The second
    is whether a larger or smaller input to the model could help.
    """
    names = step.proto.input[:2]
    first, second = (values.get(name) for name in [*names, "", ""][:2])
    if not (isinstance(first, np.ndarray) and isinstance(second, np.ndarray) and first.ndim and second.ndim):
        return 1.0, True
    if step.op_type == "Conv" and first.ndim > 1 and second.ndim > 1:
        return 1.0, first.shape[1] == second.shape[1] * step.attribute("group", 1)
    if step.op_type == "Reshape":
        return first.size / int(second.prod()) if (second > 0).all() else 1.0, True
    if names[1] in step.constants and second.size:
        if step.op_type in ("Gemm", "MatMul"):
            inner = second.shape[-1 if step.attribute("transB", 0) or second.ndim < 2 else -2]
            return first.shape[-1] / inner, True
        if step.op_type in ("Add", "Mul", "Sub", "Div"):  # such as a table of position embeddings
            pairs = zip(first.shape[::-1], second.shape[::-1], strict=False)
            ratios = (got / needed for got, needed in pairs if got != needed and min(got, needed) > 1)
            return next(ratios, 1.0), True
    return 1.0, True


def calls(plan: Plan, feeds: Feeds, stage: str, known: Mapping[Step, Result] | None = None) -> Iterator[Call]:
    """Yields each step's call in one run with no variations."""
    return map(itemgetter(0), Walk(plan, feeds, stage, known=known))


def _has_only_large_outputs(call: Call) -> bool:
    """Whether the call is a float32 convolution or matrix product, with no output below SMALL."""
    if call.step.op_type not in _SIMULATED_PRODUCTS or getattr(call.output, "dtype", None) != np.float32:
        return False
    counts = census(call.output, SMALL)
    return not (counts.zero or counts.subnormal or counts.tiny)


def _small_differences(a: Value, b: Value) -> int:
    """How many elements differ where either is below SMALL. Rounding noise in larger values is ignored."""
    if not (holds_below(a, SMALL) or holds_below(b, SMALL)) or a.shape != b.shape:
        return 0
    small = floatbits.nonzero_below(a, SMALL) | floatbits.nonzero_below(b, SMALL)
    return int(np.count_nonzero(small & (floatbits.raw_bits(a) != floatbits.raw_bits(b))))


def inner_calls(call: Call, most_nodes: int) -> Iterator[tuple[Call, int]]:
    """Yields each call inside an If, Loop or Scan, with the number of iterations that it represents.

    About `most_nodes` calls are run, and at least one iteration. If the number of iterations is known, the
    last one that is run represents all the remaining ones.
    """
    body = _body(call)
    constants = call.step.constants | {tensor.name for tensor in body.initializer}
    steps = [
        Step(Node(call.step.layer, node.op_type, node), constants.intersection(values_read(node)))
        for node in body.node
    ]
    scope = {**call.values, **{tensor.name: numpy_helper.to_array(tensor) for tensor in body.initializer}}
    trips, results = _trips(call), None
    followed = min(trips, max(most_nodes // max(len(steps), 1), 1))
    for trip in range(followed):
        if (arguments := _body_inputs(call, trip, results)) is None:
            return
        scope.update(zip((value.name for value in body.input), arguments, strict=False))
        repeats = trips - trip if trip == followed - 1 and trips < _PLAUSIBLE_TRIPS else 1
        try:
            for step in steps:
                inner = call.executor.call(step, {name: scope[name] for name in step.reads})
                scope.update(inner.outputs)
                yield inner, repeats
        except (CannotRun, NodeFailed):
            return
        results = [scope[value.name] for value in body.output]


def _body(call: Call) -> onnx.GraphProto:
    if call.step.op_type == "If":
        return call.step.attribute("then_branch" if call.operand(0).any() else "else_branch")
    return call.step.attribute("body")


def _trips(call: Call) -> int:
    step = call.step
    if step.op_type == "If":
        return 1
    if step.op_type == "Scan":
        return call.operand(len(step.proto.input) - 1).shape[(step.attribute("scan_input_axes") or [0])[-1]]
    if stacked := [name for name in step.proto.output[len(step.proto.input) - 2 :] if name]:
        return len(call.outputs[stacked[0]])
    return _PLAUSIBLE_TRIPS if call.operand(0) is None else int(call.operand(0).item())


def _body_inputs(call: Call, trip: int, previous: list[Value] | None) -> list[Value] | None:
    """The body's inputs for this iteration, or None if the loop has ended."""
    step = call.step
    operands = [call.operand(index) for index in range(len(step.proto.input))]
    if step.op_type == "Loop":
        condition, *carried = previous[: len(operands) - 1] if previous else operands[1:]
        condition = np.array(True) if condition is None else condition
        continues = operands[1] is None or condition.all()
        return [np.array(trip, np.int64), condition, *carried] if continues else None
    if step.op_type == "If":
        return []
    states = len(operands) - step.attribute("num_scan_inputs")
    axes, backwards = (
        step.attribute(f"scan_input_{key}") or [0] * len(operands) for key in ("axes", "directions")
    )
    rows = zip(operands[states:], axes, backwards, strict=False)
    slices = [np.asarray(np.take(x, -1 - trip if reverse else trip, axis)) for x, axis, reverse in rows]
    return [*(previous or operands)[:states], *slices]


def inline_branches(graph: Graph, feeds: Feeds, executor: Executor) -> Graph:
    """The graph with each If replaced by the branch that `feeds` take, where that can be computed."""
    if not any(standard_op(node.proto) == "If" for node in graph.nodes):
        return graph
    done: list[Node] = []
    waiting = deque(graph.nodes)
    constants = dict(graph.constants)
    while waiting:
        node = waiting.popleft()
        taken = None
        if standard_op(node.proto) == "If":
            so_far = replace(graph, nodes=done, constants=constants)
            taken = _condition(so_far, node.proto.input[0], feeds, executor)
        if taken is None:
            done.append(node)
            continue
        body = attribute(node.proto, "then_branch" if taken else "else_branch")
        waiting.extendleft(reversed(_splice(node, body, constants)))
    return replace(graph, nodes=done, constants=constants)


def _condition(graph: Graph, name: str, feeds: Feeds, executor: Executor) -> bool | None:
    """The value of an If's condition, or None if it depends on a layer that can't run."""
    graph = replace(graph, nodes=Producers(graph.nodes).needed_for([name]), outputs=[name])
    plan = make_plan(tiled(graph), folds=False, executor=executor)
    values = dict(feeds)
    if name in plan.producers:
        for call, _ in Walk(plan, feeds, "", on_skip=lambda *_: None):
            values = dict(call.outputs)
    try:
        value = plan.constants.value(name) if name in plan.constants else values.get(name)
    except (CannotRun, NodeFailed):
        return None
    return None if value is None else bool(value.any())


def _splice(owner: Node, body: onnx.GraphProto, constants: dict[str, Constant]) -> list[Node]:
    """The branch's nodes. Its values get new names, since two branches may use the same ones."""
    local = [name for node in body.node for name in node.output if name]
    local += [tensor.name for tensor in body.initializer]
    names = {name: f"{owner.layer}/{name}" for name in local}
    for tensor in body.initializer:
        constants[names[tensor.name]] = Constant(partial(numpy_helper.to_array, tensor))
    nodes = []
    for index, original in enumerate(body.node):
        proto = onnx.NodeProto()
        proto.CopyFrom(original)
        rename_values(proto, names)
        nodes.append(Node(proto.name or f"{owner.layer}/{proto.op_type}_{index}", proto.op_type, proto))
    for inner, outer in zip(body.output, owner.proto.output, strict=False):
        copy = helper.make_node("Identity", [names.get(inner.name, inner.name)], [outer])
        nodes.append(replace(owner, proto=copy))
    return nodes
