"""The interface of an analysis, and its results: the stall counts of one run, and of a model on all inputs.

A stall is an instruction that takes an Intel CPU's slow path on a subnormal. A step is one operator, a sample
is one set of inputs, and an engine is the runtime that runs the model. `lanes` is the number of floats in a
vector. Times are projected for a target CPU, and `clean_seconds` is the time with no stalls.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from layerlag.diagnose.base.memory import is_tight
from layerlag.diagnose.engines.deployment import Deployment
from layerlag.diagnose.engines.protocol import OperatorRun
from layerlag.diagnose.engines.registry import DEFAULT_ENGINE
from layerlag.diagnose.execution.constants import Thresholds
from layerlag.diagnose.execution.opened_model import OpenedModel
from layerlag.diagnose.execution.optimised import as_optimised, wiring
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.execution.plan import Plan, has_large_activations, make_plan, without
from layerlag.diagnose.execution.steps import Result, Step
from layerlag.diagnose.execution.walk import Walk
from layerlag.diagnose.execution.work import Work
from layerlag.diagnose.formats.source import Source
from layerlag.diagnose.inputs import Sample, Samples
from layerlag.diagnose.model import operators
from layerlag.diagnose.model.graph import Graph
from layerlag.diagnose.model.values import Feeds, InputSpec
from layerlag.diagnose.report.base import Finding
from layerlag.diagnose.report.diagnosis import Basis, Cause
from layerlag.diagnose.report.targets import PROBLEM_SLOWDOWN, Target
from layerlag.diagnose.subnormals.cost_model import Effort, clean_seconds, meter_for
from layerlag.diagnose.subnormals.counting import Count, StallCounter
from layerlag.kernels import floatbits
from layerlag.kernels.census import Census, census
from layerlag.kernels.counting import holds_below
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.fpmode import Flags
from layerlag.probes.trap.counter import TrapCount

# A run keeps up to this many bytes of convolution and matrix product outputs, so later runs can skip those.
_KEPT_BYTES = 48 << 20


@dataclass(frozen=True)
class CountedStep:
    step: Step
    count: Count
    flags: Flags
    result: Result | None = field(default=None, kw_only=True)  # the outputs, if kept (see _KEPT_BYTES)


@dataclass(frozen=True)
class Reading(CountedStep):
    """A counted step, with its work and a summary of its outputs."""

    work: Work
    effort: Effort
    shape: tuple[int, ...]  # of the first output
    census: Census  # of all the outputs
    zero_channels: np.ndarray | None  # the channels of the first output that are zero throughout


@dataclass(frozen=True)
class CountedRun:
    """The result of running a model step by step on one input.

    `plan` holds the user's layers that ran, and `readings` has an entry for each of its steps. Stalls are
    counted on `engine_plan`: the plan after onnxruntime's fusions if they can change the count, else `plan`.
    """

    plan: Plan
    feeds: Feeds
    readings: Sequence[Reading]
    values: Mapping[str, InputSpec]  # the type and shape of each activation
    engine_plan: Plan
    counted: Sequence[CountedStep]  # the steps of `engine_plan`
    unattributed: int = 0  # the stalls of the whole model that no step accounts for
    operators: Sequence[OperatorRun] = ()  # one for each step if an engine recorded the run, or else none
    lane_factor: float = 1.0  # multiplies a count made at another vector width to give the target's count

    @cached_property
    def subnormal_ops(self) -> int:
        return sum(item.count.ops for item in self.counted) + self.unattributed

    @property
    def partial(self) -> bool:
        """Whether a layer with weights was left out."""
        return any(layer.has_weights for layer in self.plan.graph.skipped)

    @property
    def affected(self) -> list[CountedStep]:
        return [item for item in self.counted if item.count.ops]

    @property
    def results(self) -> dict[Step, Result]:
        """The results that were kept for steps of `engine_plan`, which a later `Walk` need not run again."""
        return {item.step: item.result for item in self.counted if item.result}

    @cached_property
    def layer_ops(self) -> Mapping[str, int]:
        """The count of each layer, and 0 for any other name."""
        totals: defaultdict[str, int] = defaultdict(int)
        for item in self.affected:
            totals[item.step.layer] += item.count.ops
        return totals

    def clean_seconds(self, target: Target) -> float:
        return clean_seconds([reading.effort for reading in self.readings], target)

    def slowdown(self, target: Target) -> float:
        return projected_slowdown(target, self.subnormal_ops * self.lane_factor, self.clean_seconds(target))

    def is_problem(self, target: Target) -> bool:
        return self.slowdown(target) >= PROBLEM_SLOWDOWN


class Analysis(ABC):
    """One way of counting an opened model's stalls and of finding their causes."""

    # False if the layers' counts come from simulating onnxruntime, but the model runs in another engine.
    layers_match_engine = True

    def __init__(self, opened: OpenedModel) -> None:
        self.opened = opened

    def with_source(self, source: Source) -> Self:
        """The same kind of analysis of another copy of the model, such as a cleaned one."""
        return type(self)(self.opened.with_source(source))

    def count(self, samples: Samples, lanes: int) -> "CountedModel":
        """Counts every sample layer by layer, and keeps the details of the one with the most stalls."""
        counts: list[int] = []
        for sample, run in zip(samples.samples, self.count_each(samples.samples, lanes), strict=True):
            if run.subnormal_ops > max(counts, default=-1):
                worst = sample, run
            counts.append(run.subnormal_ops)
        return CountedModel(self, samples, counts, *worst)

    def count_each(self, samples: Sequence[Sample], lanes: int) -> Iterator[CountedRun]:
        for index, sample in enumerate(samples):
            stage = f"Counting on input {index + 1} of {len(samples)}" if len(samples) > 1 else "Counting"
            try:
                yield self.count_by_layer(sample.feeds, lanes, stage)
            except LayerlagError as error:
                raise LayerlagError(f"{self.opened.source.name}, on {sample.source}: {error}") from None

    @abstractmethod
    def count_by_layer(self, feeds: Feeds, lanes: int, stage: str) -> CountedRun:
        """Counts one run. `stage` is the text that the progress display shows meanwhile."""

    def recount(self, run: CountedRun, engine: Deployment, feeds: Feeds, traps: int) -> TrapCount:
        """Counts the whole model's stalls again, in `engine`."""
        return engine.count(feeds, traps, traps)

    def can_check(self, case: "CountedModel") -> bool:
        """Whether any part of the model runs, so that the hardware has something to count."""
        return True

    @abstractmethod
    def check(self, case: "CountedModel", engine: Deployment, options: Options) -> "CheckedCount":
        """Compares the layers' counts with the hardware's count of whole runs. Raises CannotRun."""

    def recount_for_host(self, case: "CountedModel", index: int, options: Options) -> "CountedModel":
        """`case` with the layers counted on sample `index`, in a form comparable with this CPU's count."""
        is_shown = case.samples.samples[index] is case.sample
        return case if is_shown else case.with_sample(index, options.target.lanes)

    @abstractmethod
    def find_causes(self, checked: "CheckedCount") -> list[Cause]:
        """The causes of the stalls, with the largest share first."""

    def notes(self, case: "CountedModel") -> list[str]:
        """Sentences for the report about the limits of this analysis."""
        return []

    def graph_for(self, run: CountedRun, feeds: Feeds) -> Graph:
        """The graph that an engine which reads ONNX should load for `feeds`."""
        return self.opened.plan(feeds).graph

    @abstractmethod
    def on_graph(self, case: "CountedModel", lanes: int) -> "CountedModel":
        """`case` counted on an ONNX graph, so layers can run alone. Raises LayerlagError without a graph."""

    def graph_for_advice(
        self, case: "CountedModel", options: Options
    ) -> tuple["CountedModel | None", list[str]]:
        """`case` on an ONNX graph, so that changes can be tried and timed, or None with notes on why not."""
        return case, []


