"""Three rewrites that change the number of channels, each to a multiple of the CPU's vector width.

- prune-channels: channels that are constant or unread are removed from the layers that compute and read them.
  dead_channels.py finds those channels, and decides when tiny weights count as zeros.
- prune-filters: a layer computes only its nonzero filters, and its output is then restored to the old width.
  This works even where a residual Add puts values into the same channels, so that they can't be removed.
- pad-channels: channel counts are rounded up. The new channels are copies, and each reader divides a
  channel's weights among its copies: w·x = w/2·x + w/2·x. Model outputs keep their width. float16 is left
  alone, because the division would round visibly.

A group is the steps (operators) and values that share one set of channels. Its width is the channel count.
Its consumers are the layers that sum over the channels, and a route is a path to one. Its exits are its
values that are model outputs or are read outside it. A level is a constant channel's value. The basis
channels are a few constant channels that are kept, because the other constant ones are linear combinations
of them.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.rewrites import safety
from layerlag.diagnose.rewrites.channel_groups import (
    FLATTENING,
    ChannelGroup,
    Route,
    channel_groups,
    has_channels,
    single_layer_group,
    with_routes,
)
from layerlag.diagnose.rewrites.channelwise_operators import PLANEWISE
from layerlag.diagnose.rewrites.dead_channels import (
    Levels,
    basis_channels,
    basis_coefficients,
    constant_levels,
    needed_channels,
)
from layerlag.diagnose.rewrites.editor import Editor, Site
from layerlag.diagnose.rewrites.linear_layers import BIAS, WEIGHT
from layerlag.diagnose.rewrites.structure import Structure
from layerlag.kernels.conv.operands import round_up

# Up to this many channels, as in an image, are not padded, because onnxruntime has special kernels for them.
_NARROW = 4


def channel_sites(model: Structure) -> list[Site]:
    return [site for group in model.once(channel_groups) if (site := narrowing(model, group)[1])]


def filter_sites(model: Structure) -> list[Site]:
    groups = (
        single_layer_group(model, step) for step, zeros in model.zeros.items() if zeros.dead_filters.any()
    )
    return [site for group in groups if group and (site := _narrowing(model, group)[1])]


def narrowing(model: Structure, group: ChannelGroup) -> tuple[int, Site | None]:
    """The group's number of constant or unread channels, and the edit that removes some, if any can go."""
    # A layer that reads a Concat loses its input channels when the groups that feed the Concat are pruned. So
    # the group that starts at the Concat's output is skipped.
    if model.once(_indirect_consumers) & {*group.entries}:
        return 0, None
    return _narrowing(model, with_routes(model, group))


def _indirect_consumers(model: Structure) -> set[Step]:
    routes = (route for group in model.once(channel_groups) for route in with_routes(model, group).routes)
    return {route.consumer for route in routes if route.path}


def _narrowing(model: Structure, group: ChannelGroup) -> tuple[int, Site | None]:
    if not (group.routes or group.exits) or any(model.fixed(name) is None for name in group.exits):
        return 0, None
    # Even a filter of zeros gives NaN for a NaN input. A model that tests for NaN would notice its removal.
    if any(safety.is_tested_for_nan(model, name) for name in group.values):
        return 0, None
    levels = constant_levels(model, group)
    kept = needed_channels(model, group, levels)
    dead = int(np.count_nonzero(~kept))
    for route in group.routes:
        kept[basis_channels(levels[route])] = True
    # A width that is not a multiple of the vector width can cost more than the removed channels save.
    width = round_up(max(int(np.count_nonzero(kept)), 1), model.lanes)
    kept[np.flatnonzero(~kept)[: width - np.count_nonzero(kept)]] = True
    if kept.all():
        return dead, None
    return dead, Site(group.steps, partial(_narrow, group=group, kept=kept, levels=levels))


def padding_sites(model: Structure) -> list[Site]:
    return [padding_site(model, group) for group in ragged_groups(model)]


def ragged_groups(model: Structure) -> list[ChannelGroup]:
    """The groups whose width is not a multiple of the vector width, and that can be padded."""
    ragged = (
        group for group in model.once(channel_groups) if group.width % model.lanes and group.width > _NARROW
    )
    return [
        group
        for group in ragged
        if (is_convolved(group) or model.hidden_values.intersection(group.values))
        and model.dtype(group.steps[0].writes[0]).itemsize >= 4
        and not any(safety.needs_exact_rounding(model, step.writes[0]) for step in group.consumers)
    ]


def padding_site(model: Structure, group: ChannelGroup) -> Site:
    return Site(group.steps, partial(_widen, group=group, width=round_up(group.width, model.lanes)))


def is_convolved(group: ChannelGroup) -> bool:
    """Whether a convolution reads the group."""
    return any(step.op_type == "Conv" for step in (*group.channelwise, *group.consumers))


