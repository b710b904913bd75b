"""`layerlag report`."""

from pathlib import Path
from typing import Annotated

import typer

from layerlag.diagnose.cli.output import Output
from layerlag.diagnose.report.loading import load_report


def command(
    report: Annotated[
        Path, typer.Argument(metavar="REPORT.json", help="What a command printed with --json.")
    ],
    *,
    output: Output,
) -> None:
    output.check(report)
    output.emit(load_report(report))
