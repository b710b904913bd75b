"""A scan in the terminal: one file's suspect tensors, or many files' totals and trends."""

import dataclasses
from collections.abc import Sequence
from os.path import commonpath
from pathlib import Path

from rich.console import Console

from layerlag.diagnose.base.wording import counted
from layerlag.diagnose.render.terminal.parts import plain, print_findings, table
from layerlag.diagnose.report.base import Finding
from layerlag.diagnose.report.scan import FileScan, Scan, TensorScan, Trend

_ROWS = 8
_FINDINGS = 6
_BAR = 20


def render(console: Console, report: Scan, everything: bool) -> None:
    console.print(plain(_verdict(report), "bold"))
    for item in report.skipped if everything else report.skipped[:_ROWS]:
        console.print(plain(f"Not read: {item.path} ({item.reason})", "yellow"))
    if not everything and (rest := report.skipped[_ROWS:]):
        console.print(plain(f"and {len(rest):,} more, which --all lists", "dim"))
    # A healthy run is worth its rows only where it is all that was scanned.
    trends = [t for t in report.trends if everything or t.began_at or len(t.checkpoints) == len(report.files)]
    in_runs = {point.path for trend in trends[:2] for point in trend.checkpoints}
    suspect = [file for file in report.files if file.suspects and file.path not in in_runs]
    if everything or (len(suspect) == 1 and not trends):
        for file in report.files if everything else suspect:
            _print_tensors(console, file, everything, titled=len(report.files) > 1)
    else:
        _print_files(console, suspect)
    for trend in trends if everything else trends[:2]:
        _print_trend(console, trend, everything)
    shown = report.findings if everything else _most_useful(report)
    notes = [note for file in report.files for note in file.notes]
    if shown or notes:
        console.print()
    print_findings(console, shown)
    for note in notes if everything else notes[:2]:
        console.print(plain(note, "dim"))
    if hidden := len(report.findings) - len(shown) + (0 if everything else len(notes[2:])):
        console.print(plain(f"Add --all for {counted(hidden, 'more finding')}, and every tensor.", "dim"))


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


def _most_useful(report: Scan) -> list[Finding]:
    """Many files have the same findings, so the last file with each speaks for the rest."""
    onsets = [finding for finding in report.findings if finding.code == "decay-began"]
    others = {finding.code: finding for finding in report.findings if finding.code != "decay-began"}
    chosen = [*onsets[:2], *others.values()]
    if len(report.files) > 2:
        chosen = [finding for finding in chosen if finding.severity != "note"] or chosen
    chosen = chosen[:_FINDINGS]
    fixes = [finding.fix for finding in chosen]
    return [dataclasses.replace(f, fix=None) if f.fix in fixes[n + 1 :] else f for n, f in enumerate(chosen)]


def _print_tensors(console: Console, file: FileScan, everything: bool, titled: bool) -> None:
    tensors = file.tensors if everything else file.suspects
    if not tensors:
        return
    console.print()
    if titled:
        console.print(plain(file.path, "bold"))
    grid = table("tensor", "dtype", "shape", "subnormal", "tiny", "zero", "non-finite", numeric=range(3, 7))
    for tensor in tensors if everything else tensors[:_ROWS]:
        style = "yellow" if tensor.suspect and everything else ""
        counts = (f"{count:,}" for count in (tensor.subnormal, tensor.tiny, tensor.zero, tensor.nonfinite))
        grid.add_row(plain(tensor.name, style), plain(tensor.dtype), _shape(tensor), *counts)
    console.print(grid)
    if not everything and len(tensors) > _ROWS:
        console.print(plain(f"and {counted(len(tensors) - _ROWS, 'more suspect')}", "dim"))


def _print_files(console: Console, files: Sequence[FileScan]) -> None:
    if not files:
        return
    ranked = sorted(files, key=lambda file: [-total for total in _totals(file)])
    grid = table("file", "format", "subnormal", "tiny", "worst tensor", numeric=(2, 3))
    for file in ranked[:_ROWS]:
        worst = plain(file.suspects[0].name)
        grid.add_row(plain(file.path), plain(file.format), *(f"{total:,}" for total in _totals(file)), worst)
    console.print()
    console.print(grid)
    if rest := ranked[_ROWS:]:
        console.print(plain(f"and {counted(len(rest), 'more file')}", "dim"))


def _print_trend(console: Console, trend: Trend, everything: bool) -> None:
    points, paths = trend.checkpoints, [Path(point.path) for point in trend.checkpoints]
    onset = next((index for index, point in enumerate(points) if point.path == trend.began_at), 0)
    spread = {round(step * (len(points) - 1) / (_ROWS - 3)) for step in range(_ROWS - 2)}
    shown = (
        range(len(points))
        if everything or len(points) <= _ROWS
        else sorted({*spread, onset, max(onset - 1, 0)})
    )
    home, most = Path(commonpath(paths)), max(point.subnormal + point.tiny for point in points)
    grid = table(
        f"{len(points):,} checkpoints in {home}", "subnormal", "tiny", "tensors", "", numeric=(1, 2, 3)
    )
    for index in shown:
        point = points[index]
        bar = "█" * -(-_BAR * (point.subnormal + point.tiny) // max(most, 1))
        counts = (f"{count:,}" for count in (point.subnormal, point.tiny, point.tensors))
        grid.add_row(plain(str(paths[index].relative_to(home))), *counts, plain(bar, "yellow"))
    console.print()
    console.print(grid)


def _totals(file: FileScan) -> tuple[int, int]:
    return sum(tensor.subnormal for tensor in file.suspects), sum(tensor.tiny for tensor in file.suspects)


def _shape(tensor: TensorScan) -> str:
    return "x".join(map(str, tensor.shape)) or "scalar"
