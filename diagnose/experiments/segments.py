"""Runs a model in segments of a few layers, so that only those layers' weights are in memory at a time.

This gives a large model's outputs, for comparing it with a changed copy. A plan is a graph as a list of
steps, each one operator. A sample is one set of inputs. Values wait on disk between segments.
"""

import re
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import numpy as np

from layerlag.diagnose.base.memory import trim_heap
from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.engines.protocol import CannotRun, Instance
from layerlag.diagnose.engines.runner import CpuRunner
from layerlag.diagnose.execution.opened_model import OpenedModel
from layerlag.diagnose.execution.plan import Plan, infer_values, without
from layerlag.diagnose.execution.steps import Step, Value, load_graph
from layerlag.diagnose.execution.tiles import working_bytes
from layerlag.diagnose.execution.walk import Walk
from layerlag.diagnose.experiments.agreement import DiskStore
from layerlag.diagnose.experiments.check_inputs import CheckInput
from layerlag.diagnose.experiments.loaded_model import DeployedModel, LoadedModel, Outputs
from layerlag.diagnose.model.graph import Graph, Producers, values_read
from layerlag.diagnose.model.values import Feeds, InputSpec, shapes_of
from layerlag.kernels.errors import LayerlagError

SEGMENT_BYTES = 12 << 20
_STAGE = "Running the model"
_PLAIN = re.compile(r"tensor\((bool|string|float|float16|double|u?int(8|16|32|64))\)")


def loaded(opened: OpenedModel) -> LoadedModel:
    """The model in its engine. Where that is onnxruntime, it runs in segments to bound the memory."""
    return _SegmentedModel(opened) if opened.simulated else DeployedModel(opened.deployed())


class _SegmentedModel(LoadedModel):
    """Gives outputs, but no times. Each segment runs on all inputs of one shape before the next is loaded."""

    def __init__(self, opened: OpenedModel, rounding_seed: int = 0) -> None:
        self._opened, self._seed = opened, rounding_seed

    def with_other_rounding(self, seed: int) -> LoadedModel:
        return _SegmentedModel(self._opened, seed)

    def run_all(self, inputs: Sequence[CheckInput]) -> Iterator[Outputs | None]:
        for _, alike in groupby((each.feeds for each in inputs), shapes_of):
            yield from self._run_alike([*alike])

    def _run_alike(self, samples: Sequence[Feeds]) -> Iterable[Outputs | None]:
        """Runs the whole graph, unless an If node holds too many weights or loading fails.

        In those cases it runs only the branches that each input takes, without the steps that can't run.
        """
        whole = self._opened.lowered(samples[0])
        branches = step_bytes(whole.graph, (step for step in whole.steps if step.op_type == "If"))
        if max(branches.values(), default=0) <= SEGMENT_BYTES:
            with suppress(CannotRun):
                return self._run_plan(whole, samples)
        try:
            if branches:
                return [self._run_its_branches(feeds) for feeds in samples]
            return self._run_plan(_runnable_part(whole, samples[0]), samples)
        except CannotRun as error:
            raise LayerlagError(
                f"{self._opened.source.name}: onnxruntime can't load the whole model ({error}), "
                "so outputs can't be compared."
            ) from None

    def _run_its_branches(self, feeds: Feeds) -> Outputs | None:
        try:
            plan = self._opened.plan(feeds)
            with suppress(CannotRun):
                return next(self._run_plan(plan, [feeds]))
            plan = _runnable_part(plan, feeds)
        except LayerlagError:  # a layer refused this input
            return None
        return next(self._run_plan(plan, [feeds]))

    def _run_plan(self, plan: Plan, samples: Sequence[Feeds]) -> Iterator[Outputs | None]:
        graph = plan.graph.with_other_rounding(self._seed) if self._seed else plan.graph
        return run_in_segments(replace(plan, graph=graph), samples)


def _runnable_part(plan: Plan, feeds: Feeds) -> Plan:
    failures: dict[Step, str] = {}
    deque(Walk(plan, feeds, _STAGE, on_skip=failures.__setitem__), maxlen=0)
    return without(plan, failures) if failures else plan


@dataclass(frozen=True)
class _Segment:
    graph: Graph  # its inputs have the shapes that the whole model gives them
    passes: Sequence[str]  # the outputs that it passes on to later segments
    frees: Sequence[str]  # the inputs that nothing later needs


def step_bytes(graph: Graph, steps: Iterable[Step]) -> dict[Step, int]:
    """The bytes of the stored weights that each step depends on."""
    producers, constants = Producers(graph.nodes), graph.constants
    sizes = {}
    for step in steps:
        nodes = producers.needed_for(step.writes, given=step.activations)
        read = {name for node in nodes for name in values_read(node.proto)}
        sizes[step] = sum(working_bytes(constants[name]) for name in read if name in constants)
    return sizes


