"""Pieces that every terminal report shares."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table

from layerlag.diagnose.render.text import plain
from layerlag.diagnose.report.base import Finding

SEVERITY_STYLES = {"problem": "bold red", "suspect": "bold yellow", "advice": "cyan", "note": "dim"}


def table(*headings: str, numeric: Iterable[int] = (), headed: bool = True) -> Table:
    """A borderless table. Long names fold onto a second line, and are never cut."""
    grid = Table(box=None, pad_edge=False, header_style="dim", show_header=headed)
    right = set(numeric)
    for index, heading in enumerate(headings):
        grid.add_column(plain(heading), justify="right" if index in right else "left", overflow="fold")
    return grid


def print_findings(console: Console, findings: Iterable[Finding]) -> None:
    for finding in findings:
        console.print(
            plain(f"{finding.severity}: ", SEVERITY_STYLES[finding.severity]) + plain(finding.message)
        )
        if finding.fix and finding.severity != "note":
            for line in finding.fix.splitlines():
                console.print(plain(f"  {line}"), soft_wrap=True)


def print_notes(console: Console, notes: Sequence[str]) -> None:
    if notes:
        console.print()
    for note in notes:
        console.print(plain(note, "dim"))
