"""The result of `clean`."""

from collections.abc import Iterator

from layerlag.diagnose.render.outline.blocks import Block, Facts, Prose, Table, Unbroken
from layerlag.diagnose.render.outline.findings import Agenda
from layerlag.diagnose.report.cleaning import Change, Cleaning

_MOST_ROWS = 8
_MOST_FILES = 3


def outline(report: Cleaning, everything: bool) -> Iterator[Block]:
    agenda, files = Agenda(report.findings, everything), [report.output or "", *report.companions]
    yield Unbroken([*files, *(item.tensor for item in report.changes), *(w.tensor for w in report.withheld)])
    engine = f"{report.summary.engine}: " if report.summary.engine else ""
    yield Prose(engine + report.summary.verdict, "bad" if report.reaches("problem") else "strong")
    yield from agenda.actions()
    yield Facts([*written(files, everything), *(("proof", sentence) for sentence in report.proven)])
    yield changed(report.changes, everything)
    withheld = [f"{item.tensor}: {item.reason}." for item in report.withheld[1:] if everything]
    yield agenda.notes([*withheld, *report.notes])


def changed(changes: list[Change], everything: bool) -> Table:
    shown = changes if everything else sorted(changes, key=lambda change: -change.values)
    rows = [(change.tensor, f"{change.threshold:.3g}", f"{change.values:,}") for change in shown]
    return Table(("tensor", ">threshold", ">values zeroed"), rows, _MOST_ROWS, "tensor")


def written(files: list[str], everything: bool) -> list[tuple[str, str]]:
    paths = [path for path in files if path]
    if not everything and len(paths) > _MOST_FILES:
        paths = [paths[0], f"and {len(paths) - 1:,} more files"]
    return [("wrote", path) for path in paths]
