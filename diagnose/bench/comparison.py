"""The input (BenchPlan) and output (Results) of a benchmark suite, and timing against a baseline.

An engine is a convolution back end, such as `native` or `cuda`. An arm is a function that does the work once
and returns the seconds that it took. A Case is one row of results.
"""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

from layerlag.diagnose.report.machine import Case
from layerlag.kernels import gpu
from layerlag.kernels.conv import backends, reference
from layerlag.kernels.conv.backends import Kernel, Settings
from layerlag.kernels.conv.operands import BackwardFilter, Convolution, ConvShape
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.gpu.device import Device, peak_gflops
from layerlag.probes.machine import Machine
from layerlag.probes.timing import Arm, time_paired

_BUDGET = 0.4  # seconds for each comparison
_FEWEST_ROUNDS = 9


class NothingToMeasure(LayerlagError):
    """A suite has no device or no layer that it applies to."""


@dataclass(frozen=True, kw_only=True)
class BenchPlan:
    machine: Machine
    layers: Sequence[ConvShape] = ()  # if empty, each suite uses its default layers
    engines: Sequence[str] = ()  # if empty, each suite uses its default engines
    settings: Settings = field(default_factory=Settings)
    cpu_only: bool = False

    def devices(self) -> dict[str, Device]:
        """Open the GPU engines in `engines`. If it is empty, open all available ones, unless `cpu_only`."""
        if self.engines or self.cpu_only:
            return {name: gpu.open_device(name) for name in self.engines if name in gpu.DRIVERS}
        return {name: gpu.open_device(name) for name, labels in gpu.devices_by_engine().items() if labels}

    def peak_gflops(self, engine: str) -> float:
        if engine in gpu.DRIVERS:
            return peak_gflops(gpu.open_device(engine))
        return self.machine.gflops * self.settings.threads


@dataclass(frozen=True)
class Results:
    cases: list[Case]
    conclusions: list[str]
    notes: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Variant:
    """One implementation to time against the baseline."""

    name: str
    arm: Arm
    device: str
    max_error: float
    peak: float  # the device's peak, in GB/s if `bytes` is set and otherwise in GFLOP/s
    flops: int | None = None
    bytes: int | None = None
    theoretical_speedup: float | None = None

    @classmethod
    def from_kernel(cls, name: str, kernel: Kernel, task: Convolution | BackwardFilter, peak: float) -> Self:
        """Run the kernel once, to measure its error against the float64 result of `task`."""
        kernel.run()
        if isinstance(task, Convolution):
            expected = reference.convolve(task)
        else:
            expected = reference.backward_filter(task)
        error, flops = reference.relative_error(kernel.output(), expected), task.shape.flops
        return cls(name=name, arm=kernel.run, device=kernel.device, max_error=error, peak=peak, flops=flops)

    @classmethod
    def on_engine(cls, engine: str, conv: Convolution, plan: BenchPlan) -> Self:
        kernel = backends.prepare(engine, conv, plan.settings)
        return cls.from_kernel(engine, kernel, conv, plan.peak_gflops(engine))


def compare(
    suite: str, name: str, baseline: tuple[str, Arm], variants: Sequence[Variant], repeats: int = 1
) -> list[Case]:
    """Time each variant against `baseline`, which is a name and an arm.

    Each timed call does its work `repeats` times, and the results give the time of one repetition.
    """
    arms = {"baseline": baseline[1]} | {str(index): variant.arm for index, variant in enumerate(variants)}
    timings = time_paired(arms, budget=_BUDGET, min_rounds=_FEWEST_ROUNDS, by_wall_clock=True)

    def case(arm: str, variant: Variant) -> Case:
        seconds, speedup = timings.seconds(arm) / repeats, timings.ratio("baseline", arm)
        rate = (variant.bytes or variant.flops or 0) / max(seconds, 1e-12) / 1e9
        return Case(
            suite=suite,
            name=name,
            variant=variant.name,
            baseline=baseline[0],
            speedup=speedup.value,
            interval=(speedup.low, speedup.high),
            max_error=variant.max_error if math.isfinite(variant.max_error) else None,
            device=variant.device,
            seconds=seconds,
            baseline_seconds=timings.seconds("baseline") / repeats,
            samples=[sample / repeats for sample in timings.samples[arm]],
            baseline_samples=[sample / repeats for sample in timings.samples["baseline"]],
            gflops=None if variant.bytes else rate,
            gb_per_second=rate if variant.bytes else None,
            peak_share=rate / variant.peak,
            theoretical_speedup=variant.theoretical_speedup,
        )

    return [case(str(index), variant) for index, variant in enumerate(variants)]


def mean_speedup(cases: Iterable[Case]) -> float:
    return statistics.geometric_mean(case.speedup for case in cases)
