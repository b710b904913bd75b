"""The report of `run` in the terminal."""

from rich.console import Console

from layerlag.diagnose.base.wording import counted, percent
from layerlag.diagnose.render.run import library_name, run_basis, run_verdict
from layerlag.diagnose.render.terminal.parts import plain, print_findings, print_notes, table
from layerlag.diagnose.report.run import RunReport

_MOST_PLACES = 12


def render(console: Console, report: RunReport, everything: bool) -> None:
    console.print(plain(run_verdict(report.summary), "bold"))
    shown = report.places if everything else report.places[:_MOST_PLACES]
    if shown:
        grid = table(run_basis(report.summary), "share", "library", "symbol", "line", numeric=(0, 1))
        for place in shown:
            grid.add_row(
                f"{place.subnormal_ops:,}",
                percent(place.subnormal_ops / (report.summary.subnormal_ops or 1)),
                *(plain(name or "–") for name in (library_name(place), place.symbol, place.line)),
            )
        console.print()
        console.print(grid)
    if hidden := len(report.places) - len(shown):
        print_notes(console, [f"--all lists {counted(hidden, 'more place')}."])
    print_findings(console, report.findings)
