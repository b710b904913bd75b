"""Finds the graph rewrites that a profile suggests, and writes the text of each. Nothing here is timed.

A site is a place in the graph where a rewrite applies. A step is one operator of the graph. A proposal with
`only_if_gain` is reported only if its rewrite is later measured to gain, and any other gets at least a note.
A dead channel is constant or unused. `model.deployed` is set if the user's engine is not onnxruntime.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from layerlag.diagnose.advice.observations import Proposal
from layerlag.diagnose.advice.profiled_model import ProfiledModel, affected_steps
from layerlag.diagnose.base.wording import counted, named, percent
from layerlag.diagnose.engines.protocol import EngineNode
from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.rewrites.channel_groups import ChannelGroup, channel_groups
from layerlag.diagnose.rewrites.editor import Site
from layerlag.diagnose.rewrites.passes import (
    eliminate_transposes,
    fold_scales,
    keep_blocked_layout,
    prune_and_pad_channels,
    reshape_convolutions,
    simplify_graph,
)
from layerlag.diagnose.rewrites.registry import REWRITES

# A flaw in layers that take less than this share of the model's time is not worth a note.
_NEGLIGIBLE_SHARE = 0.01
# Trained models often have a few dead channels. They get a note if they are this fraction of the channels.
_MANY_DEAD = 0.125
# From this share of the model's time, channel counts that aren't multiples of 8 get a note. So do transposes
# that have no other fault than their cost.
_COSTLY_SHARE = 0.05
# In a model with no unfused norm, folding scales is proposed only if they take this share of the time.
_COSTLY_SCALES = 0.02
# Rewriting PReLU is tried if layout reorders take 4% of the model's time. From 15% they get a note.
_NOTICEABLE_REORDERS, _COSTLY_REORDERS = 0.04, 0.15
# These rewrites have a function of their own below. Any other is proposed wherever it has sites.
_WITH_OWN_CHECK = {"cancel-transposes", "expand-prelu", "fold-scales", "pad-channels", "prune-channels"}
_WITH_OWN_CHECK |= {"prune-filters", "regroup-filters", "unlist-weights"}
_GROUP_FIXES = {
    "repeat": "Duplicate the input channels, so that a depthwise layer has exactly one filter per channel.",
    "split": "Write a layer with small groups as a sum of depthwise layers, one for each input of a group.",
    "lift": "Write one-dimensional convolutions as two-dimensional ones of height 1.",
}


class _Wording(NamedTuple):
    code: str = "slow-operator"
    headline: str = "{op} runs on a slow kernel"
    # The rewrite gets a note if its measured speed-up is at least this. It is below 1 for int8 and float16,
    # which are pointless if float32 is about as fast.
    note_from: float | None = None


_DEAD, _UNFUSED, _LAYOUT = "dead-channels", "unfused-operators", "layout-conversion"
_WORDINGS = {
    "dequantize": _Wording("slow-dtype", "Dynamic int8 gains little or nothing over float32 here", 0.8),
    "widen-half": _Wording("slow-dtype", "float16 gains nothing over float32 here", 0.9),
    "unsigned-activations": _Wording("slow-dtype", "int8 activations are slower than uint8 ones here"),
    "chain-pools": _Wording(headline="Max pools of one tensor repeat each other's work"),
    "point-as-matmul": _Wording(headline="A ConvTranspose of a single point is a matrix product"),
    "fold-shapes": _Wording(_UNFUSED, "Shapes are computed anew in every run"),
    "share-duplicates": _Wording(_UNFUSED, "The same layers are computed more than once"),
    "fuse-activations": _Wording(_UNFUSED, "Activation functions are split into several operators"),
    "fuse-norms": _Wording(_UNFUSED, "LayerNorm is split into several operators"),
    "merge-branches": _Wording(_UNFUSED, "Parallel branches could be one convolution"),
    "merge-series": _Wording(_UNFUSED, "Consecutive linear layers could be one"),
    "merge-siblings": _Wording(_UNFUSED, "Narrow convolutions of one input could be one"),
    "split-filters": _Wording(_LAYOUT, "Splitting channels forces memory layout conversions"),
    "keep-blocked": _Wording(_LAYOUT, "Bias additions and means force memory layout conversions"),
    "turn-short-axes": _Wording(_LAYOUT, "Slice and Concat are slow on a short axis"),
}


def propose(model: ProfiledModel) -> list[Proposal]:
    checks = (
        _channel_counts,
        _unfused_scales,
        _listed_weights,
        _grouped_convolutions,
        _transposes,
        _reorders,
        _other_rewrites,
    )
    # These describe what onnxruntime does with the graph, which says nothing about another engine.
    skipped = (_unfused_scales, _listed_weights, _reorders) if model.deployed else ()
    proposals = []
    for proposal in (proposal for check in checks if check not in skipped for proposal in check(model)):
        sites = proposal.sites
        if proposal.rewrite and model.plan.graph.optional_inputs:
            # An input with a default value was profiled as a constant. A rewrite must leave it an input.
            sites = [site for site in sites if not any(step.overridable for step in site.steps)]
        saving = proposal.expected_saving or model.expected_saving(sites, proposal.rewrite)
        # A cost of 0 means that the engine fused the layers into others, so their cost is unknown.
        cost = max(saving, sum(model.profile.seconds.get(layer, 0.0) for layer in proposal.layers))
        only_if_gain = proposal.only_if_gain or 0 < model.share(cost) < _NEGLIGIBLE_SHARE
        proposals.append(replace(proposal, sites=sites, expected_saving=saving, only_if_gain=only_if_gain))
    return proposals


def _channel_counts(model: ProfiledModel) -> Iterator[Proposal]:
    dead = list(_dead_channels(model))
    yield from dead
    yield from _dead_filters(model, {layer for proposal in dead for layer in proposal.layers})
    unaligned = prune_and_pad_channels.ragged_groups(model)
    convolved = [group for group in unaligned if prune_and_pad_channels.is_convolved(group)]
    # These are proposed separately, since padding seldom gains where no convolution reads the channels.
    yield from _unaligned_channels(model, convolved)
    yield from _unaligned_channels(model, [group for group in unaligned if group not in convolved])


def _dead_channels(model: ProfiledModel) -> Iterator[Proposal]:
    sites, dead, total, only_if_gain = [], 0, 0, True
    owners: list[Step] = []
    for group in model.once(channel_groups):
        idle, site = prune_and_pad_channels.narrowing(model, group)
        sites += [site] if site else []
        if site or idle >= _MANY_DEAD * group.width:
            dead, total = dead + idle, total + group.width
            only_if_gain &= idle < _MANY_DEAD * group.width
            owners += group.producers or group.entries
    if not owners:
        return
    layers, lanes = model.costliest_first(owners), model.lanes
    too_few = "" if sites else f", too few to save a whole vector of {lanes} channels"
    description = (
        f"{dead:,} of the {total:,} channels of {named(layers)} are constant or unused{too_few} "
        f"({model.cost_of(owners)})."
    )
    fix = f"Prune them from the layers that make and read them, keeping each width a multiple of {lanes}."
    headline = f"{percent(dead / total)} of the channels of {counted(len(layers), 'layer')} are dead"
    saving = dead / total * model.seconds_in(step for site in sites for step in site.steps)
    seen = Proposal(_DEAD, headline, description, layers, expected_saving=saving, only_if_gain=only_if_gain)
    yield seen.fixed_by("prune-channels", sites, fix)


def _dead_filters(model: ProfiledModel, reported: Container[str]) -> Iterator[Proposal]:
    """Finds all-zero filters whose channels must stay, as a shortcut adds to them or the layer is grouped."""
    masks = {
        step: zeros.dead_filters
        for step, zeros in model.zeros.items()
        if step.layer not in reported and zeros.dead_filters.mean() >= _MANY_DEAD
    }
    if not masks:
        return
    dead, total = sum(map(np.count_nonzero, masks.values())), sum(map(len, masks.values()))
    layers = model.costliest_first(masks)
    description = (
        f"{dead:,} of the {total:,} filters of {named(layers)} are zero, but later layers need their "
        f"channels ({model.cost_of(masks)})."
    )
    sites = [site for site in prune_and_pad_channels.filter_sites(model) if site.steps[0] in masks]
    fix = "Remove those filters. Each one outputs a constant, so fill its output channel with that constant."
    headline = f"{percent(dead / total)} of the filters of {counted(len(layers), 'layer')} are zero"
    saving = dead / total * model.seconds_in(masks)
    seen = Proposal(_DEAD, headline, description, layers, expected_saving=saving)
    yield seen.fixed_by("prune-filters", sites, fix)


def _unaligned_channels(model: ProfiledModel, unaligned: Sequence[ChannelGroup]) -> Iterator[Proposal]:
    if not unaligned:
        return
    steps = [step for group in unaligned for step in group.steps if step in model.linear_layers]
    layers, widths = model.costliest_first(steps), sorted({group.width for group in unaligned})
    listed = ", ".join(map(str, widths[:5])) + (" and more" if widths[5:] else "")
    lanes, cost, seconds = model.lanes, model.cost_of(steps), model.seconds_in(steps)
    description = (
        f"This CPU's vectors hold {lanes} channels, and {lanes} doesn't divide the channel counts "
        f"({listed}) in {named(layers)} ({cost})."
    )
    headline = f"Channel counts don't fill this CPU's {lanes} vector lanes"
    sites = [prune_and_pad_channels.padding_site(model, group) for group in unaligned]
    fix = f"Round those widths up to a multiple of {lanes}, with copies of existing channels."
    only_if_gain = all(width % 8 == 0 for width in widths) or model.share(seconds) < _COSTLY_SHARE
    seen = Proposal("unaligned-channels", headline, description, layers, only_if_gain=only_if_gain)
    yield seen.fixed_by("pad-channels", sites, fix)


def _unfused_scales(model: ProfiledModel) -> Iterator[Proposal]:
    chains = [chain for chain in model.once(fold_scales.chains) if model.seconds_in(chain.steps) > 0]
    sites = {chain.steps: site for chain in chains if (site := fold_scales.site(model, chain))}
    chains = [chain for chain in chains if chain.normalises or chain.steps in sites]
    chains.sort(key=lambda chain: -model.seconds_in(chain.steps))
    steps = [step for chain in chains for step in chain.steps]
    norms = [chain for chain in chains if chain.normalises]
    if not norms and model.share(model.seconds_in(steps)) < _COSTLY_SCALES:
        return
    layers = list(dict.fromkeys(step.layer for step in steps))
    cost = model.cost_of(steps)
    has_norm_layer = any(step.op_type == "BatchNormalization" or step.node.op == "Scale" for step in steps)
    what = "BatchNorm or Scale" if has_norm_layer else "scales and shifts" if norms else "scales"
    stuck = "" if sites else " No neighbouring layer can take them into its weights."
    description = f"The engine leaves {what} unfused in {named(layers)}: {cost}.{stuck}"
    headline = f"The engine leaves {what} unfused"
    fix = "Fold each scale into the weights of the layer next to it, and each shift into its bias."
    # BatchNorm whose weights are listed as inputs has a simpler fix, which `_listed_weights` proposes.
    only_if_gain = all(any(map(_is_listed_norm, chain.steps)) for chain in norms)
    seen = Proposal("unfused-batchnorm", headline, description, layers, only_if_gain=only_if_gain)
    yield seen.fixed_by("fold-scales", list(sites.values()), fix)


def _listed_weights(model: ProfiledModel) -> Iterator[Proposal]:
    held = [step for step in model.plan.steps if step.overridable and model.seconds_in([step])]
    if not held or model.plan.graph.optional_inputs:
        return
    norms = [step for step in held if _is_listed_norm(step)]
    layers = model.costliest_first(norms or held)
    description = (
        f"The file lists the weights of {named(layers)} as inputs, so the engine can't "
        f"{'fuse' if norms else 'prepack'} them ({model.cost_of(norms or held)})."
    )
    code = "unfused-batchnorm" if norms else _LAYOUT
    headline = "Weights are listed as inputs, so the engine can't optimise them"
    fix = "Remove the initializers from graph.input, or export with keep_initializers_as_inputs=False."
    seen = Proposal(code, headline, description, layers, only_if_gain=not norms)
    yield seen.fixed_by("unlist-weights", simplify_graph.initializer_sites(model), fix)


def _is_listed_norm(step: Step) -> bool:
    return step.op_type == "BatchNormalization" and bool(step.overridable)


def _grouped_convolutions(model: ProfiledModel) -> Iterator[Proposal]:
    if not (sites := reshape_convolutions.regroup_sites(model)):
        return
    slow = [step for site in sites for step in site.steps]
    layers, cost = model.costliest_first(slow), model.cost_of(slow)
    fixes = dict.fromkeys(
        _GROUP_FIXES[change] for step in slow for change in reshape_convolutions.changes(model, step)
    )
    description = f"The groups of {named(layers)} don't fit vectors of {model.lanes} channels ({cost})."
    fix = " ".join(fixes)
    headline = "Grouped convolutions can't use the vector kernels"
    yield Proposal("grouped-conv", headline, description, layers).fixed_by("regroup-filters", sites, fix)


def _transposes(model: ProfiledModel) -> Iterator[Proposal]:
    steps = [step for step in model.plan.steps if step.op_type == "Transpose"]
    spent = [node for node in model.profile.nodes if node.op_type == "Transpose"]
    seconds = sum(node.seconds for node in spent)
    cost = f"Transposes take {model.cost(seconds)}" if spent else "The engine already drops them"
    cost = f"Their cost: {model.cost_of(steps)}" if model.deployed else cost
    if pairs := eliminate_transposes.sites(model):
        layers = [step.layer for step in steps if any(step in site.steps for site in pairs)]
        description = f"The transposes in {named(layers)} undo each other. {cost}."
        fix = "Remove each pair, and run what is between on the original axes (a MatMul as a 1×1 Conv)."
        seen = Proposal(_LAYOUT, "Transposes undo each other", description, layers)
        yield seen.fixed_by("cancel-transposes", pairs, fix)
    elif detours := _between_convolutions(model, steps):
        layers = [step.layer for step in detours]
        if not spent and not model.deployed:
            before = model.seconds_in(filter(None, map(model.linear_layer_before, detours)))
            cost += f", but the layers before them take {model.cost(before)}"
        description = f"The transposes in {named(layers)} switch layouts between convolutions. {cost}."
        yield Proposal(_LAYOUT, "Transposes switch layouts between convolutions", description, layers)
    elif steps and not model.deployed and model.share(seconds) >= _COSTLY_SHARE:
        layers = model.costliest_first(steps)
        description = f"The transposes in {named(layers)} take {model.cost(seconds)}."
        yield Proposal(_LAYOUT, "Transposes take a large share of the time", description, layers)


def _between_convolutions(model: ProfiledModel, steps: Sequence[Step]) -> list[Step]:
    """Pairs of transposes of which one follows a convolution and the other restores its axis order."""
    paired: list[Step] = []
    for opening, closing in pairwise(steps):
        if (
            (source := model.linear_layer_before(opening))
            and source.op_type == "Conv"
            and opening not in paired
            and closing.writes[0] in model.hidden_values
            and eliminate_transposes.undoes(model, closing, opening)
            and len(model.shape(closing.writes[0])) == len(model.shape(source.writes[0]))
            and _leads_to(model, opening, closing)
        ):
            paired += [opening, closing]
    return paired


def _leads_to(model: ProfiledModel, start: Step, end: Step) -> bool:
    edge = {start}
    for _ in range(eliminate_transposes.LONGEST_STRETCH):
        edge = {reader for step in edge for name in step.writes for reader in model.readers(name)}
        if end in edge:
            return True
    return False


def _reorders(model: ProfiledModel) -> Iterator[Proposal]:
    """Proposes fixes for time spent converting to and from onnxruntime's blocked layout (NCHWc)."""
    nodes = _between_layers(model.profile.nodes)
    seconds = sum(node.seconds for node in nodes)
    if model.share(seconds) < _NOTICEABLE_REORDERS:
        return
    description = (
        f"The engine converts activations {len(nodes):,} times between layers, to and from the "
        f"blocked memory layout (NCHWc) of its fast kernels ({model.cost(seconds)})."
    )
    layers = list(dict.fromkeys(node.layer for node in sorted(nodes, key=lambda n: -n.seconds) if node.layer))
    only_if_gain = model.share(seconds) < _COSTLY_REORDERS
    headline = "The engine keeps converting between memory layouts"
    seen = Proposal(
        _LAYOUT, headline, description, layers, expected_saving=seconds, only_if_gain=only_if_gain
    )
    if prelus := keep_blocked_layout.prelu_sites(model):
        expected_saving = seconds + model.seconds_in(step for site in prelus for step in site.steps)
        fix = "Write each PReLU as slope·x + (1 − slope)·Relu(x), with BatchNormalization for the scales."
        yield replace(seen, expected_saving=expected_saving).fixed_by("expand-prelu", prelus, fix)
    if not only_if_gain:
        change, as_it_is = "turning the blocked layout off", Site(model.plan.steps, lambda _editor: None)
        fix = "Set SessionOptions.graph_optimization_level to ORT_ENABLE_EXTENDED."
        yield replace(seen, change=change, sites=[as_it_is], fix=fix, blocked_layout=False)


