"""The commands that run a model, as Python functions. They check their arguments and pass the work on.

A subnormal operation is an instruction that takes an Intel CPU's slow path on a subnormal float. To clean a
model is to set the tiny weights that cause such operations to zero. The target is the CPU that slowdowns are
projected for. An engine is a runtime that runs the model, such as onnxruntime or torch.
"""

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Unpack

from layerlag.diagnose.base.staging import scratch_folder
from layerlag.diagnose.cleaning.writing import clean_model
from layerlag.diagnose.commands.request import DiagnosisKeywords, ModelKeywords, VerdictKeywords, request_for
from layerlag.diagnose.diagnosis.demo_models import copy_missing, write_demo_pair
from layerlag.diagnose.diagnosis.dispatch import (
    compare_models,
    describe_failure,
    diagnose_model,
    require_complete,
)
from layerlag.diagnose.engines.module_opening import is_module
from layerlag.diagnose.engines.registry import DEFAULT_ENGINE, call_in_engine
from layerlag.diagnose.execution.options import DEFAULT_TOLERANCE, Options
from layerlag.diagnose.formats.source import Source
from layerlag.diagnose.inputs import Inputs
from layerlag.diagnose.model.values import Feeds
from layerlag.diagnose.optimizing.writing import optimize_model
from layerlag.diagnose.report.cleaning import Cleaning
from layerlag.diagnose.report.diagnosis import Comparison, Demo, Diagnosis
from layerlag.diagnose.report.next_step import NextStep
from layerlag.diagnose.report.optimization import Optimization
from layerlag.diagnose.report.targets import PROBLEM_SLOWDOWN, resolve_target
from layerlag.kernels.errors import LayerlagError

_DEMO_INTRODUCTION = (
    "Both models are synthetic: the first stage of a face network with random weights, "
    "once healthy and once with PReLU slopes that have shrunk to subnormals."
)


def diagnose(model: Any, inputs: Inputs = None, **keywords: Unpack[DiagnosisKeywords]) -> Diagnosis:
    """Run `model`, a path or a torch module, layer by layer, and find what causes subnormal arithmetic.

    `inputs` is a path, an array, a dict of arrays by input name, or a list of those. The report describes
    the input with the most subnormal operations. Without `inputs`, random arrays of `shape` are used.
    Raises LayerlagError if the model can't run.
    """
    request = request_for(inputs, keywords, DiagnosisKeywords)
    return diagnose_model(model, request.graph, request.options, request.module)


def compare(slow: Any, fast: Any, inputs: Inputs = None, **keywords: Unpack[DiagnosisKeywords]) -> Comparison:
    """Diagnose `slow`, and find how it differs from `fast`, a similar model that is not slow.

    Both run on the same input. The worst layers then run with one model's weights on the other's activations,
    which shows whether the weights or the activations cause the subnormal operations.

    Each model is a path or a torch module, and runs in its own engine, so a module can be compared with its
    ONNX export. The other arguments are those of `diagnose`; `graph` applies to both models.
    """
    request = request_for(inputs, keywords, DiagnosisKeywords)
    return compare_models(slow, fast, request)


def assert_fast(
    model: Any,
    inputs: Inputs = None,
    max_slowdown: float = PROBLEM_SLOWDOWN,
    *,
    allow_partial: bool = False,
    **keywords: Unpack[VerdictKeywords],
) -> Diagnosis:
    """Raise AssertionError if subnormals would slow the model by more than `max_slowdown` on the target.

    The message names the layer, the tensor and the fix. `baseline` is an earlier report or its JSON file. If
    it is given, this also fails if the model's work has grown since then by more than the ratio `max_growth`.

    Nothing is timed, so the returned report has no times. If a layer with weights can't run, or the count of
    subnormal operations is in doubt, LayerlagError is raised, unless `allow_partial` is set.
    """
    __tracebackhide__ = True
    if not max_slowdown >= 1:
        raise LayerlagError(f"max_slowdown is {max_slowdown}, but it must be 1 or more.")
    request = request_for(inputs, keywords, VerdictKeywords, measure=False)
    report = diagnose_model(model, request.graph, request.options, request.module)
    if failure := describe_failure(report, max_slowdown):
        raise AssertionError(failure)
    if not allow_partial:
        require_complete(report, "allow_partial=True")
    return report


