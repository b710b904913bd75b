"""The report of `optimize`, which zeroes a model's tiny weights and applies rewrites to its graph.

A rewrite is a change that makes the graph faster. An interval is a confidence interval of a speed-up.
"""

from dataclasses import dataclass, field

from layerlag.diagnose.report.base import Report
from layerlag.diagnose.report.cleaning import Change


@dataclass(frozen=True, kw_only=True)
class KeptRewrite:
    """A rewrite that is in the written model. A site is one place in the graph where it applies."""

    name: str
    layers: list[str]
    sites: int = 1
    sites_left: int = 0  # sites that were not rewritten, because that was slower
    # The whole model's speed-up over the model with only the earlier rewrites. None if too small to time.
    speedup: float | None = None
    timed_with: list[str] = field(default_factory=list)  # other rewrites whose gain `speedup` includes
    changes_precision: bool = False


@dataclass(frozen=True, kw_only=True)
class DroppedRewrite:
    name: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class ModelState:
    """The figures of the model before or after it was optimized."""

    seconds: float
    samples: list[float]  # the seconds of each timed run
    operators: dict[str, int]  # the number of nodes of each type
    subnormal_ops: int
    projected_slowdown: float  # from those operations, on the target CPU


@dataclass(frozen=True, kw_only=True)
class TimedSize:
    """The times of the original and of the new model at one input size."""

    shapes: dict[str, list[int]]  # by input name
    threads: int
    speedup: float  # below 1 where the original is faster
    interval: tuple[float, float]
    seconds_before: float
    seconds_after: float


@dataclass(frozen=True, kw_only=True)
class OptimizeSummary:
    """The result of `optimize`. Its figures on the new model are None if nothing was written.

    `speedup` is for the first input. An `interval` that includes 1 means that there is no measurable gain.
    """

    verdict: str  # the headline
    engine: str  # the runtime that the model was tuned for
    baseline: str  # what the speed-up is measured against
    target: str  # the CPU that the slowdowns are projected for
    speedup: float | None = None
    interval: tuple[float, float] | None = None
    max_output_change: float | None = None
    inputs_checked: int = 0
    elapsed_seconds: float | None = None  # the time that `optimize` took, even if nothing was written


@dataclass(frozen=True, kw_only=True)
class Optimization(Report):
    command: str = "optimize"
    model: str
    output: str | None  # None if there was nothing to gain, and so nothing was written
    summary: OptimizeSummary
    rewrites: list[KeptRewrite] = field(default_factory=list)
    dropped: list[DroppedRewrite] = field(default_factory=list)
    inapplicable: list[str] = field(default_factory=list)  # the rewrites that apply nowhere in this model
    # The first input's size comes first. If nothing was written, these time the model that was discarded.
    sizes: list[TimedSize] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)  # the tensors whose tiny values were zeroed
    before: ModelState | None = None
    after: ModelState | None = None
    companions: list[str] = field(default_factory=list)  # the files written beside `output`, or in it
    usage: str | None = None  # for a model folder, the lines of Python that load and run it
    proven: list[str] = field(default_factory=list)  # sentences on what was checked, and what was not
    notes: list[str] = field(default_factory=list)