def _between_layers(nodes: Sequence[EngineNode]) -> list[EngineNode]:
    """The reorders, apart from those of the model's inputs and outputs, which no rewrite can avoid."""
    entering = [index for index, node in enumerate(nodes) if node.op_type == "ReorderInput"]
    leaving = [index for index, node in enumerate(nodes) if node.op_type == "ReorderOutput"]
    indices = sorted(entering + leaving) if entering and leaving else []
    return [nodes[index] for index in indices if leaving[0] <= index <= entering[-1]]


def _other_rewrites(model: ProfiledModel) -> Iterator[Proposal]:
    for name, rewrite in REWRITES.items():
        if name in _WITH_OWN_CHECK or not (sites := rewrite(model)):
            continue
        steps = affected_steps(sites)
        words, layers = _WORDINGS.get(name, _Wording()), model.costliest_first(steps)
        seconds = model.seconds_in(steps)
        costliest = max(steps, key=lambda step: model.seconds_in([step]))
        headline = words.headline.format(op=costliest.node.op[:40])
        yield Proposal(
            words.code,
            headline,
            f"{headline}: {named(layers)} ({model.cost_of(steps)}).",
            layers,
            fix=f"Change the model by {rewrite.phrase}.",
            expected_saving=seconds if words.note_from else 0.0,
            only_if_gain=True,
            rewrite=name,
            sites=sites,
            note_from=words.note_from,
        )
