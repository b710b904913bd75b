"""`layerlag replay`."""

from typing import Annotated

import typer

from layerlag.diagnose.cli import model_flags
from layerlag.diagnose.cli import output as out
from layerlag.diagnose.commands.replay import replay
from layerlag.diagnose.execution.options import DEFAULT_THRESHOLD, Options
from layerlag.diagnose.report.targets import DEFAULT_TARGET, resolve_target

_LARGEST = 1 << 16


def command(
    weight: Annotated[
        str, typer.Option(metavar="FILE[:KEY]", help="The filters, in a .params, .npy or .npz file.")
    ],
    activation: Annotated[str, typer.Option(metavar="FILE[:KEY]", help="The layer's input, channels first.")],
    stride: Annotated[int, typer.Option(metavar="N", min=1, max=_LARGEST, help="On every axis.")] = 1,
    pad: Annotated[int, typer.Option(metavar="N", min=0, max=_LARGEST, help="Zeros on every side.")] = 0,
    groups: Annotated[int, typer.Option(metavar="N", min=1, help="The channel count, for depthwise.")] = 1,
    engines: model_flags.EngineOption = None,
    threshold: model_flags.ThresholdOption = DEFAULT_THRESHOLD,
    target: model_flags.TargetOption = DEFAULT_TARGET,
    fail_on: out.FailOnOption = out.FailOn.problem,
    *,
    output: out.Output,
) -> None:
    options = Options(target=resolve_target(target), engines=engines or (), threshold=threshold)
    output.check(weight, activation, target)
    with out.showing_progress():
        report = replay(weight, activation, stride, pad, groups, options)
    output.emit(report)
    out.exit_on(report, fail_on)
