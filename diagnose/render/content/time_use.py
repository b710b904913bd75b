"""The parts of the report of `layerlag diagnose` that show where the time goes, apart from subnormals.

A summary is the short form of the report, for which `full` is false.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from layerlag.diagnose.base.wording import counted, duration, percent
from layerlag.diagnose.render.blocks import Block, Fact, Number, Section, Table
from layerlag.diagnose.render.charts import Bar, BarChart, RooflineChart
from layerlag.diagnose.render.content.evidence import MAX_BARS
from layerlag.diagnose.report.diagnosis import Diagnosis
from layerlag.diagnose.report.explanation import Breakdown, Explanation, TimeShare

_MAX_SHARES = 5
_MAX_LAYERS = 3
_OVERHEADS = {"casts": "added casts", "reorders": "added reorders", "other": "other added work"}


def speed_facts(report: Diagnosis, verdict: str) -> Iterator[Fact]:
    if breakdown := report.breakdown:
        if not report.reaches("advice") and breakdown.conclusion not in verdict:
            yield Fact("speed", breakdown.conclusion)
        if waste := breakdown.padding:
            share = percent(waste.padded / max(waste.positions, 1))
            extent = f"{waste.padded:,} of {waste.positions:,} positions ({share})"
            yield Fact("padding", f"{extent}, a projected {duration(waste.projected_seconds)}")
    elif report.explanation and (account := report.explanation.account).layer_seconds:
        shares = ", ".join(
            f"{percent(seconds / account.layer_seconds)} by {bound}"
            for bound, seconds in account.seconds_by_bound.items()
            if seconds
        )
        yield Fact("bound", f"{shares}, in {report.explanation.engine}")


def rescaling_facts(report: Diagnosis) -> Iterator[Fact]:
    if report.breakdown and report.breakdown.basis == "rescaled":
        profiled = duration(report.breakdown.profiled_seconds)
        yield Fact("rescaled", f"layer times added up to {profiled}, so they were scaled to the model's time")


def time_breakdown(report: Diagnosis, full: bool) -> Block:
    """Show the time by network block and by operator.

    If the report has no `breakdown`, a summary lists the slowest layers instead, and the full report shows
    nothing here. A network block is a main part of the model, such as one encoder layer.
    """
    if breakdown := report.breakdown:
        blocks = [*_share_blocks(breakdown), _inefficient_layers(breakdown)]
        return Section(
            "blocks", f"Time by block and operator ({breakdown.basis})", blocks, breakdown.conclusion
        )
    timed = [] if full else [layer for layer in report.layers if layer.seconds]
    slowest = sorted(timed, key=lambda layer: -(layer.seconds or 0))
    rows = [(layer.name, layer.op, Number.time(layer.seconds)) for layer in slowest]
    return Table(("slowest layer", "op", "measured"), rows, _MAX_LAYERS, droppable=("op",))


def _share_blocks(breakdown: Breakdown) -> Iterator[Block]:
    """Yield the time by network block and by operator type, as two charts and as one table."""
    halves = []
    for title, shares in (("Blocks", breakdown.blocks), ("Operators", breakdown.operators)):
        ranking = _with_overhead(shares, breakdown)
        bars = [
            (name, [Bar(breakdown.basis, seconds, f"{percent(share)}, {duration(seconds)}")])
            for name, seconds, share in ranking
        ]
        yield BarChart(bars, title, max_rows=MAX_BARS, half_width=True)
        halves.append(
            [(name, Number.time(seconds), Number.percent(share)) for name, seconds, share in ranking]
        )
    yield Table(
        ("time by block", breakdown.basis, "share", "time by operator", breakdown.basis, "share"),
        [(*block, *operator) for block, operator in zip_longest(*halves, fillvalue=("", "", ""))],
        _MAX_SHARES,
        droppable=(breakdown.basis,),
        collapsed_as="The same times as a table",
    )


def _with_overhead(shares: Sequence[TimeShare], breakdown: Breakdown) -> list[tuple[str, float, float]]:
    """Return (name, seconds, share) for each of `shares` and each kind of engine overhead, largest first."""
    rows = [(item.name, item.seconds, item.share) for item in shares]
    overhead = [
        (f"({_OVERHEADS.get(item.kind, item.kind)})", item.seconds, item.share) for item in breakdown.overhead
    ]
    return sorted(rows + overhead, key=lambda row: -row[1]) if rows else []


def _inefficient_layers(breakdown: Breakdown) -> Table:
    rows = [
        (
            item.layer,
            item.op,
            Number.time(item.seconds),
            item.bound,
            Number.percent(item.efficiency),
            Number.time(item.lost_seconds),
        )
        for item in breakdown.laggards
    ]
    headings = "furthest from its bound", "op", breakdown.basis, "bound", "efficiency", "time above the bound"
    return Table(headings, rows, _MAX_LAYERS, droppable=("op", "bound"), detail=headings[-1:])


def explanation_sections(report: Diagnosis, explanation: Explanation) -> Iterator[Section]:
    if explanation.roofline:
        yield _roofline_section(report, explanation)
    yield _experiments_section(explanation)
    yield _sparsity_section(explanation)
    yield Section("runtime", "Threads and buffers (measured)", list(_runtime_charts(explanation)))


def _roofline_section(report: Diagnosis, explanation: Explanation) -> Section:
    account, machine = explanation.account, report.machine
    bounds = [
        Bar(bound, seconds, f"bound by {bound}: {duration(seconds)}")
        for bound, seconds in account.seconds_by_bound.items()
        if seconds
    ]
    # Rescaling can leave a layer less time than its arithmetic needs. Its rate is then unknown.
    highest = machine.gflops if report.layer_time_basis == "rescaled" else math.inf
    rows = [
        (
            point.layer,
            Number.time(point.seconds),
            *(Number.of(value, ",.2f") for value in (point.flops / 1e6, point.bytes / 1e6)),
            Number.of(point.gflops if point.gflops <= highest else None, ",.2f"),
            point.bound,
            Number.percent(point.efficiency),
        )
        for point in sorted(explanation.roofline, key=lambda point: -point.seconds)
    ]
    headings = "layer", report.layer_time_basis, "MFLOP", "MB", "GFLOP/s", "bound", "efficiency"
    points = [point for point in explanation.roofline if point.gflops <= highest]
    chart = RooflineChart(bounds, points, machine.gflops, machine.gb_per_second)
    return Section(
        "roofline",
        "Roofline",
        [chart, Table(headings, rows, collapsed_as="The same layers as a table")],
        f"In the profile of {explanation.engine}, the layers add up to {duration(account.layer_seconds)}, "
        f"and {duration(account.conversion_seconds)} of that is spent converting memory layouts. "
        f"Without the profiler, the whole model takes {duration(account.model_seconds)}.",
    )


def _experiments_section(explanation: Explanation) -> Section:
    rows = [
        (
            item.change,
            (item.engine or "")
            + ", flushed" * bool(item.engine and item.flushed)
            + f", {item.threads} threads" * (item.threads > 1),
            Number.of(len(item.layers) or None),
            "the whole model" if item.scope == "model" else "those layers",
            Number.time(item.before_seconds),
            Number.time(item.after_seconds),
            Number.ratio(item.speedup) or Number("within noise", 1),
            Number.ratio(*item.interval),
            Number.of(item.max_error, ".2g"),
        )
        for item in explanation.experiments
    ]
    figures = "before", "after", "speed-up", "95% interval", "output error"
    headings = "change", "engine", "layers", "timed", *figures
    introduction = "Each change was checked against the original, and timed against it in paired rounds."
    return Section("experiments", "Changes that were tried (measured)", [Table(headings, rows)], introduction)


def _sparsity_section(explanation: Explanation) -> Section:
    rows = [
        (
            item.layer,
            item.pattern or "",
            Number.percent(item.weight_zeros),
            *map(Number.of, (item.filters, item.dead_filters, item.dead_inputs)),
            Number.percent(item.output_zeros),
            Number.of(item.dead_outputs),
        )
        for item in explanation.sparsity
    ]
    of_weights = "pattern", "zero weights", "filters", "dead filters", "ignored inputs"
    table = Table(("layer", *of_weights, "zero outputs", "dead outputs"), rows)
    introduction = "These layers have dead channels or many zeros. Weights below 1.08e-19 count as zeros."
    return Section("sparsity", "Sparsity", [table], introduction)


def _runtime_charts(explanation: Explanation) -> Iterator[BarChart]:
    by_threads = {counted(item.threads, "thread"): item.seconds for item in explanation.threads}
    yield BarChart.of_times(by_threads, "The whole model in onnxruntime, by number of threads")
    if buffers := explanation.buffers:
        by_buffer = {
            "into reused buffers": buffers.reused_seconds,
            "into new, zero-filled buffers": buffers.fresh_seconds,
        }
        yield BarChart.of_times(by_buffer, f"Writing {buffers.bytes / 1e6:,.2f} MB of layer outputs")
