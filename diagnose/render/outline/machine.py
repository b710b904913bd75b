"""The report of `machine`."""

from collections.abc import Iterator

from layerlag.diagnose.render.machine import machine_facts
from layerlag.diagnose.render.outline.blocks import Block, Facts, Prose, Table
from layerlag.diagnose.render.outline.findings import Agenda
from layerlag.diagnose.report.machine import MachineReport

_MOST_ROWS = 8


def outline(report: MachineReport, everything: bool) -> Iterator[Block]:
    machine, agenda = report.machine, Agenda(report.findings, everything)
    yield Prose(report.verdict, "strong")
    yield from agenda.actions()
    yield Facts(list({**machine_facts(machine), **(report.details if everything else {})}.items()))
    rows = [
        (
            case.operation,
            case.operand,
            *(f"{ns:.2f}" for ns in (case.ns, case.normal_ns, case.flushed_ns)),
            "yes" if case.counted else "no",
        )
        for case in machine.penalties
    ]
    headings = "instruction", "with", ">measured ns", ">ordinary", ">flushed", "counted"
    yield Table(headings, rows, _MOST_ROWS, "case", spare=(">flushed",))
    yield agenda.notes()
