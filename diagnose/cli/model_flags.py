"""The flags of the commands that run a model. Each group's fields are the Python functions' keywords."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from layerlag.diagnose.cli.flags import flag
from layerlag.diagnose.cli.output import FailOn, exit_on
from layerlag.diagnose.commands.diagnose import require_complete
from layerlag.diagnose.commands.keywords import DiagnosisKeywords, Request, request_for
from layerlag.diagnose.engines.registry import offered_for
from layerlag.diagnose.execution.options import DEFAULT_MAX_GROWTH, DEFAULT_THRESHOLD
from layerlag.diagnose.report.diagnosis import Diagnosis
from layerlag.diagnose.report.targets import DEFAULT_TARGET

MODEL_HELP = "A file, either file of a pair, an MXNet prefix, a folder or hf:NAME."
_TARGETS = "intel-avx512, intel-avx2, intel-skylake, host or a saved profile"
_Texts = list[str] | None

ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
ShapeOption = Annotated[_Texts, flag("--shape [NAME=]1,3,112,112", "An input's shape. Repeatable.", "Inputs")]
GraphOption = Annotated[
    Path | None, flag("--graph FILE", "The MXNet symbol or Caffe prototxt, if it isn't found.", "Model")
]
TargetOption = Annotated[str, flag("--target T", f"The CPU to project for: {_TARGETS}.", "Deployment")]
EngineOption = Annotated[
    _Texts, flag("--engine E", f"Replay layers on this too: {offered_for('layers')}. Repeatable.", "Evidence")
]
ThresholdOption = Annotated[
    float, flag("--threshold X", "Clamped replays zero values below this.", "Evidence")
]
AllowPartialOption = Annotated[
    bool, flag("--allow-partial", "Don't exit 2 when a layer with weights could not run.", "Model")
]
ForceOption = Annotated[bool, flag("--force", "Replace OUT if it exists.")]


@dataclass(frozen=True)
class ModelFlags:
    graph: GraphOption = None
    module: Annotated[
        str | None,
        flag("--module FILE:FACTORY", "Run this to build a PyTorch module for MODEL's weights.", "Model"),
    ] = None
    trust: Annotated[
        bool, flag("--trust", "Run a .pt2 or TorchScript file, which is a program.", "Model")
    ] = False
    inputs: Annotated[
        _Texts,
        flag(
            "--input [NAME=]FILE", "An array, image, text or audio file, or a folder. Repeatable.", "Inputs"
        ),
    ] = None
    shape: ShapeOption = None
    text: Annotated[
        _Texts, flag("--text TEXT", "For a folder's tokenizer. Several make a batch.", "Inputs")
    ] = None
    generate: Annotated[
        int | None, flag("--generate N", "Follow the prompt with N cached steps.", "Inputs")
    ] = None
    state: Annotated[_Texts, flag("--state OUTPUT=INPUT", "Feed an output back. Repeatable.", "Inputs")] = (
        None
    )
    steps: Annotated[int | None, flag("--steps N", "How many calls to follow the state for.", "Inputs")] = (
        None
    )
    resize: Annotated[str | None, flag("--resize HxW", "The size to give images.", "Images")] = None
    layout: Annotated[
        str | None, flag("--layout nchw|nhwc", "The model's, if it is not clear.", "Images")
    ] = None
    mean: Annotated[str | None, flag("--mean X[,X,X]", "Subtracted from pixels of 0 to 255.", "Images")] = (
        None
    )
    scale: Annotated[
        str | None, flag("--scale X[,X,X]", "Multiplies them after that, as in 1/255.", "Images")
    ] = None
    bgr: Annotated[bool, flag("--bgr", "Put the channels in BGR order.", "Images")] = False
    deploy: Annotated[
        _Texts,
        flag(
            "--deploy E",
            f"Your engine: {offered_for('models')}. Of several, the first decides.",
            "Deployment",
        ),
    ] = None
    target: TargetOption = DEFAULT_TARGET

    def request(self, **fixed: Any) -> Request:
        keywords = dict(vars(self))
        return request_for(keywords.pop("inputs"), keywords, DiagnosisKeywords, **fixed)


@dataclass(frozen=True)
class DiagnosisFlags(ModelFlags):
    flushed: Annotated[
        bool, flag("--flushed", "Run the engine by its flush-to-zero recipe.", "Deployment")
    ] = False
    backward: Annotated[bool, flag("--backward", "Count a PyTorch module's training step.", "Deployment")] = (
        False
    )
    baseline: Annotated[
        Path | None,
        flag("--baseline REPORT.json", "Fail if counted work has grown since this report.", "Gate"),
    ] = None
    max_growth: Annotated[float, flag("--max-growth X", "How much it may grow.", "Gate")] = DEFAULT_MAX_GROWTH
    thorough: Annotated[bool, flag("--thorough", "Run the longer experiments too.", "Evidence")] = False
    exact: Annotated[bool, flag("--exact", "Confirm the count with hardware traps (slow).", "Evidence")] = (
        False
    )
    engines: EngineOption = None
    threshold: ThresholdOption = DEFAULT_THRESHOLD
    export: Annotated[
        Path | None,
        flag("--export DIR", "Write the worst layer and its inputs, for a bug report.", "Evidence"),
    ] = None
    export_layer: Annotated[
        str | None, flag("--export-layer NAME", "Export this layer instead.", "Evidence")
    ] = None


def exit_on_diagnosis(report: Diagnosis, fail_on: FailOn, allow_partial: bool) -> None:
    if not allow_partial and not report.reaches("problem"):
        require_complete(report, "--allow-partial")
    exit_on(report, fail_on)
