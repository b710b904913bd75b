"""Where a diagnosed model's time goes."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from layerlag.diagnose.base.wording import duration, percent, times
from layerlag.diagnose.render.diagnosis import headline, padding, time_basis, with_overhead
from layerlag.diagnose.render.outline.blocks import Table
from layerlag.diagnose.report.diagnosis import Diagnosis
from layerlag.diagnose.report.explanation import Breakdown, Explanation, TimeShare

_MOST_SHARES = 5
_MOST_LAYERS = 3


def facts(report: Diagnosis) -> Iterator[tuple[str, str]]:
    if breakdown := report.breakdown:
        if not report.reaches("advice") and breakdown.conclusion not in headline(report):
            yield "speed", breakdown.conclusion
        if breakdown.padding:
            yield "padding", padding(breakdown.padding)
    elif report.explanation and (account := report.explanation.account).layer_seconds:
        shares = ", ".join(
            f"{percent(seconds / account.layer_seconds)} by {bound}"
            for bound, seconds in account.seconds_by_bound.items()
            if seconds
        )
        yield "bound", f"{shares}, in {report.explanation.engine}"


def rescaling(report: Diagnosis) -> Iterator[tuple[str, str]]:
    if report.breakdown and report.breakdown.basis == "rescaled":
        profiled = duration(report.breakdown.profiled_seconds)
        yield "rescaled", f"layer times summed to {profiled}, and were fitted to the model's"


def tables(report: Diagnosis, everything: bool) -> Iterator[Table]:
    if report.breakdown:
        yield _shares(report.breakdown)
        yield _laggards(report.breakdown)
    elif not everything:
        slowest = sorted((layer for layer in report.layers if layer.seconds), key=lambda x: -(x.seconds or 0))
        rows = [(layer.name, layer.op, duration(layer.seconds or 0)) for layer in slowest[:_MOST_LAYERS]]
        yield Table(("slowest layer", "op", ">measured"), rows, _MOST_LAYERS, spare=("op",))
    if everything and report.explanation:
        yield _roofline(report.explanation, time_basis(report))
        yield _experiments(report.explanation)


def _shares(breakdown: Breakdown) -> Table:
    """Two rankings of the same time, side by side."""

    def cells(items: Sequence[TimeShare]) -> list[tuple[str, str, str]]:
        ranking = with_overhead(items, breakdown)
        return [(item.name, duration(item.seconds), percent(item.share)) for item in ranking]

    pairs = zip_longest(cells(breakdown.blocks), cells(breakdown.operators), fillvalue=("", "", ""))
    time = f">{breakdown.basis}"
    headings = "time by block", time, ">share", "time by operator", time, ">share"
    return Table(headings, [(*block, *operator) for block, operator in pairs], _MOST_SHARES, spare=(time,))


def _laggards(breakdown: Breakdown) -> Table:
    rows = [
        (item.layer, item.op, duration(item.seconds), item.bound, percent(item.efficiency))
        for item in breakdown.laggards
    ]
    headings = "furthest from its bound", "op", f">{breakdown.basis}", "bound", ">efficiency"
    return Table(headings, rows, _MOST_LAYERS, spare=("op", "bound"))


def _roofline(explanation: Explanation, basis: str) -> Table:
    rows = [
        (
            point.layer,
            duration(point.seconds),
            *(f"{value:,.2f}" for value in (point.flops / 1e6, point.bytes / 1e6, point.gflops)),
            point.bound,
            percent(point.efficiency),
        )
        for point in sorted(explanation.roofline, key=lambda point: -point.seconds)
    ]
    return Table(("layer", f">{basis}", ">MFLOP", ">MB", ">GFLOP/s", "bound", ">efficiency"), rows)


def _experiments(explanation: Explanation) -> Table:
    rows = [
        (
            trial.change,
            trial.scope,
            duration(trial.before_seconds),
            duration(trial.after_seconds),
            times(trial.speedup) if trial.speedup else "within noise",
        )
        for trial in explanation.experiments
    ]
    return Table(("change tried", "on", ">before", ">after", ">measured speedup"), rows)
