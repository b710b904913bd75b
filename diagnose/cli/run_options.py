"""The options that say how a model or a layer is run."""

from pathlib import Path
from typing import Annotated

import typer

from layerlag.diagnose.cli.output import FailOn, exit_on
from layerlag.diagnose.commands.diagnose import require_complete
from layerlag.diagnose.engines.registry import offered_for
from layerlag.diagnose.report.diagnosis import Diagnosis

MODEL_HELP = "A model file, either file of a pair, an MXNet prefix or a folder."

TargetOption = Annotated[
    str,
    typer.Option(
        metavar="T",
        help="The CPU to project for: intel-avx512, intel-avx2, intel-skylake, host, or a saved profile.",
    ),
]
EngineOption = Annotated[
    list[str] | None,
    typer.Option(
        "--engine", metavar="E", help=f"Replay on this engine: {offered_for('layers')}. Repeatable."
    ),
]
DeployOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="E",
        help=f"The engine that you deploy in: {offered_for('models')}. Repeatable; the first decides.",
    ),
]
FlushedOption = Annotated[
    bool,
    typer.Option("--flushed", help="Run the engine by its flush-to-zero recipe, and count what remains."),
]
ThresholdOption = Annotated[float, typer.Option(metavar="X", help="The clamp mode zeroes values below this.")]
ExactOption = Annotated[
    bool, typer.Option("--exact", help="Confirm the count with hardware traps (x86-64 Linux; slow).")
]
ThoroughOption = Annotated[bool, typer.Option("--thorough", help="Run the longer experiments too.")]
AllowPartialOption = Annotated[
    bool, typer.Option("--allow-partial", help="Don't exit 2 when a layer with weights could not run.")
]
ExportOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Write the worst layer and its inputs, for a bug report.")
]
ExportLayerOption = Annotated[str | None, typer.Option(metavar="NAME", help="Export this layer instead.")]


def exit_on_diagnosis(report: Diagnosis, fail_on: FailOn, allow_partial: bool) -> None:
    if not allow_partial and not report.reaches("problem"):
        require_complete(report, "--allow-partial")
    exit_on(report, fail_on)
