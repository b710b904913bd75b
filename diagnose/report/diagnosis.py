"""The reports of `diagnose`, `demo`, `compare` and `replay`.

A subnormal operation is an instruction that takes an Intel CPU's slow path on a subnormal. The target is the
CPU that times are projected for. To clean a tensor is to zero its tiny values. A step is one call of a model.
"""

from dataclasses import dataclass, field
from typing import Literal

from layerlag.diagnose.model.values import Skipped
from layerlag.diagnose.report.base import Report
from layerlag.diagnose.report.cleaning import Cleaning
from layerlag.diagnose.report.explanation import Breakdown, Explanation
from layerlag.diagnose.report.targets import Target
from layerlag.probes.machine import Machine

# Whether a count comes from hardware traps, from simulating the arithmetic, or from an estimate.
Basis = Literal["hardware", "simulated", "estimated"]
# How a layer is replayed: unchanged, with flush-to-zero on, or with its tiny values set to zero.
Mode = Literal["as-is", "ftz", "clamp"]
Side = Literal["slow", "fast"]
# The code of the finding that layerlag could not tell whether subnormals slow the model.
UNSETTLED = "unsettled-subnormals"
# The code of the finding that subnormal operations remained with flush-to-zero on.
UNFLUSHED = "unflushed-subnormals"


@dataclass(frozen=True, kw_only=True)
class Replay:
    """One layer, run alone in one mode on one engine."""

    engine: str
    device: str
    mode: Mode
    threshold: float | None  # the mode "clamp" zeroes magnitudes below this
    seconds: float
    samples: list[float]
    interval: tuple[float, float]  # the 95% interval of `seconds`
    speedup: float | None  # against the mode "as-is"; None if there is no measurable difference
    max_error: float | None  # the change from the "as-is" output, relative to its largest magnitude
    subnormal_seen: bool | None  # from the FPU's flags; None if the device has none

    @property
    def is_timed(self) -> bool:
        """False for a replay that ran only once, just to check the output and the FPU's flags."""
        return len(self.samples) != 1


@dataclass(frozen=True, kw_only=True)
class Layer:
    name: str
    op: str
    seconds: float | None  # its measured time; 0 if the engine fused it into another layer
    fused_into: str | None
    subnormal_ops: int
    basis: Basis
    projected_seconds: float  # what `subnormal_ops` would add on the target
    flags: list[str]  # the FPU flags that it raised: "operand" and "underflow"
    output_shape: list[int]
    output_subnormal: int  # this and the next two are counts of the output's values
    output_tiny: int
    output_zero: int
    flops: int
    bytes: int
    replays: list[Replay] = field(default_factory=list)
    # `subnormal_ops` split by the engine's own operators, largest first, if the engine names them.
    operators: dict[str, int] = field(default_factory=dict)
    # The type of its arithmetic: "int8", "float32", "float64", or torch's "qint8", whose `flops` count each
    # operation as a quarter. None in older reports.
    dtype: str | None = None


@dataclass(frozen=True, kw_only=True)
class Cause:
    """A tensor whose tiny values lead to subnormal operations."""

    tensor: str
    kind: Literal["weight", "input", "operator"]
    channels: list[int]
    axis: int | None  # the axis that `channels` refers to
    # The fraction of `subnormal_ops` that cleaning this tensor removes. An operation that cleaning either
    # factor of a product removes counts for both factors, so the fractions can add up to more than 1.
    share: float
    removed_alone: float | None  # the fraction removed by cleaning only this; None for an operator
    together_with: list[str]  # tensors that feed the same channels, and must be cleaned too
    layers: list[str]  # the layers that it slows, with the worst first
    path: list[str]  # the layers from the tensor to the worst layer
    exponents: dict[int, int]  # how many of its values have each floor(log2(|value|))
    # For an operator: the tiny constants that it reads and that `clean` never changes, such as an epsilon.
    spared: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Inputs:
    synthetic: bool  # whether layerlag generated them
    sources: list[str]  # a name for each input that was run
    subnormal_ops: list[int]  # for each source
    shown: str  # the source with the most operations, which the rest of the report describes
    shapes: dict[str, list[int]]


@dataclass(frozen=True, kw_only=True)
class StepCount:
    step: int
    subnormal_ops: int
    projected_slowdown: float | None = None  # only with --generate, where step 0 is the prompt
    seconds: float | None = None  # measured on this CPU


