"""Rebuilds a group with fewer channels or with more."""

from collections.abc import Callable
from functools import partial

import numpy as np

from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.rewrites.channels.groups import ChannelGroup, has_channels
from layerlag.diagnose.rewrites.channels.liveness import Levels
from layerlag.diagnose.rewrites.channels.operators import PLANEWISE
from layerlag.diagnose.rewrites.editor import Editor
from layerlag.diagnose.rewrites.mixers import BIAS, WEIGHT


def widen(editor: Editor, group: ChannelGroup, width: int) -> None:
    """The new channels copy the last one, which is safe to divide by, and every user ignores them."""
    sources = np.minimum(np.arange(width), group.width - 1)
    renamed = _select(editor, group, sources)
    for user in group.users:
        _change_inputs(editor, user, partial(_pad_inputs, width=width))
    for name in group.exits:
        step, indices = editor.model.plan.producers[name], np.arange(group.width, dtype=np.int64)
        editor.after(step, "Gather", renamed[name], indices, output=name, axis=group.axis)


def narrow(editor: Editor, group: ChannelGroup, kept: np.ndarray, levels: Levels) -> None:
    """Keep only the channels in the mask `kept`, which must include each user's `stand_in`."""
    renamed = _select(editor, group, np.flatnonzero(kept))
    for user in group.users:
        _change_inputs(editor, user, partial(_merge_inputs, kept=kept, level=levels[user.proto.input[0]]))
    for name in group.exits:
        # Back to the old channels, with the constants that the dropped ones held.
        step, shape = editor.model.plan.producers[name], (-1, *[1] * (-group.axis - 1))
        mask, fill = np.array([kept, np.where(kept, 0, levels[name])], editor.model.dtype(name))
        indices = np.maximum(np.cumsum(kept, dtype=np.int64) - 1, 0)
        spread = editor.after(step, "Gather", renamed[name], indices, axis=group.axis)
        masked = editor.after(step, "Mul", spread, mask.reshape(shape))
        editor.after(step, "Add", masked, fill.reshape(shape), output=name)


def stand_in(level: np.ndarray) -> int | None:
    """The constant channel that takes over the others' weights. None where every constant is zero.

    Folding the constants into the bias would be wrong at a padded border, and this is exact.
    """
    magnitudes = np.abs(np.nan_to_num(level))
    return int(magnitudes.argmax()) if magnitudes.any() else None


def _select(editor: Editor, group: ChannelGroup, sources: np.ndarray) -> dict[str, str]:
    """Make channel i of the group what channel `sources[i]` was. Returns the values' new names."""
    model = editor.model
    renamed = {step.writes[0]: editor.divert(step) for step in (*group.makers, *group.carriers)}
    for step in (*group.carriers, *group.users):
        for index, name in enumerate(step.proto.input):
            if name in renamed and step not in group.entries:
                editor.set_input(step, index, renamed[name])
    for step in group.entries:
        editor.ahead(step, "Gather", sources.astype(np.int64), axis=group.axis)
    for step in (*group.makers, *group.carriers):
        for index, axis in _channel_axes(editor, step, group).items():
            editor.transform(step, index, partial(np.take, indices=sources, axis=axis))
        if step in model.mixers and model.mixers[step].groups > 1:
            editor.set_attribute(step, "group", len(sources))
    return renamed


def _channel_axes(editor: Editor, step: Step, group: ChannelGroup) -> dict[int, int]:
    """For each constant input that has a part for every channel, the axis of those parts."""
    constants = {index: name for index, name in enumerate(step.proto.input) if name in step.constants}
    if form := editor.model.mixers.get(step):
        return {WEIGHT: form.filter_axis} | ({BIAS: -1} if BIAS in constants else {})
    if step.op_type in PLANEWISE:
        return dict.fromkeys(constants, 0)
    return {index: group.axis for index, name in constants.items() if has_channels(editor.model, name, group)}


def _change_inputs(editor: Editor, user: Step, change: Callable[[np.ndarray], np.ndarray]) -> None:
    view = editor.model.mixers[user].filters_first
    editor.transform(user, WEIGHT, lambda weight: view(change(view(weight))))


def _pad_inputs(weight: np.ndarray, width: int) -> np.ndarray:
    return np.pad(weight, [(0, 0), (0, width - weight.shape[1])] + [(0, 0)] * (weight.ndim - 2))


def _merge_inputs(weight: np.ndarray, kept: np.ndarray, level: np.ndarray) -> np.ndarray:
    merged = weight[:, kept]
    if (channel := stand_in(level)) is not None:
        ratios = np.nan_to_num(level[~kept]) / level[channel]
        merged[:, np.count_nonzero(kept[:channel])] += np.tensordot(weight[:, ~kept], ratios, (1, 0))
    return merged
