"""The reports of `machine` and `bench`, the commands that measure this computer."""

from dataclasses import dataclass, field

from layerlag.diagnose.report.base import Report
from layerlag.probes.machine import Machine


@dataclass(frozen=True, kw_only=True)
class MachineReport(Report):
    """This machine's profile. `--target` can read its JSON, to project a model's times for this machine."""

    command: str = "machine"
    machine: Machine
    verdict: str = ""  # says in words whether subnormals are slow on this CPU
    details: dict[str, str] = field(default_factory=dict)  # such as the vendor and the clock, if known


@dataclass(frozen=True, kw_only=True)
class Case:
    """One variant of a kernel, timed alternately with a baseline. The rates describe the variant."""

    suite: str
    name: str
    variant: str
    baseline: str
    speedup: float  # the baseline's time divided by the variant's
    interval: tuple[float, float]  # the 95% interval of `speedup`
    # The largest difference from a float64 reference, relative to the reference's largest magnitude. None if
    # it is not finite.
    max_error: float | None
    device: str
    seconds: float
    baseline_seconds: float
    samples: list[float]
    baseline_samples: list[float]
    gflops: float | None = None
    gb_per_second: float | None = None
    peak_share: float | None = None  # the rate as a fraction of the device's measured peak
    theoretical_speedup: float | None = None  # the baseline's FLOPs divided by the variant's

    @property
    def measurable(self) -> bool:
        """Whether the difference from the baseline is larger than the noise."""
        return not self.interval[0] <= 1 <= self.interval[1]


@dataclass(frozen=True, kw_only=True)
class Bench(Report):
    command: str = "bench"
    machine: Machine
    cases: list[Case]
    conclusions: dict[str, list[str]]  # sentences, by the name of each suite that ran
    notes: list[str] = field(default_factory=list)
