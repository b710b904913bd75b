"""The reports of `diagnose`, `demo`, `compare` and `replay`.

A subnormal operation is an instruction that takes an Intel CPU's slow path on a subnormal. The target is the
CPU that times are projected for, and an engine is a runtime, such as onnxruntime. A value is tiny if it is
below about 1e-19, and to clean a tensor is to zero such values. To replay a layer is to run it alone. A step
is one of several calls of a model that carries state from call to call. A verdict is a report's conclusion,
in words.
"""

from dataclasses import dataclass, field
from typing import Literal

from layerlag.diagnose.model.values import Skipped
from layerlag.diagnose.report.base import Report
from layerlag.diagnose.report.cleaning import Cleaning
from layerlag.diagnose.report.explanation import Breakdown, Explanation
from layerlag.diagnose.report.targets import Target
from layerlag.probes.machine import Machine

# How subnormal operations were counted: by the CPU's exceptions, by simulating the arithmetic, or by a rough
# formula.
Basis = Literal["hardware", "simulated", "estimated"]
# How a layer is replayed: unchanged, with flush-to-zero on, or with its tiny values set to zero.
Mode = Literal["as-is", "ftz", "clamp"]
Side = Literal["slow", "fast"]
# The `Finding.code` that says that layerlag could not tell whether subnormals slow the model.
UNSETTLED = "unsettled-subnormals"
# The `Finding.code` that says that subnormal operations remained with flush-to-zero on.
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
    speedup: float | None  # compared with the mode "as-is"; None if there is no measurable difference
    max_error: float | None  # the change from the "as-is" output, relative to its largest magnitude
    # Whether the FPU's flags showed a subnormal; None if the device has no such flags.
    subnormal_seen: bool | None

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
    projected_seconds: float  # the time that `subnormal_ops` would add on the target
    flags: list[str]  # the FPU flags that it raised: "operand" and "underflow"
    output_shape: list[int]
    output_subnormal: int  # how many of the output's values are subnormal; likewise the next two
    output_tiny: int
    output_zero: int
    flops: int
    bytes: int
    replays: list[Replay] = field(default_factory=list)
    # `subnormal_ops` split by the engine's own operators, largest first, if the engine names them.
    operators: dict[str, int] = field(default_factory=dict)
    # The type of the layer's arithmetic: "int8", "float32", "float64", or "qint8" for torch's quantised
    # operators. For "qint8", `flops` is a quarter of the number of operations. None in older reports.
    dtype: str | None = None
    flops_are_lower_bound: bool = False  # true for a Fourier transform, for example


@dataclass(frozen=True, kw_only=True)
class Cause:
    """A tensor whose tiny values lead to subnormal operations."""

    tensor: str
    # "operator" means that the cause is a layer's own arithmetic, and not a weight or an input.
    kind: Literal["weight", "input", "operator"]
    channels: list[int]  # the channels that hold the tiny values
    axis: int | None  # the axis that `channels` refers to
    # The fraction of the model's subnormal operations that are due to this tensor. If cleaning either of two
    # tensors would remove an operation, it counts for both, so the shares can add up to more than 1.
    share: float
    # The fraction of the operations that cleaning only this tensor removes. None for an operator, or if
    # unknown.
    removed_alone: float | None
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
    # The model's time on this CPU, divided by its time with flush-to-zero on. None if they don't differ
    # measurably.
    measured_slowdown: float | None
    # The 95% interval of `measured_slowdown`. None if that was not timed.
    measured_interval: tuple[float, float] | None
    seconds: float | None  # the whole model's time on `threads` threads of this CPU
    threads: int = 1
    one_thread_seconds: float | None = None  # the layers' times add up to this; None in older reports
    engine_seconds: dict[str, float] = field(default_factory=dict)  # like `seconds`, for each other engine
    # Like `measured_slowdown`, for each other engine.
    engine_slowdowns: dict[str, float | None] = field(default_factory=dict)
    worst_step: int | None = None  # with --state, the step that the report describes
    # The first step that is slow enough to be a problem, or else the first with any subnormal operation.
    first_costly_step: int | None = None
    # The count from the CPU's exceptions, if one was made. It is for this CPU's vector width, not the
    # target's.
    hardware_ops: int | None = None
    flushed: bool = False  # whether the engine ran with flush-to-zero on
    # How many of `subnormal_ops` raise no exception, as in MKL, and so were estimated from their operands.
    untrapped_ops: int = 0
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
    lanes: int  # the vector width, in float32 values, that `subnormal_ops` was counted for
    basis: Basis
    # How much flush-to-zero changes the output, relative to the output's largest magnitude.
    max_output_change: float | None
    target_ops: int | None = None  # `subnormal_ops` scaled to the target's vector width, if that differs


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
    next_command: str | None  # `clean`, if that fixes a problem; `diagnose` if a demo deleted its files
    explanation: Explanation | None = None
    breakdown: Breakdown | None = None  # where the time goes, in any engine that times its layers
    steps: list[StepCount] = field(default_factory=list)  # with --state or --generate
    # One for each engine that was counted. `summary` is about the first.
    deployments: list[DeploymentSummary] = field(default_factory=list)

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
    # The times of the slow and the fast model, which were run alternately.
    paired_seconds: list[float] = field(default_factory=list)
    measured_ratio: float | None = None  # slow divided by fast; None if there is no measurable difference
    pairs: list[LayerPair]
    # The first layer that has far more subnormal operations, or tiny outputs, in one model than in the other.
    first_difference: str | None
    swaps: list[Swap]
    clamped_swaps: list[Swap]  # like `swaps`, with the tiny values set to zero
    # Whether the swaps show that the slow model's weights or its activations cause the subnormal operations.
    follows: Literal["weights", "activations", "both"] | None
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
