"""The tables and charts about subnormals in the report of `layerlag diagnose`.

First come the subnormal operations by engine (a runtime, such as onnxruntime), layer, cause (a tensor with
tiny values) and step (one call of a model that is called repeatedly). Then come the replays (runs of one
layer by itself). A penalty is the time that subnormals add on a CPU. A summary is the short form of the
report, for which `full` is false.
"""

import statistics
from collections.abc import Iterator, Sequence

from layerlag.diagnose.base.wording import counted, duration, listed, percent, shape, times
from layerlag.diagnose.render.blocks import Block, Fact, Number, Prose, Section, Table
from layerlag.diagnose.render.charts import Bar, BarChart, CauseCard, CauseCards, ColumnChart
from layerlag.diagnose.report.diagnosis import Cause, Diagnosis, Layer, Replay
from layerlag.probes.machine import Machine

_MAX_ROWS = 4
MAX_BARS = 8
_MANY_LAYERS = 40  # a model with more layers also gets a chart of all of them
_CAUSE_KINDS = {
    "weight": "This is a stored tensor.",
    "input": "This is an input, so cleaning the model can't fix it.",
    "operator": "This is an operator's output, so cleaning the model can't fix it.",
}
_SUBNORMAL_SEEN = {True: "yes", False: "no", None: "unknown"}


def is_slowed(report: Diagnosis) -> bool:
    return any(finding.kind == "subnormal" and finding.severity == "problem" for finding in report.findings)


def count_basis(report: Diagnosis) -> str:
    return "estimated" if report.deployments and report.deployments[0].basis == "estimated" else "counted"


def subnormal_sections(report: Diagnosis, full: bool) -> Iterator[Block]:
    """Yield the subnormal operations by layer, cause and step. Only the full report has the steps."""
    by_layer = list(_layer_charts(report)) if full else [layer_table(report, full)]
    yield Section("time", "Time by layer", by_layer)
    yield causes_section(report)
    if full and report.steps[1:]:
        yield _steps_section(report)


def engines_section(report: Diagnosis) -> Section:
    """Compare the engines' times if there are several, and the subnormal counts of those in --deploy."""
    rows, bars = [], []
    for row in report.deployments:
        name, count = row.engine + ", flushed" * row.flushed, Number.of(row.subnormal_ops, highlighted=True)
        figures = Number.of(row.lanes), Number.ratio(row.projected_slowdown), Number.time(row.seconds)
        rows.append((name, count, row.basis, *figures))
        penalty = report.target.penalty_seconds(row.target_ops or row.subnormal_ops)
        # The penalty is projected for one thread, so don't show it beside a time on several threads.
        bars.append((name, _time_bars(row.seconds, penalty if report.summary.threads == 1 else 0)))
    deployed = {row.engine for row in report.deployments}
    for name, seconds in report.summary.engine_seconds.items():
        if name not in deployed:
            bars.append((f"{name}, only timed", _time_bars(seconds, 0)))
    chart = BarChart(bars if bars[1:] else [], legend=_legend(report, "measured"))
    headings = "engine", "subnormal ops", "basis", "lanes", "projected", "measured"
    table = Table(headings, rows if rows[1:] else [], droppable=("lanes",))
    return Section("deployments", "Engines", [chart, table])


def _time_bars(seconds: float | None, added_seconds: float, basis: str = "measured") -> list[Bar]:
    bars = [Bar(basis, seconds, duration(seconds))] if seconds else []
    return bars + ([Bar("projected", added_seconds, f"+{duration(added_seconds)}")] if added_seconds else [])


def _legend(report: Diagnosis, basis: str) -> dict[str, str]:
    return {
        basis: f"{basis} on {report.machine.cpu}"
        + ", so that the layers add up to the model's time" * (basis == "rescaled"),
        "projected": f"projected: what subnormals would add on {report.target.name}",
    }


def _layer_charts(report: Diagnosis) -> Iterator[Block]:
    basis = report.layer_time_basis
    bars = [(layer, _time_bars(layer.seconds, layer.projected_seconds, basis)) for layer in report.layers]
    slowest = sorted((row for row in bars if row[1]), key=lambda row: -max(bar.value for bar in row[1]))
    rows = [(f"{layer.name} ({layer.op})", its_bars) for layer, its_bars in slowest[:MAX_BARS]]
    yield BarChart(rows, legend=_legend(report, basis))
    if len(bars) > _MANY_LAYERS:
        columns = [
            (number, bar._replace(text=f"{layer.name}: {bar.text} {bar.style}"))
            for number, (layer, its_bars) in enumerate(bars, 1)
            for bar in its_bars
        ]
        yield ColumnChart(columns, f"All {counted(len(bars), 'layer')}, from first to last")


