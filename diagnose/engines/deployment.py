"""Runs a model in an engine (a library such as onnxruntime), in whichever process holds that engine.

That is this worker process, another worker, or for a "live" torch module the user's process (the caller).

A stall is an instruction that takes the CPU's slow path on a subnormal. Stalls are counted with traps, which
are floating-point exceptions. A flushed run executes the engine's recipe (the code that reports suggest for
turning on flush-to-zero), and counts the stalls that remain on every thread. This file never turns
flush-to-zero on itself, so that count shows whether the recipe works.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

from layerlag.diagnose.engines.protocol import CannotRun, Instance, Job, OperatorRun, TrapBudget
from layerlag.diagnose.engines.registry import (
    call_in_engine,
    call_in_fresh_engine,
    call_with_fallback,
    load_engine,
)
from layerlag.diagnose.engines.runner import CpuRunner, copied, outputs_of
from layerlag.diagnose.engines.worker import call_in_caller, current_worker
from layerlag.diagnose.formats.source import Source
from layerlag.diagnose.model.graph import Graph
from layerlag.diagnose.model.values import Feeds, SizeMismatch
from layerlag.kernels.fpmode import Flush, flush_mode
from layerlag.probes.trap.counter import TrapCount, TrapCounter
from layerlag.probes.trap.threads import block_ticks

P = ParamSpec("P")
T = TypeVar("T")

THREADS = 2  # in a flushed run
# One thread of a pool may get no work in a run, so several runs are counted.
_RUNS = 3


@dataclass(frozen=True)
class FlushedRun:
    counts: list[TrapCount]  # one for each input
    outputs: list[Any]  # on the input with the index `shown`


class Deployment(AbstractContextManager["Deployment"]):
    """A model in one engine. Every method that runs the model raises CannotRun if the engine refuses it.

    An engine in this process loads the graph that `graph_for` returns for an input, and keeps it loaded until
    that graph changes or the `with` block ends. An engine in another process loads the model for each call.
    """

    def __init__(
        self,
        engine: str,
        source: Source,
        graph_for: Callable[[Feeds], Graph],
        thresholds: Mapping[str, float] | None = None,
        timed: bool = False,
        low_memory: bool = False,
    ) -> None:
        self.engine, self._graph_for = engine, graph_for
        self._job = Job(source, {}, thresholds or {}, timed=timed, low_memory=low_memory)
        self._stack = ExitStack()
        self._loaded: tuple[Graph, Instance] | None = None
        self.notes: Sequence[str] = ()  # the `notes` of the loaded model, set by a call in another process

    def __exit__(self, *_: object) -> None:
        self._loaded = None
        self._stack.close()

    def with_job(self, **changes: Any) -> "Deployment":
        """The same model, loaded with other values for these fields of its `Job`."""
        other = Deployment(self.engine, self._job.source, self._graph_for)
        other._job = replace(self._job, **changes)
        return other

    def on_threads(self, threads: int, flushed: bool) -> "Deployment":
        """The same model on `threads` threads, for timing.

        With `flushed` and several threads, the model is loaded by the recipe, so that its pool flushes too.
        """
        return self.with_job(threads=threads, by_recipe=flushed and threads > 1, for_timing=True)

    def call(
        self,
        function: Callable[Concatenate[Instance, Feeds, P], T],
        feeds: Feeds,
        *args: P.args,
        **kw: P.kwargs,
    ) -> T:
        """Calls `function` on the loaded model.

        `function` may be pickled, so it must be at the top level of a module that imports no engine.
        """
        return self._call(function, feeds, args, kw)

    def _call(
        self, function: Callable[..., T], feeds: Feeds, args: tuple, kw: dict, lasting: bool = True
    ) -> T:
        if self._is_here:
            return function(self.instance(feeds), feeds, *args, **kw)

        def attempt(fallback_reason: str) -> tuple[T, Sequence[str]]:
            job = replace(self._job, feeds=feeds, fallback_reason=fallback_reason)
            return self._send(partial(_load_and_call, self.engine, job, function, args, kw))

        result, self.notes = call_with_fallback(self.engine, attempt, lasting)
        return result

    def call_beside(
        self,
        function: Callable[[tuple[Instance, Feeds], tuple[Instance, Feeds]], T],
        feeds: Feeds,
        other: "Deployment",
        its_feeds: Feeds,
    ) -> T:
        """Calls `function` on this model and on `other`, which has the same engine, loaded in one process."""
        if self._is_here:
            return function((self.instance(feeds), feeds), (other.instance(its_feeds), its_feeds))

        def attempt(fallback_reason: str) -> T:
            sides = (self._job, feeds), (other._job, its_feeds)
            jobs = [replace(job, feeds=given, fallback_reason=fallback_reason) for job, given in sides]
            return self._send(partial(_beside, function, self.engine, *jobs))

        return call_with_fallback(self.engine, attempt)

    def flushed(self, inputs: Sequence[Feeds], shown: int, traps: int) -> FlushedRun:
        """Counts each input on a fresh load with flush-to-zero, and returns the outputs of input `shown`."""
        other = self.with_job(timed=False, threads=THREADS, by_recipe=True)

        def attempt(fallback_reason: str) -> FlushedRun:
            job = replace(other._job, fallback_reason=fallback_reason)
            return other._send(partial(_run_by_recipe, self.engine, job, inputs, shown, traps))

        return call_with_fallback(self.engine, attempt)

    def _send(self, work: Callable[[], T]) -> T:
        """Runs `work` in the process that holds the engine.

        A library's thread pool keeps its first size and FP mode, so several threads need a new process.
        """
        if self.is_live:
            return call_in_caller(partial(_on_a_new_thread, work) if self._job.threads > 1 else work)
        if self._job.threads > 1:
            return call_in_fresh_engine(self.engine, self._job.threads, work)
        return call_in_engine(self.engine, work)

    @property
    def _is_here(self) -> bool:
        """Whether to load the model in this process.

        That is so for onnxruntime (the only `simulated` engine), whose sessions each have their own thread
        pool. Another engine needs this process to be its worker, and the job to use one thread.
        """
        is_served_here = current_worker() == self.engine and self._job.threads == 1
        return load_engine(self.engine).simulated or is_served_here

    @property
    def is_live(self) -> bool:
        return self._job.source.is_live and self._job.source.engine == self.engine

    def instance(self, feeds: Feeds) -> Instance:
        """The model loaded in this process."""
        graph = self._graph_for(feeds)
        if self._loaded is None or self._loaded[0] is not graph:
            self.__exit__()
            job = replace(self._job, feeds=feeds, lowered=graph)
            self._loaded = graph, self._stack.enter_context(_load(self.engine, job))
        return self._loaded[1]

    def count(self, feeds: Feeds, stalls: int, free: int) -> TrapCount:
        return self.call(_count, feeds, stalls, free)

    def record(self, feeds: Feeds, budget: TrapBudget) -> Sequence[OperatorRun]:
        return self.call(_record, feeds, budget)

    def size_mismatch(self, feeds: Feeds, most_products: float) -> SizeMismatch | None:
        """Why the loaded model can't run on inputs of this size, or None if it can."""
        return self.call(_size_mismatch, feeds, most_products)

    def outputs(self, feeds: Feeds) -> list[Any]:
        # Outputs are compared on extreme inputs too. If one of those makes the engine switch to its fallback
        # configuration, later runs should not.
        return self._call(outputs_of, feeds, (), {}, lasting=False)


