"""The sentences and tables in the reports of `diagnose`, `compare`, `demo` and `replay`.

The verdict is a report's conclusion, which the tables and charts of evidence.py and time_use.py support. A
finding is one thing that was found, with the severity "problem", "suspect" (a possible problem), "advice" or
"note". Its gain is the speed-up that its fix gives. The target is the CPU for which slowdowns are projected.
A summary is the short form of a report, for which `full` is false.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from layerlag.diagnose.base.wording import (
    VALUE_SIZE,
    counted,
    duration,
    on_threads,
    sentences,
    shape,
    size_of,
    times,
)
from layerlag.diagnose.render.blocks import Block, Fact, Facts, Gain, Number, Prose, Section, Table, Verdict
from layerlag.diagnose.render.charts import BarChart
from layerlag.diagnose.render.content import evidence, time_use
from layerlag.diagnose.render.content.findings import FindingBlocks, as_sentence, measured_gain, verdict_tone
from layerlag.diagnose.render.content.machine import setup_section
from layerlag.diagnose.report.base import Finding
from layerlag.diagnose.report.diagnosis import UNSETTLED, Comparison, Demo, Diagnosis, ReplayReport
from layerlag.diagnose.report.targets import PROBLEM_SLOWDOWN

_MAX_PAIRS = 3
_SWAPS_NOTE = "The worst layers were also run with each model's weights on each model's activations."


def diagnose_blocks(report: Diagnosis, full: bool) -> Iterator[Block]:
    findings, text = _finding_blocks(report, full), _verdict_text(report)
    yield from _verdict_blocks(report, text, report.model)
    yield from findings.actions()
    speed = time_use.speed_facts(report, text) if full or not evidence.is_slowed(report) else ()
    facts = *_count_facts(report), *_time_facts(report), *speed, *time_use.rescaling_facts(report)
    yield Facts([_input_fact(report), *facts])
    yield evidence.engines_section(report)
    yield from _evidence_blocks(report, full)
    yield findings.notes(report.notes)
    if full:
        yield from _full_report_sections(report)


def _verdict_text(report: Diagnosis) -> str:
    """State each problem that isn't about subnormals, and then the verdict on subnormals.

    If there is no problem, one more sentence may follow. It gives the first finding of severity "suspect", or
    else the best gain, or else says that the model runs near the hardware's peak speed.
    """
    problems = [f for f in report.findings if f.severity == "problem" and f.kind != "subnormal"]
    parts = [*map(_first_sentence, problems), report.summary.verdict]
    if not report.reaches("problem"):
        suspects = [f for f in report.findings if f.severity == "suspect" and f.code != UNSETTLED]
        parts += map(_first_sentence, suspects[:1])
    if not report.reaches("suspect"):
        if gains := [gain for finding in report.findings if (gain := _gain(report, finding))]:
            parts.append(f"The best change below gains {max(gains, key=lambda gain: gain.ratio)}.")
        elif report.breakdown and report.breakdown.at_limit:
            parts.append(report.breakdown.conclusion)
    return " ".join(parts)


def _verdict_blocks(report: Diagnosis, text: str, subject: str) -> Iterator[Block]:
    """Yield the verdict, and a warning if some layers did not run."""
    names = [report.model, report.inputs.shown, *report.inputs.shapes]
    names += [layer.name for layer in report.layers] + [cause.tensor for cause in report.causes]
    names += [item.layer for item in report.skipped]
    yield Verdict(
        f"{report.summary.setting}: {text}", verdict_tone(report, bool(report.skipped)), subject, names
    )
    if skipped := report.skipped:
        first = next((item for item in skipped if "depends on" not in item.reason), skipped[0])
        with_weights = sum(item.has_weights for item in skipped)
        extent = counted(len(skipped), "layer") + f", {with_weights:,} with weights" * bool(with_weights)
        yield Prose(f"Left out: {extent} ({first.layer}: {first.reason}).", "warning")


def _finding_blocks(report: Diagnosis, full: bool) -> FindingBlocks:
    # In reports that layerlag's first release saved, a finding has its shell command in `fix`, not `command`.
    findings = [
        replace(f, command=f.fix) if f.fix and f.fix == report.next_command else f for f in report.findings
    ]
    return FindingBlocks(findings, full, partial(_gain, report))


def _input_fact(report: Diagnosis) -> Fact:
    inputs = report.inputs
    source = inputs.shown + " (synthetic)" * (inputs.synthetic and "synthetic" not in inputs.shown)
    source += f", the worst of {len(inputs.sources)}" if inputs.sources[1:] and not report.steps else ""
    shapes = size_of(inputs.shapes)
    return Fact("input", source + f", {shapes}" * bool(shapes))


def _count_facts(report: Diagnosis) -> Iterator[Fact]:
    summary, target = report.summary, report.target
    if count := summary.subnormal_ops:
        lanes = target.lanes if summary.hardware_ops is None else report.machine.lanes
        operations = f"subnormal operation{'s' * (count != 1)} per run, with {lanes} vector lanes"
        yield Fact(evidence.count_basis(report), operations, f"{count:,}")
        cost = f"{'an assumed' if target.assumed else 'its measured'} {target.ns_per_op:.3g} ns each"
        converted = report.deployments[0].target_ops if report.deployments else None
        what = (
            f"whose {target.lanes} lanes make that about {converted:,} operations, at" if converted else "at"
        )
        yield Fact(
            "projected", f"slowdown on {target.name}, {what} {cost}", times(summary.projected_slowdown)
        )
    yield from evidence.step_facts(report)
    if report.deployments and (change := report.deployments[0].max_output_change):
        yield Fact("flushing", f"changes an output value by up to {change:.2g} of {VALUE_SIZE}")


def _time_facts(report: Diagnosis) -> Iterator[Fact]:
    summary = report.summary
    if summary.seconds is None:
        return
    if summary.measured_slowdown:
        yield Fact(
            "measured",
            "slowdown on this CPU, against a run with flush-to-zero",
            times(summary.measured_slowdown),
        )
    engines = [f"{on_threads(summary.threads)} in {summary.engine}"]
    for engine, seconds in summary.engine_seconds.items():
        ratio = summary.engine_slowdowns.get(engine)
        alone = "on one thread, " * (summary.threads > 1)
        flushed = f" ({alone}{times(ratio)} its time with flush-to-zero)" if ratio else ""
        engines.append(f"{duration(seconds)} in {engine}{flushed}")
    yield Fact("measured", ", ".join(engines), duration(summary.seconds))
    if summary.threads > 1 and summary.one_thread_seconds:
        yield Fact("measured", "on one thread, like the layers' times", duration(summary.one_thread_seconds))
    yield from evidence.step_time_facts(report)
    if summary.measured_slowdown or any(summary.engine_slowdowns.values()):
        return
    if not report.machine.has_penalty and summary.subnormal_ops:
        flushing = "; flushing makes no measurable difference" if summary.measured_interval else ""
        yield Fact("this CPU", f"has no subnormal penalty{flushing}")
    elif summary.measured_interval:
        yield Fact("flushing", "makes no measurable difference")


def _evidence_blocks(report: Diagnosis, full: bool) -> Iterator[Block]:
    """Lead with the subnormals if they are a problem, or else with the times. A summary stops there."""
    time, subnormals = [time_use.time_breakdown(report, full)], evidence.subnormal_sections(report, full)
    first, second = (subnormals, time) if evidence.is_slowed(report) else (time, subnormals)
    yield from first
    if full:
        yield from second


def _full_report_sections(report: Diagnosis) -> Iterator[Block]:
    skipped = Table(("layer", "reason"), [(item.layer, item.reason) for item in report.skipped])
    yield Section("skipped", "Layers that were left out", [skipped])
    yield evidence.replays_section(report)
    if report.explanation:
        yield from time_use.explanation_sections(report, report.explanation)
    yield Section("layers", "All layers", [evidence.layer_table(report, full=True)])
    facts = [Fact("model", f"{report.model} ({report.format})")]
    facts += [Fact("input", f"{name}: {shape(sizes)}") for name, sizes in report.inputs.shapes.items()]
    if (count := report.summary.hardware_ops) is not None:
        facts.append(Fact("hardware count", f"{count:,}, with {report.machine.lanes} vector lanes"))
    yield setup_section(report.machine, report.target, facts)


def _first_sentence(finding: Finding) -> str:
    return as_sentence(finding.headline or sentences(finding.message)[0])


def _gain(report: Diagnosis, finding: Finding) -> Gain | None:
    if finding.speedup or finding.severity in ("note", "suspect"):
        return measured_gain(finding)
    if finding.kind == "subnormal":
        return _subnormal_gain(report, finding)
    # In reports that layerlag's first release saved, a finding has no `speedup`. Take it from the last timing
    # experiment on the whole model that has the same `code` as the finding.
    experiments = report.explanation.experiments if report.explanation else []
    ratios = [item.speedup for item in experiments if (item.code, item.scope) == (finding.code, "model")]
    return Gain(ratios[-1], "measured") if ratios and ratios[-1] and ratios[-1] > 1 else None


def _subnormal_gain(report: Diagnosis, finding: Finding) -> Gain:
    """Return the fix's gain: measured if subnormals slow this CPU, and otherwise projected for the target.

    Flush-to-zero removes every subnormal operation, but zeroing tiny weights removes only those that weights
    cause. The exception is `untrapped_ops` (as in MKL's exp), which flush-to-zero may not remove. If there
    are any, the gain is always projected, and counts only this finding's causes if it has some.
    """
    slowdown, removed = report.summary.projected_slowdown, 1.0
    is_partial = finding.code == "subnormal-weight" and any(cause.kind != "weight" for cause in report.causes)
    measured = report.summary.measured_slowdown or 1.0
    if report.summary.untrapped_ops:
        own = [cause for cause in report.causes if finding.code == f"subnormal-{cause.kind}"]
        if is_partial := 0 < len(own) < len(report.causes):
            removed = min(sum(cause.share for cause in own), 1)
    elif measured >= PROBLEM_SLOWDOWN or (measured > 1 and report.machine.has_penalty):
        return Gain(measured, "measured", is_upper_bound=is_partial)
    elif is_partial:
        by_weights = sum(cause.share for cause in report.causes if cause.kind == "weight")
        by_operators = sum(cause.share for cause in report.causes if cause.kind == "operator")
        removed = min(by_weights, 1 - by_operators)
    remaining = max(1 + (slowdown - 1) * (1 - removed), 1)
    return Gain(slowdown / remaining, "projected", report.target.name, is_upper_bound=is_partial)


def compare_blocks(report: Comparison, full: bool) -> Iterator[Block]:
    findings, text = _finding_blocks(report, full), report.conclusion
    if full or report.reaches("suspect"):
        text = f"{_verdict_text(report)} {text}"
    yield from _verdict_blocks(report, text, _subject(report))
    yield from findings.actions()
    yield Facts([_input_fact(report), *_comparison_facts(report), *(_time_facts(report) if full else ())])
    yield evidence.engines_section(report)
    tables = [_pair_table(report, full), *_swap_tables(report, full)]
    yield Section("swaps", "The slow model against the fast model", tables, _SWAPS_NOTE * bool(report.swaps))
    if full:
        yield from _evidence_blocks(report, full)
    elif evidence.is_slowed(report):
        yield evidence.causes_section(report)
    yield findings.notes(report.notes)
    if full:
        yield from _full_report_sections(report)


def demo_blocks(report: Demo, full: bool) -> Iterator[Block]:
    def step(anchor: str, title: str, *blocks: Block) -> Section:
        return Section(anchor, title, blocks, title_in_summary=True)

    findings, before, after = _finding_blocks(report, full), report.summary, report.cleaned_summary
    yield Prose("".join(report.notes[:1]))
    yield Prose("1. diagnose: is the decayed model slow, and which tensors cause it?", "heading")
    yield from _verdict_blocks(report, before.verdict, _subject(report))
    yield Facts([*_count_facts(report), *_time_facts(report)])
    if full:
        yield from findings.actions()
    yield from _evidence_blocks(report, full) if full else [evidence.causes_section(report)]
    facts = Facts([Fact(fact.label, fact.line) for fact in _comparison_facts(report)])
    details: list[Block] = [facts, _pair_table(report, full)] if full else []
    yield step(
        "swaps",
        "2. compare: how does it differ from the healthy model?",
        Prose(report.conclusion, "strong"),
        *details,
        *_swap_tables(report, full),
    )
    yield step(
        "clean",
        "3. clean: write a copy without the tiny values, and check its outputs",
        Prose(report.cleaning.summary.verdict, "strong"),
    )
    change = f"{times(before.projected_slowdown)} to {times(after.projected_slowdown)}"
    yield step(
        "confirm",
        "4. confirm: diagnose the cleaned copy",
        Prose(after.verdict, "strong" if after.subnormal_ops else "good"),
        Prose(f"The projected slowdown went from {change}."),
        Prose("On a model of your own: `layerlag diagnose MODEL --input FILE`", "heading"),
    )
    if full:
        yield evidence.engines_section(report)
        yield findings.notes(report.notes[1:])
        yield from _full_report_sections(report)


def _subject(report: Comparison) -> str:
    return f"{report.model} against {report.fast_model}"


def _comparison_facts(report: Comparison) -> Iterator[Fact]:
    slow, fast = report.summary, report.fast_summary
    yield Fact("counted", f"subnormal operations against {fast.subnormal_ops:,}", f"{slow.subnormal_ops:,}")
    against = f"slowdown against {times(fast.projected_slowdown)} on {report.target.name}"
    yield Fact("projected", against, times(slow.projected_slowdown))
    if report.paired_seconds:
        ratio = times(report.measured_ratio) if report.measured_ratio else "no measurable difference"
        yield Fact(
            "measured", f"{' against '.join(map(duration, report.paired_seconds))}: {ratio} on this CPU"
        )
    if report.first_difference:
        yield Fact("differ", f"first in layer {report.first_difference}")


def _pair_table(report: Comparison, full: bool) -> Table:
    """List the two models' layers. A summary has those with the most extra subnormal operations."""
    differing = [pair for pair in report.pairs if pair.slow_ops != pair.fast_ops]
    pairs = report.pairs if full else sorted(differing, key=lambda pair: pair.fast_ops - pair.slow_ops)
    return Table(
        ("layer", "ops in slow", "measured", "ops in fast", "measured"),
        [(p.name, *_cells(p.slow_ops, p.slow_seconds), *_cells(p.fast_ops, p.fast_seconds)) for p in pairs],
        _MAX_PAIRS,
        "layer",
        droppable=("measured",),
        detail=() if report.measured_ratio else ("measured",),
        collapsed_as="Both models, layer by layer",
    )


def _swap_tables(report: Comparison, full: bool) -> Iterator[Table]:
    """Yield a table for each of the worst layers, or in a summary, only for the first.

    It has the layer's figures for each model's weights (the rows) on each model's activations (the columns).
    """
    for layer in list(dict.fromkeys(swap.layer for swap in report.swaps))[: None if full else 1]:
        rows = []
        for suffix, swaps in [("", report.swaps), *[(", tiny values zeroed", report.clamped_swaps)] * full]:
            for weights in ("slow", "fast"):
                row = [swap for swap in swaps if (swap.layer, swap.weights) == (layer, weights)]
                cells = [cell for swap in row for cell in _cells(swap.subnormal_ops, swap.seconds)]
                rows += [(f"{weights} weights{suffix}", *cells)] if len(row) == 2 else []
        headings = f"ops in {layer}", "slow activations", "measured", "fast activations", "measured"
        detail = () if report.machine.has_penalty else ("measured",)
        yield Table(headings, rows, len(rows), droppable=("measured",), detail=detail)


def _cells(subnormal_ops: int, seconds: float | None) -> tuple[str, str]:
    return Number.of(subnormal_ops, highlighted=True), Number.time(seconds)


def replay_blocks(report: ReplayReport, full: bool) -> Iterator[Block]:
    target, replays = report.target, report.replays
    count = f"{counted(report.subnormal_ops, 'subnormal operation')} counted with {target.lanes} vector lanes"
    cost = f", a projected {times(report.projected_slowdown)} slowdown on {target.name}"
    yield Verdict(
        f"{report.layer}: {count}{cost * bool(report.subnormal_ops)}.", verdict_tone(report), report.layer
    )
    findings = FindingBlocks([f for f in report.findings if full or f.severity != "note"], full)
    yield from findings.actions()
    note = evidence.no_difference_note(replays, report.machine)
    chart = BarChart.of_times(
        {f"{item.engine}, {item.mode}": item.seconds for item in replays if item.is_timed}
    )
    table = evidence.replay_table([("", replay) for replay in replays], show_speedups=not note)
    devices = {replay.engine: Fact(replay.engine, f"ran on {replay.device}") for replay in replays}
    yield Section(
        "replays", "Replays", [chart, table, *[Prose(note)] * bool(note), Facts([*devices.values()])]
    )
    yield findings.notes(report.notes)
    if full:
        yield setup_section(report.machine, target)
