"""Pieces that every terminal report shares."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from layerlag.diagnose.base.wording import printable
from layerlag.diagnose.report.base import Finding

SEVERITY_STYLES = {"problem": "bold red", "suspect": "bold yellow", "advice": "cyan", "note": "dim"}


def plain(text: str, style: str = "") -> Text:
    """Text that Rich will not read as markup."""
    return Text(printable(text), style=style)


def table(*headings: str, numeric: Iterable[int] = (), headed: bool = True) -> Table:
    """A borderless table. Long names fold onto a second line, and are never cut."""
    grid = Table(box=None, pad_edge=False, header_style="dim", show_header=headed)
    right = set(numeric)
    for index, heading in enumerate(headings):
        grid.add_column(plain(heading), justify="right" if index in right else "left", overflow="fold")
    return grid


def fitted_table(
    console: Console,
    columns: Sequence[str],
    rows: Sequence[Sequence[Text]],
    numeric: Iterable[int],
    spare: Sequence[str],
) -> Table:
    """Leaves out the `spare` columns, in that order, until no name has to be broken across lines."""
    widths = {
        heading: _width([heading, *(row[index].plain for row in rows)])
        for index, heading in enumerate(columns)
    }
    for heading in spare:
        if sum(widths.values()) + 2 * (len(widths) - 1) > console.width:
            del widths[heading]
    kept, right = [index for index, heading in enumerate(columns) if heading in widths], set(numeric)
    grid = table(*widths, numeric=[place for place, index in enumerate(kept) if index in right])
    grid.columns[0].no_wrap = widths[columns[0]] <= console.width * 2 // 3  # the others give way first
    for row in rows:
        grid.add_row(*(row[index] for index in kept))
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


def _width(cells: Sequence[str]) -> int:
    """A path can wrap at its arrows."""
    return max(len(part) for cell in cells for part in cell.split(" → "))