@contextmanager
def _load(name: str, job: Job) -> Iterator[Instance]:
    engine = load_engine(name)
    with (engine.load_by_recipe if job.by_recipe else engine.load)(job) as instance:
        instance.threads = job.threads
        yield instance


def _load_and_call(
    engine: str, job: Job, function: Callable[..., T], args: tuple, kwargs: dict
) -> tuple[T, Sequence[str]]:
    with _load(engine, job) as instance:
        return function(instance, job.feeds, *args, **kwargs), instance.notes


def _beside(function: Callable[..., T], engine: str, first: Job, second: Job) -> T:
    with _load(engine, first) as one, _load(engine, second) as other:
        return function((one, first.feeds), (other, second.feeds))


def _count(instance: Instance, feeds: Feeds, stalls: int, free: int) -> TrapCount:
    counted = CpuRunner.of(instance, feeds).count(stalls, free)
    instance.is_warm = True
    return counted


def _record(instance: Instance, feeds: Feeds, budget: TrapBudget) -> Sequence[OperatorRun]:
    return instance.record(feeds, budget)


def _size_mismatch(instance: Instance, feeds: Feeds, most_products: float) -> SizeMismatch | None:
    try:
        instance.check_size(feeds, most_products)
    except CannotRun as error:
        if isinstance(error.__cause__, SizeMismatch):
            return error.__cause__
        return SizeMismatch(f"{error}. To try another size, add --shape.")
    return None


def _run_by_recipe(engine: str, job: Job, inputs: Sequence[Feeds], shown: int, traps: int) -> FlushedRun:
    """Counts stalls after the recipe. Needs a process or a thread that has not run the engine before."""
    counts: list[TrapCount] = []
    outputs: list[Any] = []
    for index, feeds in enumerate(inputs):
        with _load(engine, replace(job, feeds=feeds)) as instance:
            runs: list[TrapCount] = []
            # The first run is not counted, since it includes the engine's one-time set-up.
            while len(runs) <= _RUNS and sum(run.total + run.free for run in runs) < traps:
                tally = TrapCounter(*(traps, traps) if runs else (1, 1))
                instance.reset()
                with tally.running():
                    results = instance.infer(feeds)
                runs.append(tally.read())
            worst = max(runs[1:], key=lambda run: (run.total, run.capped, bool(run.missed)))
            counts.append(worst._replace(capped=worst.capped or bool(worst.missed)))
            outputs = copied(results) if index == shown else outputs
    return FlushedRun(counts, outputs)


def _on_a_new_thread(work: Callable[[], T]) -> T:
    """Runs `work` in the user's process without a lasting change to its FP mode or its thread pools."""
    with (
        flush_mode(Flush.OFF),  # a new thread inherits the FP mode
        ThreadPoolExecutor(1, initializer=block_ticks) as thread,
    ):
        return thread.submit(work).result()
