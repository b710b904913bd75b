"""Loads, checks and times changes to a model in onnxruntime, within limits on time and memory.

Where a model is too large to load twice, a few layers are cut out as an excerpt and timed by themselves. A
step is one operator of the graph.
"""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from layerlag.diagnose.advice.observations import experiment_of, worthwhile_saving
from layerlag.diagnose.advice.profiled_model import ProfiledModel
from layerlag.diagnose.engines.protocol import RunSettings
from layerlag.diagnose.engines.registry import DEFAULT_ENGINE
from layerlag.diagnose.execution.plan import has_large_activations
from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.experiments.agreement import require_agreement
from layerlag.diagnose.experiments.loaded_model import LoadedModel, ModelFiles, OnnxModel
from layerlag.diagnose.experiments.timing import Budget, Flushing, Speedup, compare_for_advice
from layerlag.diagnose.model.graph import Graph, Producers
from layerlag.diagnose.model.values import Feeds, InputSpec
from layerlag.diagnose.optimizing.interface import bare_interface
from layerlag.diagnose.report.explanation import LEAST_SPEEDUP, Experiment
from layerlag.probes.timing import cpu_clock

# The machine is busy if the trials took this many times longer by the wall clock than in CPU time.
_BUSY = 1.25
# Loading a model, checking it and timing six rounds costs about this many runs.
_RUNS_IN_A_TRIAL = 20
# A timing that is still inconclusive after this many runs and this many seconds is abandoned.
_MOST_RUNS, _MOST_SECONDS = 60, 0.5
# A gain below this may be due to where the buffers happen to lie in memory, so both models are loaded and
# timed a second time.
_CERTAIN_GAIN = 1.2
# An excerpt reaches at most this many steps before and after the chosen ones.
_REACH = 4


@dataclass(frozen=True)
class _Limits:
    # All trials get the time of this many inferences, and at least `least_seconds`. That is CPU time, so
    # that a busy machine doesn't change what is tried.
    inferences: int
    least_seconds: float
    weight_bytes: int  # the most that a model or excerpt may have
    effort: int  # multiplies the time of each timing


_QUICK, _THOROUGH = _Limits(40, 1.0, 48 << 20, 1), _Limits(2000, 60.0, 1 << 30, 10)


class AdviceTrials:
    """Loads and times changed models within one budget. `folder` is a temporary folder for their files."""

    def __init__(self, model: ProfiledModel, folder: Path, thorough: bool) -> None:
        self.model, self.thorough, self.feeds = model, thorough, model.run.feeds
        self.files = ModelFiles(DEFAULT_ENGINE, folder)
        self._limits = limits = _THOROUGH if thorough else _QUICK
        self._deadline = time.process_time() + max(limits.least_seconds, limits.inferences * model.seconds)
        self._wall_start, self._cpu_start = time.perf_counter(), cpu_clock()()

    def fits(self, steps: Collection[Step]) -> bool:
        """Whether there is room for more copies of these steps' weights and activations."""
        if not self.thorough and has_large_activations(steps, self.model.run.values):
            return False
        names = {name for step in steps for name in step.constants}
        return sum(map(self.model.size_in_bytes, names)) <= self._limits.weight_bytes

    @cached_property
    def whole_model_fits(self) -> bool:
        return self.fits(self.model.plan.steps)

    def has_time(self, seconds_a_run: float) -> bool:
        return time.process_time() + _RUNS_IN_A_TRIAL * seconds_a_run < self._deadline

    def can_try_whole_model(self) -> bool:
        return self.whole_model_fits and self.has_time(self.model.seconds)

    def was_busy(self) -> bool:
        """Whether this thread has spent much of its time waiting for a CPU."""
        return time.perf_counter() - self._wall_start > _BUSY * (cpu_clock()() - self._cpu_start)

    @contextmanager
    def waiting_for_own_threads(self) -> Iterator[None]:
        """Hides the block from `was_busy`, because this thread is idle there even on an idle machine."""
        wall, cpu = time.perf_counter(), cpu_clock()()
        try:
            yield
        finally:
            self._wall_start += time.perf_counter() - wall
            self._cpu_start += cpu_clock()() - cpu

    def load(self, graph: Graph | None = None, settings: RunSettings | None = None) -> OnnxModel:
        """Loads `graph`, or by default the profiled graph."""
        graph = graph or self.model.plan.graph
        return self.files.with_interface(bare_interface(graph)).load(graph, settings)

    def load_threaded(self, graph: Graph | None = None, settings: RunSettings | None = None) -> OnnxModel:
        """Like `load`, on the user's number of threads."""
        return self.load(graph, settings).with_threads(self.model.threads, self.model.flushing is Flushing.ON)

    def saving(self, trial: Experiment) -> float:
        return worthwhile_saving(trial, self.model.threaded_seconds or self.model.seconds)

    def time(
        self, before: LoadedModel, after: LoadedModel, feeds: Feeds, is_whole: bool = True, threads: int = 1
    ) -> Speedup:
        """Times two models, or two excerpts. With several `threads`, it loads them again on that many."""

        def needs_confirming(speedup: Speedup) -> bool:
            ratio, trial = speedup.ratio, experiment_of("", "", speedup, None)
            is_advice = is_whole or self.saving(replace(trial, scope="layers")) > 0
            is_modest = ratio.measurable and LEAST_SPEEDUP <= ratio.value < _CERTAIN_GAIN
            return len(speedup.loads) == 1 and is_advice and is_modest

        effort = self._limits.effort
        most_seconds = max(_MOST_SECONDS, _MOST_RUNS * self.model.seconds)
        budget = Budget(LEAST_SPEEDUP, 0.03 * effort, most_seconds * effort)
        return compare_for_advice(
            before, after, feeds, budget, self.model.flushing, needs_confirming, threads
        )

    def compare(self, code: str, change: str, before: LoadedModel, after: LoadedModel) -> Experiment:
        """Times two models, which must come from `load_threaded`. Raises CannotRun unless they agree."""
        with before, after:
            error = require_agreement(before, after, self.feeds).change
            speedup = self.time(before, after, self.feeds)
            return experiment_of(code, change, speedup, error, threads=self.model.threads)


