"""The charts of the HTML report, and their geometry.

Positions and widths are percentages of the plot's size, so that a chart fits any window.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from layerlag.diagnose.base.wording import duration, percent

if TYPE_CHECKING:
    from layerlag.diagnose.report.explanation import RooflinePoint

# In float32, the smallest subnormal is 2^-149 and the smallest normal number is 2^-126. A value below 2^-63
# is called tiny: the product of two such values underflows.
_SMALLEST, _NORMAL, _TINY = -149, -126, -63
_MAX_COLUMNS = 200
_TICK_INTERVALS = 4


class Bar(NamedTuple):
    style: str  # a CSS class in html/page.css, such as "measured" or "projected"
    value: float
    text: str


class BarChart(NamedTuple):
    """Horizontal bars. Each row has a label and one or more bars."""

    rows: Sequence[tuple[str, Sequence[Bar]]]
    title: str = ""
    legend: Mapping[str, str] = {}  # what each style of bar means
    max_rows: int | None = None  # later rows are hidden until the user expands them
    half_width: bool = False

    @classmethod
    def of_times(cls, seconds: Mapping[str, float], title: str = "") -> "BarChart":
        return cls(
            [(label, [Bar("measured", time, duration(time))]) for label, time in seconds.items()], title
        )


class ColumnChart(NamedTuple):
    """Vertical bars, each at a position such as the index of a layer or of a call of the model."""

    rows: Sequence[tuple[int, Bar]]
    title: str


class RooflineChart(NamedTuple):
    rows: Sequence[Bar]  # the time limited by compute, memory and overhead; stacked above the plot
    points: Sequence["RooflinePoint"]
    peak_gflops: float
    peak_gb_per_second: float


class CauseCard(NamedTuple):
    """A tensor that causes subnormal operations, with a histogram of its values."""

    share: str  # its percentage of the model's subnormal operations
    path: Sequence[str]  # the tensor, and then the layers that its values pass through
    description: str
    layers: Sequence[str]  # the layers that it slows
    exponents: Mapping[int, int]  # how many of its values have each base-2 exponent


class CauseCards(NamedTuple):
    rows: Sequence[CauseCard]


Chart = BarChart | ColumnChart | RooflineChart | CauseCards


class Mark(NamedTuple):
    """A column or a dot in a plot."""

    x: float
    y: float  # the distance from the top of the plot to the dot, or to the column's top
    size: float  # a column's width, or a dot's radius in pixels
    style: str
    tooltip: str


class Plot(NamedTuple):
    marks: list[Mark]
    x_ticks: Mapping[float, str]  # the label at each position
    y_ticks: Mapping[float, str] = {}
    zones: Sequence[float] = ()  # in a histogram, the x positions where the subnormal and the tiny ranges end
    roof: Sequence[tuple[float, float]] = ()  # in a roofline, the roof's left end, ridge and right end


def percent_of(value: float, largest: float) -> float:
    return 100 * min(value / largest, 1) if value > 0 and largest > 0 else 0


def column_plot(chart: ColumnChart) -> Plot:
    """Lay out the columns. A column that covers several positions shows their largest value."""
    first, last = min(at for at, _ in chart.rows), max(at for at, _ in chart.rows)
    per_column = (last - first) // _MAX_COLUMNS + 1
    width = 100 / ((last - first) // per_column + 1)
    ascending = sorted(chart.rows, key=lambda row: row[1].value)
    tallest = {((at - first) // per_column, bar.style): bar for at, bar in ascending if bar.value}
    largest = ascending[-1][1].value
    marks = [
        Mark((index + 0.1) * width, 100 - percent_of(bar.value, largest), 0.8 * width, style, bar.text)
        for (index, style), bar in tallest.items()
    ]
    labelled = (round((last - first) * part / _TICK_INTERVALS) for part in range(_TICK_INTERVALS + 1))
    ticks = {(at // per_column + 0.5) * width: f"{first + at:,}" for at in labelled}
    # The tallest comes first, so that it is drawn behind a shorter column at the same position.
    return Plot(sorted(marks, key=lambda mark: mark.y), ticks)


def histogram(exponents: Mapping[int, int]) -> Plot:
    """Plot the counts by exponent. Heights are logarithmic, as a few values can cause the whole slowdown."""
    counts = {exponent: count for exponent, count in exponents.items() if count > 0}
    low, high = min([_SMALLEST, *counts]), max([8, *counts]) + 1
    tallest = math.log1p(max(counts.values(), default=1))

    def x(exponent: float) -> float:
        return 100 * (exponent - low) / (high - low)

    marks = []
    for exponent, count in sorted(counts.items()):
        style = "subnormal" if exponent < _NORMAL else "tiny" if exponent < _TINY else "normal"
        top = 100 - percent_of(math.log1p(count), tallest)
        marks.append(Mark(x(exponent), top, x(low + 1), style, f"{count:,} near 2^{exponent}"))
    ticks = {x(math.log2(10) * power): f"1e{power}" if power else "1" for power in (-38, -19, -10, 0)}
    return Plot(marks, ticks, zones=(x(_NORMAL), x(_TINY)))


def roofline(chart: RooflineChart) -> Plot | None:
    """Plot GFLOP/s against FLOPs per byte, on logarithmic axes. Return None if there is nothing to plot."""
    _, points, gflops, bandwidth = chart
    points = [p for p in points if all(value > 0 for value in (p.flops, p.bytes, p.gflops, p.seconds))]
    if not points or not (gflops > 0 and bandwidth > 0):
        return None
    ridge = gflops / bandwidth
    x_axis = _LogAxis([ridge / 2, ridge * 2, *(point.flops / point.bytes for point in points)])
    left, right = 10.0**x_axis.low, 10.0**x_axis.high
    y_axis = _LogAxis([gflops, left * bandwidth, *(point.gflops for point in points)], upwards=True)
    corners = (left, left * bandwidth), (ridge, gflops), (right, gflops)
    longest = max(point.seconds for point in points)
    dots = [
        Mark(
            x_axis.at(point.flops / point.bytes),
            y_axis.at(point.gflops),
            2.5 + 8 * math.sqrt(point.seconds / longest),
            point.bound,
            f"{point.layer}: {duration(point.seconds)}, {point.gflops:.1f} GFLOP/s, "
            f"{percent(point.efficiency)} of its {point.bound} bound",
        )
        for point in sorted(points, key=lambda point: -point.seconds)
    ]
    roof = [(x_axis.at(intensity), y_axis.at(rate)) for intensity, rate in corners]
    return Plot(dots, x_axis.ticks(), y_axis.ticks(), roof=roof)


class _LogAxis:
    """An axis that starts at a power of ten, and ends a little past the largest value."""

    def __init__(self, values: Sequence[float], upwards: bool = False) -> None:
        self.low, self._upwards = math.floor(math.log10(min(values))), upwards
        self.high = max(math.log10(max(values)) + 0.2, self.low + 1)

    def at(self, value: float) -> float:
        position = 100 * (math.log10(value) - self.low) / (self.high - self.low)
        return 100 - position if self._upwards else position

    def ticks(self) -> dict[float, str]:
        return {self.at(10.0**n): f"{10.0**n:g}" for n in range(self.low, math.floor(self.high) + 1)}
