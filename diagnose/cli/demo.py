"""`layerlag demo`."""

from pathlib import Path
from typing import Annotated

import typer

from layerlag.diagnose.cli.model_flags import TargetOption
from layerlag.diagnose.cli.output import Output, showing_progress
from layerlag.diagnose.commands.demo import demo
from layerlag.diagnose.report.targets import DEFAULT_TARGET


def command(
    keep: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the two models in this folder.")
    ] = None,
    target: TargetOption = DEFAULT_TARGET,
    *,
    output: Output,
) -> None:
    output.check(target)
    with showing_progress():
        report = demo(keep, target)
    output.emit(report)
