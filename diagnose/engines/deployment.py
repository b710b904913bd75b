"""A model in an engine, wherever that engine lives: this worker, one of its own, or the caller's process."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

from layerlag.diagnose.engines.protocol import Instance, Job
from layerlag.diagnose.engines.registry import call_in_engine, load_engine
from layerlag.diagnose.engines.runner import CpuRunner
from layerlag.diagnose.engines.worker import call_in_caller, current_worker
from layerlag.diagnose.formats.source import Source
from layerlag.diagnose.model.graph import Graph
from layerlag.diagnose.model.values import Feeds
from layerlag.probes.trap.tally import TrapCount

P = ParamSpec("P")
T = TypeVar("T")


class Deployment(AbstractContextManager["Deployment"]):
    """`graph_for` gives the graph that an input runs, which an engine in this process need not make again.

    Such an engine stays loaded while that graph is the same, until the block ends. All raise CannotRun.
    """

    def __init__(
        self,
        engine: str,
        source: Source,
        graph_for: Callable[[Feeds], Graph],
        thresholds: Mapping[str, float] | None = None,
        timed: bool = False,
        frugal: bool = False,
    ) -> None:
        self.engine, self._graph_for = engine, graph_for
        self._job = Job(source, {}, thresholds or {}, timed, frugal)
        self._stack = ExitStack()
        self._loaded: tuple[Graph, Instance] | None = None

    def __exit__(self, *_: object) -> None:
        self._loaded = None
        self._stack.close()

    def call(
        self,
        function: Callable[Concatenate[Instance, Feeds, P], T],
        feeds: Feeds,
        *args: P.args,
        **kw: P.kwargs,
    ) -> T:
        """`function`, which is at the top of a module that imports no engine, on the loaded model."""
        work = partial(_load_and_call, self.engine, replace(self._job, feeds=feeds), function, args, kw)
        if load_engine(self.engine).simulated or current_worker() == self.engine:
            return function(self.instance(feeds), feeds, *args, **kw)
        if self._job.source.is_live and self._job.source.engine == self.engine:
            return call_in_caller(work)
        return call_in_engine(self.engine, work)

    def instance(self, feeds: Feeds) -> Instance:
        """Loads it in this process."""
        graph = self._graph_for(feeds)
        if self._loaded is None or self._loaded[0] is not graph:
            self.__exit__()
            job = replace(self._job, feeds=feeds, lowered=graph)
            self._loaded = graph, self._stack.enter_context(load_engine(self.engine).load(job))
        return self._loaded[1]

    def count(self, feeds: Feeds, stalls: int, free: int) -> TrapCount:
        return self.call(_count, feeds, stalls, free)

    def outputs(self, feeds: Feeds) -> list[Any]:
        return self.call(_outputs, feeds)


def _load_and_call(engine: str, job: Job, function: Callable[..., T], args: tuple, kwargs: dict) -> T:
    with load_engine(engine).load(job) as instance:
        return function(instance, job.feeds, *args, **kwargs)


def _count(instance: Instance, feeds: Feeds, stalls: int, free: int) -> TrapCount:
    return CpuRunner.of(instance, feeds).count(stalls, free)


def _outputs(instance: Instance, feeds: Feeds) -> list[Any]:
    """Copies, since an output may be a view of weights that are about to be put back."""
    runner = CpuRunner.of(instance, feeds)
    runner.run()
    return [output if output is None else output.copy() for output in runner.outputs()]
