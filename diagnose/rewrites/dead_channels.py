"""Finds the channels of a `ChannelGroup` that are constant or unread, whatever the input.

A group is the steps (operators) and values that share one set of channels. A route is a path from the group
to a layer that sums over the channels. A filter or input channel is dead if all its weights are zero.

A constant channel's value is called its level. After a padded depthwise convolution, a constant channel has
one level in the interior and others along the border, depending on which kernel taps fall on padding.

Tiny weights and tiny constants (below 2⁻⁶³) count as zeros only where their results are hidden: ordinary
values are added to them before they reach an output of the model, or an operator that could magnify them. A
model whose outputs are in very small units keeps its tiny weights.
"""

from collections.abc import Mapping
from functools import reduce

import numpy as np

from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.rewrites import safety
from layerlag.diagnose.rewrites.channel_groups import ChannelGroup, Route, has_channels, output_positions
from layerlag.diagnose.rewrites.channelwise_operators import ELEMENTWISE, PLANEWISE, is_planewise, only_zeros
from layerlag.diagnose.rewrites.linear_layers import (
    WEIGHT,
    WeightZeros,
    is_padded,
    receptive_field,
    weight_zeros,
)
from layerlag.diagnose.rewrites.structure import Structure
from layerlag.kernels.floatbits import TINY

# The levels of each value and route. Each channel is a column, which is NaN if the channel depends on the
# input. There is one row, or after a padded depthwise convolution one for each kind of position (the
# interior, each edge, each corner).
Levels = Mapping[str | Route, np.ndarray]
_MOST_POSITIONS = 100
# The relative error that `basis_channels` allows, which is about one rounding in float32.
_PRECISION = 1e-7
# A channel is small if its magnitude is below this. Dropping a tiny term could then visibly change it.
_SMALL = 1e-10
# A filter hides its small input channels if its largest weight on the other channels is at least this
# fraction of its largest weight on the small ones.
_HIDING_WEIGHT = 1e-3
# A mask of the small channels of a value, and the axis of its channels, counted from the last.
_Channels = tuple[np.ndarray, int]


def constant_levels(model: Structure, group: ChannelGroup) -> Levels:
    """Propagate the constant outputs of dead filters through the group and along its routes."""
    levels: dict[str | Route, np.ndarray] = {
        step.proto.input[0]: np.full((1, group.width), np.nan) for step in group.entries
    }

    def record(step: Step, level: np.ndarray) -> None:
        is_tiny, is_small = (np.abs(level) < TINY) & (level != 0), (np.abs(level) < _SMALL).any(axis=0)
        if is_tiny.any() and _are_hidden(model, step, is_small, group.axis):
            level = np.where(is_tiny, 0.0, level)
        levels[step.writes[0]] = _as_stored(level, model.dtype(step.writes[0]))

    with np.errstate(all="ignore"):
        for step in group.producers:
            dead, bias = _negligible_weights(model, step).dead_filters, model.bias(step).astype(np.float64)
            record(step, np.where(dead, bias, np.nan)[None])
        for step in group.channelwise:
            record(step, _apply(model, step, group, levels))
        for route in group.routes:
            level = levels[route.value]
            for step in route.path:
                if step.op_type in ELEMENTWISE or step.op_type in PLANEWISE:
                    level = _apply(model, step, group, {step.proto.input[0]: level})
                    level = _as_stored(level, model.dtype(route.value))
            levels[route] = level
    return levels


def needed_channels(model: Structure, group: ChannelGroup, levels: Levels) -> np.ndarray:
    """The mask of the channels that are read at a point where they can't be treated as constant."""
    needed = np.zeros(group.width, bool)
    for route in group.routes:
        is_ignored = _negligible_weights(model, route.consumer).dead_inputs[route.positions].all(axis=1)
        needed |= np.isnan(levels[route][0]) & ~is_ignored
    for name in group.exits:
        needed |= np.isnan(_uniform(levels[name])[0])
    return needed


