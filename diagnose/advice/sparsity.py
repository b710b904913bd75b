"""Zeros in weights and activations, and what dense and sparse kernels make of scattered ones."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from layerlag.diagnose.advice.excerpts import excerpt_of
from layerlag.diagnose.advice.outcome import WORTHWHILE, Outcome, result_of, saving
from layerlag.diagnose.advice.profiled import Profiled
from layerlag.diagnose.advice.stopwatch import ENGINE, Stopwatch, checked_error, experiment, infer
from layerlag.diagnose.base.wording import named, percent, times
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.report.explanation import Experiment, LayerSparsity
from layerlag.diagnose.rewrites.editor import Editor, Site
from layerlag.diagnose.rewrites.mixers import BIAS, WEIGHT
from layerlag.diagnose.rewrites.zeros import vanishing
from layerlag.kernels.conv.operands import Convolution
from layerlag.kernels.conv.protocol import Settings
from layerlag.kernels.conv.registry import prepare
from layerlag.kernels.errors import LayerlagError

_CODE = "unstructured-sparsity"
_PATTERNS = {"scattered": "scattered", "blocks": "in blocks of four", "2:4": "in a 2:4 pattern"}
# A ReLU zeroes about half of what it gets.
_SPARSE_OUTPUT = 0.9
_LEAST_SHARE = 0.01


def sparsity_table(model: Profiled) -> list[LayerSparsity]:
    """The layers that have dead channels or many zeros."""
    rows: dict[str, LayerSparsity] = {}
    for reading in model.survey.readings:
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


def scattered_zeros(lab: Stopwatch) -> Iterator[Outcome]:
    model = lab.model
    steps = [step for step, zeros in model.zeros.items() if zeros.pattern in _PATTERNS]
    if not steps or model.share(model.seconds_in(steps)) < _LEAST_SHARE:
        return
    steps.sort(key=lambda step: -model.seconds_in([step]))
    layers, zeros = model.costliest_first(steps), model.zeros[steps[0]]
    outcome = Outcome(
        kind="sparsity",
        code=_CODE,
        observation=(
            f"Sparse weights in {named(layers)} ({model.cost(model.seconds_in(steps))}): "
            f"{steps[0].layer} is {percent(zeros.share)} zeros, {_PATTERNS[zeros.pattern]}."
        ),
        layers=layers,
        result="What a kernel gains from that is unknown: it needs --thorough.",
    )
    affordable = [step for step in steps if lab.fits([step])]
    trials = [_time_kernels(lab, step) for step in affordable[: 12 if lab.thorough else 2]]
    yield _judged(model, outcome, [pair for pair in trials if pair])


def _judged(model: Profiled, outcome: Outcome, trials: list[list[Experiment]]) -> Outcome:
    if not trials:
        return outcome
    control, *sparse = trials[0]
    gain = f"runs {times(control.speedup)} faster for" if control.speedup and control.speedup > 1 else ""
    sentences = [f"The engine's dense kernel {gain or 'gains nothing measurable from'} the zeros."]
    sentences += [result_of(trial, trial.layers[0], f"against {ENGINE}") for trial in sparse] or [
        result_of(control, control.layers[0])
    ]
    # Alone, the engine's layer also converts its layout, which it may not in the model.
    saved = sum(
        min(saving(trial), model.profile.seconds.get(trial.layers[0], 0) / 1.1 - trial.after_seconds)
        for _, *rest in trials
        for trial in rest
        if saving(trial)
    )
    return replace(
        outcome,
        result=" ".join(sentences),
        fix="Run these layers in an engine with sparse kernels, or prune whole channels instead.",
        saved=saved if saved >= WORTHWHILE * model.seconds else 0.0,
        experiments=[trial for pair in trials for trial in pair],
    )


def _time_kernels(lab: Stopwatch, step: Step) -> list[Experiment]:
    """The control, which is the dense kernel with the zeros filled in, and then the sparse kernel."""
    window = excerpt_of(lab.model, [step])
    filling = Site([step], partial(_fill_zeros, step=step))
    try:
        with lab.session(window) as engine, lab.session(window, [filling]) as control:
            arms = {
                "zeros": lab.arm(lambda: infer(engine, window.feeds)),
                "full": lab.arm(lambda: infer(control, window.feeds)),
            }
            error = None
            if conv := _as_convolution(lab.model, step, window.feeds[step.proto.input[0]]):
                kernel = prepare("sparse", conv, Settings(flush=True))
                kernel.run()
                expected = _as_feature_map(step, infer(engine, window.feeds)[0])
                error, arms["sparse"] = checked_error([expected], [kernel.output()]), lab.arm(kernel.run)
            timings = lab.time(arms)
    except (CannotRun, LayerlagError):
        return []
    trial = partial(experiment, _CODE, layers=[step.layer], scope="layers", timings=timings)
    trials = [trial("having the zeros, in the dense kernel", error=None, arms=("full", "zeros"))]
    if "sparse" in arms:
        trials.append(trial("using layerlag's sparse kernel", error=error, arms=("zeros", "sparse")))
    return trials


def _fill_zeros(draft: Editor, step: Step) -> None:
    draft.transform(step, WEIGHT, lambda weight: np.where(vanishing(weight), weight.dtype.type(0.01), weight))


def _as_convolution(model: Profiled, step: Step, x: np.ndarray) -> Convolution | None:
    """None where the sparse kernel has no such layer."""
    form, bias = model.projections[step], model.operand(step, BIAS)
    weight = form.filters_first(model.constant(step.proto.input[WEIGHT]))
    unsupported = step.op_type == "ConvTranspose" or step.attribute("auto_pad", "NOTSET").startswith("SAME")
    if unsupported or weight.ndim > 4 or x.dtype != np.float32:
        return None
    missing = 4 - weight.ndim
    pads = step.attribute("pads") or [0, 0] * (weight.ndim - 2)
    return Convolution.of(
        _as_feature_map(step, x),
        weight.reshape(*weight.shape[:2], *[1] * missing, *weight.shape[2:]),
        None if bias is None else bias.ravel(),
        stride=[1, 1, *step.attribute("strides", ())][-2:],
        dilation=[1, 1, *step.attribute("dilations", ())][-2:],
        pads=[*[0] * missing, *pads[: len(pads) // 2], *[0] * missing, *pads[len(pads) // 2 :]],
        groups=form.groups,
    )


def _as_feature_map(step: Step, value: np.ndarray) -> np.ndarray:
    """In NCHW order. The rows of a matrix product become the pixels of one image."""
    if step.op_type != "Conv":
        return value.reshape(-1, value.shape[-1]).T[None, :, None]
    return value if value.ndim == 4 else value[:, :, None]