@dataclass(frozen=True)
class Excerpt:
    inputs: Sequence[InputSpec]
    outputs: Sequence[str]
    feeds: Feeds

    def cut_from(self, graph: Graph) -> Graph:
        """This excerpt of `graph`, which is the model's own or a rewrite with the same value names."""
        nodes = Producers(graph.nodes).needed_for(self.outputs, given=self.feeds)
        return replace(graph, nodes=nodes, inputs=self.inputs, outputs=self.outputs)


def excerpt_of(model: ProfiledModel, chosen: Iterable[Step]) -> Excerpt:
    """Cuts out the steps and those that compute their shapes and indices. Other activations become random."""
    inside = _with_exact_sources(model, chosen)
    steps = [step for step in model.plan.steps if step in inside]
    written = dict.fromkeys(name for step in steps for name in step.writes)
    entering = dict.fromkeys(name for step in steps for name in step.activations if name not in written)
    generator = np.random.default_rng(0)
    feeds = {
        name: generator.standard_normal(model.shape(name), np.float32).astype(model.dtype(name), copy=False)
        if name in model.plan.producers
        else model.run.feeds[name]
        for name in entering
    }
    leaving = [
        name for name in written if not inside.issuperset(model.readers(name)) or not model.readers(name)
    ]
    outputs = list(dict.fromkeys([*leaving, *(name for name in model.plan.graph.outputs if name in written)]))
    inputs = [InputSpec(name, value.dtype, value.shape) for name, value in feeds.items()]
    return Excerpt(inputs, outputs, feeds)


def with_neighbours(model: ProfiledModel, steps: Iterable[Step]) -> set[Step]:
    """The steps, and their neighbours up to _REACH steps before and after them.

    The walk ends at a Conv, which is included, or before a matrix product or control flow. The neighbours are
    added because an engine converts layouts at an excerpt's edges, which must not be charged to the change.
    """
    producers = model.plan.producers

    def upstream(step: Step) -> list[Step]:
        return [producers[name] for name in step.activations if name in producers]

    def downstream(step: Step) -> list[Step]:
        return [reader for name in step.writes for reader in model.readers(name)]

    core = set(steps)
    return _spread(core, upstream) | _spread(core, downstream)


def _with_exact_sources(model: ProfiledModel, steps: Iterable[Step]) -> set[Step]:
    """The steps, and those that compute their shapes, indices and scales, which can't be made random."""
    inside = set(steps)
    for step in reversed(model.plan.steps):
        for name in step.activations if step in inside else ():
            if name in model.plan.producers and (model.dtype(name).kind != "f" or len(model.shape(name)) < 2):
                inside.add(model.plan.producers[name])
    return inside


def _spread(core: set[Step], neighbours: Callable[[Step], list[Step]]) -> set[Step]:
    reached, edge = set(core), core
    for _ in range(_REACH):
        found = {near for step in edge for near in neighbours(step)} - reached
        found -= {step for step in found if step.op_type in ("Gemm", "MatMul", "If", "Loop", "Scan")}
        reached |= found
        edge = {step for step in found if step.op_type != "Conv"}
    return reached
