"""Why layers take the time that they do, subnormals apart. Every time here is measured, on one thread."""

from dataclasses import dataclass, field
from typing import Literal

# A smaller gain comes and goes with the addresses of a session's buffers, so it is no advice.
LEAST_SPEEDUP = 1.10

Bound = Literal["compute", "memory", "overhead"]
OverheadKind = Literal["casts", "reorders", "other", "dispatch"]


@dataclass(frozen=True, kw_only=True)
class RooflinePoint:
    """A layer, together with those that the engine fused into it."""

    layer: str
    flops: int
    bytes: int
    seconds: float
    gflops: float
    bound: Bound
    efficiency: float  # the least time that the machine's peaks allow, over `seconds`; above 1 from cache


@dataclass(frozen=True, kw_only=True)
class TimeAccount:
    """How the profile adds up."""

    model_seconds: float
    layer_seconds: float  # their sum
    conversion_seconds: float  # in transposes, and in the engine's reorders, which are in no layer
    seconds_by_bound: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class LayerSparsity:
    """Weights below 1.08e-19 count as zeros. A layer with no weights has None for what describes them."""

    layer: str
    weight_zeros: float | None
    filters: int | None
    dead_filters: int | None
    dead_inputs: int | None  # input channels that every filter ignores
    pattern: Literal["dense", "channels", "blocks", "2:4", "scattered"] | None
    output_zeros: float
    dead_outputs: int | None  # channels that were zero throughout, on this input


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """A change that was built, checked against the original and timed in paired rounds."""

    code: str
    change: str
    layers: list[str]
    scope: Literal["layers", "model"]  # what was timed: the layers with their neighbours, or everything
    before_seconds: float
    after_seconds: float
    speedup: float | None  # None where there is no measurable difference
    interval: tuple[float, float]  # of the speedup
    max_error: float | None  # relative to each output's largest magnitude; None for a control
    before_samples: list[float]
    after_samples: list[float]
    decided: bool = True  # False where the rounds ran out with the interval still open


@dataclass(frozen=True, kw_only=True)
class ThreadTiming:
    threads: int
    seconds: float
    interval: tuple[float, float]
    samples: list[float]


@dataclass(frozen=True, kw_only=True)
class BufferCost:
    """Writing every layer's output once, into buffers that are kept or made afresh and zero-filled."""

    bytes: int
    reused_seconds: float
    fresh_seconds: float


@dataclass(frozen=True, kw_only=True)
class Explanation:
    engine: str
    account: TimeAccount
    roofline: list[RooflinePoint] = field(default_factory=list)
    sparsity: list[LayerSparsity] = field(default_factory=list)
    experiments: list[Experiment] = field(default_factory=list)
    threads: list[ThreadTiming] = field(default_factory=list)
    buffers: BufferCost | None = None
    busy: bool = False  # other work kept taking the CPU away
    unsettled: list[str] = field(default_factory=list)  # the codes of changes not timed, or not decided


@dataclass(frozen=True, kw_only=True)
class TimeShare:
    """The layers of one block, or of one operator type."""

    name: str
    seconds: float
    share: float  # of the layers and the overhead together
    layers: int
    flops: int


@dataclass(frozen=True, kw_only=True)
class Laggard:
    """A layer that takes longer than its bound."""

    layer: str
    op: str
    seconds: float
    bound: Bound
    efficiency: float
    lost_seconds: float  # `seconds`, less the least time that the machine's peaks allow


@dataclass(frozen=True, kw_only=True)
class Overhead:
    """Time that is in no layer. Dispatch is the starting of a run and its nodes, with any Python between."""

    kind: OverheadKind
    seconds: float
    share: float
    nodes: int  # that the engine inserted; 0 for dispatch


@dataclass(frozen=True, kw_only=True)
class PaddingWaste:
    """Counted from the input that marks the padding."""

    input: str
    positions: int
    padded: int
    projected_seconds: float  # the padded positions' share of the model's time


@dataclass(frozen=True, kw_only=True)
class Breakdown:
    """Where the time goes in the verdict's engine. Every list has the largest first."""

    engine: str
    seconds: float  # the whole model, without the profiler
    profiled_seconds: float  # the sum of what the profiler gave, before any correction
    # "rescaled" where the profile was too far from `seconds`, and layer times were fitted to that.
    basis: Literal["measured", "rescaled"] = "measured"
    blocks: list[TimeShare] = field(default_factory=list)  # empty where the model has no parts
    blocks_from: Literal["names", "structure"] = "names"
    operators: list[TimeShare] = field(default_factory=list)
    overhead: list[Overhead] = field(default_factory=list)
    laggards: list[Laggard] = field(default_factory=list)  # at most three
    padding: PaddingWaste | None = None
    efficiency: float | None = None  # the least time for its arithmetic and weights, over `seconds`
    at_limit: bool = False  # whether the model is as fast as it will get, in this precision on one thread
    conclusion: str = ""  # one sentence
