"""The result of `clean` in the terminal."""

from rich.console import Console

from layerlag.diagnose.base.wording import counted
from layerlag.diagnose.render.terminal.parts import plain, print_findings, print_notes, table
from layerlag.diagnose.report.cleaning import Cleaning

_MOST_ROWS = 8


def render(console: Console, report: Cleaning, everything: bool) -> None:
    engine = f"{report.summary.engine}: " if report.summary.engine else ""
    console.print(plain(engine + report.summary.verdict, "bold"))
    changes = report.changes if everything else sorted(report.changes, key=lambda c: -c.values)[:_MOST_ROWS]
    if changes:
        grid = table("tensor", "threshold", "values zeroed", numeric=(1, 2))
        for change in changes:
            grid.add_row(plain(change.tensor), f"{change.threshold:.3g}", f"{change.values:,}")
        console.print()
        console.print(grid)
    if rest := len(report.changes) - len(changes):
        console.print(plain(f"and {counted(rest, 'more tensor')}; --all lists them", "dim"))
    if report.findings:
        console.print()
        print_findings(console, report.findings)
    withheld = [f"{item.tensor}: {item.reason}." for item in report.withheld[1:] if everything]
    print_notes(console, [*withheld, *report.proven, *report.notes])
    if report.output:
        console.print()
        console.print(plain(f"Wrote {', '.join([report.output, *report.companions])}"), soft_wrap=True)
