"""The geometry of the page's charts, in percent of each plot, so that they fit any width."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from layerlag.diagnose.render.diagnosis import deployment_name
from layerlag.diagnose.report.diagnosis import Diagnosis, Layer, Swap
from layerlag.diagnose.report.explanation import RooflinePoint
from layerlag.probes.machine import Machine

# Exponents of float32, which is what engines compute in.
_SMALLEST, _NORMAL, _TINY = -149, -126, -63


@dataclass(frozen=True)
class Tick:
    at: float
    label: str


@dataclass(frozen=True)
class Column:
    x: float
    height: float
    exponent: int
    count: int
    zone: str


@dataclass(frozen=True)
class Histogram:
    columns: list[Column]
    column_width: float
    subnormal_end: float
    tiny_end: float
    ticks: list[Tick]


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    radius: float
    point: RooflinePoint


@dataclass(frozen=True)
class Roofline:
    roof: list[tuple[float, float]]
    dots: list[Dot]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


@dataclass(frozen=True)
class EngineBar:
    name: str
    measured: float
    projected: float  # what subnormals would add

    @property
    def longest(self) -> float:
        return max(self.measured, self.projected)


def engine_bars(report: Diagnosis) -> list[EngineBar]:
    """The deployments, and then the engines that were only timed."""
    bars = [
        EngineBar(deployment_name(row), row.seconds or 0, report.target.penalty_seconds(row.subnormal_ops))
        for row in report.deployments
    ]
    deployed = {row.engine for row in report.deployments}
    timed = report.summary.engine_seconds
    return bars + [
        EngineBar(f"{name}, only timed", time, 0) for name, time in timed.items() if name not in deployed
    ]


def replay_headings(timed: bool, compared: bool) -> list[str]:
    times = [">Measured", ">95% interval"] if timed else []
    return ["Engine", "Mode", *times, *[">Speedup"] * compared, ">Error", "Subnormal seen"]


def scaled(value: float | None, most: float) -> float:
    return round(100 * min(value / most, 1), 2) if value and value > 0 and most > 0 else 0


def longest(layer: Layer) -> float:
    return max(layer.seconds or 0, layer.projected_seconds)


def slowest(layers: Sequence[Layer], count: int) -> list[Layer]:
    return sorted((layer for layer in layers if longest(layer) > 0), key=longest, reverse=True)[:count]


def by_layer(points: Sequence[RooflinePoint]) -> dict[str, RooflinePoint]:
    return {point.layer: point for point in points}


def swap_rows(swaps: Sequence[Swap]) -> dict[tuple[str, str], dict[str, Swap]]:
    """For each layer and side's weights, the swap with each side's activations."""
    rows: dict[tuple[str, str], dict[str, Swap]] = {}
    for swap in swaps:
        rows.setdefault((swap.layer, swap.weights), {})[swap.activations] = swap
    return rows


def histogram(exponents: Mapping[int, int]) -> Histogram:
    """Heights are logarithmic, since a handful of values can be the whole cause."""
    counts = {exponent: count for exponent, count in exponents.items() if count > 0}
    low, high = min([_SMALLEST, *counts]), max([8, *counts]) + 1
    tallest = math.log1p(max(counts.values(), default=1))

    def x(exponent: float) -> float:
        return round(100 * (exponent - low) / (high - low), 2)

    columns = [
        Column(x(exponent), scaled(math.log1p(count), tallest), exponent, count, _zone(exponent))
        for exponent, count in sorted(counts.items())
    ]
    ticks = [Tick(x(math.log2(10) * power), f"1e{power}" if power else "1") for power in (-38, -19, -10, 0)]
    return Histogram(columns, round(100 / (high - low), 3), x(_NORMAL), x(_TINY), ticks)


def roofline(points: Sequence[RooflinePoint], machine: Machine) -> Roofline | None:
    """Both axes are logarithmic, and y is measured from the top. Dots grow with their layer's time."""
    shown = [point for point in points if min(point.flops, point.bytes, point.gflops, point.seconds) > 0]
    if not shown or not (machine.gflops > 0 and machine.gb_per_second > 0):
        return None
    ridge = machine.gflops / machine.gb_per_second
    across = _LogAxis([ridge / 2, ridge * 2, *(point.flops / point.bytes for point in shown)])
    left, right = 10.0**across.low, 10.0**across.high
    up = _LogAxis([machine.gflops, left * machine.gb_per_second, *(point.gflops for point in shown)])
    corners = (left, left * machine.gb_per_second), (ridge, machine.gflops), (right, machine.gflops)
    most = max(point.seconds for point in shown)
    dots = [
        Dot(
            across.at(point.flops / point.bytes),
            round(100 - up.at(point.gflops), 2),
            round(2.5 + 8 * math.sqrt(point.seconds / most), 1),
            point,
        )
        for point in sorted(shown, key=lambda point: -point.seconds)
    ]
    return Roofline(
        [(across.at(intensity), round(100 - up.at(rate), 2)) for intensity, rate in corners],
        dots,
        across.ticks(),
        [Tick(100 - tick.at, tick.label) for tick in up.ticks()],
    )


class _LogAxis:
    """Starts at a power of ten, and ends a little past the largest of `values`."""

    def __init__(self, values: Sequence[float]) -> None:
        self.low = math.floor(math.log10(min(values)))
        self.high = max(math.log10(max(values)) + 0.2, self.low + 1)

    def at(self, value: float) -> float:
        return round(100 * (math.log10(value) - self.low) / (self.high - self.low), 2)

    def ticks(self) -> list[Tick]:
        powers = range(self.low, math.floor(self.high) + 1)
        return [Tick(self.at(10.0**power), f"{10.0**power:g}") for power in powers]


def _zone(exponent: int) -> str:
    return "subnormal" if exponent < _NORMAL else "tiny" if exponent < _TINY else "normal"
