"""Counts zeros in weights and activations, and measures whether kernels gain from scattered zeros.

A step is one operator of the graph. A dead filter or channel is zero throughout. A sparse kernel skips zero
weights, and a dense one multiplies by them.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from layerlag.diagnose.advice.observations import (
    WORTHWHILE,
    Observation,
    describe_result,
    experiment_of,
    seconds_saved,
)
from layerlag.diagnose.advice.profiled_model import ProfiledModel
from layerlag.diagnose.advice.trials import AdviceTrials, excerpt_of
from layerlag.diagnose.base.wording import named, percent, times
from layerlag.diagnose.engines.onnx_models import as_convolution
from layerlag.diagnose.engines.protocol import CannotRun, LayerCase
from layerlag.diagnose.engines.registry import DEFAULT_ENGINE
from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.experiments.agreement import require_agreement
from layerlag.diagnose.experiments.loaded_model import LoadedModel, Outputs
from layerlag.diagnose.model.values import Feeds
from layerlag.diagnose.report.explanation import Experiment, LayerSparsity
from layerlag.diagnose.rewrites.editor import Site, rewritten
from layerlag.diagnose.rewrites.linear_layers import WEIGHT, vanishing
from layerlag.kernels.conv.backends import Settings, prepare
from layerlag.kernels.conv.operands import Convolution
from layerlag.kernels.errors import LayerlagError
from layerlag.probes.timing import cpu_stopwatch

_CODE = "unstructured-sparsity"
_PATTERNS = {"scattered": "scattered", "blocks": "in blocks of four", "2:4": "in a 2:4 pattern"}
# An output counts as sparse if at least this fraction of its values are zero. Any ReLU gives about half.
_SPARSE_OUTPUT = 0.9
_LEAST_SHARE = 0.01


def sparsity_table(model: ProfiledModel) -> list[LayerSparsity]:
    """The layers that have dead channels or many zeros."""
    rows: dict[str, LayerSparsity] = {}
    for reading in model.run.readings:
        zeros, outputs = model.zeros.get(reading.step), reading.census
        row = LayerSparsity(
            layer=reading.step.layer,
            weight_zeros=zeros.share if zeros else None,
            filters=len(zeros.dead_filters) if zeros else None,
            dead_filters=int(zeros.dead_filters.sum()) if zeros else None,
            dead_inputs=int(zeros.dead_inputs.sum()) if zeros else None,
            pattern=zeros.pattern if zeros else None,
            output_zeros=outputs.zero / max(outputs.size, 1),
            dead_outputs=None if reading.zero_channels is None else len(reading.zero_channels),
        )
        is_map = len(reading.shape) > 2 and math.prod(reading.shape[2:]) > 1 and reading.work.flops > 0
        if row.pattern in (*_PATTERNS, "channels") or (
            is_map and (row.dead_outputs or row.output_zeros >= _SPARSE_OUTPUT)
        ):
            rows.setdefault(row.layer, row)
    return list(rows.values())


def scattered_zeros(trials: AdviceTrials) -> Iterator[Observation]:
    model = trials.model
    steps = [step for step, zeros in model.zeros.items() if zeros.pattern in _PATTERNS]
    if not steps or model.share(model.seconds_in(steps)) < _LEAST_SHARE:
        return
    steps.sort(key=lambda step: -model.seconds_in([step]))
    layers, zeros = model.costliest_first(steps), model.zeros[steps[0]]
    description = (
        f"Sparse weights in {named(layers)} ({model.cost_of(steps)}): "
        f"{steps[0].layer} is {percent(zeros.share)} zeros, {_PATTERNS[zeros.pattern]}."
    )
    unknown = "To measure what a sparse kernel would gain, add --thorough."
    headline = "The dense kernels multiply by zero weights"
    observation = Observation(_CODE, headline, description, layers, result=unknown, undecided=True)
    affordable = [step for step in steps if trials.fits([step])]
    timed = [_time_kernels(trials, step) for step in affordable[: 12 if trials.thorough else 2]]
    yield _with_results(model, observation, [pair for pair in timed if pair])


def _with_results(
    model: ProfiledModel, observation: Observation, trials: list[list[Experiment]]
) -> Observation:
    if not trials:
        return observation
    control, *sparse = trials[0]
    gain = f"runs {times(control.speedup)} faster for" if control.speedup and control.speedup > 1 else ""
    sentences = [
        f"The dense kernel of {DEFAULT_ENGINE} {gain or 'gains nothing measurable from'} the zeros, "
        "and `optimize` has no rewrite for them."
    ]
    sentences += [
        describe_result(trial, trial.layers[0], f"against {DEFAULT_ENGINE}") for trial in sparse
    ] or [describe_result(control, control.layers[0])]
    # Timed alone, the engine's layer also converts layouts, which inflates the gain. So take the engine's
    # time to be at most the layer's time in the whole model's profile, divided by 1.1 as a margin.
    saved = sum(
        min(seconds_saved(trial), model.profile.seconds.get(trial.layers[0], 0) / 1.1 - trial.after_seconds)
        for _, *rest in trials
        for trial in rest
        if seconds_saved(trial)
    )
    return replace(
        observation,
        result=" ".join(sentences),
        undecided=False,
        fix="layerlag's sparse kernel only measures what is possible. To gain, run these layers in an engine "
        "with sparse kernels, or prune whole channels instead.",
        saved=saved if saved >= WORTHWHILE * model.seconds else 0.0,
        experiments=[trial for pair in trials for trial in pair],
    )


class SparseKernel(LoadedModel):
    """One layer on one fixed input, in layerlag's own sparse kernel."""

    def __init__(self, step: Step, convolution: Convolution, output_shape: Sequence[int]) -> None:
        self._step, self._shape = step, output_shape
        self._kernel = cache(lambda flush: prepare("sparse", convolution, Settings(flush=flush)))

    def outputs(self, feeds: Feeds) -> Outputs:
        self._kernel(False).run()
        output = self._kernel(False).output()
        return [(output if self._step.op_type == "Conv" else output[0, :, 0].T).reshape(self._shape)]

    def seconds(self, feeds: Feeds, flush: bool) -> float:
        return cpu_stopwatch(self._kernel(flush).run)()