def _as_stored(level: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Round the constants as the model does, and mark those that can't be folded into weights as varying."""
    # In float16, folding any constant but zero would round visibly.
    is_known = level == 0 if dtype.itemsize < 4 else np.abs(level) < np.finfo(np.float32).max
    return np.where(is_known.all(axis=0), level.astype(dtype), np.nan).astype(np.float64)


def _uniform(level: np.ndarray) -> np.ndarray:
    """Reduce the levels to one row. Channels whose level differs between positions count as varying."""
    return np.where((level == level[0]).all(axis=0), level[:1], np.nan)


def _apply(model: Structure, step: Step, group: ChannelGroup, levels: Levels) -> np.ndarray:
    """The levels of a channelwise step's output."""
    if step.op_type == "Conv":
        return _depthwise(model, step, group, _uniform(levels[step.proto.input[0]]))
    inputs = [_operand(model, step, name, group, levels) for name in step.proto.input]
    if step.op_type in PLANEWISE and step.op_type != "BatchNormalization":
        inputs[0] = _uniform(inputs[0])
    return np.atleast_2d((ELEMENTWISE.get(step.op_type) or PLANEWISE[step.op_type])(step, inputs))


def _operand(model: Structure, step: Step, name: str, group: ChannelGroup, levels: Levels) -> np.ndarray:
    varying = np.full(group.width, np.nan)
    if name not in step.constants:
        return levels.get(name, varying)
    value = model.constant(name)
    per_channel = step.op_type in PLANEWISE or has_channels(model, name, group)
    if value.size == 1 or (per_channel and value.size == group.width):
        return np.broadcast_to(value.astype(np.float64).ravel(), group.width)
    return varying


def _depthwise(model: Structure, step: Step, group: ChannelGroup, level: np.ndarray) -> np.ndarray:
    # Border levels are tracked only for the group's first padded layer, because the rows of another layer's
    # levels would stand for different positions.
    padded = (other for other in group.channelwise if other.op_type == "Conv" and is_padded(other))
    has_border = next(padded, None) is step and np.nan_to_num(level).any()
    if has_border and (gains := _border_gains(model, step)) is not None:
        filtered = level * gains
    else:
        weight = model.constant(step.proto.input[WEIGHT]).reshape(group.width, -1)
        filtered = (only_zeros(level) if is_padded(step) else level) * weight.sum(axis=1, dtype=np.float64)
    return np.where(_negligible_weights(model, step).dead_filters, 0.0, filtered) + model.bias(step)


def _border_gains(model: Structure, step: Step) -> np.ndarray | None:
    """For each kind of position, the sum of each filter's weights that fall on input and not padding."""
    weight = model.constant(step.proto.input[WEIGHT]).astype(np.float64)
    field = receptive_field(step, weight.shape)
    lengths = model.fixed(step.proto.input[0]) or (None,) * weight.ndim
    if isinstance(field.pads, str):
        return None
    before, after = np.reshape(field.pads, (2, -1))
    axes = zip(lengths[2:], field.kernel, field.strides, field.dilations, before, after, strict=True)
    masks = [_taps_inside(*axis) for axis in axes]
    if not 0 < np.prod([len(mask) for mask in masks]) <= _MOST_POSITIONS:
        return None
    return reduce(np.kron, masks) @ weight.reshape(len(weight), -1).T


def _taps_inside(
    length: int | None, taps: int, stride: int, dilation: int, before: int, after: int
) -> np.ndarray:
    """Along one axis, every distinct mask of the kernel taps that fall on the input and not on padding."""
    span = (taps - 1) * dilation + 1
    # Inputs longer than these give no new masks.
    lengths = [length] if length else range(1, span + 2 * stride + 1)
    offsets = np.arange(taps) * dilation
    kinds = {
        tuple((start + offsets >= 0) & (start + offsets < size))
        for size in lengths
        for start in range(-before, max(size + after - span, -before) + 1, stride)
    }
    return np.array(sorted(kinds), np.float64)


def basis_channels(level: np.ndarray) -> list[int]:
    """A small set of constant channels of which all the other constant channels are linear combinations.

    Pruning keeps these, and moves the others' weights onto them. Unlike folding the constants into a bias,
    that is correct at a padded border, for every input size.
    """
    rest, chosen = np.nan_to_num(level), list[int]()
    enough = _PRECISION * np.linalg.norm(rest, axis=0)
    while np.any(unmet := (norms := np.linalg.norm(rest, axis=0)) > enough) and len(chosen) < len(level):
        chosen.append(channel := int(np.argmax(norms * unmet)))
        direction = rest[:, channel] / norms[channel]
        rest = rest - np.outer(direction, direction @ rest)
    return chosen


def basis_coefficients(level: np.ndarray, chosen: list[int]) -> np.ndarray:
    """The coefficients that express each constant channel in the `chosen` basis channels."""
    norms = np.linalg.norm(level[:, chosen], axis=0)
    return np.linalg.lstsq(level[:, chosen] / norms, np.nan_to_num(level), rcond=None)[0] / norms[:, None]


def _negligible_weights(model: Structure, step: Step) -> WeightZeros:
    """A linear layer's dead filters and inputs. Tiny weights count as zeros only where that is safe."""
    zeros = model.zeros[step]
    has_any = zeros.dead_filters.any() or zeros.dead_inputs.any()
    return model.once(_safe_zeros, step) if has_any else zeros


def _safe_zeros(model: Structure, step: Step) -> WeightZeros:
    zeros, groups = model.zeros[step], model.linear_layers[step].groups
    largest = _largest_taps(model, step).max(axis=2).ravel()
    small = np.maximum(largest, np.abs(model.bias(step))) < _SMALL
    may_meet_huge_input = zeros.dead_inputs.any() and safety.may_be_huge(model, step.proto.input[0])
    if not may_meet_huge_input and _are_hidden(model, step, small, model.channel_axis(step)):
        return zeros
    return weight_zeros((model.filters(step) != 0).astype(np.float32), groups)


def _are_hidden(model: Structure, producer: Step, small: np.ndarray, axis: int) -> bool:
    """Whether the channels in the mask `small` reach no output, and no step that could magnify them, while
    they are still small. Always false if all channels are small, or if the model has huge constant factors.
    """
    if safety.has_huge_gain(model) or small.all():
        return False
    exposed = {producer.writes[0]: (small, axis)} if small.any() else {}
    waiting = {reader for name in exposed for reader in model.readers(name)}
    while waiting:
        waiting.remove(step := min(waiting, key=model.order.__getitem__))
        for name in exposed.keys() & step.activations:
            if (found := _small_outputs(model, step, name, *exposed[name])) is None:
                return False
            mask, new_axis = found
            if mask.any():
                other_mask, other_axis = exposed.get(step.writes[0], found)
                if other_axis != new_axis:
                    return False
                exposed[step.writes[0]] = mask | other_mask, new_axis
                waiting.update(model.readers(step.writes[0]))
    return exposed.keys().isdisjoint(model.plan.graph.outputs)


def _small_outputs(model: Structure, step: Step, name: str, small: np.ndarray, axis: int) -> _Channels | None:
    """The step's output channels that the small channels of `name` leave small.

    None if the step could magnify them, or if it is unknown where they go.
    """
    if len(step.writes) != 1 or name in safety.singular_inputs(model, step):
        return None
    is_gate = step.op_type == "HardSigmoid" and step.attribute("beta", 0.5) > _SMALL
    if is_gate or step.op_type in {*safety.HIDES_ZERO, "Shape"}:
        return np.zeros(0, bool), axis
    if step in model.linear_layers:
        return (_small_filters(model, step, small), axis) if model.channel_axis(step) == axis else None
    if step.op_type in ELEMENTWISE or is_planewise(model, step, axis):
        return np.broadcast_to(small, model.shape(step.writes[0])[axis]), axis
    positions, axis = output_positions(model, step, name, axis, np.arange(len(small))[:, None])
    if not positions:
        return None
    return np.isin(np.arange(model.shape(step.writes[0])[axis]), [each[small] for each in positions]), axis


def _small_filters(model: Structure, step: Step, small_inputs: np.ndarray) -> np.ndarray:
    """The mask of the filters that give almost all their weight to small inputs, and have a small bias."""
    largest = _largest_taps(model, step)
    on_small, on_others = (
        largest.max(axis=2, where=mask.reshape(len(largest), 1, -1), initial=0).ravel()
        for mask in (small_inputs, ~small_inputs)
    )
    return (on_others < _HIDING_WEIGHT * on_small) & (np.abs(model.bias(step)) < _SMALL)


def _largest_taps(model: Structure, step: Step) -> np.ndarray:
    """The largest magnitude in each kernel, in the shape (groups, filters of a group, inputs of a group)."""
    filters, groups = model.filters(step), model.linear_layers[step].groups
    taps = np.abs(filters).reshape(groups, len(filters) // groups, filters.shape[1], -1)
    return reduce(np.maximum, np.moveaxis(taps, 3, 0))  # NumPy's max along a short last axis is far slower
