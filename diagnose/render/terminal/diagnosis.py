"""A diagnosis on one screen: the verdict, the worst layers, the causes and the next command."""

from collections.abc import Iterator, Sequence

from rich.console import Console

from layerlag.diagnose.base.wording import counted, duration, percent, times
from layerlag.diagnose.render.terminal.explanation import render_explanation
from layerlag.diagnose.render.terminal.parts import fitted_table, plain, print_findings, print_notes, table
from layerlag.diagnose.render.terminal.replay import against_as_is
from layerlag.diagnose.report.diagnosis import Cause, Diagnosis, Layer

_MOST_ROWS = 4
_LONGEST_PATH = 4


def render(console: Console, report: Diagnosis, everything: bool) -> None:
    serious = report.reaches("problem")
    print_verdict(console, report)
    print_deployments(console, report)
    if serious or everything:
        print_layers(console, report, everything)
        print_causes(console, report, everything)
    _print_skipped(console, report, everything)
    # The tables above say all that the finding about weights does.
    shown = [
        f for f in report.findings if f.kind == "subnormal" and not (serious and f.code == "subnormal-weight")
    ]
    if shown := [finding for finding in shown if everything or not serious or finding.severity != "note"]:
        console.print()
        print_findings(console, shown)
    render_explanation(console, report, everything)
    print_closing(console, report)


def print_verdict(console: Console, report: Diagnosis) -> None:
    summary, target = report.summary, report.target
    console.print(
        plain(f"{summary.setting}: {summary.verdict}", "bold red" if report.reaches("problem") else "bold")
    )
    console.print()
    facts = table("", "", headed=False)
    inputs = report.inputs
    source = "synthetic" if inputs.synthetic else inputs.shown
    source += f", the worst of {len(inputs.sources)}" if inputs.sources[1:] and not report.steps else ""
    shapes = ", ".join("×".join(map(str, shape)) or "scalar" for shape in inputs.shapes.values())
    facts.add_row(plain("input", "dim"), plain(f"{source} ({shapes})"))
    if summary.subnormal_ops:
        lanes = target.lanes if summary.hardware_ops is None else report.machine.lanes
        count = f"{counted(summary.subnormal_ops, 'subnormal operation')} a run, at {lanes} lanes"
        rate = f"{'an assumed' if target.assumed else 'its measured'} {target.ns_per_op:.3g} ns each"
        guessed = any(row.basis == "estimated" for row in report.deployments[:1])
        facts.add_row(plain("estimated" if guessed else "counted", "dim"), plain(count))
        facts.add_row(
            plain("projected", "dim"),
            plain(f"{times(summary.projected_slowdown)} on {target.name}, at {rate}"),
        )
    if summary.seconds is not None:
        facts.add_row(plain("measured", "dim"), plain(_measured(report)))
    console.print(facts)


def print_deployments(console: Console, report: Diagnosis) -> None:
    if len(report.deployments) < 2:
        return
    grid = table("engine", "subnormal ops", "basis", "lanes", "projected", "measured", numeric=(1, 3, 4, 5))
    for row in report.deployments:
        grid.add_row(
            plain(row.engine + ", flushed" * row.flushed),
            f"{row.subnormal_ops:,}",
            row.basis,
            str(row.lanes),
            times(row.projected_slowdown),
            "" if row.seconds is None else duration(row.seconds),
        )
    console.print()
    console.print(grid)


def _measured(report: Diagnosis) -> str:
    summary = report.summary
    engines = {summary.engine: summary.seconds or 0.0, **summary.engine_seconds}
    slowdowns = {summary.engine: summary.measured_slowdown, **summary.engine_slowdowns}
    text = ", ".join(
        f"{duration(seconds)} in {engine}"
        + (f" ({times(ratio)} its flushed time)" if (ratio := slowdowns.get(engine)) else "")
        for engine, seconds in engines.items()
    )
    if summary.measured_interval and not any(slowdowns.values()):
        text += "; flushed, no measurable difference" + (
            "" if report.machine.has_penalty else " (this CPU has no penalty)"
        )
    return text