def layer_table(report: Diagnosis, full: bool) -> Table:
    """List every layer in order. A summary lists only the layers with the most subnormal operations."""
    layers = list(enumerate(report.layers, 1))
    if not full:
        layers = [(number, layer) for number, layer in layers if layer.subnormal_ops]
        layers.sort(key=lambda row: -row[1].subnormal_ops)
    # If subnormals aren't slow on this CPU, any gain from flushing or clamping has another cause, so the
    # summary omits it (engine=None).
    engine = report.summary.engine if full or report.machine.has_penalty else None
    time = report.layer_time_basis
    counts, timings = ("subnormal ops", "basis", "projected"), (time, "flushed", "clamped")
    return Table(
        ("#", "layer", "op", "output", *counts, *timings, "fused into"),
        [[Number.of(number), *_layer_cells(layer, engine)] for number, layer in layers],
        _MAX_ROWS,
        "layer",
        droppable=("clamped", "op", "flushed", time),
        detail=("#", "output", "basis", "fused into"),
    )


def _layer_cells(layer: Layer, replay_engine: str | None) -> list[str]:
    count, added = layer.subnormal_ops, layer.projected_seconds
    speedups = {
        replay.mode: _speedup_cell(replay) for replay in layer.replays if replay.engine == replay_engine
    }
    return [
        layer.name,
        next(iter(layer.operators), layer.op).strip("_"),
        shape(layer.output_shape),
        Number(f"{'~' * (count > 0 and layer.basis == 'estimated')}{count:,}", count, highlighted=count > 0),
        layer.basis,
        Number(f"+{duration(added)}", added) if count else "",
        Number("fused") if layer.fused_into else Number.time(layer.seconds),
        speedups.get("ftz", ""),
        speedups.get("clamp", ""),
        layer.fused_into or "",
    ]


def causes_section(report: Diagnosis) -> Section:
    ops = {layer.name: layer.op for layer in report.layers}
    rows = [
        (
            cause.tensor if cause.kind in ("weight", cause.tensor) else f"{cause.tensor} ({cause.kind})",
            Number.percent(cause.share),
            Number.of(len(cause.channels) or None),
            " → ".join(_shorten_path([ops.get(name, name) for name in cause.path], 2, 1)),
            "".join(cause.path[-1:]),
            ", ".join(cause.together_with),
        )
        for cause in report.causes
    ]
    notable = sum(cause.share >= 0.005 for cause in report.causes[:_MAX_ROWS])
    table = Table(
        ("cause", "share", "channels", "through", "slows", "together with"),
        rows,
        max(notable, 1),
        "cause",
        droppable=("channels", "through", "slows"),
        detail=("together with",),
        collapsed_as="The causes as a table",
    )
    return Section("causes", "Causes", [CauseCards([_cause_card(cause) for cause in report.causes]), table])


def _shorten_path(path: list[str], head: int, tail: int) -> list[str]:
    return path if len(path) <= head + 1 + tail else [*path[:head], "…", *path[-tail:]]


def _cause_card(cause: Cause) -> CauseCard:
    text = _CAUSE_KINDS[cause.kind]
    if cause.channels:
        text += f" Channel{'s' * bool(cause.channels[1:])} {listed(cause.channels, 12)}."
    if cause.removed_alone is not None:
        text += f" Zeroing only its tiny values removes {percent(cause.removed_alone)} of the operations."
    if cause.together_with:
        text += f" It must be cleaned with {listed(cause.together_with, 4)}, in the same channels."
    path = [cause.tensor, *_shorten_path(cause.path, 3, 3)]
    return CauseCard(percent(cause.share), path, text, cause.layers, cause.exponents)


def step_facts(report: Diagnosis) -> Iterator[Fact]:
    """Summarise the subnormal operations in each call of the model, with --state or --generate."""
    if not report.steps[1:] or not any(step.subnormal_ops for step in report.steps):
        return
    first, *later = report.steps
    worst = max(later, key=lambda step: step.subnormal_ops)
    if first.projected_slowdown is None:  # --state; steps have a projected slowdown only with --generate
        shown = dict.fromkeys((first, worst, later[-1]))
        yield Fact("by step", ", ".join(f"{step.subnormal_ops:,} at step {step.step:,}" for step in shown))
        return
    for label, step, which in (
        ("prompt", first, ""),
        ("cached", worst, f" in the worst of {len(later):,} steps"),
    ):
        cost = f"a projected {times(step.projected_slowdown or 1)}"
        yield Fact(label, f"{counted(step.subnormal_ops, 'operation')}{which}, {cost}")


