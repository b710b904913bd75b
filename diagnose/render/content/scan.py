"""The sentences and tables in the report of `scan`, which counts the subnormals that model files store.

A suspect is a tensor that stores subnormals or many tiny values (below 1.08e-19), and so may slow the model.
A trend is those counts over the checkpoints of one training run, and decay begins at the first checkpoint
with a suspect. A summary is the short form of the report, for which `full` is false.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from os.path import commonpath
from pathlib import Path

from layerlag.diagnose.base.wording import counted, shape
from layerlag.diagnose.render.blocks import (
    Action,
    Actions,
    Block,
    Fact,
    Facts,
    Note,
    Notes,
    Number,
    Prose,
    Section,
    Table,
    Verdict,
)
from layerlag.diagnose.render.charts import Bar, BarChart
from layerlag.diagnose.render.content.findings import fix_steps, note_for, notes_section, verdict_tone
from layerlag.diagnose.report.base import Finding
from layerlag.diagnose.report.scan import FileScan, Scan, TensorScan, Trend

_MAX_ROWS = 8
_MAX_TRENDS = 2
_MAX_NOTES = 5
_BAR_WIDTH = 16


def scan_blocks(report: Scan, full: bool) -> Iterator[Block]:
    tensors = [tensor for file in report.files for tensor in file.tensors]
    suspect_files = sorted((file for file in report.files if file.suspects), key=_totals, reverse=True)
    trend_limit = None if full else _MAX_TRENDS
    # A summary shows a training run that has no suspects only if nothing else was scanned.
    trends = [t for t in report.trends if full or t.began_at or len(t.checkpoints) == len(report.files)]
    trends = trends[:trend_limit]
    yield _verdict(report, tensors)
    for onset in [finding for finding in report.findings if finding.code == "decay-began"][:trend_limit]:
        yield Prose(f"{onset.message} {onset.fix or ''}")
    yield Actions(list(_actions(report, suspect_files, full)))
    if full:
        yield _total_facts(tensors)
        yield Section(
            "errors", "Files that could not be read", [Prose(item.message) for item in report.errors]
        )
    skipped = Table(
        ("not read", "what it is"), [(f.path, f.reason) for f in report.skipped], _MAX_ROWS, "file"
    )
    yield Section("skipped", "Models in formats that layerlag doesn't read", [skipped])
    in_trends = {point.path for trend in trends for point in trend.checkpoints}
    others = [file for file in suspect_files if file.path not in in_trends]
    if not full:
        yield _tensor_table(others[0].suspects) if len(others) == 1 and not trends else _file_table(others)
    yield from (_trend_section(trend, number, full) for number, trend in enumerate(trends, 1))
    for number, file in enumerate(report.files if full else [], 1):
        table = _tensor_table([*file.suspects, *(tensor for tensor in file.tensors if not tensor.suspect)])
        notes = Notes([Note("note", note) for note in file.notes])
        yield Section(f"file-{number}", f"{file.path} ({file.format})", [table, notes])
    if full:
        yield notes_section(Notes([note_for(f) for f in report.findings if f.code != "decay-began"]))
    else:
        yield _summary_notes(report, suspect_files or [file for file in report.files if file.tensors])


def _verdict(report: Scan, tensors: Sequence[TensorScan]) -> Verdict:
    files, suspect_files = report.files, sum(bool(file.suspects) for file in report.files)
    extent = f"{counted(len(tensors), 'tensor')} ({counted(sum(t.size for t in tensors), 'value')})"
    if len(files) == 1:
        subject = files[0].path
        found = counted(len(files[0].suspects), "suspect") if suspect_files else "no suspects"
        text = f"{subject}: {found} in {extent}."
    else:
        subject = counted(len(files), "file")
        text = f"Suspects in {suspect_files or 'none'} of {subject}, with {extent} in all."
    text += f" {counted(len(report.errors), 'file')} could not be read." if report.errors else ""
    text += f" Skipped {counted(len(report.skipped), 'model file')}." if report.skipped else ""
    names = [name for file in files for name in (file.path, Path(file.path).name)]
    tone = verdict_tone(report, has_doubt=bool(suspect_files or report.errors or report.skipped))
    return Verdict(text, tone, subject, names + [tensor.name for tensor in tensors])


def _total_facts(tensors: Sequence[TensorScan]) -> Facts:
    totals = {
        "subnormal values": sum(tensor.subnormal for tensor in tensors),
        "tiny values, below 1.08e-19": sum(tensor.tiny for tensor in tensors),
        f"values in {counted(len(tensors), 'tensor')}": sum(tensor.size for tensor in tensors),
    }
    return Facts([Fact("counted", text, f"{total:,}") for text, total in totals.items()])


def _findings_about(file: FileScan, findings: Sequence[Finding]) -> Iterator[Finding]:
    return (finding for finding in findings if finding.message.startswith(f"{file.path} "))


def _actions(report: Scan, suspect_files: Sequence[FileScan], full: bool) -> Iterator[Action]:
    """Yield one fix for each file with suspects, or for only the worst file in a summary."""
    fixable = [finding for finding in report.findings if finding.severity == "suspect" and finding.fix]
    for file in suspect_files if full else suspect_files[:1]:
        for finding in islice(_findings_about(file, fixable), 1):
            name = (
                "The worst file" if suspect_files[1:] else Path(file.path).name if report.files[1:] else "It"
            )
            note = Note(finding.severity, f"{file.path if full else name} stores values that may be slow.")
            yield Action(note, list(fix_steps(finding.fix or "")))


def _summary_notes(report: Scan, main_files: Sequence[FileScan]) -> Notes:
    """Collect every file's notes, and the findings of severity "note" if `main_files` is a single file."""
    notes = [note.replace(file.path, Path(file.path).name) for file in report.files for note in file.notes]
    remarks = [
        Note("note", finding.message.replace(file.path, "It", 1))
        for file in (main_files if len(main_files) == 1 else [])
        for finding in _findings_about(file, report.findings)
        if finding.severity == "note"
    ]
    return Notes([Note("note", note) for note in dict.fromkeys(notes)], remarks, _MAX_NOTES)


