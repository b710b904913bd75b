"""Which channels of a group carry no signal, whatever the input."""

from collections.abc import Mapping

import numpy as np

from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.rewrites.channels.groups import ChannelGroup, has_channels
from layerlag.diagnose.rewrites.channels.operators import ELEMENTWISE, PLANEWISE, only_zeros
from layerlag.diagnose.rewrites.mixers import WEIGHT, is_padded
from layerlag.diagnose.rewrites.structure import Structure
from layerlag.kernels.floatbits import TINY

# For each value, every channel's one number, or NaN where the channel varies.
Levels = Mapping[str, np.ndarray]


def constant_levels(model: Structure, group: ChannelGroup) -> Levels:
    levels = {step.proto.input[0]: np.full(group.width, np.nan) for step in group.entries}
    with np.errstate(all="ignore"):
        for step in group.makers:
            dead, bias = model.zeros[step].dead_filters, model.bias(step).astype(np.float64)
            levels[step.writes[0]] = _settled(np.where(dead, bias, np.nan))
        for step in group.carriers:
            levels[step.writes[0]] = _settled(_carry(model, step, group, levels))
    return levels


def needed_channels(model: Structure, group: ChannelGroup, levels: Levels) -> np.ndarray:
    """The mask of channels that vary where something reads them."""
    needed = np.zeros(group.width, bool)
    for user in group.users:
        needed |= np.isnan(levels[user.proto.input[0]]) & ~model.zeros[user].dead_inputs
    for name in group.exits:
        needed |= np.isnan(levels[name])
    return needed


def _carry(model: Structure, step: Step, group: ChannelGroup, levels: Levels) -> np.ndarray:
    if step.op_type == "Conv":
        return _depthwise(model, step, levels[step.proto.input[0]])
    inputs = [_operand(model, step, name, group, levels) for name in step.proto.input]
    return (ELEMENTWISE.get(step.op_type) or PLANEWISE[step.op_type])(step, inputs)


def _operand(model: Structure, step: Step, name: str, group: ChannelGroup, levels: Levels) -> np.ndarray:
    varying = np.full(group.width, np.nan)
    if name not in step.constants:
        return levels.get(name, varying)
    value = model.constant(name)
    per_channel = step.op_type in PLANEWISE or has_channels(model, name, group)
    if value.size == 1 or (per_channel and value.size == group.width):
        return _settled(np.broadcast_to(value.astype(np.float64).ravel(), group.width))
    return varying


def _depthwise(model: Structure, step: Step, level: np.ndarray) -> np.ndarray:
    gains = model.constant(step.proto.input[WEIGHT]).reshape(len(level), -1).sum(axis=1, dtype=np.float64)
    filtered = (only_zeros(level) if is_padded(step) else level) * gains
    return np.where(model.zeros[step].dead_filters, 0.0, filtered) + model.bias(step)


def _settled(level: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(level), np.where(np.abs(level) < TINY, 0.0, level), np.nan)
