"""Finds the values that share one set of channels, and so can only be widened or narrowed together.

A group's width is its number of channels. A step is one operator, and a linear layer is a convolution or
matrix product with a constant weight. A channelwise step treats each channel separately. The fields of
`ChannelGroup` define consumers and exits.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np

from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.rewrites.channelwise_operators import ELEMENTWISE, is_planewise
from layerlag.diagnose.rewrites.linear_layers import WEIGHT
from layerlag.diagnose.rewrites.structure import Structure

FLATTENING = ("Flatten", "Reshape", "Squeeze")
_MOST_ROUTES = 32


@dataclass(frozen=True, eq=False)
class Route:
    """A path from a value of a group to a linear layer that reads it, perhaps through Concat or Flatten."""

    value: str
    path: tuple[Step, ...]  # the steps in between, none of which has per-channel constants
    consumer: Step
    positions: np.ndarray  # for each channel, the indices of the consumer's inputs that it feeds


@dataclass(eq=False)
class ChannelGroup:
    """The steps around one set of channels. A residual Add joins the groups of its two inputs."""

    width: int
    axis: int  # the axis of the channels, as a negative index
    producers: list[Step] = field(default_factory=list)  # linear layers whose filters compute the channels
    channelwise: list[Step] = field(default_factory=list)
    consumers: list[Step] = field(default_factory=list)  # linear layers that sum over the channels
    entries: list[Step] = field(default_factory=list)  # steps whose input comes from outside the group
    exits: list[str] = field(default_factory=list)  # values read outside the group, at the full width
    routes: list[Route] = field(default_factory=list)  # filled in by `with_routes`

    @property
    def layout(self) -> tuple[int, int]:
        return self.axis, self.width

    @property
    def steps(self) -> list[Step]:
        beyond = (step for route in self.routes for step in (*route.path, route.consumer))
        return list(dict.fromkeys([*self.producers, *self.channelwise, *self.consumers, *beyond]))

    @property
    def values(self) -> list[str]:
        return [step.writes[0] for step in (*self.producers, *self.channelwise)]


def channel_groups(model: Structure) -> list[ChannelGroup]:
    owners: dict[str, ChannelGroup] = {}
    groups: dict[ChannelGroup, None] = {}
    for step in model.plan.steps:
        if step in model.linear_layers:
            groups.update(dict.fromkeys(_add_linear_layer(model, step, owners)))
        elif shared := _groups_of_channelwise_step(model, step, owners):
            for absorbed in shared[1:]:
                _merge(absorbed, shared[0], owners)
                del groups[absorbed]
            shared[0].channelwise.append(step)
            owners[step.writes[0]] = shared[0]
    for group in groups:
        group.channelwise.sort(key=model.order.__getitem__)
        members = {*group.channelwise, *group.consumers}
        group.exits = [
            name
            for name in group.values
            if name in model.plan.graph.outputs or not members.issuperset(model.readers(name))
        ]
    return list(groups)


def with_routes(model: Structure, group: ChannelGroup) -> ChannelGroup:
    """A copy with a route to each consumer. Exits that lead only to linear layers are replaced by routes."""
    own = np.arange(group.width)[:, None]
    found, exits = [Route(consumer.proto.input[0], (), consumer, own) for consumer in group.consumers], []
    for name in group.exits:
        outside = [step for step in model.readers(name) if step not in (*group.channelwise, *group.consumers)]
        onward = [] if name in model.plan.graph.outputs else _routes(model, name, group.axis, outside)
        found += onward
        exits += [] if onward else [name]
    return replace(group, routes=found, exits=exits)


def single_layer_group(model: Structure, step: Step) -> ChannelGroup | None:
    """A group that holds only this layer's output, as an exit. None for a grouped convolution."""
    if model.linear_layers[step].groups > 1:
        return None
    axis = model.channel_axis(step)
    return ChannelGroup(model.shape(step.writes[0])[axis], axis, producers=[step], exits=[step.writes[0]])


def has_channels(model: Structure, name: str, group: ChannelGroup) -> bool:
    """Whether the value's length along the group's channel axis is the group's width."""
    shape = model.shape(name)
    return len(shape) >= -group.axis and shape[group.axis] == group.width


