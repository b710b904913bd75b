"""The report of `machine` in the terminal."""

from rich.console import Console

from layerlag.diagnose.render.machine import machine_facts
from layerlag.diagnose.render.terminal.parts import plain, print_findings, table
from layerlag.diagnose.report.machine import MachineReport


def render(console: Console, report: MachineReport, everything: bool) -> None:
    console.print(plain(report.verdict, "bold"))
    console.print()
    facts = table("", "", headed=False)
    for name, fact in {**machine_facts(report.machine), **(report.details if everything else {})}.items():
        facts.add_row(plain(name, "dim"), plain(fact))
    console.print(facts)
    console.print()

    grid = table("instruction", "with", "measured ns", "ordinary", "flushed", "counted", numeric=(2, 3, 4))
    for penalty in report.machine.penalties:
        grid.add_row(
            plain(penalty.operation),
            plain(penalty.operand),
            plain(f"{penalty.ns:.2f}", "bold red" if report.machine.stalls_on(penalty) else ""),
            f"{penalty.normal_ns:.2f}",
            f"{penalty.flushed_ns:.2f}",
            "yes" if penalty.counted else "no",
        )
    console.print(grid)
    print_findings(console, report.findings)
