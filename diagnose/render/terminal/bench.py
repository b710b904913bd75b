"""The report of `bench` in the terminal: a table for each suite and device."""

from rich.console import Console

from layerlag.diagnose.render.bench import LEGEND, NAME_COLUMNS, columns
from layerlag.diagnose.render.terminal.parts import plain, table
from layerlag.diagnose.report.bench import Bench, Case


def render(console: Console, report: Bench, everything: bool) -> None:
    for suite, conclusions in report.conclusions.items():
        cases = [case for case in report.cases if case.suite == suite]
        for device in dict.fromkeys(case.device for case in cases):
            console.print(plain(suite, "bold") + plain(f" on {device}"))
            _print_cases(console, [case for case in cases if case.device == device], everything)
        for conclusion in conclusions:
            console.print(plain(conclusion, "bold"))
        if conclusions:
            console.print()
    if report.cases:
        machine = report.machine
        peaks = f"{machine.gflops:.0f} GFLOP/s and {machine.gb_per_second:.0f} GB/s"
        console.print(plain(f"{machine.cpu}: one core peaks at {peaks}. {LEGEND}", "dim"))
    for note in report.notes:
        console.print(plain(note), soft_wrap=True)


def _print_cases(console: Console, cases: list[Case], everything: bool) -> None:
    cells = columns(cases, everything)
    grid = table(*cells, numeric=range(NAME_COLUMNS, len(cells)))
    for row in zip(*cells.values(), strict=True):
        grid.add_row(*map(plain, row))
    console.print(grid, "")
