"""The sentences and tables in the reports of `clean` and `optimize`, the two commands that write a model.

`clean` sets a model's tiny values to zero. `optimize` applies rewrites, which are changes to the graph that
make it faster. With `full` false, a function builds the short form of the report.
"""

from collections.abc import Iterator, Sequence

from layerlag.diagnose.base.wording import counted, duration, listed, named, sentences, size_of, times
from layerlag.diagnose.render.blocks import Block, Code, Fact, Facts, Number, Prose, Section, Table, Verdict
from layerlag.diagnose.render.charts import BarChart
from layerlag.diagnose.render.content.findings import FindingBlocks, fix_steps, verdict_tone
from layerlag.diagnose.report.base import Finding
from layerlag.diagnose.report.cleaning import Change, Cleaning
from layerlag.diagnose.report.optimization import KeptRewrite, ModelState, Optimization, TimedSize

_MAX_ROWS = 8
_MAX_DROPPED = 4
_MAX_FILES = 3


def clean_blocks(report: Cleaning, full: bool) -> Iterator[Block]:
    findings, summary, files = FindingBlocks(report.findings, full), report.summary, _written_files(report)
    names = [*files, *(item.tensor for item in report.changes), *(item.tensor for item in report.withheld)]
    engine = f"{summary.engine}: " if summary.engine else ""
    yield Verdict(engine + summary.verdict, verdict_tone(report), report.model, names)
    yield from findings.actions()
    figures = []
    if full:  # the short form omits these figures, since the verdict's sentence already gives them
        figures = [_zeroed_fact(report.changes)]
        if summary.subnormal_ops_before is not None and summary.subnormal_ops_after is not None:
            figures.append(_count_fact(summary.subnormal_ops_before, summary.subnormal_ops_after))
        figures += _output_change_facts(summary.max_output_change, summary.inputs_checked)
    yield Facts([*_file_facts(files, full), *figures, *(Fact("check", text) for text in report.proven)])
    yield _changes_section(report.changes)
    if full:
        withheld = Table(("tensor", "reason"), [(item.tensor, item.reason) for item in report.withheld])
        yield Section("withheld", "Tensors that were not fully cleaned", [withheld])
    yield findings.notes(report.notes)


def optimize_blocks(report: Optimization, full: bool) -> Iterator[Block]:
    int8 = [finding for finding in report.findings if finding.code == "int8" and finding.fix]
    findings = FindingBlocks([finding for finding in report.findings if finding not in int8], full)
    files = _written_files(report)
    names = [report.model, *files, *(layer for rewrite in report.rewrites for layer in rewrite.layers)]
    yield Verdict(report.summary.verdict, verdict_tone(report), report.model, names)
    yield from findings.actions()
    checks = [Fact("check", text) for text in report.proven]
    yield Facts([*_file_facts(files, full), *_before_and_after_facts(report, full), *checks])
    if len(report.sizes) > 1:
        yield _sizes_section(report.sizes)
    if full and report.before and report.after:
        yield _before_and_after_section(report.before, report.after)
    dropped = [(item.name, item.reason) for item in report.dropped]
    tables = (
        _rewrite_table(report.rewrites, full),
        Table(("dropped", "because"), dropped, _MAX_DROPPED, "rewrite"),
    )
    yield Section("rewrites", "Rewrites", tables)
    yield Facts(list(_effort_facts(report, full)))
    if report.usage:
        yield Section("usage", "To load and run it in Python", [Code(report.usage)], title_in_summary=True)
    yield from (_int8_section(finding, full, bool(report.usage)) for finding in int8)
    if full:
        yield _changes_section(report.changes)
    yield findings.notes(report.notes)


def _int8_section(finding: Finding, full: bool, has_other_code: bool) -> Section:
    """The note on int8. The short form prints its code only if int8 is faster and there is no other code."""
    text = finding.message if full else sentences(finding.message)[0]
    if full or ((finding.speedup or 0) > 1 and not has_other_code):
        return Section("int8", "int8", [Prose(f"note: {text}"), *fix_steps(finding.fix or "")])
    return Section("int8", "int8", [Prose(f"note: {text} --all shows the lines that reproduce it.")])


def _written_files(report: Cleaning | Optimization) -> list[str]:
    return [path for path in (report.output, *report.companions) if path]


def _file_facts(files: list[str], full: bool) -> list[Fact]:
    if not full and len(files) > _MAX_FILES:
        files = [files[0], f"and {len(files) - 1:,} more files"]
    return [Fact("wrote", path) for path in files]


def _zeroed_fact(changes: Sequence[Change]) -> Fact:
    values = sum(change.values for change in changes)
    text = f"tiny value{'s' * (values != 1)} zeroed in {counted(len(changes), 'tensor')}"
    return Fact("counted", text, f"{values:,}")


