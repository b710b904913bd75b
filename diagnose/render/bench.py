"""The tables of `bench` as text, for the terminal and the page alike."""

from collections.abc import Callable, Sequence

from layerlag.diagnose.base.wording import duration, percent, times
from layerlag.diagnose.report.bench import Case

# Each gives None where a case has no such figure.
_COLUMNS: dict[str, Callable[[Case], str | None]] = {
    "case": lambda case: case.name,
    "variant": lambda case: case.variant,
    "baseline": lambda case: case.baseline,
    "time": lambda case: duration(case.seconds),
    "speed-up": lambda case: f"{'' if case.measurable else '≈'}{times(case.speedup)}",
    "in theory": lambda case: times(case.theoretical_speedup) if case.theoretical_speedup else None,
    "GFLOP/s": lambda case: None if case.gflops is None else f"{case.gflops:,.1f}",
    "GB/s": lambda case: None if case.gb_per_second is None else f"{case.gb_per_second:,.1f}",
    "of peak": lambda case: None if case.peak_share is None else percent(case.peak_share),
    "error": lambda case: "not finite" if case.max_error is None else f"{case.max_error:.0e}",
}
_DETAILS: dict[str, Callable[[Case], str | None]] = {
    "interval": lambda case: f"{times(case.interval[0])} to {times(case.interval[1])}",
}
NAME_COLUMNS = 3
LEGEND = (
    "Times and rates are measured; “in theory” is counted from FLOPs. ≈ marks no measurable difference. "
    "Errors are against float64."
)


def columns(cases: Sequence[Case], everything: bool) -> dict[str, list[str]]:
    """The cells under each heading. Headings that apply to no case are left out."""
    wanted = _COLUMNS | _DETAILS if everything else _COLUMNS
    cells = {heading: [cell(case) or "" for case in cases] for heading, cell in wanted.items()}
    return {heading: column for heading, column in cells.items() if any(column)}
