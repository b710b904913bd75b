"""`layerlag replay`."""

from typing import Annotated

import typer

from layerlag.diagnose.cli import output as out
from layerlag.diagnose.cli import run_options as run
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
    engines: run.EngineOption = None,
    threshold: run.ThresholdOption = DEFAULT_THRESHOLD,
    target: run.TargetOption = DEFAULT_TARGET,
    fail_on: out.FailOnOption = out.FailOn.problem,
    as_json: out.JsonOption = False,
    everything: out.AllOption = False,
    html: out.HtmlOption = None,
    trace: out.TraceOption = None,
) -> None:
    """Run one convolution from saved tensors: as it is, with flush-to-zero and clamped."""
    options = Options(target=resolve_target(target), engines=engines or (), threshold=threshold)
    output = out.Output(as_json, everything, html, trace)
    output.check(weight, activation, target)
    with out.showing_progress():
        report = replay(weight, activation, stride, pad, groups, options)
    output.emit(report)
    out.exit_on(report, fail_on)
