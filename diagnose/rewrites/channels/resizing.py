"""Rebuilds a group with fewer channels or with more."""

from collections.abc import Callable
from functools import partial

import numpy as np
from onnx import helper

from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.rewrites.channels.groups import ChannelGroup, has_channels
from layerlag.diagnose.rewrites.channels.liveness import Levels
from layerlag.diagnose.rewrites.channels.operators import PLANEWISE
from layerlag.diagnose.rewrites.editor import Editor
from layerlag.diagnose.rewrites.mixers import BIAS, WEIGHT


def widen(draft: Editor, group: ChannelGroup, width: int) -> None:
    """The new channels copy the last one, which is safe to divide by, and every user ignores them."""
    sources = np.minimum(np.arange(width), group.width - 1)
    renamed = _select(draft, group, sources)
    for user in group.users:
        _change_inputs(draft, user, partial(_pad_inputs, width=width))
    for name in group.exits:
        indices = draft.constant(np.arange(group.width, dtype=np.int64))
        node = helper.make_node("Gather", [renamed[name], indices], [name], axis=_axis(draft, group, name))
        draft.after(draft.model.plan.producers[name], node)


def narrow(draft: Editor, group: ChannelGroup, kept: np.ndarray, levels: Levels) -> None:
    """Keep only the channels in the mask `kept`, which must include each user's `stand_in`."""
    renamed = _select(draft, group, np.flatnonzero(kept))
    for user in group.users:
        _change_inputs(draft, user, partial(_merge_inputs, kept=kept, level=levels[user.proto.input[0]]))
    for name in group.exits:
        _restore(draft, group, name, renamed[name], kept, levels[name])


def stand_in(level: np.ndarray) -> int | None:
    """The constant channel that takes over the others' weights. None where every constant is zero.

    Folding the constants into the bias would be wrong at a padded border, and this is exact.
    """
    magnitudes = np.abs(np.nan_to_num(level))
    return int(magnitudes.argmax()) if magnitudes.any() else None


def _select(draft: Editor, group: ChannelGroup, sources: np.ndarray) -> dict[str, str]:
    """Make channel i of the group what channel `sources[i]` was. Returns the values' new names."""
    model = draft.model
    renamed = {name: draft.new_name() for name in group.values}
    for step in (*group.carriers, *group.users):
        for index, name in enumerate(step.proto.input):
            if name in renamed and step not in group.entries:
                draft.node(step).input[index] = renamed[name]
    for step in group.entries:
        axis = _axis(draft, group, step.proto.input[0])
        draft.ahead(step, "Gather", draft.constant(sources.astype(np.int64)), axis=axis)
    for step in (*group.makers, *group.carriers):
        draft.node(step).output[0] = renamed[step.writes[0]]
        for index, axis in _channel_axes(draft, step, group).items():
            draft.transform(step, index, partial(np.take, indices=sources, axis=axis))
        if step in model.projections and model.projections[step].groups > 1:
            draft.set_attribute(step, "group", len(sources))
    return renamed


def _channel_axes(draft: Editor, step: Step, group: ChannelGroup) -> dict[int, int]:
    """For each constant input that has a part for every channel, the axis of those parts."""
    constants = {index: name for index, name in enumerate(step.proto.input) if name in step.constants}
    if form := draft.model.projections.get(step):
        return {WEIGHT: form.filter_axis} | ({BIAS: -1} if BIAS in constants else {})
    if step.op_type in PLANEWISE:
        return dict.fromkeys(constants, 0)
    return {index: group.axis for index, name in constants.items() if has_channels(draft.model, name, group)}


def _change_inputs(draft: Editor, user: Step, change: Callable[[np.ndarray], np.ndarray]) -> None:
    view = draft.model.projections[user].filters_first
    draft.transform(user, WEIGHT, lambda weight: view(change(view(weight))))


def _pad_inputs(weight: np.ndarray, width: int) -> np.ndarray:
    return np.pad(weight, [(0, 0), (0, width - weight.shape[1])] + [(0, 0)] * (weight.ndim - 2))


def _merge_inputs(weight: np.ndarray, kept: np.ndarray, level: np.ndarray) -> np.ndarray:
    merged = weight[:, kept]
    if (channel := stand_in(level)) is not None:
        ratios = np.nan_to_num(level[~kept]) / level[channel]
        merged[:, np.count_nonzero(kept[:channel])] += np.tensordot(weight[:, ~kept], ratios, (1, 0))
    return merged


def _restore(
    draft: Editor, group: ChannelGroup, name: str, narrowed: str, kept: np.ndarray, level: np.ndarray
) -> None:
    """Give `name` its old channels back, with the constants that the dropped ones held."""
    shape, dtype = (-1, *[1] * (-group.axis - 1)), draft.model.dtype(name)
    indices = draft.constant(np.maximum(np.cumsum(kept, dtype=np.int64) - 1, 0))
    mask = draft.constant(kept.astype(dtype).reshape(shape))
    constants = draft.constant(np.where(kept, 0, level).astype(dtype).reshape(shape))
    spread, masked = draft.new_name(), draft.new_name()
    for node in (
        helper.make_node("Gather", [narrowed, indices], [spread], axis=_axis(draft, group, name)),
        helper.make_node("Mul", [spread, mask], [masked]),
        helper.make_node("Add", [masked, constants], [name]),
    ):
        draft.after(draft.model.plan.producers[name], node)


def _axis(draft: Editor, group: ChannelGroup, name: str) -> int:
    return len(draft.model.shape(name)) + group.axis
