"""`layerlag diagnose`."""

from pathlib import Path
from typing import Annotated

import typer

from layerlag.diagnose.cli import input_options as given
from layerlag.diagnose.cli import output as out
from layerlag.diagnose.cli import run_options as run
from layerlag.diagnose.cli.module_option import BackwardOption, ModuleOption, check_one_graph
from layerlag.diagnose.commands.diagnose import diagnose_model
from layerlag.diagnose.execution.options import DEFAULT_THRESHOLD, Options
from layerlag.diagnose.report.targets import DEFAULT_TARGET, resolve_target


def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help=run.MODEL_HELP)],
    inputs: given.InputOption = None,
    shape: given.ShapeOption = None,
    graph: given.GraphOption = None,
    state: given.StateOption = None,
    steps: given.StepsOption = None,
    backward: BackwardOption = False,
    module: ModuleOption = None,
    resize: given.ResizeOption = None,
    layout: given.LayoutOption = None,
    mean: given.MeanOption = None,
    scale: given.ScaleOption = None,
    bgr: given.BgrOption = False,
    target: run.TargetOption = DEFAULT_TARGET,
    engines: run.EngineOption = None,
    deploy: run.DeployOption = None,
    flushed: run.FlushedOption = False,
    threshold: run.ThresholdOption = DEFAULT_THRESHOLD,
    exact: run.ExactOption = False,
    thorough: run.ThoroughOption = False,
    export: run.ExportOption = None,
    export_layer: run.ExportLayerOption = None,
    allow_partial: run.AllowPartialOption = False,
    fail_on: out.FailOnOption = out.FailOn.problem,
    as_json: out.JsonOption = False,
    everything: out.AllOption = False,
    html: out.HtmlOption = None,
    trace: out.TraceOption = None,
) -> None:
    """Name the slow layers, and the stored tensors that cause them."""
    options = Options(
        inputs=inputs,
        shape=shape,
        state=state,
        steps=steps,
        backward=backward,
        image=given.image_options(resize, layout, mean, scale, bgr),
        target=resolve_target(target),
        engines=engines or (),
        deploy=deploy,
        flushed=flushed,
        threshold=threshold,
        exact=exact,
        thorough=thorough,
        export=export,
        export_layer=export_layer,
    )
    check_one_graph(module, graph)
    output = out.Output(as_json, everything, html, trace)
    output.check(model, graph, target, *options.files_read())
    with out.showing_progress():
        report = diagnose_model(model, graph, options, module)
    output.emit(report)
    run.exit_on_diagnosis(report, fail_on, allow_partial)
