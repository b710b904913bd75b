"""The report of `bench`."""

from dataclasses import dataclass, field

from layerlag.diagnose.report.base import Report
from layerlag.probes.machine import Machine


@dataclass(frozen=True, kw_only=True)
class Case:
    """A variant, measured in paired rounds against its baseline. Rates are the variant's."""

    suite: str
    name: str
    variant: str
    baseline: str
    speedup: float  # the baseline's time over the variant's
    interval: tuple[float, float]  # of `speedup`
    max_error: float | None  # against float64, relative to its largest magnitude; None if not finite
    device: str
    seconds: float
    baseline_seconds: float
    samples: list[float]
    baseline_samples: list[float]
    gflops: float | None = None
    gb_per_second: float | None = None
    peak_share: float | None = None  # of the device's measured peak for that rate
    theoretical_speedup: float | None = None  # counted: the baseline's FLOPs over the variant's

    @property
    def measurable(self) -> bool:
        return not self.interval[0] <= 1 <= self.interval[1]


@dataclass(frozen=True, kw_only=True)
class Bench(Report):
    command: str = "bench"
    machine: Machine
    cases: list[Case]
    conclusions: dict[str, list[str]]  # for each suite that ran
    notes: list[str] = field(default_factory=list)