def _widen(editor: Editor, group: ChannelGroup, width: int) -> None:
    """Add copies of the first channels. Each consumer divides a channel's weights among its copies.

    Giving the copies zero weights instead would turn an infinite input into NaN (0 × infinity).
    """
    sources = np.arange(width) % group.width
    renamed = _select(editor, group, sources)
    for consumer in group.consumers:
        _change_inputs(editor, consumer, partial(_divide_inputs, sources=sources))
    for name in group.exits:
        step, indices = editor.model.plan.producers[name], np.arange(group.width, dtype=np.int64)
        editor.add_after(step, "Gather", renamed[name], indices, output=name, axis=group.axis)


def _narrow(editor: Editor, group: ChannelGroup, kept: np.ndarray, levels: Levels) -> None:
    """Keep only the channels in the mask `kept`, which must include each route's `basis_channels`."""
    renamed = _select(editor, group, np.flatnonzero(kept))
    for route in group.routes:
        _narrow_route(editor, route, renamed, kept, levels[route])
    for name in group.exits:
        # Restore the old width. Each dropped channel is filled with zeros, and then its level is added.
        step, rank = editor.model.plan.producers[name], len(editor.model.shape(name))
        pads = [int(index == 2 * rank + group.axis) for index in range(2 * rank)]
        indices = np.where(kept, np.cumsum(kept) - 1, np.count_nonzero(kept)).astype(np.int64)
        fill = np.where(kept, 0, levels[name][0]).astype(editor.model.dtype(name))
        padded = editor.add_after(step, "Pad", renamed[name], pads)
        spread = editor.add_after(step, "Gather", padded, indices, axis=group.axis)
        editor.add_after(step, "Add", spread, fill.reshape(-1, *[1] * (-group.axis - 1)), output=name)


def _select(editor: Editor, group: ChannelGroup, sources: np.ndarray) -> dict[str, str]:
    """Make channel i of the group a copy of its old channel `sources[i]`. Returns the values' new names."""
    model = editor.model
    renamed = {step.writes[0]: editor.rename_output(step) for step in (*group.producers, *group.channelwise)}
    for step in (*group.channelwise, *group.consumers):
        for index, name in enumerate(step.proto.input):
            if name in renamed and step not in group.entries:
                editor.set_input(step, index, renamed[name])
    for step in group.entries:
        editor.add_on_input(step, "Gather", sources.astype(np.int64), axis=group.axis)
    for step in (*group.producers, *group.channelwise):
        for index, axis in _channel_axes(editor, step, group).items():
            editor.transform(step, index, partial(np.take, indices=sources, axis=axis))
        if step in model.linear_layers and model.linear_layers[step].groups > 1:
            editor.set_attribute(step, "group", len(sources))
    return renamed


def _narrow_route(
    editor: Editor, route: Route, renamed: dict[str, str], kept: np.ndarray, level: np.ndarray
) -> None:
    model = editor.model
    for step in route.path:
        if step.op_type in FLATTENING:  # a Reshape's target holds the old width
            editor.replace(step, "Flatten", step.proto.input[0])
        for index, name in enumerate(step.proto.input):
            if name == route.value:
                editor.set_input(step, index, renamed[name])
    # Other routes of the same consumer may have dropped inputs already.
    width = model.shape(route.consumer.proto.input[0])[model.channel_axis(route.consumer)]
    left = editor.inputs_left.setdefault(route.consumer, np.ones(width, bool))
    positions = (np.cumsum(left) - 1)[route.positions]
    left[route.positions[~kept]] = False
    _change_inputs(editor, route.consumer, partial(_drop_inputs, positions=positions, kept=kept, level=level))


def _channel_axes(editor: Editor, step: Step, group: ChannelGroup) -> dict[int, int]:
    """For each of the step's per-channel constants, its input index and its channel axis."""
    constants = {index: name for index, name in enumerate(step.proto.input) if name in step.constants}
    if layer := editor.model.linear_layers.get(step):
        return {WEIGHT: layer.filter_axis} | ({BIAS: -1} if BIAS in constants else {})
    if step.op_type in PLANEWISE:
        return dict.fromkeys(constants, 0) if step.op_type == "BatchNormalization" else {}
    return {index: group.axis for index, name in constants.items() if has_channels(editor.model, name, group)}


def _change_inputs(editor: Editor, consumer: Step, change: Callable[[np.ndarray], np.ndarray]) -> None:
    view = editor.model.linear_layers[consumer].filters_first
    editor.transform(consumer, WEIGHT, lambda weight: view(change(view(weight))))


def _divide_inputs(weight: np.ndarray, sources: np.ndarray) -> np.ndarray:
    copies = np.bincount(sources)[sources].astype(weight.dtype)
    return weight[:, sources] / copies.reshape(-1, *[1] * (weight.ndim - 2))


def _drop_inputs(
    weight: np.ndarray, positions: np.ndarray, kept: np.ndarray, level: np.ndarray
) -> np.ndarray:
    """Remove input channels from a weight, and move the constant ones' weights onto the basis channels."""
    if chosen := basis_channels(level):
        moved = np.tensordot(basis_coefficients(level, chosen)[:, ~kept], weight[:, positions[~kept]], (1, 1))
        weight = weight.copy()
        weight[:, positions[chosen]] += moved.swapaxes(0, 1)
    return np.delete(weight, positions[~kept], axis=1)