def step_time_facts(report: Diagnosis) -> Iterator[Fact]:
    """With --generate, give the time of the prompt and of a later token. With --state, give a step's."""
    seconds = {step.step: step.seconds for step in report.steps if step.seconds is not None}
    later = [time for step, time in seconds.items() if step]
    if not later:
        return
    if rate := report.summary.tokens_per_second:
        if 0 in seconds:
            yield Fact("measured", "for the prompt, up to its first token", duration(seconds[0]))
        is_batch = any(sizes[:1] > [1] for name, sizes in report.inputs.shapes.items() if "input" in name)
        speed = f"{rate:,.{int(rate < 100)}f} tokens a second" + " in each sequence" * is_batch
        yield Fact("measured", f"for each later token, on average: {speed}", duration(1 / rate))
        return
    worst = report.summary.worst_step
    at_worst = f", and {duration(seconds[worst])} at step {worst:,}" if worst and worst in seconds else ""
    median = duration(statistics.median(seconds.values()))
    yield Fact("measured", f"per step (the median of {len(seconds):,}){at_worst}", median)


def _steps_section(report: Diagnosis) -> Section:
    blocks: list[Block] = [
        Prose(f"None of the {counted(len(report.steps), 'step')} has a subnormal operation.")
    ]
    if any(step.subnormal_ops for step in report.steps):
        columns = [
            (step.step, Bar("counted", step.subnormal_ops, f"step {step.step}: {step.subnormal_ops:,}"))
            for step in report.steps
        ]
        blocks = [ColumnChart(columns, f"Subnormal operations in each step, {count_basis(report)}")]
    if (first := report.summary.first_costly_step) is not None:
        blocks.append(Prose(f"The slowdown begins at step {first}."))
    if timed := [
        (step.step, Bar("measured", step.seconds, f"step {step.step}: {duration(step.seconds)}"))
        for step in report.steps
        if step.seconds
    ]:
        blocks.append(ColumnChart(timed, "The time of each step, measured"))
    return Section("steps", "Cost by step", blocks)


def replays_section(report: Diagnosis) -> Section:
    replays = [(layer.name, replay) for layer in report.layers for replay in layer.replays]
    note = no_difference_note([replay for _, replay in replays], report.machine)
    table = replay_table(replays, show_speedups=not note)
    introduction = (
        "Each affected layer was run alone: unchanged (as-is), with flush-to-zero (ftz), "
        f"and with its tiny values zeroed (clamp). {note}"
    )
    collapsed_as = counted(len(replays), "replay") if note else ""
    return Section("replays", "Replays", [table._replace(collapsed_as=collapsed_as)], introduction)


def no_difference_note(replays: Sequence[Replay], machine: Machine) -> str:
    """Return a sentence on why no replay shows a change in speed. It is "" if one does, or none ran."""
    if not replays or any(replay.speedup for replay in replays if replay.mode != "as-is"):
        return ""
    if not any(replay.is_timed for replay in replays):
        return "These runs were not timed, since subnormals don't slow this CPU. --thorough times them."
    why = "" if machine.has_penalty else ": this CPU has no subnormal penalty"
    return f"The modes make no measurable difference{why}."


def replay_table(replays: Sequence[tuple[str, Replay]], show_speedups: bool) -> Table:
    """`replays` holds pairs of a layer's name and a replay. If all names are "", that column is hidden."""
    rows = [
        (
            layer,
            replay.engine,
            replay.device[:3],  # CPU or GPU
            replay.mode,
            Number.time(replay.seconds if replay.is_timed else None),
            Number(" to ".join(map(duration, replay.interval)), replay.interval[0])
            if replay.is_timed
            else "",
            _speedup_cell(replay) if show_speedups else "",
            "" if replay.mode == "as-is" else Number.of(replay.max_error, ".2g") or Number("not finite"),
            _SUBNORMAL_SEEN[replay.subnormal_seen],
        )
        for layer, replay in replays
    ]
    figures = "measured", "95% interval", "against as-is", "output error"
    return Table(
        ("layer", "engine", "device", "mode", *figures, "subnormals"),
        rows,
        droppable=("95% interval",),
        detail=("device",) if show_speedups else ("device", "95% interval"),
    )


def _speedup_cell(replay: Replay) -> str:
    if replay.mode == "as-is" or not replay.is_timed:
        return ""
    if not (ratio := replay.speedup):
        return Number("same", 1)
    return Number(f"{times(ratio)} faster" if ratio > 1 else f"{times(1 / ratio)} slower", ratio)
