"""`layerlag diagnose`."""

from layerlag.diagnose.cli.model_flags import (
    AllowPartialOption,
    DiagnosisFlags,
    ModelArgument,
    exit_on_diagnosis,
)
from layerlag.diagnose.cli.output import FailOn, FailOnOption, Output, showing_progress
from layerlag.diagnose.commands.diagnose import diagnose_model


def command(
    model: ModelArgument,
    flags: DiagnosisFlags,
    output: Output,
    allow_partial: AllowPartialOption = False,
    fail_on: FailOnOption = FailOn.problem,
) -> None:
    asked = flags.request()
    output.check(model, asked.graph, *asked.options.files_read())
    with showing_progress():
        report = diagnose_model(model, asked.graph, asked.options, asked.module)
    output.emit(report)
    exit_on_diagnosis(report, fail_on, allow_partial)
