"""The geometry of the chart of cost by step, in percent of the plot."""

from collections.abc import Sequence
from dataclasses import dataclass

from layerlag.diagnose.render.html.charts import Tick, scaled
from layerlag.diagnose.report.diagnosis import StepCount

_MOST_COLUMNS = 200
_TICKS = 4


@dataclass(frozen=True)
class StepColumn:
    x: float
    height: float
    step: StepCount


@dataclass(frozen=True)
class Course:
    columns: list[StepColumn]
    column_width: float
    most: int
    ticks: list[Tick]


def course_of(steps: Sequence[StepCount]) -> Course:
    """In a long run a column is the worst of several steps, so that no spike is lost."""
    first, last = min(item.step for item in steps), max(item.step for item in steps)
    span = (last - first) // _MOST_COLUMNS + 1
    width = 100 / ((last - first) // span + 1)
    worst = {(item.step - first) // span: item for item in sorted(steps, key=lambda item: item.subnormal_ops)}
    most = max(item.subnormal_ops for item in steps)
    columns = [
        StepColumn(round((place + 0.1) * width, 3), scaled(item.subnormal_ops, most), item)
        for place, item in sorted(worst.items())
        if item.subnormal_ops
    ]
    marked = sorted({first + round((last - first) * part / _TICKS) for part in range(_TICKS + 1)})
    ticks = [Tick(round(((step - first) // span + 0.5) * width, 2), f"{step:,}") for step in marked]
    return Course(columns, round(0.8 * width, 3), most, ticks)