def print_layers(console: Console, report: Diagnosis, everything: bool) -> None:
    affected = sorted(
        (layer for layer in report.layers if layer.subnormal_ops), key=lambda layer: -layer.subnormal_ops
    )
    layers = report.layers if everything else affected[:_MOST_ROWS]
    rows = []
    for layer in layers:
        rows.append([plain(cell) for cell in _layer_row(layer, report.summary.engine)])
        if everything or layer is layers[0]:
            rows += [
                [plain(cell, "dim") for cell in row] for row in _engine_rows(layer, report.summary.engine)
            ]
    columns = "layer", "op", "subnormal ops", "projected", "measured", "flushed", "clamped"
    console.print()
    console.print(
        fitted_table(console, columns, rows, range(2, 7), spare=("clamped", "op", "flushed", "measured"))
    )
    if not everything and len(affected) > len(layers):
        console.print(
            plain(f"and {counted(len(affected) - len(layers), 'more layer')}; --all lists them", "dim")
        )


def _layer_row(layer: Layer, engine: str) -> list[str]:
    replays = {replay.mode: against_as_is(replay) for replay in layer.replays if replay.engine == engine}
    time = "" if layer.seconds is None else duration(layer.seconds)
    return [
        layer.name,
        next(iter(layer.operators), layer.op).strip("_"),
        f"{'~' * (layer.basis == 'estimated')}{layer.subnormal_ops:,}" if layer.subnormal_ops else "0",
        f"+{duration(layer.projected_seconds)}" if layer.subnormal_ops else "",
        "fused" if layer.fused_into else time,
        replays.get("ftz", ""),
        replays.get("clamp", ""),
    ]


def _engine_rows(layer: Layer, main: str) -> Iterator[list[str]]:
    """The layer by itself in each other engine."""
    for first in (replay for replay in layer.replays if replay.mode == "as-is" and replay.engine != main):
        modes = {
            replay.mode: against_as_is(replay) for replay in layer.replays if replay.engine == first.engine
        }
        label = f"  in {first.engine} ({first.device[:3]})"
        yield [label, "", "", "", duration(first.seconds), modes.get("ftz", ""), modes["clamp"]]


def print_causes(console: Console, report: Diagnosis, everything: bool) -> None:
    causes = (
        report.causes
        if everything
        else [cause for cause in report.causes[:_MOST_ROWS] if cause.share >= 0.005]
    )
    if not causes:
        return
    ops = {layer.name: layer.op for layer in report.layers}
    rows = []
    for cause in causes:
        name = cause.tensor if cause.kind == "weight" else f"{cause.tensor} ({cause.kind})"
        cells = name, percent(cause.share), str(len(cause.channels) or ""), _path(cause, ops)
        rows.append([plain(cell) for cell in cells])
    console.print()
    console.print(
        fitted_table(console, ("cause", "share", "channels", "path"), rows, (1, 2), spare=("channels",))
    )
    if rest := report.causes[len(causes) :]:
        console.print(plain(f"and {len(rest)} more, the largest with {percent(rest[0].share)}", "dim"))


def _path(cause: Cause, ops: dict[str, str]) -> str:
    steps: Sequence[str] = [ops.get(name, name) for name in cause.path]
    if len(steps) > _LONGEST_PATH:
        steps = [*steps[: _LONGEST_PATH - 2], "…", steps[-1]]
    partners = f", with {cause.together_with[0]}" if cause.together_with else ""
    return f"{' → '.join(steps)} ({cause.path[-1]}){partners}"


def _print_skipped(console: Console, report: Diagnosis, everything: bool) -> None:
    if not report.skipped:
        return
    roots = [layer for layer in report.skipped if "depends on" not in layer.reason] or report.skipped
    console.print()
    console.print(plain(f"Left out: {counted(len(report.skipped), 'layer')}", "bold yellow"))
    for layer in report.skipped if everything else roots[:_MOST_ROWS]:
        console.print(plain(f"  {layer.layer}: {layer.reason}"))


def print_closing(console: Console, report: Diagnosis) -> None:
    print_notes(console, report.notes)
    if report.next_command:
        console.print()
        console.print(plain("Next: ", "bold") + plain(report.next_command), soft_wrap=True)
