"""Dead channels, which could go, and channel counts that miss the vector width, which could be padded."""

from collections.abc import Container, Iterator, Sequence
from functools import partial

import numpy as np

from layerlag.diagnose.advice.profiled import Profiled
from layerlag.diagnose.base.wording import named
from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.rewrites.channels.groups import ChannelGroup, channel_groups, lone_group
from layerlag.diagnose.rewrites.channels.liveness import constant_levels, needed_channels
from layerlag.diagnose.rewrites.channels.resizing import narrow, stand_in, widen
from layerlag.diagnose.rewrites.editor import Proposal, Site
from layerlag.kernels.conv.packing import round_up

# Trained models often have a few dead channels.
_REMARKABLE = 0.125
# Images and other inputs this narrow have kernels of their own.
_NARROW = 4
_COSTLY = 0.05


def propose(model: Profiled) -> Iterator[Proposal]:
    groups = channel_groups(model)
    dead = list(_dead_channels(model, groups))
    yield from dead
    yield from _dead_filters(model, {layer for proposal in dead for layer in proposal.layers})
    ragged = [group for group in groups if group.width % model.machine.lanes and group.width > _NARROW]
    # Apart, since padding seldom pays off where no convolution reads the channels.
    yield from _unaligned_channels(model, [group for group in ragged if _convolvers(group)])
    yield from _unaligned_channels(
        model,
        [
            group
            for group in ragged
            if not _convolvers(group) and not model.hidden_values.isdisjoint(group.values)
        ],
    )


def _dead_channels(model: Profiled, groups: Sequence[ChannelGroup]) -> Iterator[Proposal]:
    sites, dead, total, remarkable = [], 0, 0, False
    owners: list[Step] = []
    for group in (group for group in groups if group.users or group.exits):
        idle, site = _narrowing(model, group)
        if site:
            sites.append(site)
        if site or idle >= _REMARKABLE * group.width:
            dead, total = dead + idle, total + group.width
            remarkable |= idle >= _REMARKABLE * group.width
            owners += group.makers or group.entries
    if owners:
        layers = model.costliest_first(owners)
        too_few = "" if sites else f", too few to free a whole vector of {model.machine.lanes}"
        yield Proposal(
            kind="sparsity",
            code="dead-channels",
            observation=(
                f"{dead:,} of the {total:,} channels of {named(layers)} are constant or unused{too_few} "
                f"({model.cost(model.seconds_in(owners))})."
            ),
            layers=layers,
            change="removing the dead channels",
            fix=(
                "Prune them from the layers that make and read them, keeping each width a multiple of "
                f"{model.machine.lanes}."
            ),
            sites=sites,
            quiet=not remarkable,
        )


def _dead_filters(model: Profiled, reported: Container[str]) -> Iterator[Proposal]:
    """Dead filters whose channels can't go: a shortcut revives them, or a grouped layer makes them."""
    masks = {
        step: zeros.dead_filters
        for step, zeros in model.zeros.items()
        if step.layer not in reported and zeros.dead_filters.mean() >= _REMARKABLE
    }
    if not masks:
        return
    groups = filter(None, (lone_group(model, step) for step in masks))
    sites = [_narrowing(model, group)[1] for group in groups]
    dead, total = sum(map(np.count_nonzero, masks.values())), sum(map(len, masks.values()))
    layers = model.costliest_first(masks)
    yield Proposal(
        kind="sparsity",
        code="dead-channels",
        observation=(
            f"{dead:,} of the {total:,} filters of {named(layers)} are zero, though their channels must "
            f"stay ({model.cost(model.seconds_in(masks))})."
        ),
        layers=layers,
        change="computing only the live filters",
        fix="Prune those filters, and spread each layer's output back to its old width.",
        sites=[site for site in sites if site],
    )


def _narrowing(model: Profiled, group: ChannelGroup) -> tuple[int, Site | None]:
    """The number of idle channels, and the change if they free a whole vector."""
    levels = constant_levels(model, group)
    kept = needed_channels(model, group, levels)
    idle = int(np.count_nonzero(~kept))
    for user in group.users:
        if (channel := stand_in(levels[user.proto.input[0]])) is not None:
            kept[channel] = True
    # A ragged width can cost more than the channels that it saves.
    width = round_up(max(int(np.count_nonzero(kept)), 1), model.machine.lanes)
    kept[np.flatnonzero(~kept)[: width - np.count_nonzero(kept)]] = True
    if kept.all():
        return idle, None
    return idle, Site(group.steps, partial(narrow, group=group, kept=kept, levels=levels))


def _unaligned_channels(model: Profiled, ragged: Sequence[ChannelGroup]) -> Iterator[Proposal]:
    lanes = model.machine.lanes
    if not ragged:
        return
    steps = [step for group in ragged for step in group.steps if step in model.projections]
    layers, widths = model.costliest_first(steps), sorted({group.width for group in ragged})
    listed = ", ".join(map(str, widths[:5])) + (" and more" if widths[5:] else "")
    yield Proposal(
        kind="layout",
        code="unaligned-channels",
        observation=(
            f"Channel counts of {listed} miss this CPU's {lanes} lanes in {named(layers)} "
            f"({model.cost(model.seconds_in(steps))})."
        ),
        layers=layers,
        change=f"padding the channels to a multiple of {lanes}",
        fix=f"Round those widths up to a multiple of {lanes}, with zero weights on the new channels.",
        sites=[
            Site(group.steps, partial(widen, group=group, width=round_up(group.width, lanes)))
            for group in ragged
        ],
        quiet=all(width % 8 == 0 for width in widths) or model.share(model.seconds_in(steps)) < _COSTLY,
    )


def _convolvers(group: ChannelGroup) -> list[Step]:
    """The convolutions that read the group. An engine pads a convolution's outputs by itself."""
    return [step for step in (*group.carriers, *group.users) if step.op_type == "Conv"]
