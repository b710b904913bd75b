"""Two checkpoints side by side."""

from collections.abc import Iterator

from layerlag.diagnose.base.wording import duration, times
from layerlag.diagnose.render.diagnosis import has_subnormal_problem, headline
from layerlag.diagnose.render.outline import diagnose, stalls
from layerlag.diagnose.render.outline.blocks import Block, Facts, Table
from layerlag.diagnose.report.diagnosis import Comparison

_MOST_ROWS = 3


def outline(report: Comparison, everything: bool) -> Iterator[Block]:
    agenda = diagnose.agenda_of(report, everything)
    verdict = f"{headline(report)} {report.conclusion}" if report.reaches("suspect") else report.conclusion
    yield from diagnose.opening(report, verdict, everything)
    yield from agenda.actions()
    yield Facts([("input", diagnose.described_input(report)), *facts(report)])
    yield from diagnose.engines(report)
    yield _pairs(report, everything)
    yield from swaps(report, everything)
    if has_subnormal_problem(report) or everything:
        yield stalls.causes(report, everything)
    yield agenda.notes(report.notes)


def facts(report: Comparison) -> Iterator[tuple[str, str]]:
    slow, fast = report.summary, report.fast_summary
    yield "counted", f"{slow.subnormal_ops:,} subnormal operations against {fast.subnormal_ops:,}"
    slowdowns = f"{times(slow.projected_slowdown)} against {times(fast.projected_slowdown)}"
    yield "projected", f"{slowdowns} on {report.target.name}"
    if report.paired_seconds:
        ratio = times(report.measured_ratio) if report.measured_ratio else "no measurable difference"
        yield "measured", f"{' against '.join(map(duration, report.paired_seconds))}: {ratio} on this CPU"
    if report.first_difference:
        yield "they part", f"at {report.first_difference}"


def _pairs(report: Comparison, everything: bool) -> Table:
    differing = [pair for pair in report.pairs if pair.slow_ops != pair.fast_ops]
    pairs = report.pairs if everything else sorted(differing, key=lambda pair: pair.fast_ops - pair.slow_ops)
    timed = everything or bool(report.measured_ratio)
    rows = [
        (p.name, *_cells(p.slow_ops, p.slow_seconds, timed), *_cells(p.fast_ops, p.fast_seconds, timed))
        for p in pairs
    ]
    headings = "layer", ">slow: ops", ">measured", ">fast: ops", ">measured"
    return Table(headings, rows, _MOST_ROWS, "layer", spare=(">measured",))


def swaps(report: Comparison, everything: bool) -> Iterator[Table]:
    """Each model's weights with each model's activations, in the worst layer."""
    timed = everything or report.machine.has_penalty
    for layer in list(dict.fromkeys(swap.layer for swap in report.swaps))[: None if everything else 1]:
        rows = []
        for suffix, made in [("", report.swaps), *[(", clamped", report.clamped_swaps)] * everything]:
            for weights in ("slow", "fast"):
                row = [swap for swap in made if (swap.layer, swap.weights) == (layer, weights)]
                cells = [cell for swap in row for cell in _cells(swap.subnormal_ops, swap.seconds, timed)]
                rows += [(f"{weights} weights{suffix}", *cells)] if len(row) == 2 else []
        headings = ">slow activations", ">measured", ">fast activations", ">measured"
        yield Table((f"ops in {layer}", *headings), rows, len(rows), spare=(">measured",))


def _cells(ops: int, seconds: float | None, timed: bool) -> tuple[str, str]:
    return f"{ops:,}", duration(seconds) if timed and seconds else ""
