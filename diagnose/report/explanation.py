"""The parts of a diagnosis that explain a model's time, apart from the effect of subnormals.

An engine is a runtime, such as onnxruntime, and its profile is the time that it reports for each layer.
`optimize` is the command that rewrites a model to be faster.
"""

from dataclasses import dataclass, field
from typing import Literal

# A smaller speed-up is not given as advice, since buffer addresses alone can shift a model's time this much.
LEAST_SPEEDUP = 1.10

# What limits a layer's speed: its arithmetic, its memory traffic, or the fixed cost of starting it.
Bound = Literal["compute", "memory", "overhead"]
# "reorders" are conversions of memory layout, and "dispatch" is the time to start the run and each node.
OverheadKind = Literal["casts", "reorders", "other", "dispatch"]


@dataclass(frozen=True, kw_only=True)
class RooflinePoint:
    """A layer's work and time, including the layers that the engine fused into it."""

    layer: str
    flops: int
    bytes: int
    seconds: float
    gflops: float
    bound: Bound
    efficiency: float  # the time at the machine's peak rates, divided by `seconds`, and at most 1


@dataclass(frozen=True, kw_only=True)
class TimeAccount:
    """The totals of the engine's profile."""

    model_seconds: float
    layer_seconds: float  # the sum over all layers
    conversion_seconds: float  # the time in transposes, and in the layout conversions that the engine adds
    seconds_by_bound: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class LayerSparsity:
    """How much of a layer's weights and output is zero. Weights below 1.08e-19 count as zero.

    `weight_zeros` and `output_zeros` are fractions. If the layer has no weights, the fields about them are
    None.
    """

    layer: str
    weight_zeros: float | None
    filters: int | None
    dead_filters: int | None  # filters whose weights are all zero
    dead_inputs: int | None  # input channels that every filter ignores
    pattern: Literal["dense", "channels", "blocks", "2:4", "scattered"] | None
    output_zeros: float
    dead_outputs: int | None  # output channels that were entirely zero for this input


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """A change to the model that was built, and timed alternately with the original."""

    code: str
    change: str
    layers: list[str]
    scope: Literal["layers", "model"]  # what was timed: `layers` with their neighbours, or the whole model
    before_seconds: float
    after_seconds: float
    speedup: float | None  # None where there is no measurable difference
    interval: tuple[float, float]  # the 95% interval of `speedup`
    # The change in the outputs, relative to each one's largest magnitude. None if they were not compared, as
    # for a timing that is made only for reference.
    max_error: float | None
    before_samples: list[float]
    after_samples: list[float]
    decided: bool = True  # False if the timings stayed too noisy to tell whether there is a gain
    by_optimize: bool = False  # whether it is a rewrite that `optimize` can make to this model
    engine: str | None = None  # the engine that it was timed in; None in older reports
    flushed: bool = True  # whether it was timed with flush-to-zero on, as all were in older reports
    # The speed-up with flush-to-zero on. It is measured only if subnormals slow the model on this CPU.
    flushed_speedup: float | None = None
    threads: int = 1  # the number of threads that it was timed on
    # True if the outputs were compared only on the diagnosed input, whereas `optimize` uses more inputs.
    checked_briefly: bool = False


@dataclass(frozen=True, kw_only=True)
class ThreadTiming:
    threads: int
    seconds: float
    interval: tuple[float, float]
    samples: list[float]


@dataclass(frozen=True, kw_only=True)
class BufferCost:
    """The time to write the layers' outputs, up to 64 MB, into reused buffers and into new, zeroed ones."""

    bytes: int
    reused_seconds: float
    fresh_seconds: float


@dataclass(frozen=True, kw_only=True)
class Explanation:
    engine: str  # the engine of `account` and `roofline`; `threads` are always timed in onnxruntime
    account: TimeAccount
    roofline: list[RooflinePoint] = field(default_factory=list)
    sparsity: list[LayerSparsity] = field(default_factory=list)
    experiments: list[Experiment] = field(default_factory=list)
    threads: list[ThreadTiming] = field(default_factory=list)
    buffers: BufferCost | None = None
    busy: bool = False  # whether other programs took CPU time during the measurements
    # The `Experiment.code` of each change that might gain, but was not timed or had too noisy a timing.
    unsettled: list[str] = field(default_factory=list)
    untried: list[str] = field(default_factory=list)  # the rewrites that apply but were not timed


@dataclass(frozen=True, kw_only=True)
class TimeShare:
    """The time of all layers in one block of the model, or of one operator type."""

    name: str
    seconds: float
    share: float  # `seconds` as a fraction of the time of all layers plus the overhead
    layers: int
    flops: int


@dataclass(frozen=True, kw_only=True)
class Laggard:
    """A layer that takes longer than the machine's peak rates would allow."""

    layer: str
    op: str
    seconds: float
    bound: Bound
    efficiency: float
    lost_seconds: float  # `seconds` minus the time at the machine's peak rates


@dataclass(frozen=True, kw_only=True)
class Overhead:
    """Time that the engine spends outside the model's own layers."""

    kind: OverheadKind
    seconds: float
    share: float
    nodes: int  # how many nodes the engine inserted; 0 for dispatch


@dataclass(frozen=True, kw_only=True)
class PaddingWaste:
    """How much of a batch is padding, according to the mask in `input`."""

    input: str
    positions: int
    padded: int
    projected_seconds: float  # the padded positions' share of the model's time


@dataclass(frozen=True, kw_only=True)
class Breakdown:
    """Where the time goes, in the report's main engine."""

    engine: str
    seconds: float  # the whole model's time, without the profiler
    profiled_seconds: float  # the sum of the profiler's times, before any rescaling
    # "rescaled" if the profile's sum was far from `seconds`, so that layer times were scaled to match.
    basis: Literal["measured", "rescaled"] = "measured"
    # The model's main parts, such as its encoder layers. Empty if it has no distinct parts.
    blocks: list[TimeShare] = field(default_factory=list)
    blocks_from: Literal["names", "structure"] = "names"  # found from the layers' names, or from the graph
    operators: list[TimeShare] = field(default_factory=list)
    overhead: list[Overhead] = field(default_factory=list)
    laggards: list[Laggard] = field(default_factory=list)  # at most three, largest `lost_seconds` first
    padding: PaddingWaste | None = None
    # The time of the unavoidable work at the machine's peak rates, as a fraction of the model's time.
    efficiency: float | None = None
    # Whether the model runs so near the machine's peak rates that little is left to gain on one thread.
    at_limit: bool = False
    conclusion: str = ""  # one sentence
