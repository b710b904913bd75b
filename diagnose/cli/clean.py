"""`layerlag clean`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from layerlag.diagnose.cli import input_options as given
from layerlag.diagnose.cli import output as out
from layerlag.diagnose.cli import run_options as run
from layerlag.diagnose.cli.module_option import ModuleOption, check_one_graph
from layerlag.diagnose.commands.clean import clean_model
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.report.targets import DEFAULT_TARGET, resolve_target
from layerlag.diagnose.subnormals.cure.changes import DEFAULT_TOLERANCE
from layerlag.kernels.errors import LayerlagError


def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help=run.MODEL_HELP)],
    name: Annotated[str, typer.Option("--output", "-o", metavar="OUT", help="The new weights file.")],
    inputs: given.InputOption = None,
    shape: given.ShapeOption = None,
    graph: given.GraphOption = None,
    state: given.StateOption = None,
    steps: given.StepsOption = None,
    module: ModuleOption = None,
    resize: given.ResizeOption = None,
    layout: given.LayoutOption = None,
    mean: given.MeanOption = None,
    scale: given.ScaleOption = None,
    bgr: given.BgrOption = False,
    target: run.TargetOption = DEFAULT_TARGET,
    deploy: run.DeployOption = None,
    threshold: Annotated[
        float | None, typer.Option(metavar="X", help="Zero values below this, in place of the search.")
    ] = None,
    tolerance: Annotated[
        float,
        typer.Option(metavar="X", help="How far an output element may move, relative to its size."),
    ] = DEFAULT_TOLERANCE,
    force: Annotated[bool, typer.Option("--force", help="Replace OUT if it exists.")] = False,
    allow_partial: run.AllowPartialOption = False,
    fail_on: out.FailOnOption = out.FailOn.problem,
    as_json: out.JsonOption = False,
    everything: out.AllOption = False,
    html: out.HtmlOption = None,
    trace: out.TraceOption = None,
) -> None:
    """Write a copy without the values that slow it, and prove that the outputs are the same."""
    if name.endswith(os.sep):
        raise LayerlagError(f"-o {name} names a folder. Name the new weights file.")
    destination = Path(name)
    image = given.image_options(resize, layout, mean, scale, bgr)
    options = Options(
        inputs=inputs,
        shape=shape,
        state=state,
        steps=steps,
        image=image,
        target=resolve_target(target),
        deploy=deploy,
        allow_partial=allow_partial,
    )
    check_one_graph(module, graph)
    output = out.Output(as_json, everything, html, trace)
    output.check(model, destination, graph, target, *options.files_read())
    with out.showing_progress():
        report = clean_model(model, graph, destination, options, threshold, tolerance, force, module)
    output.check(*report.companions)  # their names are known only now
    output.emit(report)
    out.exit_on(report, fail_on)