@dataclass(frozen=True)
class CountedModel:
    """A model's stall count on each sample, and the layer-by-layer run of one, normally the worst."""

    analysis: Analysis
    samples: Samples
    counts: list[int]  # `subnormal_ops` of each sample
    sample: Sample  # the input of `run`
    run: CountedRun

    @property
    def opened(self) -> OpenedModel:
        return self.analysis.opened

    def deployed(
        self, engine: str | None = None, thresholds: Mapping[str, float] | None = None, timed: bool = False
    ) -> Deployment:
        """The model in `engine`, by default its own, with tensors' values below `thresholds` zeroed."""
        return Deployment(
            engine or self.opened.engine,
            self.opened.source,
            lambda feeds: self.analysis.graph_for(self.run, feeds),
            thresholds,
            timed,
            low_memory=has_large_activations(self.run.plan.steps, self.run.values),
        )

    def with_sample(self, index: int, lanes: int) -> "CountedModel":
        """A copy whose `run` is of sample `index`."""
        sample = self.samples.samples[index]
        return replace(self, sample=sample, run=next(self.analysis.count_each([sample], lanes)))

    def on_graph(self, lanes: int) -> "CountedModel":
        return self.analysis.on_graph(self, lanes)

    def notes(self) -> list[str]:
        """What was assumed about the model and its inputs, and what the analysis could not see."""
        return [*self.opened.model.notes, *self.samples.notes, *self.analysis.notes(self)]