def _add_linear_layer(model: Structure, step: Step, owners: dict[str, ChannelGroup]) -> list[ChannelGroup]:
    """Adds the layer to its input's and output's groups, and returns them. `owners` maps value to group.

    A grouped convolution joins no group, unless it is depthwise.
    """
    layer, data = model.linear_layers[step], step.proto.input[0]
    depthwise = layer.is_depthwise(model.shape(step.proto.input[WEIGHT]))
    if layer.groups > 1 and not depthwise:
        return []
    axis = model.channel_axis(step)
    source = owners.get(data)
    if source is None or source.axis != axis:
        source = ChannelGroup(model.shape(data)[axis], axis, entries=[step])
    if depthwise:
        source.channelwise.append(step)
        owners[step.writes[0]] = source
        return [source]
    source.consumers.append(step)
    owners[step.writes[0]] = ChannelGroup(model.shape(step.writes[0])[axis], axis, producers=[step])
    return [source, owners[step.writes[0]]]


def _groups_of_channelwise_step(
    model: Structure, step: Step, owners: dict[str, ChannelGroup]
) -> list[ChannelGroup]:
    """The groups of the step's inputs, if the step is channelwise and can join them. Otherwise empty."""
    found = list(dict.fromkeys(owners[name] for name in step.activations if name in owners))
    if not found or len(step.writes) != 1:
        return []
    group = max(found, key=lambda group: group.width)
    if group.width == 1 or not has_channels(model, step.writes[0], group):
        return []
    if step.op_type not in ELEMENTWISE:
        return found if is_planewise(model, step, group.axis) else []
    wide = [name for name in step.activations if not _is_broadcast(model, name, group.axis)]
    if all(name in owners and owners[name].layout == group.layout for name in wide):
        return list(dict.fromkeys(owners[name] for name in wide))
    return []


def _is_broadcast(model: Structure, name: str, axis: int) -> bool:
    """Whether the value is broadcast along the channel axis, for every input of the model."""
    lengths = model.fixed(name)
    return lengths is not None and (len(lengths) < -axis or lengths[axis] == 1)


def _merge(absorbed: ChannelGroup, group: ChannelGroup, owners: dict[str, ChannelGroup]) -> None:
    owners.update(dict.fromkeys(absorbed.values, group))
    group.producers += absorbed.producers
    group.channelwise += absorbed.channelwise
    group.consumers += absorbed.consumers
    group.entries += absorbed.entries


def _routes(model: Structure, value: str, axis: int, readers: list[Step]) -> list[Route]:
    """All routes from `value` through these readers. Empty if one can't be followed, or if too many."""
    positions = np.arange(model.shape(value)[axis])[:, None]
    found: list[Route] = []
    for reader in readers:
        for route in _follow(model, Route(value, (), reader, positions), value, axis):
            if route is None or len(found) == _MOST_ROUTES:
                return []
            found.append(route)
    return found


def _follow(model: Structure, route: Route, value: str, axis: int) -> Iterator[Route | None]:
    """Extend a route to every linear layer that it reaches. Yields None for a path that can't be followed."""
    step = route.consumer
    if step in model.linear_layers:
        yield route if model.linear_layers[step].groups == 1 and model.channel_axis(step) == axis else None
        return
    ways, axis = output_positions(model, step, value, axis, route.positions)
    if not ways or len(step.writes) != 1 or step.writes[0] in model.plan.graph.outputs:
        yield None
        return
    for positions in ways:
        for reader in model.readers(step.writes[0]):
            onward = replace(route, path=(*route.path, step), consumer=reader, positions=positions)
            yield from _follow(model, onward, step.writes[0], axis)


def output_positions(
    model: Structure, step: Step, value: str, axis: int, positions: np.ndarray
) -> tuple[list[np.ndarray], int]:
    """Where the channels at `positions` lie in the step's output, and along which axis.

    The list has an entry for each time that the step reads the value. It is empty for an unsupported step.
    """
    before, after = model.fixed(value) or (), model.fixed(step.writes[0]) or ()
    if step.op_type == "Concat" and model.sliced_axes(step) == [len(after) + axis] and after[axis]:
        starts = accumulate((model.shape(name)[axis] for name in step.proto.input), initial=0)
        return [
            positions + at for name, at in zip(step.proto.input, starts, strict=False) if name == value
        ], axis
    if not before or step.activations != [value] or step.proto.input[:1] != [value]:
        return [], axis
    if step.op_type in FLATTENING and len(before) + axis == 1 and all(before[1:]):
        area = math.prod(model.shape(value)[2:])
        flattens = step.op_type == "Flatten" and step.attribute("axis", 1) == 1
        if flattens or after[1:] == (model.shape(value)[1] * area,):
            return [(positions[:, :, None] * area + np.arange(area)).reshape(len(positions), -1)], -1
    by_number = step.op_type in ELEMENTWISE and not any(map(model.shape, step.constants))
    by_plane = step.op_type != "BatchNormalization" and is_planewise(model, step, axis)
    return [positions] if by_number or by_plane else [], axis