def run_in_segments(plan: Plan, samples: Sequence[Feeds]) -> Iterator[Outputs | None]:
    """The outputs on each sample, or None where that run fails. Raises CannotRun if a segment won't load."""
    stores = {index: DiskStore() for index in range(len(samples))}
    for index, feeds in enumerate(samples):
        for name, value in feeds.items():
            stores[index].put(name, value)
    model, start, length = _GroupedModel(plan), 0, 1
    while stores and start < len(model.groups):
        announce(_STAGE, start, len(model.groups))
        with _Runner(model.segment(start, start + length)) as runner:
            if runner.can_pass_on(next(iter(stores.values()))):
                stores = {index: store for index, store in stores.items() if runner.advance(store)}
                start, length = start + length, 1
            else:  # the model can't be cut here, so try a longer segment
                length *= 2
    return (
        [*map(stores[at].get, plan.graph.outputs)] if at in stores else None for at in range(len(samples))
    )


class _GroupedModel:
    """The steps that lead to an output, in groups. A segment is one group, or several in a row."""

    def __init__(self, plan: Plan) -> None:
        graph = self._graph = plan.graph
        self._producers = Producers(graph.nodes)
        self._activations = {spec.name for spec in graph.inputs}.union(plan.producers)
        self._specs = infer_values(graph, plan.constants, graph.inputs)
        self.groups = _groups(
            plan.leading_to(plan.producers[n] for n in graph.outputs if n in plan.producers)
        )
        self._last_read = {
            name: at for at, group in enumerate(self.groups) for step in group for name in step.activations
        }

    def segment(self, start: int, stop: int) -> _Segment:
        graph, steps = self._graph, [step for group in self.groups[start:stop] for step in group]
        writes = dict.fromkeys(name for step in steps for name in step.writes)
        reads = dict.fromkeys(name for step in steps for name in step.activations if name not in writes)
        passes = [name for name in writes if self._last_read.get(name, 0) >= stop]
        # The first segment also makes the outputs that are constants.
        results = [n for n in graph.outputs if n in writes or (n not in self._activations and not start)]
        outputs = list(dict.fromkeys([*passes, *results]))
        nodes = self._producers.needed_for(outputs, reads)
        used = [*outputs, *(name for node in nodes for name in values_read(node.proto))]
        part = replace(
            graph,
            nodes=nodes,
            constants={name: graph.constants[name] for name in used if name in graph.constants},
            inputs=[self._specs.get(name, InputSpec(name, np.dtype(object), None)) for name in reads],
            outputs=outputs,
        )
        return _Segment(
            part, passes, [n for n in reads if self._last_read[n] < stop and n not in graph.outputs]
        )


def _groups(plan: Plan) -> list[list[Step]]:
    """Groups the steps. A group ends only before a step with weights, so that fused steps stay together."""
    groups: list[list[Step]] = [[]]
    total = 0
    for step, size in step_bytes(plan.graph, plan.steps).items():
        if size and total and total + size > SEGMENT_BYTES:
            groups.append([])
            total = 0
        groups[-1].append(step)
        total += size
    return groups


class _Runner(AbstractContextManager["_Runner"]):
    def __init__(self, segment: _Segment) -> None:
        self._segment, self._scratch = segment, tempfile.TemporaryDirectory()
        self._inputs: Sequence[InputSpec] | None = None
        self._instance: Instance | None = None
        self._output_types: dict[str, str] = {}

    def __exit__(self, *_: object) -> None:
        self._instance = None
        self._scratch.cleanup()

    def can_pass_on(self, store: DiskStore) -> bool:
        """Whether every value passed to later segments is a plain array. A bfloat16 or a sequence is not."""
        if not self._segment.passes:
            return True
        self._open(store)
        return all(_PLAIN.fullmatch(self._output_types[name]) for name in self._segment.passes)

    def advance(self, store: DiskStore) -> bool:
        """Runs the segment on the values in `store`, and stores its outputs. False if the run fails."""
        if not self._segment.graph.outputs:
            return True
        feeds = self._open(store)
        assert self._instance
        runner = CpuRunner.of(self._instance, feeds)
        try:
            runner.run()
        except CannotRun:
            return False
        for name, value in zip(self._segment.graph.outputs, runner.outputs(), strict=True):
            store.put(name, value)
        for name in self._segment.frees:
            store.drop(name)
        return True

    def _open(self, store: DiskStore) -> dict[str, Value]:
        """Loads the segment for the types and shapes of its inputs in `store`, and returns those inputs."""
        trim_heap()
        graph = self._segment.graph
        values = {spec.name: store.get(spec.name) for spec in graph.inputs}
        inputs = [_input_spec(spec, values[spec.name]) for spec in graph.inputs]
        if inputs != self._inputs:
            self._inputs, self._instance = inputs, None  # the old session maps a file that is rewritten next
            folder = Path(self._scratch.name)
            self._instance, self._output_types = load_graph(replace(graph, inputs=inputs), folder)
        return values


def _input_spec(spec: InputSpec, value: np.ndarray) -> InputSpec:
    """Describes `value` as an input. A dimension is fixed only if `spec` fixes it to the same length.

    Fixing others could make shape inference fail in an If branch that isn't taken.
    """
    if spec.shape is None or len(spec.shape) != value.ndim:
        return InputSpec(spec.name, value.dtype, None)
    lengths = zip(spec.shape, value.shape, strict=True)
    return InputSpec(spec.name, value.dtype, tuple(a if a == b else None for a, b in lengths))
