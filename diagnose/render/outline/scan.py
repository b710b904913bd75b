"""A scan: one file's suspect tensors, or many files' totals and trends."""

from collections.abc import Iterator, Sequence
from itertools import islice
from os.path import commonpath
from pathlib import Path

from layerlag.diagnose.base.wording import counted, shape
from layerlag.diagnose.render.outline.blocks import Action, Block, Notes, Prose, Table, Unbroken
from layerlag.diagnose.render.outline.findings import steps_of
from layerlag.diagnose.report.base import Finding
from layerlag.diagnose.report.scan import FileScan, Scan, Trend

_ROWS = 8
_TRENDS = 2
_NOTES = 5
_BAR = 16


def outline(report: Scan, everything: bool) -> Iterator[Block]:
    # A healthy run is worth its rows only where it is all that was scanned.
    trends = [t for t in report.trends if everything or t.began_at or len(t.checkpoints) == len(report.files)]
    trends = trends if everything else trends[:_TRENDS]
    suspect = sorted((file for file in report.files if file.suspects), key=_totals, reverse=True)
    in_runs = {point.path for trend in trends for point in trend.checkpoints}
    alone = [file for file in suspect if file.path not in in_runs]
    yield Unbroken(name for file in report.files for name in (file.path, Path(file.path).name))
    yield Unbroken(tensor.name for file in report.files for tensor in file.tensors)
    yield Prose(_verdict(report), "warning" if suspect or report.errors or report.skipped else "strong")
    onsets = [finding for finding in report.findings if finding.code == "decay-began"]
    for onset in onsets if everything else onsets[:_TRENDS]:
        yield Prose(f"{onset.message} {onset.fix or ''}")
    yield from _next_steps(report, suspect, everything)
    yield Table(("not read", "what it is"), [(f.path, f.reason) for f in report.skipped], _ROWS, "file")
    if everything or (len(alone) == 1 and not trends):
        yield from (_tensors(file, everything) for file in (report.files if everything else alone))
    else:
        yield _files(alone)
    yield from (_trend(trend, everything) for trend in trends)
    weighted = suspect or [file for file in report.files if file.tensors]
    yield _notes(report, [] if weighted[1:] else weighted, everything)


def _verdict(report: Scan) -> str:
    tensors = [tensor for file in report.files for tensor in file.tensors]
    extent = f"{counted(len(tensors), 'tensor')} ({counted(sum(t.size for t in tensors), 'value')})"
    unread = f" {counted(len(report.errors), 'file')} could not be read." if report.errors else ""
    unread += f" Passed over {counted(len(report.skipped), 'model file')}." if report.skipped else ""
    if len(report.files) == 1:
        (file,) = report.files
        found = counted(len(file.suspects), "suspect") if file.suspects else "no suspects"
        return f"{file.path}: {found} in {extent}.{unread}"
    suspects = sum(bool(file.suspects) for file in report.files)
    return f"Suspects in {suspects or 'none'} of {len(report.files):,} files, with {extent} in all.{unread}"


def _about(file: FileScan, findings: Sequence[Finding]) -> Iterator[Finding]:
    return (finding for finding in findings if finding.message.startswith(f"{file.path} "))


def _next_steps(report: Scan, files: Sequence[FileScan], everything: bool) -> Iterator[Action]:
    """The tables say all else that the findings about suspects do."""
    fixes = [finding for finding in report.findings if finding.severity == "suspect" and finding.fix]
    for number, file in enumerate(files if everything else files[:1], 1):
        for finding in islice(_about(file, fixes), 1):
            name = "The worst file" if files[1:] else Path(file.path).name if report.files[1:] else "It"
            headline = f"{file.path if everything else name} stores values that may be slow."
            yield Action(number, headline, list(steps_of(finding.fix or "")))


def _notes(report: Scan, detailed: Sequence[FileScan], everything: bool) -> Notes:
    """Remarks on each of many files would bury the suspects, so only the `detailed` ones get them."""
    if everything:
        rest = [(f.severity, f.message) for f in report.findings if f.code != "decay-began"]
        return Notes([*rest, *(("note", note) for file in report.files for note in file.notes)])
    notes = [note.replace(file.path, Path(file.path).name) for file in report.files for note in file.notes]
    seen = [
        finding.message.replace(file.path, "It", 1)
        for file in detailed
        for finding in _about(file, report.findings)
        if finding.severity == "note"
    ]
    return Notes([("note", note) for note in dict.fromkeys(notes)], [("note", note) for note in seen], _NOTES)


def _tensors(file: FileScan, everything: bool) -> Table:
    rows = [
        (
            tensor.name,
            tensor.dtype,
            shape(tensor.shape),
            *(f"{count:,}" for count in (tensor.subnormal, tensor.tiny, tensor.zero, tensor.nonfinite)),
            "suspect" if everything and tensor.suspect else "",
        )
        for tensor in (file.tensors if everything else file.suspects)
    ]
    title = file.path if everything else "tensor"
    headings = title, "dtype", "shape", ">subnormal", ">tiny", ">zero", ">non-finite", ""
    return Table(headings, rows, _ROWS, "suspect", spare=(">non-finite", ">zero", "dtype", "shape"))


def _files(files: Sequence[FileScan]) -> Table:
    rows = [
        (file.path, file.format, *(f"{total:,}" for total in _totals(file)), file.suspects[0].name)
        for file in files
    ]
    headings = "file", "format", ">subnormal", ">tiny", "worst tensor"
    return Table(headings, rows, _ROWS, "file", spare=("format", "worst tensor"))


def _trend(trend: Trend, everything: bool) -> Table:
    points, paths = trend.checkpoints, [Path(point.path) for point in trend.checkpoints]
    onset = next((index for index, point in enumerate(points) if point.path == trend.began_at), 0)
    spread = {round(step * (len(points) - 1) / (_ROWS - 3)) for step in range(_ROWS - 2)}
    few = sorted({*spread, onset, max(onset - 1, 0)})
    home, most = Path(commonpath(paths)), max(point.subnormal + point.tiny for point in points)
    rows = []
    for index in range(len(points)) if everything or len(points) <= _ROWS else few:
        point = points[index]
        bar = "█" * -(-_BAR * (point.subnormal + point.tiny) // max(most, 1))
        counts = (f"{count:,}" for count in (point.subnormal, point.tiny, point.tensors))
        rows.append((str(paths[index].relative_to(home)), *counts, bar))
    title = f"{len(points):,} checkpoints in {home}"
    return Table((title, ">subnormal", ">tiny", ">tensors", ""), rows, spare=("",))


def _totals(file: FileScan) -> tuple[int, int]:
    return sum(tensor.subnormal for tensor in file.suspects), sum(tensor.tiny for tensor in file.suspects)
