"""`layerlag compare`."""

from pathlib import Path
from typing import Annotated

import typer

from layerlag.diagnose.cli.model_flags import (
    MODEL_HELP,
    AllowPartialOption,
    DiagnosisFlags,
    exit_on_diagnosis,
)
from layerlag.diagnose.cli.output import FailOn, FailOnOption, Output, showing_progress
from layerlag.diagnose.commands.compare import compare_models


def command(
    slow: Annotated[Path, typer.Argument(metavar="SLOW", help=MODEL_HELP)],
    fast: Annotated[Path, typer.Argument(metavar="FAST", help="Another checkpoint of the same network.")],
    flags: DiagnosisFlags,
    output: Output,
    allow_partial: AllowPartialOption = False,
    fail_on: FailOnOption = FailOn.problem,
) -> None:
    asked = flags.request()
    output.check(slow, fast, asked.graph, *asked.options.files_read())
    with showing_progress():
        report = compare_models(slow, fast, asked.graph, asked.options, asked.module)
    output.emit(report)
    exit_on_diagnosis(report, fail_on, allow_partial)
