"""The report of `bench`: a table for each suite and device."""

from collections.abc import Iterator

from layerlag.diagnose.render.bench import LEGEND, NAME_COLUMNS, columns
from layerlag.diagnose.render.outline.blocks import Block, Prose, Table
from layerlag.diagnose.report.bench import Bench, Case

_SPARE = (">GB/s", ">of peak", ">GFLOP/s", ">error", ">time")


def outline(report: Bench, everything: bool) -> Iterator[Block]:
    for suite, conclusions in report.conclusions.items():
        cases = [case for case in report.cases if case.suite == suite]
        for device in dict.fromkeys(case.device for case in cases):
            yield Prose(f"{suite} on {device}", "heading")
            yield _table([case for case in cases if case.device == device], everything)
        yield from (Prose(conclusion, "strong") for conclusion in conclusions)
    if report.cases:
        machine = report.machine
        peaks = f"{machine.gflops:.0f} GFLOP/s and {machine.gb_per_second:.0f} GB/s"
        yield Prose(f"{machine.cpu}: one core peaks at {peaks}. {LEGEND}", "faint")
    yield from map(Prose, report.notes)


def _table(cases: list[Case], everything: bool) -> Table:
    cells = columns(cases, everything)
    headings = [">" * (index >= NAME_COLUMNS) + heading for index, heading in enumerate(cells)]
    return Table(headings, list(zip(*cells.values(), strict=True)), spare=_SPARE)
