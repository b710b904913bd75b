"""The report of `run`."""

from collections.abc import Iterator

from layerlag.diagnose.base.wording import percent
from layerlag.diagnose.render.outline.blocks import Block, Prose, Table
from layerlag.diagnose.render.outline.findings import Agenda
from layerlag.diagnose.render.run import library_name, run_basis, run_verdict
from layerlag.diagnose.report.run import RunReport

_MOST_PLACES = 12


def outline(report: RunReport, everything: bool) -> Iterator[Block]:
    agenda = Agenda(report.findings, everything)
    yield Prose(run_verdict(report.summary), "bad" if report.reaches("problem") else "strong")
    yield from agenda.actions()
    rows = [
        (
            f"{place.subnormal_ops:,}",
            percent(place.subnormal_ops / (report.summary.subnormal_ops or 1)),
            library_name(place),
            place.symbol or "",
            place.line or "",
        )
        for place in report.places
    ]
    headings = f">{run_basis(report.summary)}", ">share", "library", "symbol", "line"
    yield Table(headings, rows, _MOST_PLACES, "place")
    yield agenda.notes()