def _time_kernels(trials: AdviceTrials, step: Step) -> list[Experiment]:
    """Times the layer in the engine against a copy with no zero weights, then against the sparse kernel."""
    model, excerpt = trials.model, excerpt_of(trials.model, [step])
    filled = rewritten(model, [Site([step], lambda editor: editor.transform(step, WEIGHT, _fill_zeros))])
    feeds, graphs = excerpt.feeds, (excerpt.cut_from(model.plan.graph), excerpt.cut_from(filled))
    try:
        with trials.load(graphs[0]) as engine, trials.load(graphs[1]) as without_zeros:
            speedup = trials.time(without_zeros, engine, feeds)
            found = [experiment_of(_CODE, "running the dense kernel on the sparse weights", speedup, None)]
            if convolution := _as_convolution(model, step, feeds[step.proto.input[0]]):
                sparse = SparseKernel(step, convolution, model.shape(step.writes[0]))
                error = require_agreement(engine, sparse, feeds).change
                speedup = trials.time(engine, sparse, feeds)
                found.append(experiment_of(_CODE, "using layerlag's sparse kernel", speedup, error))
    except (CannotRun, LayerlagError):
        return []
    return [replace(trial, layers=[step.layer], scope="layers") for trial in found]


def _fill_zeros(weight: np.ndarray) -> np.ndarray:
    return np.where(vanishing(weight), weight.dtype.type(0.01), weight)


def _as_convolution(model: ProfiledModel, step: Step, x: np.ndarray) -> Convolution | None:
    """The layer in the form that the sparse kernel takes, or None if that kernel can't run it."""
    weight = model.filters(step)
    unsupported = step.op_type == "ConvTranspose" or step.attribute("auto_pad", "NOTSET").startswith("SAME")
    if unsupported or weight.ndim > 4 or x.dtype != np.float32:
        return None
    if step.op_type == "Conv":
        constants = {name: model.constant(name) for name in step.constants}
        return as_convolution(LayerCase(step.layer, step.proto, constants, {step.proto.input[0]: x}))
    # The rows of a matrix product become the pixels of one image.
    image = x.reshape(-1, x.shape[-1]).T[None, :, None]
    return Convolution.of(image, weight[:, :, None, None], model.bias(step))