@dataclass(frozen=True)
class CheckedCount:
    """A counted model after the hardware check, which may have corrected its counts."""

    case: CountedModel
    lanes: int  # the vector width that the counts are for
    hardware_ops: int | None = None  # set if the total was counted by the hardware
    layers_disagree: bool = False  # the layers' counts were too inaccurate to be used in finding causes
    notes: list[str] = field(default_factory=list)
    doubt: str | None = None  # a clause that says why a low count does not show that the model is fine
    flush_change: float | None = None  # with --flushed, how far flush-to-zero moved the outputs
    untrapped_ops: int = 0  # the stalls that were estimated, because the hardware count can't see them

    @property
    def flushes(self) -> bool:
        """Whether the engine ran with flush-to-zero turned on, and the hardware counted no stall."""
        return self.flush_change is not None and not self.hardware_ops

    @property
    def basis(self) -> Basis:
        if self.doubt or (self.hardware_ops is None and not self.case.opened.simulated):
            return "estimated"
        return "simulated" if self.hardware_ops is None else "hardware"

    def causes(self) -> list[Cause]:
        return self.case.analysis.find_causes(self)

    def revise_fixes(self, findings: Sequence[Finding]) -> list[Finding]:
        """Lets a subclass replace each suggested fix that would not remove the stalls."""
        return list(findings)


def projected_slowdown(target: Target, subnormal_ops: float, clean_seconds: float) -> float:
    return 1 + target.penalty_seconds(subnormal_ops) / clean_seconds if clean_seconds else 1.0


def simulate_run(
    plan: Plan,
    feeds: Feeds,
    lanes: int,
    stage: str = "Counting",
    thresholds: Thresholds | None = None,
    engine: str = DEFAULT_ENGINE,
) -> CountedRun:
    """Runs each step in onnxruntime, and computes how often its kernel stalls at `lanes` vector lanes.

    `engine` affects only the projected time.
    """
    counter, meter = StallCounter(plan, lanes), meter_for(engine, plan, lanes)
    readings = []
    values = {name: InputSpec(name, value.dtype, value.shape) for name, value in feeds.items()}
    failures: dict[Step, str] = {}
    exposed: set[Step] = set()
    # Outputs are kept only if a later run would compute the same ones.
    room = 0 if thresholds or plan.graph.random_nodes or is_tight() else _KEPT_BYTES
    for call, _ in Walk(plan, feeds, stage, thresholds, on_skip=failures.__setitem__):
        arrays = {name: value for name, value in call.outputs.items() if isinstance(value, np.ndarray)}
        values.update({name: InputSpec(name, value.dtype, value.shape) for name, value in arrays.items()})
        # Arithmetic widens float16 to float32, where a float16 subnormal is a normal number.
        counts = sum((census(value) for value in arrays.values()), Census())
        if any(value.dtype == np.float16 for value in arrays.values()):
            counts = replace(counts, subnormal=0)
        if call.flags or any(holds_below(array, floatbits.TINY) for array in call.arrays):
            exposed.add(call.step)
        count, (work, effort) = counter.count(call), meter.read(call)
        shape, zero_channels = getattr(call.output, "shape", ()), _zero_channels(call.output, counts)
        size = sum(value.nbytes for value in arrays.values())
        is_kept = call.step.op_type in operators.PRODUCTS and size < min(room, _KEPT_BYTES // 8)
        room -= size * is_kept
        kept = Result(dict(call.outputs), call.flags) if is_kept else None
        readings.append(
            Reading(call.step, count, call.flags, work, effort, shape, counts, zero_channels, result=kept)
        )
        del call, arrays, _  # frees the step's values before the next step allocates its outputs
    plan = without(plan, failures) if failures else plan
    result = CountedRun(plan, feeds, readings, values, plan, readings)
    exposed.update(item.step for item in result.affected)
    return _with_fused_steps(result, exposed, lanes, stage, thresholds) if exposed and plan.folds else result


def _with_fused_steps(
    layers: CountedRun, exposed: set[Step], lanes: int, stage: str, thresholds: Thresholds | None
) -> CountedRun:
    """Recounts on onnxruntime's optimised graph, if that replaces any of the `exposed` steps.

    The exposed steps are those that meet tiny values. Steps that the optimiser leaves keep their counts.
    """
    plan = make_plan(as_optimised(layers.plan.graph, layers.plan.constants), executor=layers.plan.executor)
    known = {wiring(reading.step.proto): reading for reading in layers.readings}
    same = {step: known[key] for step in plan.steps if (key := wiring(step.proto)) in known}
    if exposed <= {reading.step for reading in same.values()}:
        return layers
    counted = {step: CountedStep(step, x.count, x.flags, result=x.result) for step, x in same.items()}
    results = {step: item.result for step, item in counted.items() if item.result}
    counter, new = StallCounter(plan, lanes), [step for step in plan.steps if step not in same]
    try:
        for call, _ in Walk(plan.leading_to(new), layers.feeds, stage, thresholds, known=results):
            if call.step not in same:
                counted[call.step] = CountedStep(call.step, counter.count(call), call.flags)
    except LayerlagError:  # a fused step can't run by itself
        return layers
    return replace(layers, engine_plan=plan, counted=[counted[step] for step in plan.steps])


def _zero_channels(output: object, counts: Census) -> np.ndarray | None:
    if not isinstance(output, np.ndarray) or output.ndim < 3 or not floatbits.is_float(output.dtype):
        return None
    if not output.size or counts.zero * output.shape[1] < output.size:
        return np.zeros(0, np.int64)
    return np.flatnonzero(~floatbits.magnitude_bits(output).any(axis=(0, *range(2, output.ndim))))