def clean(
    model: Any,
    output: Any = None,
    inputs: Inputs = None,
    *,
    threshold: float | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    force: bool = False,
    allow_partial: bool = False,
    **keywords: Unpack[ModelKeywords],
) -> Cleaning:
    """Write `model` to `output` with just enough tiny weights zeroed to remove its subnormal arithmetic.

    Raises LayerlagError, and writes nothing, if an output changes by more than the relative `tolerance`. If
    zeroing a tensor's tiny values could change an output on other inputs, the tensor is left as it is and
    listed in the report's `withheld`.

    A torch module with no `output` is cleaned in place: `clean(module, inputs)`.
    """
    if is_module(model) and inputs is None and not isinstance(output, str | PathLike):
        output, inputs = None, output
    request = request_for(inputs, keywords, ModelKeywords, allow_partial=allow_partial)
    if not isinstance(output, str | PathLike) and not is_module(model):
        raise LayerlagError("Name the new weights file: clean(model, output, inputs).")
    output = Path(output) if output else None
    return clean_model(model, request, output, threshold, tolerance, force)


def optimize(
    model: Any,
    output: str | PathLike[str],
    inputs: Inputs = None,
    *,
    tolerance: float | None = None,
    change_precision: bool = False,
    threads: int = 1,
    force: bool = False,
    allow_partial: bool = False,
    **keywords: Unpack[ModelKeywords],
) -> Optimization:
    """Write `model` to `output` as ONNX, with tiny weights zeroed and the rewrites that speed it up.

    If there is nothing to gain, nothing is written and the report's `output` is None. A rewrite that changes
    an output by more than the relative `tolerance` (1e-4 by default) is left out, and listed in the report's
    `dropped`. `change_precision` also allows rewrites that change the type that int8 and float16 layers
    compute in. The default tolerance is then 0.05.

    For a model folder, an `output` that doesn't end in .onnx is a folder for ONNX loaders such as optimum.
    """
    if not isinstance(output, str | PathLike):
        raise LayerlagError('Name the new ONNX file: optimize(model, "fast.onnx", inputs).')
    request = request_for(
        inputs, keywords, ModelKeywords, allow_partial=allow_partial, deploy=DEFAULT_ENGINE, threads=threads
    )
    return optimize_model(model, request, Path(output), tolerance, change_precision, force)


def load_inputs(model: Any, inputs: Inputs = None, **keywords: Unpack[ModelKeywords]) -> list[Feeds]:
    """The arrays that `optimize` feeds to `model`: for each sample, a dict with an array for each input."""
    with request_for(inputs, keywords, ModelKeywords, deploy=DEFAULT_ENGINE).open(model) as opened:
        return call_in_engine(DEFAULT_ENGINE, _feeds, opened.source, opened.options)


def _feeds(source: Source, options: Options) -> list[Feeds]:
    from layerlag.diagnose.execution.opened_model import OpenedModel  # only a worker may import it

    return [sample.feeds for sample in OpenedModel(source, DEFAULT_ENGINE).samples(options).samples]


def demo(keep: Path | None, target: str) -> Demo:
    """Generate a slow and a healthy model, compare them, then clean the slow one and diagnose it again.

    If `keep` is given, the two models are saved in that folder.
    """
    with scratch_folder() as folder:
        decayed, healthy = write_demo_pair(folder)
        if keep:
            copy_missing(sorted(folder.iterdir()), keep)
            decayed, healthy = keep / decayed.name, keep / healthy.name
        comparison = compare(decayed, healthy, target=target)
        cleaned = Path(folder, "cleaned-0000.params")
        cleaning = clean(decayed, cleaned, target=target)
        after = diagnose_model(cleaned, None, Options(target=resolve_target(target), measure=False))
    report = Demo(
        **{**vars(comparison), "command": "demo", "notes": [_DEMO_INTRODUCTION, *comparison.notes]},
        cleaning=replace(cleaning, output=None, notes=[]),
        cleaned_summary=after.summary,
    )
    if keep:
        return report
    # The files have been deleted, so the report must not suggest a command that reads them.
    fix = "Write the models with `layerlag demo --keep DIR`, and run `layerlag clean` on the decayed one."
    return replace(
        report,
        model=decayed.name,
        fast_model=healthy.name,
        cleaning=replace(report.cleaning, model=decayed.name),
        findings=[
            replace(f, fix=fix, command=None) if f.fix == report.next_command else f for f in report.findings
        ],
        next_command=str(NextStep("diagnose", "YOUR_MODEL", {"inputs": "YOUR_INPUT"})),
    )
