"""`layerlag report`."""

from pathlib import Path
from typing import Annotated

import typer

from layerlag.diagnose.cli.output import AllOption, HtmlOption, JsonOption, Output, TraceOption
from layerlag.diagnose.report.loading import load_report


def command(
    report: Annotated[
        Path, typer.Argument(metavar="REPORT.json", help="What a command printed with --json.")
    ],
    as_json: JsonOption = False,
    everything: AllOption = False,
    html: HtmlOption = None,
    trace: TraceOption = None,
) -> None:
    """Show a saved report again, or make a page or a trace of it. Nothing is measured."""
    output = Output(as_json, everything, html, trace)
    output.check(report)
    output.emit(load_report(report))
