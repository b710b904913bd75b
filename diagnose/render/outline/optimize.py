"""The result of `optimize`."""

from collections.abc import Iterator

from layerlag.diagnose.base.wording import counted, duration, named, times
from layerlag.diagnose.render.outline.blocks import Block, Facts, Prose, Table, Unbroken
from layerlag.diagnose.render.outline.clean import changed, written
from layerlag.diagnose.render.outline.findings import Agenda
from layerlag.diagnose.report.optimization import KeptRewrite, Optimization

_MOST_KEPT = 8
_MOST_DROPPED = 4


def outline(report: Optimization, everything: bool) -> Iterator[Block]:
    agenda, files = Agenda(report.findings, everything), [report.output or "", *report.companions]
    yield Unbroken(
        [report.model, *files, *(layer for rewrite in report.rewrites for layer in rewrite.layers)]
    )
    yield Prose(report.summary.verdict, "bad" if report.reaches("problem") else "strong")
    yield from agenda.actions()
    proof = [("proof", sentence) for sentence in report.proven]
    yield Facts([*written(files, everything), *_before_and_after(report), *proof])
    kept = sorted(report.rewrites, key=lambda rewrite: -(rewrite.speedup or 0))
    rows = [(item.name, f"{item.sites:,}", _gain(item), named(item.layers)) for item in kept]
    yield Table(("rewrite", ">sites", ">measured gain", "in"), rows, _MOST_KEPT, "rewrite", spare=("in",))
    dropped = [(item.name, item.reason) for item in report.dropped]
    yield Table(("dropped", "because"), dropped, _MOST_DROPPED, "rewrite")
    if everything:
        yield changed(report.changes, everything)
    yield agenda.notes(report.notes)


def _before_and_after(report: Optimization) -> Iterator[tuple[str, str]]:
    before, after, summary = report.before, report.after, report.summary
    if not (before and after):
        return
    interval = f" (95% interval: {' to '.join(map(times, summary.interval))})" if summary.interval else ""
    yield "measured", f"{duration(before.seconds)} → {duration(after.seconds)} on one thread{interval}"
    yield "nodes", f"{sum(before.operators.values()):,} → {sum(after.operators.values()):,}"
    if before.subnormal_ops or after.subnormal_ops:
        yield "counted", f"{before.subnormal_ops:,} → {after.subnormal_ops:,} subnormal operations"
        slowdowns = f"{times(before.projected_slowdown)} → {times(after.projected_slowdown)}"
        yield "projected", f"{slowdowns} slowdown from them on {summary.target}"
    if report.changes:
        values = counted(sum(change.values for change in report.changes), "tiny value")
        yield "zeroed", f"{values} in {counted(len(report.changes), 'tensor')}"


def _gain(rewrite: KeptRewrite) -> str:
    if not rewrite.speedup:
        return "too small alone"
    return times(rewrite.speedup) + f" with {len(rewrite.timed_with)} more" * bool(rewrite.timed_with)