def _count_fact(before: int, after: int) -> Fact:
    return Fact("counted", "subnormal operations", f"{before:,} → {after:,}")


def _output_change_facts(change: float | None, inputs: int) -> Iterator[Fact]:
    if change is not None:
        text = f"is the largest relative change of an output, on {counted(inputs, 'input')}"
        yield Fact("measured", text, f"{change:.2g}")


def _changes_section(changes: Sequence[Change]) -> Section:
    rows = [
        (change.tensor, Number.of(change.threshold, ".3g"), Number.of(change.values))
        for change in sorted(changes, key=lambda change: -change.values)
    ]
    table = Table(("tensor", "threshold", "values zeroed"), rows, _MAX_ROWS, "tensor")
    return Section(
        "changes", "Cleaned tensors", [table], "Values smaller than the threshold were set to zero."
    )


def _before_and_after_facts(report: Optimization, full: bool) -> Iterator[Fact]:
    before, after, summary = report.before, report.after, report.summary
    if not (before and after):
        return
    if full and summary.speedup and summary.interval and summary.interval[0] > 1:
        yield Fact("measured", f"speed-up against {summary.baseline}", times(summary.speedup))
    interval = f" (95% interval: {' to '.join(map(times, summary.interval))})" if summary.interval else ""
    if len(report.sizes) < 2:  # with several input sizes, `_sizes_section` shows the times instead
        threads = counted(report.sizes[0].threads if report.sizes else 1, "thread")
        yield Fact(
            "measured", f"{duration(before.seconds)} → {duration(after.seconds)} on {threads}{interval}"
        )
    if full:
        yield from _output_change_facts(summary.max_output_change, summary.inputs_checked)
    yield Fact("nodes", f"{sum(before.operators.values()):,} → {sum(after.operators.values()):,}")
    if report.changes:
        yield _zeroed_fact(report.changes)
    if before.subnormal_ops or after.subnormal_ops:
        yield _count_fact(before.subnormal_ops, after.subnormal_ops)
        slowdowns = f"{times(before.projected_slowdown)} → {times(after.projected_slowdown)}"
        yield Fact("projected", f"slowdown from subnormals on {summary.target}", slowdowns)


def _effort_facts(report: Optimization, full: bool) -> Iterator[Fact]:
    if report.inapplicable:
        kept, names = counted(len(report.rewrites), "rewrite"), f": {', '.join(report.inapplicable)}" * full
        unused = f"{len(report.inapplicable)} that apply nowhere in this model{names}"
        yield Fact("tried", f"{kept} kept, {len(report.dropped)} dropped, and {unused}")
    if report.summary.elapsed_seconds:
        yield Fact("took", duration(report.summary.elapsed_seconds))


def _sizes_section(sizes: Sequence[TimedSize]) -> Section:
    rows = [
        (
            size_of(size.shapes),
            Number(duration(size.seconds_before), size.seconds_before),
            Number(duration(size.seconds_after), size.seconds_after),
            Number(times(size.speedup), size.speedup),
            " to ".join(map(times, size.interval)),
        )
        for size in sizes
    ]
    threads = counted(sizes[0].threads, "thread")
    headings = f"input, on {threads}", "before", "after", "measured gain", "interval"
    return Section("sizes", "Times at each input size", [Table(headings, rows, droppable=("interval",))])


def _before_and_after_section(before: ModelState, after: ModelState) -> Section:
    rows = [
        (op, Number.of(before.operators.get(op, 0)), Number.of(after.operators.get(op, 0)))
        for op in before.operators | after.operators
        if before.operators.get(op) != after.operators.get(op)
    ]
    chart = BarChart.of_times({"before": before.seconds, "after": after.seconds})
    table = Table(("operator", "nodes before", "nodes after"), rows)
    return Section("before-and-after", "Before and after", [chart, table])


def _rewrite_table(rewrites: Sequence[KeptRewrite], full: bool) -> Table:
    rows = [
        (
            item.name,
            Number.of(item.sites),
            Number.of(item.sites_left),
            _gain_cell(item),
            ", ".join(item.timed_with),
            listed(item.layers) if full else named(item.layers),
        )
        for item in sorted(rewrites, key=lambda rewrite: -(rewrite.speedup or 0))
    ]
    headings = "rewrite", "places", "places skipped", "measured gain", "gain includes", "in"
    return Table(
        headings, rows, _MAX_ROWS, "rewrite", droppable=("in",), detail=("places skipped", "gain includes")
    )


def _gain_cell(rewrite: KeptRewrite) -> Number:
    if not rewrite.speedup:
        return Number("too small to time", 1)
    others = f" with {len(rewrite.timed_with)} more" if rewrite.timed_with else ""
    return Number(times(rewrite.speedup) + others, rewrite.speedup)
