"""`layerlag machine`."""

from pathlib import Path
from typing import Annotated

import typer

from layerlag.diagnose.cli.destination import write_whole
from layerlag.diagnose.cli.output import (
    Output,
    showing_progress,
)
from layerlag.diagnose.commands.machine import machine


def command(
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a profile for --target on another machine.")
    ] = None,
    refresh: Annotated[bool, typer.Option("--refresh", help="Measure again, ignoring the cache.")] = False,
    *,
    output: Output,
) -> None:
    output.check(save=save)
    with showing_progress():
        report = machine(refresh=refresh)
    if save:
        write_whole(save, report.to_json() + "\n")
    output.emit(report)
