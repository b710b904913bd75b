"""The report of `optimize`."""

from dataclasses import dataclass, field

from layerlag.diagnose.report.base import Report
from layerlag.diagnose.report.cleaning import Change


@dataclass(frozen=True, kw_only=True)
class KeptRewrite:
    name: str
    layers: list[str]
    sites: int = 1
    sites_left: int = 0  # where it was slower
    # Of the whole model, over the rewrites before it. None where it is too small to time alone.
    speedup: float | None = None
    timed_with: list[str] = field(default_factory=list)  # the others that `speedup` includes
    changes_precision: bool = False


@dataclass(frozen=True, kw_only=True)
class DroppedRewrite:
    name: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class ModelState:
    """The model before or after. Subnormal operations are counted, and their slowdown is projected."""

    seconds: float
    samples: list[float]
    operators: dict[str, int]  # the nodes of each type
    subnormal_ops: int
    projected_slowdown: float


@dataclass(frozen=True, kw_only=True)
class OptimizeSummary:
    """The figures are None where nothing was written. A speed-up whose interval holds 1 is no gain."""

    verdict: str
    engine: str
    baseline: str  # what the speed-up is measured against
    target: str  # the CPU of the projected figures
    speedup: float | None = None
    interval: tuple[float, float] | None = None
    max_output_change: float | None = None
    inputs_checked: int = 0


@dataclass(frozen=True, kw_only=True)
class Optimization(Report):
    command: str = "optimize"
    model: str
    output: str | None  # None where nothing gained
    summary: OptimizeSummary
    rewrites: list[KeptRewrite] = field(default_factory=list)
    dropped: list[DroppedRewrite] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)  # as in `clean`
    before: ModelState | None = None
    after: ModelState | None = None
    companions: list[str] = field(default_factory=list)  # the files written beside `output`
    proven: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
