"""A diagnosis: the verdict, what to do, and the evidence."""

from collections.abc import Iterator
from functools import partial

from layerlag.diagnose.base.wording import counted, duration, listed, shape, times
from layerlag.diagnose.render import diagnosis
from layerlag.diagnose.render.gains import gain_in
from layerlag.diagnose.render.outline import stalls, time
from layerlag.diagnose.render.outline.blocks import Block, Facts, Prose, Table, Tone, Unbroken
from layerlag.diagnose.render.outline.findings import Agenda
from layerlag.diagnose.report.diagnosis import Diagnosis


def outline(report: Diagnosis, everything: bool) -> Iterator[Block]:
    agenda, stalled = agenda_of(report, everything), diagnosis.has_subnormal_problem(report)
    yield from opening(report, diagnosis.headline(report), everything)
    yield from agenda.actions()
    speed = time.facts(report) if everything or not stalled else ()
    yield Facts([*facts(report), *speed, *time.rescaling(report)])
    yield from engines(report)
    if stalled or everything:
        yield stalls.layers(report, everything)
        yield stalls.causes(report, everything)
    if everything or not stalled:
        yield from time.tables(report, everything)
    yield agenda.notes(report.notes)


def agenda_of(report: Diagnosis, everything: bool) -> Agenda:
    return Agenda(diagnosis.agenda(report), everything, partial(gain_in, report))


def opening(report: Diagnosis, verdict: str, everything: bool) -> Iterator[Block]:
    yield Unbroken(_names(report))
    tone: Tone = "bad" if report.reaches("problem") else "warning" if report.reaches("suspect") else "strong"
    yield Prose(f"{report.summary.setting}: {verdict}", tone)
    if report.skipped:
        yield Prose(diagnosis.left_out(report), "warning")
    if everything and report.skipped[1:]:
        yield Table(("left out", "why"), [(item.layer, item.reason) for item in report.skipped])


def _names(report: Diagnosis) -> Iterator[str]:
    yield from (report.model, report.inputs.shown, *report.inputs.shapes)
    yield from (layer.name for layer in report.layers)
    yield from (cause.tensor for cause in report.causes)
    yield from (item.layer for item in report.skipped)


def facts(report: Diagnosis) -> Iterator[tuple[str, str]]:
    summary, target = report.summary, report.target
    yield "input", described_input(report)
    if summary.subnormal_ops:
        count = counted(summary.subnormal_ops, "subnormal operation")
        rate = f"{'an assumed' if target.assumed else 'its measured'} {target.ns_per_op:.3g} ns each"
        yield diagnosis.count_basis(report), f"{count} a run, at {diagnosis.count_lanes(report)} lanes"
        yield "projected", f"{times(summary.projected_slowdown)} on {target.name}, at {rate}"
    yield from diagnosis.course(report)
    if report.deployments and (change := report.deployments[0].max_output_change):
        yield "flushing", f"moves an output by {change:.2g} of its size"
    if summary.seconds is not None:
        yield from _measured(report, summary.seconds)


def described_input(report: Diagnosis) -> str:
    inputs = report.inputs
    source = inputs.shown + " (synthetic)" * (inputs.synthetic and "synthetic" not in inputs.shown)
    source += f", the worst of {len(inputs.sources)}" if inputs.sources[1:] and not report.steps else ""
    shapes = listed(dict.fromkeys(map(shape, inputs.shapes.values())), 3)
    return source + f", {shapes}" * bool(shapes)


def _measured(report: Diagnosis, seconds: float) -> Iterator[tuple[str, str]]:
    summary = report.summary
    engines = {summary.engine: seconds, **summary.engine_seconds}
    slowdowns = {summary.engine: summary.measured_slowdown, **summary.engine_slowdowns}
    timings = (
        f"{duration(seconds)} in {engine}"
        + (f" ({times(ratio)} its flushed time)" if (ratio := slowdowns.get(engine)) else "")
        for engine, seconds in engines.items()
    )
    yield "measured", ", ".join(timings)
    if not report.machine.has_penalty and summary.subnormal_ops and not any(slowdowns.values()):
        same = ", and flushing makes no measurable difference" if summary.measured_interval else ""
        yield "this CPU", f"has no penalty{same}"
    elif summary.measured_interval and not any(slowdowns.values()):
        yield "flushed", "no measurable difference"


def engines(report: Diagnosis) -> Iterator[Table]:
    rows = [
        (
            diagnosis.deployment_name(row),
            f"{row.subnormal_ops:,}",
            row.basis,
            str(row.lanes),
            times(row.projected_slowdown),
            "" if row.seconds is None else duration(row.seconds),
        )
        for row in report.deployments
    ]
    if rows[1:]:
        headings = "engine", ">subnormal ops", "basis", ">lanes", ">projected", ">measured"
        yield Table(headings, rows, spare=(">lanes",))
