"""Sums a model's time by block (a group of layers), operator and overhead, for any engine.

It also compares times with the machine's peaks: its arithmetic speed and its memory speed. Efficiency is the
least time that those allow, divided by the real time. A laggard is a layer that is slower than they allow.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import groupby, takewhile
from typing import Literal

from layerlag.diagnose.advice.profiled_model import roofline_point
from layerlag.diagnose.base.wording import counted, listed, percent, shape
from layerlag.diagnose.engines.protocol import Profile
from layerlag.diagnose.experiments.model_time import ModelTime
from layerlag.diagnose.model.operators import INTEGER_ARITHMETIC
from layerlag.diagnose.report.base import Finding
from layerlag.diagnose.report.diagnosis import Layer
from layerlag.diagnose.report.explanation import (
    Breakdown,
    Explanation,
    Laggard,
    Overhead,
    OverheadKind,
    PaddingWaste,
    RooflinePoint,
    TimeShare,
)
from layerlag.probes.machine import Machine

_MOST_LAGGARDS = 3
# A layer is a laggard if even the lower bound on its time is over this many times the least time that the
# machine's peaks allow. The margin covers the error in those peaks.
_LAG = 1.05
# A laggard is listed only if its time above the least is at least this share of the model's time.
_LEAST_LOST = 0.01
# A measured speed of up to this many times the machine's peak may come from the error in that peak.
_ABOVE_PEAK = 1.2
# The least efficiency at which a model can be called close to the limit. Tuned kernels reach 80% to 90%.
_AT_LIMIT = 0.8
# A model gets no efficiency if layers with unknown FLOPs take more than this share of its time.
_MOST_UNCOUNTED = 0.1
_KINDS: dict[str, OverheadKind] = {"Cast": "casts"}
_KINDS |= dict.fromkeys(("ReorderInput", "ReorderOutput", "Transpose"), "reorders")
_PART = re.compile(r"[/._:]*[^/._:#]+")
_SETS_RESOLUTION = re.compile(r"conv|pool|resize|upsampl|interp", re.IGNORECASE)
_MOST_BLOCKS = 64
# Layers are grouped by name only if this fraction of them fall in blocks of two or more layers.
_LEAST_GROUPED = 0.6
# A grouping is useless if one block holds more than this fraction of the layers.
_LARGEST = 0.9


def breakdown_of(
    engine: str,
    layers: Sequence[Layer],
    time: ModelTime | None,
    machine: Machine,
    findings: Sequence[Finding],
    explanation: Explanation | None,
    padding: PaddingWaste | None,
    partial: bool,
    channels_last: bool = False,
) -> Breakdown | None:
    """Returns None without layer times. `partial` says that some layers could not run."""
    ran = [layer for layer in layers if layer.seconds]
    if not (time and time.profile and ran):
        return None
    profile, (flops, ops) = time.profile, _work_by_kernel(layers)
    points = [roofline_point(machine, x.name, flops[x.name], x.bytes, x.seconds or 0.0) for x in ran]
    spent, inserted = _overhead(profile, {layer.name for layer in ran})
    total = sum(point.seconds for point in points) + sum(spent.values())
    counted_points = [p for p, layer in zip(points, ran, strict=True) if not layer.flops_are_lower_bound]
    lagging = [p for p in counted_points if profile.least.get(p.layer, 0.0) > _LAG * _least_seconds(p)]
    lagging = [p for p in lagging if p.seconds - _least_seconds(p) >= _LEAST_LOST * total]
    lagging.sort(key=lambda point: _least_seconds(point) - point.seconds)
    needed = (p for p, layer in zip(points, ran, strict=True) if _is_unavoidable(p, layer, machine))
    # The time of all the arithmetic is a lower bound too, since fusion saves only memory traffic.
    arithmetic = sum(layer.flops for layer in layers) / machine.gflops / 1e9
    efficiency = min(max(sum(map(_least_seconds, needed)), arithmetic) / max(total, time.seconds), 1.0)
    blocks, blocks_from = blocks_of(ran, channels_last)
    # A kernel that beats the peak does fewer FLOPs than were counted, as Winograd's convolution does.
    highest = _ABOVE_PEAK * machine.gflops * max(profile.profiled_seconds / total, 1)
    known = sum(point.seconds for point in counted_points if point.gflops <= highest)
    is_uncounted = sum(point.seconds for point in points) - known > _MOST_UNCOUNTED * total
    is_mostly_dispatch = spent["dispatch"] > total / 2
    doubt = _reason_for_doubt(findings, explanation, partial or is_uncounted or any(map(_is_integer, layers)))
    at_limit = efficiency >= _AT_LIMIT and not doubt
    return Breakdown(
        engine=engine,
        seconds=time.seconds,
        profiled_seconds=profile.profiled_seconds,
        basis="rescaled" if profile.rescaled else "measured",
        blocks=_shares(blocks, points, total) if blocks else [],
        blocks_from=blocks_from,
        operators=_shares([ops[layer.name] for layer in ran], points, total),
        overhead=[
            Overhead(kind=kind, seconds=seconds, share=seconds / total, nodes=inserted[kind])
            for kind, seconds in sorted(spent.items(), key=lambda item: -item[1])
            if seconds
        ],
        laggards=[_laggard(point, ops[point.layer]) for point in lagging[:_MOST_LAGGARDS]],
        padding=padding,
        efficiency=None if is_uncounted else efficiency,
        at_limit=at_limit,
        conclusion=doubt or _conclusion(efficiency, at_limit, is_mostly_dispatch, engine, explanation),
    )


def _work_by_kernel(layers: Sequence[Layer]) -> tuple[Counter[str], dict[str, str]]:
    """Returns each timed layer's FLOPs, including layers fused into it, and the operator to list it under.

    Some engines name a fused kernel after only its last layer. So a layer that has no time, and is not known
    to be fused into another, is added to the next timed layer.
    """
    flops: Counter[str] = Counter()
    ops, following = {}, None
    for layer in reversed(layers):
        if layer.seconds:
            following, ops[layer.name] = layer, layer.op
        elif not layer.fused_into and following and layer.flops > flops[following.name]:
            ops[following.name] = layer.op
        flops[layer.fused_into or (following or layer).name] += layer.flops
    return flops, ops


def _is_integer(layer: Layer) -> bool:
    """Whether the layer computes in integers, to which the machine's float32 peaks don't apply."""
    return (
        layer.dtype in ("int8", "qint8") or "NBits" in layer.op or bool(INTEGER_ARITHMETIC.search(layer.op))
    )


def _least_seconds(point: RooflinePoint) -> float:
    return point.efficiency * point.seconds


def _is_unavoidable(point: RooflinePoint, layer: Layer, machine: Machine) -> bool:
    """Whether the layer's time goes to arithmetic or to reading weights, which no fusion could save.

    Weights that are read faster than memory allows are in a cache, so memory's speed is no limit for them.
    """
    is_cached = point.bytes / point.seconds / 1e9 > _ABOVE_PEAK * machine.gb_per_second
    streams_weights = layer.bytes > 32 * math.prod(layer.output_shape) and 4 * layer.flops >= layer.bytes
    return point.bound == "compute" or (point.bound == "memory" and streams_weights and not is_cached)


def _overhead(profile: Profile, layers: set[str]) -> tuple[dict[OverheadKind, float], Counter[str]]:
    spent: defaultdict[OverheadKind, float] = defaultdict(float, {"dispatch": profile.dispatch or 0.0})
    nodes = [node for node in profile.nodes if node.inserted or node.layer is None]
    for node in nodes:
        spent[_KINDS.get(node.op_type, "other")] += node.seconds
    spent["other"] += sum(seconds for layer, seconds in profile.seconds.items() if layer not in layers)
    return spent, Counter(_KINDS.get(node.op_type, "other") for node in nodes)


def _shares(names: Sequence[str], points: Sequence[RooflinePoint], total: float) -> list[TimeShare]:
    groups = defaultdict(list)
    for name, point in zip(names, points, strict=True):
        groups[name].append(point)
    shares = [
        TimeShare(
            name=name,
            seconds=(seconds := sum(point.seconds for point in group)),
            share=seconds / total,
            layers=len(group),
            flops=sum(point.flops for point in group),
        )
        for name, group in groups.items()
    ]
    return sorted(shares, key=lambda share: -share.seconds)


def _laggard(point: RooflinePoint, op: str) -> Laggard:
    return Laggard(
        layer=point.layer,
        op=op,
        seconds=point.seconds,
        bound=point.bound,
        efficiency=point.efficiency,
        lost_seconds=point.seconds - _least_seconds(point),
    )


def _reason_for_doubt(
    findings: Sequence[Finding], explanation: Explanation | None, peaks_unknown: bool
) -> str:
    """A sentence on why the model may get faster even if it is close to the peaks. Empty if there is none."""
    if any(finding.severity != "note" for finding in findings):
        return "It can be faster: see the findings."
    if explanation and explanation.unsettled:
        return "Some promising changes were not timed, or gave no clear result. Try --thorough."
    if explanation and any(
        trial.by_optimize and (trial.speedup or 0) > 1 for trial in explanation.experiments
    ):
        return "Only small gains were measured, and `layerlag optimize` may combine them."
    if peaks_unknown or any(
        finding.code in ("padding", "slow-dtype", "slow-operator") for finding in findings
    ):
        return "How much faster it could be is unknown."
    return ""


def _conclusion(
    efficiency: float, at_limit: bool, is_mostly_dispatch: bool, engine: str, explanation: Explanation | None
) -> str:
    if at_limit:
        return (
            f"It is close to the limit for this precision, at {percent(efficiency)} of one core's "
            "peak speed: large gains need less work or more threads."
        )
    speed = f"It runs at {percent(efficiency)} of one core's peak speed"
    if is_mostly_dispatch:
        speed = "Most of its time is the fixed cost of starting the run and its layers"
    if not explanation or explanation.engine != engine:
        return f"{speed}. No rewrite was tried in {engine}."
    if untried := explanation.untried:
        return f"{speed}. Not timed, to save time: {listed(untried, 3)}. `optimize` tries every rewrite."
    tried = sum(trial.max_error is not None for trial in explanation.experiments)
    if tried:
        return f"{speed}. Of {counted(tried, 'change')} tried, none gained enough to advise."
    return f"{speed}, and none of layerlag's rewrites can be applied to it."


def blocks_of(
    layers: Sequence[Layer], channels_last: bool = False
) -> tuple[list[str], Literal["names", "structure"]]:
    """The name of each layer's block, and whether it comes from the layers' names or their feature map sizes.

    The list is empty if neither gives a useful grouping. The layers must be in the graph's order.
    """
    named = _by_name([layer.name for layer in layers])
    after_operator = sum(
        block.lower().endswith(x.op.lower()) for block, x in zip(named, layers, strict=False)
    )
    if after_operator < len(named) / 2:
        return named, "names"
    stages = _by_resolution(layers, channels_last)
    return stages if len(set(stages)) > 1 else [], "structure"


def _by_name(names: Sequence[str]) -> list[str]:
    """Groups layers by the start of their names. A block with over half of them is split at the next part."""
    paths = [tuple(_PART.findall(name.partition("#")[0])) or (name,) for name in names]
    blocks: list[tuple[str, ...]] = [()] * len(paths)
    while blocks:
        largest, size = Counter(blocks).most_common(1)[0]
        opened = [p[: len(b) + 1] if b == largest else b for p, b in zip(paths, blocks, strict=True)]
        inside = [new for new, old in zip(opened, blocks, strict=True) if old == largest]
        if 2 * size <= len(paths) or opened == blocks or not _are_blocks(inside):
            break
        blocks = opened
    members = defaultdict[tuple[str, ...], list[tuple[str, ...]]](list)
    for block, path in zip(blocks, paths, strict=True):
        members[block].append(path)
    titles = {block: _title(block, its_paths) for block, its_paths in members.items()}
    found = [titles[block] for block in blocks]
    return found if found and max(Counter(found).values()) <= _LARGEST * len(found) else []


def _title(block: tuple[str, ...], paths: Sequence[tuple[str, ...]]) -> str:
    """Completes a name that was split at underscores, as far as its layers agree: lm becomes lm_head."""
    later_parts = [*zip(*paths, strict=False)][len(block) :]
    shared = takewhile(lambda parts: len({*parts}) == 1 and parts[0].startswith("_"), later_parts)
    return "".join([*block, *(parts[0] for parts in shared)]).lstrip("/._:") or "(top level)"


def _are_blocks(labels: Sequence[tuple[str, ...]]) -> bool:
    """Whether enough labels repeat, in at most _MOST_BLOCKS groups, and equal ones are mostly consecutive."""
    sizes = Counter(labels)
    grouped = [label for label in labels if sizes[label] > 1]
    kinds = len(set(grouped))
    stretches = len(list(groupby(grouped)))
    together = stretches <= max(1.5 * kinds, len(grouped) / 6)
    return together and kinds <= _MOST_BLOCKS and len(grouped) >= _LEAST_GROUPED * len(labels)


def _by_resolution(layers: Sequence[Layer], channels_last: bool) -> list[str]:
    maps = {
        at: layer.output_shape
        for at, layer in enumerate(layers)
        if len(layer.output_shape) > 2 and _SETS_RESOLUTION.search(layer.op)
    }
    if not maps:
        return []
    sizes = {at: axes[1:-1] if channels_last else axes[2:] for at, axes in maps.items()}
    # A map of one pixel starts no stage: it belongs to a squeeze-and-excite block or to the head.
    stages = {at: _stage_name(size) for at, size in sizes.items() if max(size) > 1}
    stage, end = next(iter(stages.values()), ""), max(stages, default=-1)
    labels = []
    for at, layer in enumerate(layers):
        stage = stages.get(at, stage)
        if at > end and (at in maps or end not in maps or layer.output_shape != maps[end]):
            stage = "head"
        labels.append(stage)
    return labels


def _stage_name(size: Sequence[int]) -> str:
    return f"{shape(size)} maps" if size[1:] else f"maps of length {size[0]}"
