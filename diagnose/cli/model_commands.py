"""The commands that run a model or a layer, and the flags that they share.

An engine is a runtime, such as onnxruntime. The target is the CPU for which a slowdown is projected. Each
field of the flag classes is named after the matching keyword of the Python API, as in `diagnose(shape=...)`.
A command's docstring is part of its --help. Imports are inside a command if the others don't need them.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from layerlag.diagnose.advice.baseline import read_baseline
from layerlag.diagnose.cli.flags import GRAPH, REQUIRED, SHAPE, flag
from layerlag.diagnose.cli.output import (
    FailOn,
    Output,
    exit_on,
    fail_on_flag,
    progress_bar,
    progress_lines,
    write_whole,
)
from layerlag.diagnose.commands.request import DiagnosisKeywords, request_for
from layerlag.diagnose.diagnosis.dispatch import compare_models, diagnose_model, replay, require_complete
from layerlag.diagnose.engines.registry import DEFAULT_ENGINE, offered_for
from layerlag.diagnose.execution.options import (
    DEFAULT_MAX_GROWTH,
    DEFAULT_THRESHOLD,
    DEFAULT_TOLERANCE,
    Options,
)
from layerlag.diagnose.formats.hub import model_folder
from layerlag.diagnose.formats.hub_download import is_hub_name
from layerlag.diagnose.opening import Request
from layerlag.diagnose.report.diagnosis import Diagnosis
from layerlag.diagnose.report.targets import BUILT_IN, DEFAULT_TARGET, resolve_target
from layerlag.kernels.errors import LayerlagError

MODEL_HELP = "A model file, a model folder, an MXNet prefix, or hf:NAME for a model on the Hugging Face Hub."
_TARGETS = f"{', '.join(BUILT_IN)}, host (this CPU), or a file from `layerlag machine --save`"

ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
TARGET = flag(
    "--target T", f"The CPU to project the slowdown for: {_TARGETS}.", "Deployment", default=DEFAULT_TARGET
)
ENGINES = flag(
    "--engine E", f"Also run the slow layers in this engine: {offered_for('layers')}. Repeatable.", "Evidence"
)
THRESHOLD = flag(
    "--threshold X",
    "When a layer is rerun without its tiny values (clamp mode), zero those smaller than X.",
    "Evidence",
    default=DEFAULT_THRESHOLD,
)
ALLOW_PARTIAL = flag("--allow-partial", "Don't exit 2 if part of the model could not be checked.", "Model")
THREADS = flag("--threads N", "Time the model on this many threads.", "Deployment", default=1)
FORCE = flag("--force", "Replace OUT if it exists.")
_MAX_STRIDE_OR_PAD = 1 << 16
_TOLERANCE_HELP = "How much an output value may change, relative to its own or a typical magnitude."


@dataclass(frozen=True)
class ModelFlags:
    """The flags that `clean`, `optimize`, `diagnose` and `compare` share."""

    graph: Path | None = GRAPH
    module: str | None = flag(
        "--module FILE:FACTORY",
        "Call this Python function to build a PyTorch module for the weights.",
        "Model",
    )
    trust: bool = flag(
        "--trust", "Allow running a .pt2 or TorchScript file, which can execute any code.", "Model"
    )
    inputs: list[str] | None = flag(
        "--input [NAME=]FILE",
        "An array, image, text or audio file, or a folder of them. Repeatable.",
        "Inputs",
    )
    shape: list[str] | None = SHAPE
    text: list[str] | None = flag(
        "--text TEXT", "Text for the tokenizer in a model folder. Repeat it for a batch.", "Inputs"
    )
    generate: int | None = flag(
        "--generate N", "After the prompt, generate N tokens with the key-value cache.", "Inputs"
    )
    state: list[str] | None = flag(
        "--state OUTPUT=INPUT", "Feed this output into this input on the next call. Repeatable.", "Inputs"
    )
    steps: int | None = flag("--steps N", "The number of calls to make with --state.", "Inputs")
    resize: str | None = flag("--resize HxW", "Resize images to this height and width.", "Images")
    layout: str | None = flag(
        "--layout nchw|nhwc", "The model's image layout, if its input shape doesn't show it.", "Images"
    )
    mean: str | None = flag("--mean X[,X,X]", "Subtract this from the pixel values (0 to 255).", "Images")
    scale: str | None = flag(
        "--scale X[,X,X]", "After --mean, multiply pixels by this, e.g. 1/255.", "Images"
    )
    bgr: bool = flag("--bgr", "Put the channels in BGR order.", "Images")
    deploy: list[str] | None = flag(
        "--deploy E",
        f"The engine that you run the model in: {offered_for('models')}. "
        "If you name several, the report's conclusion is about the first.",
        "Deployment",
    )
    target: str = TARGET

    def request(self, **defaults: Any) -> Request:
        keywords = dict(vars(self))
        return request_for(keywords.pop("inputs"), keywords, DiagnosisKeywords, **defaults)


@dataclass(frozen=True)
class DiagnosisFlags(ModelFlags):
    """The flags of `diagnose` and `compare`."""

    flushed: bool = flag(
        "--flushed", "Turn on flush-to-zero in the engine, to see if that removes the slowdown.", "Deployment"
    )
    threads: int = THREADS
    backward: bool = flag("--backward", "Count a PyTorch module's backward pass too.", "Deployment")
    baseline: Path | None = flag(
        "--baseline FILE",
        "Exit 1 if the model's counted work (such as FLOPs) has grown since this baseline or report.",
        "Regression check",
    )
    max_growth: float = flag(
        "--max-growth X",
        "The largest ratio by which --baseline lets the counted work grow.",
        "Regression check",
        default=DEFAULT_MAX_GROWTH,
    )
    thorough: bool = flag("--thorough", "Also try the speed-ups that are slow to measure.", "Evidence")
    exact: bool = flag("--exact", "Confirm the count of subnormal operations in hardware (slow).", "Evidence")
    engines: list[str] | None = ENGINES
    threshold: float = THRESHOLD
    export: Path | None = flag(
        "--export DIR", "Write the worst layer and its inputs, for a bug report.", "Evidence"
    )
    export_layer: str | None = flag(
        "--export-layer NAME", "The layer to export, instead of the worst one.", "Evidence"
    )


def diagnose_command(
    model: ModelArgument,
    flags: DiagnosisFlags,
    output: Output,
    save_baseline: Path | None = flag(
        "--save-baseline FILE", "Write the counted work to a small file, for --baseline.", "Regression check"
    ),
    allow_partial: bool = ALLOW_PARTIAL,
    fail_on: FailOn = fail_on_flag(FailOn.problem),
) -> None:
    """Subnormal operations are counted and their cost is projected for the --target CPU, so you can run this
    on a CPU that subnormals don't slow. Give real inputs with --input, or else random ones are used.
    """
    request = flags.request()
    output.check(model, request.graph, *request.options.files_read(), baseline=save_baseline)
    with progress_bar():
        report = diagnose_model(model, request.graph, request.options, request.module)
    output.emit(report)
    if save_baseline:
        output.check(baseline=save_baseline)  # check again, since --export may have just written there
        write_whole(save_baseline, read_baseline(report).to_json())
    _exit_on_diagnosis(report, fail_on, allow_partial)


def compare_command(
    slow: Annotated[Path, typer.Argument(metavar="SLOW", help=MODEL_HELP)],
    fast: Annotated[Path, typer.Argument(metavar="FAST", help="A faster checkpoint of the same network.")],
    flags: DiagnosisFlags,
    output: Output,
    allow_partial: bool = ALLOW_PARTIAL,
    fail_on: FailOn = fail_on_flag(FailOn.problem),
) -> None:
    """SLOW is diagnosed, and FAST is run on the same input. The worst layers are then run with each model's
    weights on each model's activations, to show which of the two causes the slowdown.
    """
    request = flags.request()
    output.check(slow, fast, request.graph, *request.options.files_read())
    with progress_bar():
        report = compare_models(slow, fast, request)
    output.emit(report)
    _exit_on_diagnosis(report, fail_on, allow_partial)


def _exit_on_diagnosis(report: Diagnosis, fail_on: FailOn, allow_partial: bool) -> None:
    if not allow_partial and not report.reaches("problem"):
        require_complete(report, "--allow-partial")
    exit_on(report, fail_on)


def clean_command(
    model: ModelArgument,
    flags: ModelFlags,
    output: Output,
    name: str = flag("--output,-o OUT", "The weights file or folder to write.", default=REQUIRED),
    threshold: float | None = flag(
        "--threshold X", "Zero values smaller than X, instead of searching for thresholds."
    ),
    tolerance: float = flag("--tolerance X", _TOLERANCE_HELP, default=DEFAULT_TOLERANCE),
    force: bool = FORCE,
    allow_partial: bool = ALLOW_PARTIAL,
    fail_on: FailOn = fail_on_flag(FailOn.problem),
) -> None:
    """The copy has the same format as MODEL. If the model can be run, the outputs of the copy are compared
    with the original's, and nothing is written if they differ by more than the tolerance.
    """
    from layerlag.diagnose.cleaning.writing import clean_model

    if name.endswith(os.sep) and not (is_hub_name(model) or model_folder(model)):
        raise LayerlagError(f"-o {name} names a folder. Name the new weights file.")
    destination, request = Path(name), flags.request(allow_partial=allow_partial)
    output.check(model, destination, request.graph, *request.options.files_read())
    with progress_bar():
        report = clean_model(model, request, destination, threshold, tolerance, force)
    output.check(*report.companions)  # the extra files that were written, such as external data
    output.emit(report)
    exit_on(report, fail_on)


def optimize_command(
    model: ModelArgument,
    flags: ModelFlags,
    output: Output,
    name: str = flag(
        "--output,-o OUT",
        "The ONNX file to write. If MODEL is a folder and OUT doesn't end in .onnx, write a model folder.",
        default=REQUIRED,
    ),
    tolerance: float | None = flag("--tolerance X", f"{_TOLERANCE_HELP}  [default: 1e-4]"),
    change_precision: bool = flag(
        "--change-precision", "Let int8 and float16 layers change their type, with a tolerance of 0.05."
    ),
    threads: int = THREADS,
    force: bool = FORCE,
    allow_partial: bool = ALLOW_PARTIAL,
) -> None:
    """The result's outputs must always agree with the original's on the inputs that are tried. It is then
    written if it is measured to be faster on this machine, if it is rid of slow subnormals and is no slower,
    or if you asked to export a PyTorch model folder as an ONNX model folder.
    """
    from layerlag.diagnose.optimizing.writing import optimize_model

    is_folder = is_hub_name(model) or model_folder(model)
    if name.endswith(os.sep) and (not is_folder or Path(name).suffix.lower() == ".onnx"):
        raise LayerlagError(f"-o {name} names a folder. Name the new ONNX file.")
    destination = Path(name)
    request = flags.request(allow_partial=allow_partial, deploy=DEFAULT_ENGINE, threads=threads)
    output.check(model, destination, f"{destination}.data", request.graph, *request.options.files_read())
    with progress_lines():
        report = optimize_model(model, request, destination, tolerance, change_precision, force)
    output.check(*report.companions)  # the extra files that were written, such as external data
    output.emit(report)


def demo_command(
    output: Output,
    keep: Path | None = flag("--keep DIR", "Save the two models in this folder."),
    target: str = TARGET,
) -> None:
    from layerlag.diagnose.commands.models import demo

    output.check(target)
    with progress_bar():
        report = demo(keep, target)
    output.emit(report)


def replay_command(
    output: Output,
    weight: str = flag(
        "--weight FILE[:KEY]", "The filters, in a .params, .npy or .npz file.", default=REQUIRED
    ),
    activation: str = flag(
        "--activation FILE[:KEY]", "The layer's input, with channels first.", default=REQUIRED
    ),
    stride: int = flag("--stride N", "The stride on every axis.", default=1, min=1, max=_MAX_STRIDE_OR_PAD),
    pad: int = flag("--pad N", "The zero padding on every side.", default=0, min=0, max=_MAX_STRIDE_OR_PAD),
    groups: int = flag("--groups N", "The number of groups of channels.", default=1, min=1),
    engines: list[str] | None = ENGINES,
    threshold: float = THRESHOLD,
    target: str = TARGET,
    fail_on: FailOn = fail_on_flag(FailOn.problem),
) -> None:
    """The convolution runs in three modes: unchanged (as-is), with the CPU's flush-to-zero mode on (ftz), and
    with its tiny values set to zero (clamp).
    """
    options = Options(target=resolve_target(target), engines=engines or (), threshold=threshold)
    output.check(weight, activation, target)
    with progress_bar():
        report = replay(weight, activation, stride, pad, groups, options)
    output.emit(report)
    exit_on(report, fail_on)