def _tensor_table(tensors: Sequence[TensorScan]) -> Table:
    rows = [
        (
            tensor.name,
            tensor.dtype,
            shape(tensor.shape),
            *(Number.of(count, highlighted=tensor.suspect) for count in (tensor.subnormal, tensor.tiny)),
            *map(Number.of, (tensor.zero, tensor.nonfinite, tensor.dead_channels)),
            "yes" if tensor.suspect else "",
        )
        for tensor in tensors
    ]
    return Table(
        ("tensor", "dtype", "shape", "subnormal", "tiny", "zero", "non-finite", "dead channels", "suspect"),
        rows,
        _MAX_ROWS,
        "suspect",
        droppable=("non-finite", "zero", "dtype", "shape"),
        detail=("dead channels", "suspect"),
    )


def _file_table(files: Sequence[FileScan]) -> Table:
    rows = [(file.path, file.format, *map(Number.of, _totals(file)), file.suspects[0].name) for file in files]
    headings = "file", "format", "subnormal", "tiny", "worst tensor"
    return Table(headings, rows, _MAX_ROWS, "file", droppable=("format", "worst tensor"))


def _trend_section(trend: Trend, number: int, full: bool) -> Section:
    """Show the counts by checkpoint.

    In a long run, a summary keeps a few evenly spaced checkpoints, the first with a suspect, and the one
    before that.
    """
    points = trend.checkpoints
    folder = Path(commonpath([point.path for point in points]))
    title, largest = f"{len(points):,} checkpoints in {folder}", max(p.subnormal + p.tiny for p in points)
    if not full and len(points) > _MAX_ROWS:
        onset = next((index for index, point in enumerate(points) if point.path == trend.began_at), 0)
        spaced = {round(step * (len(points) - 1) / (_MAX_ROWS - 3)) for step in range(_MAX_ROWS - 2)}
        points = [points[index] for index in sorted({*spaced, onset, max(onset - 1, 0)})]
    rows, bars = [], []
    for point in points:
        name, total = str(Path(point.path).relative_to(folder)), point.subnormal + point.tiny
        text_bar = "█" * -(-_BAR_WIDTH * total // max(largest, 1))
        rows.append((name, *map(Number.of, (point.subnormal, point.tiny, point.tensors)), text_bar))
        bars.append((name, [Bar("counted", total, f"{total:,}")]))
    headings = title, "subnormal", "tiny", "tensors", ""
    table = Table(headings, rows, droppable=("",), collapsed_as="The same counts as a table")
    introduction = "" if trend.began_at else "No checkpoint has a suspect tensor."
    return Section(
        f"trend-{number}", "Subnormal and tiny values during training", [BarChart(bars), table], introduction
    )


def _totals(file: FileScan) -> tuple[int, int]:
    return sum(tensor.subnormal for tensor in file.suspects), sum(tensor.tiny for tensor in file.suspects)
