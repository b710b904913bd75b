"""A model's graph with its layers' measured times, and how those compare with the machine's peak speeds.

A step is one operator of the graph, and a site is a place in the graph where a rewrite applies. A roofline
point compares one layer's time with the least that those speeds allow.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from layerlag.diagnose.base.wording import duration, percent
from layerlag.diagnose.engines.registry import DEFAULT_ENGINE
from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.experiments.model_time import FittedProfile
from layerlag.diagnose.experiments.timing import Flushing
from layerlag.diagnose.model.operators import UNDERCOUNTED
from layerlag.diagnose.report.explanation import Bound, RooflinePoint
from layerlag.diagnose.rewrites.editor import Site
from layerlag.diagnose.rewrites.registry import REWRITES
from layerlag.diagnose.rewrites.structure import Structure
from layerlag.diagnose.subnormals.counted_model import CountedRun
from layerlag.probes.machine import Machine

# A layer with a good kernel reaches this fraction of the machine's peak speed.
_GOOD_EFFICIENCY = 0.6
# An engine takes about this long to start any layer.
_OVERHEAD_SECONDS = 3e-6


def roofline_point(machine: Machine, layer: str, flops: int, traffic: int, seconds: float) -> RooflinePoint:
    """Compares a layer's time with the least that its arithmetic, its memory traffic or its start needs."""
    least_seconds: dict[Bound, float] = {
        "compute": flops / machine.gflops / 1e9,
        "memory": traffic / machine.gb_per_second / 1e9,
        "overhead": _OVERHEAD_SECONDS,
    }
    bound = max(least_seconds, key=least_seconds.__getitem__)
    return RooflinePoint(
        layer=layer,
        flops=flops,
        bytes=traffic,
        seconds=seconds,
        gflops=flops / seconds / 1e9,
        bound=bound,
        # A layer can beat the peaks, as when its data is cached or it computes in integers.
        efficiency=min(least_seconds[bound] / seconds, 1.0),
    )


@dataclass(eq=False)
class ProfiledModel(Structure):
    run: CountedRun
    profile: FittedProfile
    seconds: float  # of the whole model, without the profiler
    machine: Machine
    engine: str = DEFAULT_ENGINE  # the engine that made the profile
    # The same model profiled in the user's engine, if that is not `engine`. Findings then quote its times.
    deployed: "ProfiledModel | None" = None
    flushing: Flushing = Flushing.OFF  # whether changes are timed with flush-to-zero
    threads: int = 1  # changes are timed on this many, but `seconds` and `profile` are always for one
    threaded_seconds: float | None = None  # the whole model's time on `threads` threads, if above 1

    def __post_init__(self) -> None:
        super().__init__(self.run.plan, self.run.values, self.machine.lanes)

    @cached_property
    def profile_seconds(self) -> float:
        in_nodes = sum(node.seconds for node in self.profile.nodes) or sum(self.profile.seconds.values())
        return in_nodes + (self.profile.dispatch or 0.0)

    @cached_property
    def points(self) -> dict[str, RooflinePoint]:
        """Each timed layer's roofline point. Layers fused into it add FLOPs, but no memory traffic."""
        flops: Counter[str] = Counter()
        for reading in self.run.readings:
            layer = reading.step.layer
            flops[self.profile.fused_into.get(layer, layer)] += reading.work.flops
        return {
            layer: roofline_point(self.machine, layer, flops[layer], self._traffic[layer], seconds)
            for layer, seconds in self.profile.seconds.items()
            if seconds > 0
        }

    @cached_property
    def roofline(self) -> list[RooflinePoint]:
        """The points of the layers whose FLOPs are known, as only those have an efficiency to report."""
        unknown = {each.step.layer for each in self.run.readings if UNDERCOUNTED.search(each.step.op_type)}
        return [point for point in self.points.values() if point.layer not in unknown]

    @cached_property
    def _traffic(self) -> Counter[str]:
        traffic: Counter[str] = Counter()
        for reading in self.run.readings:
            traffic[reading.step.layer] += reading.work.bytes
        return traffic

    def traffic_in(self, steps: Iterable[Step]) -> int:
        return sum(self._traffic[layer] for layer in {step.layer for step in steps})

    def expected_saving(self, sites: Sequence[Site], rewrite: str | None) -> float:
        """Guesses the seconds saved, assuming that the layers are removed or else reach _GOOD_EFFICIENCY."""
        layers = {step.layer for step in affected_steps(sites)}
        points = [self.points[layer] for layer in layers if layer in self.points]
        if rewrite and REWRITES[rewrite].only_removes_work:
            return sum(point.seconds for point in points)
        return sum(point.seconds * max(1 - point.efficiency / _GOOD_EFFICIENCY, 0) for point in points)

    def linear_layer_before(self, step: Step) -> Step | None:
        """The nearest convolution or matrix product, going back along each step's first input."""
        found = self.plan.producers.get(step.activations[0]) if step.activations else None
        while found is not None and found not in self.linear_layers:
            found = self.plan.producers.get(found.activations[0]) if found.activations else None
        return found

    def size_in_bytes(self, value: str) -> int:
        return math.prod(self.shape(value)) * self.dtype(value).itemsize

    def seconds_in(self, steps: Iterable[Step]) -> float:
        return sum(self.profile.seconds.get(name, 0.0) for name in {step.layer for step in steps})

    def costliest_first(self, steps: Iterable[Step]) -> list[str]:
        """The names of the steps' layers, ordered by their time."""
        ordered = sorted(steps, key=lambda step: -(self.deployed or self).seconds_in([step]))
        return list(dict.fromkeys(step.layer for step in ordered))

    def share(self, seconds: float) -> float:
        """`seconds` as a fraction of the whole model's profiled time."""
        return seconds / self.profile_seconds if self.profile_seconds else 0.0

    def cost(self, seconds: float) -> str:
        """A time from the profile, in words."""
        amount = "about" if self.profile.rescaled else "a measured"
        return f"{amount} {duration(seconds)}, {percent(self.share(seconds))} of the model"

    def cost_of(self, steps: Iterable[Step]) -> str:
        """The time of the steps' layers in the user's engine, in words."""
        if not (deployed := self.deployed):
            return self.cost(self.seconds_in(steps))
        seconds = deployed.seconds_in(steps)
        return f"{deployed.cost(seconds) if seconds else 'not timed separately'} in {deployed.engine}"


def affected_steps(sites: Iterable[Site]) -> list[Step]:
    """The steps whose time a rewrite at these sites is meant to lower."""
    return [step for site in sites for step in site.focus or site.steps]
