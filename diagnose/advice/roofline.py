"""Each layer against the machine's peaks, and how the layers add up to the model."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import get_args

from layerlag.diagnose.advice.outcome import Outcome
from layerlag.diagnose.advice.profiled import Profiled
from layerlag.diagnose.base.wording import named, percent
from layerlag.diagnose.report.explanation import Bound, RooflinePoint, TimeAccount

# About what it takes an engine to start any layer, with the profiler on.
_OVERHEAD_SECONDS = 3e-6
# A layer is named when it is under this share of its bound, and at least this share of the model.
_LOW_EFFICIENCY, _LEAST_SHARE = 0.15, 0.05
_CONVERSIONS = ("ReorderInput", "ReorderOutput", "Transpose")


def roofline(model: Profiled) -> list[RooflinePoint]:
    flops: Counter[str] = Counter()
    traffic: Counter[str] = Counter()
    for reading in model.survey.readings:
        layer = reading.step.layer
        flops[model.profile.fused_into.get(layer, layer)] += reading.work.flops
        traffic[layer] += reading.work.bytes  # what is fused in works on registers
    return [
        _point(model, layer, flops[layer], traffic[layer], seconds)
        for layer, seconds in model.profile.seconds.items()
        if seconds > 0
    ]


def time_account(model: Profiled, points: Sequence[RooflinePoint]) -> TimeAccount:
    return TimeAccount(
        model_seconds=model.seconds,
        layer_seconds=sum(point.seconds for point in points),
        conversion_seconds=sum(node.seconds for node in model.profile.nodes if node.op_type in _CONVERSIONS),
        seconds_by_bound={
            bound: sum(point.seconds for point in points if point.bound == bound) for bound in get_args(Bound)
        },
    )


def low_efficiency(model: Profiled, points: Sequence[RooflinePoint], busy: bool) -> Iterator[Outcome]:
    """Only a note, since a bound is no change that anyone could time."""
    # Where the CPU has a penalty, a layer that meets subnormals is already explained.
    affected = {reading.step.layer for reading in model.survey.affected if model.machine.has_penalty}
    ceiling = _LOW_EFFICIENCY / 3 if busy else _LOW_EFFICIENCY  # an interrupted layer looks inefficient
    slow = [
        point
        for point in sorted(points, key=lambda point: -point.seconds)
        if point.bound != "overhead" and point.efficiency < ceiling
        if model.share(point.seconds) >= _LEAST_SHARE and point.layer not in affected
    ]
    if slow:
        worst, layers = slow[0], [point.layer for point in slow]
        observation = (
            f"Far below what this CPU can do: {named(layers)} "
            f"({model.cost(sum(point.seconds for point in slow))}). {worst.layer} reaches "
            f"{percent(worst.efficiency)} of its {worst.bound} bound, "
            f"at {worst.gflops:.1f} GFLOP/s."
        )
        yield Outcome("low-efficiency", observation, layers)


def _point(model: Profiled, layer: str, flops: int, traffic: int, seconds: float) -> RooflinePoint:
    floors: dict[Bound, float] = {
        "compute": flops / model.machine.gflops / 1e9,
        "memory": traffic / model.machine.gb_per_second / 1e9,
        "overhead": _OVERHEAD_SECONDS,
    }
    bound = max(floors, key=floors.__getitem__)
    return RooflinePoint(
        layer=layer,
        flops=flops,
        bytes=traffic,
        seconds=seconds,
        gflops=flops / seconds / 1e9,
        bound=bound,
        efficiency=floors[bound] / seconds,
    )
