"""`layerlag demo`."""

from pathlib import Path
from typing import Annotated

import typer

from layerlag.diagnose.cli import output as out
from layerlag.diagnose.cli import run_options as run
from layerlag.diagnose.commands.demo import demo
from layerlag.diagnose.report.targets import DEFAULT_TARGET


def command(
    keep: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the two models in this folder.")
    ] = None,
    target: run.TargetOption = DEFAULT_TARGET,
    as_json: out.JsonOption = False,
    everything: out.AllOption = False,
    html: out.HtmlOption = None,
    trace: out.TraceOption = None,
) -> None:
    """Compare, diagnose and clean a generated pair of models."""
    output = out.Output(as_json, everything, html, trace)
    output.check(target)
    with out.showing_progress():
        report = demo(keep, target)
    output.emit(report)
