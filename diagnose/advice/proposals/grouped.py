"""Grouped and depthwise convolutions whose shape keeps them off the engine's vector kernels."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from onnx import helper

from layerlag.diagnose.advice.profiled import Profiled
from layerlag.diagnose.base.wording import named
from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.rewrites.editor import Editor, Proposal, Site
from layerlag.diagnose.rewrites.mixers import WEIGHT

_Change = Callable[[Editor], None]


def propose(model: Profiled) -> Iterator[Proposal]:
    slow: dict[Step, dict[str, _Change]] = {}
    for step, form in model.projections.items():
        if form.groups > 1 and (changes := _changes(model, step)):
            slow[step] = changes
    if not slow:
        return
    layers = model.costliest_first(slow)
    yield Proposal(
        kind="layout",
        code="grouped-conv",
        observation=(
            f"The groups of {named(layers)} don't suit a kernel of {model.machine.lanes} lanes "
            f"({model.cost(model.seconds_in(slow))})."
        ),
        layers=layers,
        change="regrouping the filters",
        fix=" ".join(dict.fromkeys(fix for changes in slow.values() for fix in changes)),
        sites=[
            Site([step], partial(_apply, changes=list(changes.values()))) for step, changes in slow.items()
        ],
    )


def _changes(model: Profiled, step: Step) -> dict[str, _Change]:
    """What would put the layer on a fast path, each under the sentence that tells a user how."""
    groups, lanes = model.projections[step].groups, model.machine.lanes
    filters, inputs, *kernel = model.shape(step.proto.input[WEIGHT])
    outputs = filters // groups
    changes: dict[str, _Change] = {}
    if inputs == 1 and outputs > 1:
        fix = "Repeat each input channel, so that a depthwise layer has one filter a channel."
        changes[fix] = partial(_repeat_channels, step=step, groups=groups, multiplier=outputs)
    elif inputs > 1 and (inputs % lanes or outputs % lanes):
        fitting = (
            n for n in range(2, groups) if not (groups % n or n * inputs % lanes or n * outputs % lanes)
        )
        fix = f"Merge groups, with block-diagonal weights, until each has a multiple of {lanes} channels."
        changes[fix] = partial(_merge_groups, step=step, groups=groups, factor=next(fitting, groups))
    if len(kernel) == 1:
        changes["Write one-dimensional convolutions as two-dimensional ones of height 1."] = partial(
            _lift, step=step
        )
    return changes


def _apply(draft: Editor, changes: list[_Change]) -> None:
    for change in changes:
        change(draft)


def _repeat_channels(draft: Editor, step: Step, groups: int, multiplier: int) -> None:
    draft.ahead(step, "Gather", draft.constant(np.arange(groups, dtype=np.int64).repeat(multiplier)), axis=1)
    draft.set_attribute(step, "group", groups * multiplier)


def _merge_groups(draft: Editor, step: Step, groups: int, factor: int) -> None:
    def block_diagonal(weight: np.ndarray) -> np.ndarray:
        filters, inputs, *kernel = weight.shape
        merged = np.zeros((filters, factor, inputs, *kernel), weight.dtype)
        merged[np.arange(filters), np.arange(filters) // (filters // groups) % factor] = weight
        return merged.reshape(filters, factor * inputs, *kernel)

    draft.transform(step, WEIGHT, block_diagonal)
    draft.set_attribute(step, "group", groups // factor)


def _lift(draft: Editor, step: Step) -> None:
    draft.ahead(step, "Reshape", draft.constant(np.array([0, 0, 1, -1], np.int64)))
    draft.transform(step, WEIGHT, lambda weight: weight[:, :, None])
    for name in ("dilations", "kernel_shape", "strides"):
        if values := step.attribute(name):
            draft.set_attribute(step, name, [1, *values])
    if pads := step.attribute("pads"):
        draft.set_attribute(step, "pads", [0, pads[0], 0, pads[1]])
    draft.node(step).output[0] = lifted = draft.new_name()
    flat = draft.constant(np.array([0, 0, -1], np.int64))
    draft.after(step, helper.make_node("Reshape", [lifted, flat], step.writes))