@dataclass(frozen=True, kw_only=True)
class Summary:
    engine: str
    verdict: str
    subnormal_ops: int
    projected_slowdown: float
    projected_clean_seconds: float  # the model's time on the target, without subnormals
    measured_slowdown: float | None  # on this CPU, against flush-to-zero; None if there is no difference
    measured_interval: tuple[float, float] | None  # None if that comparison was not made
    seconds: float | None  # the whole model's time on one thread of this CPU
    engine_seconds: dict[str, float] = field(default_factory=dict)  # `seconds` in other engines
    engine_slowdowns: dict[str, float | None] = field(default_factory=dict)  # `measured_slowdown` in them
    worst_step: int | None = None  # with --state, the step that the report describes
    # The first step that is slow enough to be a problem, or else the first with any subnormal operation.
    first_costly_step: int | None = None
    hardware_ops: int | None = None  # the hardware's own count, if made; it depends on this CPU's lanes
    flushed: bool = False  # whether the engine ran with flush-to-zero on
    untrapped_ops: int = 0  # the part of `subnormal_ops` that raises no trap, and is estimated from operands
    tokens_per_second: float | None = None  # with --generate: measured after the prompt, for each sequence

    @property
    def setting(self) -> str:
        return self.engine + " with flush-to-zero" * self.flushed


@dataclass(frozen=True, kw_only=True)
class DeploymentSummary:
    """The model's figures in one engine, on the input that is worst in that engine."""

    engine: str
    flushed: bool
    subnormal_ops: int
    projected_slowdown: float
    seconds: float | None
    lanes: int
    basis: Basis
    max_output_change: float | None  # caused by flush-to-zero, relative to the output's largest magnitude
    target_ops: int | None = None  # the estimate at the target's vector lanes, if the projection uses one


@dataclass(frozen=True, kw_only=True)
class Diagnosis(Report):
    command: str = "diagnose"
    model: str
    format: str
    machine: Machine
    target: Target
    inputs: Inputs
    summary: Summary
    skipped: list[Skipped]
    layers: list[Layer]
    causes: list[Cause]
    notes: list[str]  # what was assumed or left out
    next_command: str | None  # the `clean` command, if cleaning fixes a problem
    explanation: Explanation | None = None
    breakdown: Breakdown | None = None  # where the time goes, in any engine that times its layers
    steps: list[StepCount] = field(default_factory=list)  # with --state or --generate
    deployments: list[DeploymentSummary] = field(default_factory=list)  # the first gives the verdict

    @property
    def layer_time_basis(self) -> str:
        """Whether the layers' times are "measured", or "rescaled" to add up to the model's time."""
        return self.breakdown.basis if self.breakdown else "measured"


@dataclass(frozen=True, kw_only=True)
class Swap:
    """One layer, run with the weights of one model on the activations of the same or the other model."""

    layer: str
    weights: Side
    activations: Side
    subnormal_ops: int
    seconds: float


@dataclass(frozen=True, kw_only=True)
class LayerPair:
    """The same layer in the slow and the fast model."""

    name: str
    slow_ops: int
    fast_ops: int
    slow_seconds: float | None
    fast_seconds: float | None


@dataclass(frozen=True, kw_only=True)
class Comparison(Diagnosis):
    """The diagnosis of the slow model, and how it differs from the fast model."""

    command: str = "compare"
    fast_model: str
    fast_summary: Summary
    paired_seconds: list[float] = field(default_factory=list)  # the slow and fast model's, timed alternately
    measured_ratio: float | None = None  # slow divided by fast; None if there is no measurable difference
    pairs: list[LayerPair]
    first_difference: str | None  # the first layer in which the two models differ
    swaps: list[Swap]
    clamped_swaps: list[Swap]  # the same, with tiny values set to zero
    follows: Literal["weights", "activations", "both"] | None  # which of them cause the subnormal operations
    conclusion: str


@dataclass(frozen=True, kw_only=True)
class Demo(Comparison):
    command: str = "demo"
    cleaning: Cleaning
    cleaned_summary: Summary  # from a new diagnosis of the cleaned file


@dataclass(frozen=True, kw_only=True)
class ReplayReport(Report):
    command: str = "replay"
    layer: str
    machine: Machine
    target: Target
    subnormal_ops: int
    projected_slowdown: float
    replays: list[Replay]
    notes: list[str]
