"""Two checkpoints of one network on the same input. Runs in the onnxruntime worker."""

import difflib
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.base.wording import counted
from layerlag.diagnose.commands.worker.diagnosis import diagnose_case, summarise
from layerlag.diagnose.commands.worker.measurements import Measurements
from layerlag.diagnose.engines.protocol import CannotRun, Profile
from layerlag.diagnose.engines.registry import DEFAULT_ENGINE, require
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.execution.subject import Subject, subject_for
from layerlag.diagnose.formats.source import Source
from layerlag.diagnose.report.diagnosis import Comparison, LayerPair, Swap
from layerlag.diagnose.subnormals.referee import referee
from layerlag.diagnose.subnormals.survey import Reading, Survey
from layerlag.diagnose.subnormals.swaps import cost_follows, swap
from layerlag.diagnose.subnormals.worst_case import WorstCase, worst_case
from layerlag.diagnose.timing.whole_model import ModelTime, time_side_by_side
from layerlag.kernels.errors import LayerlagError
from layerlag.probes.machine import Machine
from layerlag.probes.timing import Ratio

_MOST_SWAPPED = 3
_CONCLUSIONS = {
    "activations": "the cost follows the activations, and not that layer's weights",
    "weights": "the cost follows that layer's weights, and not the activations",
    "both": "the cost comes from both the weights and the activations",
}

_Match = tuple[Reading, Reading]


def compare_sources(
    slow_source: Source, fast_source: Source, options: Options, machine: Machine
) -> Comparison:
    require(options.all_engines)
    subject, other = subject_for(slow_source, options), subject_for(fast_source, options)
    lanes = options.target.lanes
    slow = worst_case(subject, subject.samples(options), lanes)
    fast = _on_same_input(other, slow, lanes)
    matches = _match(slow.survey, fast.survey)
    if not any(a.step.constants for a, _ in matches) and len(matches) < len(slow.survey.readings):
        raise LayerlagError(
            f"{slow_source.name} and {fast_source.name} have no weighted layer of the same type and shape. "
            "`compare` takes two checkpoints of one network; use `diagnose` on each."
        )
    diagnosis = diagnose_case(slow, options, machine)
    slow_time, fast_time, ratio = _side_by_side(
        slow, fast, options.flushed and not diagnosis.summary.subnormal_ops
    )
    with fast.deployed() as engine:
        fast_ruling = referee(fast, engine, options)
    # The layers were simulated, so they stand for another engine only where that stalls too.
    ruled, idle = subject.is_foreign or options.flushed, not diagnosis.summary.subnormal_ops
    worst = {a.step.layer: (a, b) for a, b in sorted(matches, key=_excess) if _excess((a, b)) > 0}
    chosen = [] if ruled and idle else sorted(worst.values(), key=_excess, reverse=True)[:_MOST_SWAPPED]
    swaps, clamped = swap(
        {"slow": slow.survey, "fast": fast.survey},
        [{"slow": a.step, "fast": b.step} for a, b in chosen],
        lanes,
        options.threshold,
    )
    unmatched = len(slow.survey.readings) - len(matches)
    notes = [f"{unmatched} of the slow model's operators have no counterpart in the fast one."] * bool(
        unmatched
    )
    if ruled and swaps:
        notes.append(f"The swaps are counted and timed in {DEFAULT_ENGINE}, which can run one layer alone.")
    if left_out := fast.survey.plan.graph.skipped:
        notes.append(
            f"{counted(len(left_out), 'layer')} of {fast_source.name} did not run "
            f"({left_out[0].layer}: {left_out[0].reason}), "
            "so its figures cover only the rest."
        )
    return Comparison(
        **{**vars(diagnosis), "command": "compare", "notes": diagnosis.notes + notes},
        fast_model=fast_source.name,
        fast_summary=summarise(
            fast_ruling,
            fast_ruling.causes(),
            Measurements({other.engine: fast_time} if fast_time else {}),
            options,
            machine,
        ),
        paired_seconds=[time.seconds for time in (slow_time, fast_time) if time],
        measured_ratio=ratio.value if ratio and ratio.measurable else None,
        pairs=_pairs(
            matches,
            Counter({layer.name: layer.subnormal_ops for layer in diagnosis.layers})
            if ruled
            else slow.survey.layer_ops,
            (fast_ruling.case if ruled else fast).survey.layer_ops,
            *(time.profile if time else None for time in (slow_time, fast_time)),
        ),
        first_difference=next((a.step.layer for a, b in matches if _part(a, b)), None),
        swaps=swaps,
        clamped_swaps=clamped,
        follows=cost_follows(swaps, swaps[0].layer) if swaps else None,
        conclusion=_conclusion(
            swaps,
            clamped,
            slow.survey,
            diagnosis.summary.subnormal_ops,
            fast_ruling.case.survey.subnormal_ops,
        ),
    )


def _on_same_input(subject: Subject, slow: WorstCase, lanes: int) -> WorstCase:
    names, feeds = [spec.name for spec in subject.network.inputs], slow.sample.feeds
    if names == [spec.name for spec in slow.subject.network.inputs]:
        names = list(feeds)  # a sequence is fed element by element
    if len(names) != len(feeds):
        raise LayerlagError(
            f"{subject.source.name} takes {len(names)} inputs and "
            f"{slow.subject.source.name} takes {len(feeds)}. "
            "`compare` takes two checkpoints of one network."
        )
    sample = (
        slow.sample
        if set(names) == set(feeds)
        else replace(slow.sample, feeds=dict(zip(names, feeds.values(), strict=True)))
    )
    return worst_case(subject, replace(slow.samples, samples=[sample]), lanes)


def _side_by_side(
    slow: WorstCase, fast: WorstCase, flush: bool
) -> tuple[ModelTime | None, ModelTime | None, Ratio | None]:
    a, b = slow.survey, fast.survey
    if len(a.plan.graph.skipped) == len(b.plan.graph.skipped):  # or they would not do the same work
        announce("Timing the two side by side")
        with suppress(CannotRun), slow.deployed(timed=True) as first, fast.deployed(timed=True) as second:
            return first.call_beside(partial(time_side_by_side, flush=flush), a.feeds, second, b.feeds)
    return None, None, None


def _match(slow: Survey, fast: Survey) -> list[_Match]:
    """Aligns the steps by operator and shapes, since two exports of one network may name them differently."""

    def signatures(survey: Survey) -> list[tuple]:
        return [
            (
                r.step.op_type,
                r.shape,
                r.work.flops,
                *(_described(survey, name) for name in r.step.activations),
            )
            for r in survey.readings
        ]

    ours, theirs = signatures(slow), signatures(fast)
    if ours == theirs:
        return list(zip(slow.readings, fast.readings, strict=True))
    blocks = difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
    return [(slow.readings[a + i], fast.readings[b + i]) for a, b, size in blocks for i in range(size)]


def _described(survey: Survey, name: str) -> tuple:
    spec = survey.values.get(name)
    return (spec.dtype, spec.shape) if spec else ()


def _excess(match: _Match) -> int:
    return match[0].count.ops - match[1].count.ops


def _part(slow: Reading, fast: Reading) -> bool:
    """Whether one has far more subnormal arithmetic, or far more tiny outputs, than the other."""
    figures = [(r.count.ops, r.census.subnormal + r.census.tiny) for r in (slow, fast)]
    return any(max(a, b) > 2 * min(a, b) for a, b in zip(*figures, strict=True))


def _pairs(
    matches: Sequence[_Match],
    slow_ops: Mapping[str, int],
    fast_ops: Mapping[str, int],
    slow: Profile | None,
    fast: Profile | None,
) -> list[LayerPair]:
    by_layer: dict[str, list[_Match]] = {}
    for match in matches:
        by_layer.setdefault(match[0].step.layer, []).append(match)
    return [
        LayerPair(
            name=name,
            slow_ops=slow_ops[name],
            fast_ops=fast_ops[group[0][1].step.layer],
            slow_seconds=slow.seconds.get(name, 0.0) if slow else None,
            fast_seconds=fast.seconds.get(group[0][1].step.layer, 0.0) if fast else None,
        )
        for name, group in by_layer.items()
    ]


def _conclusion(
    swaps: Sequence[Swap], clamped: Sequence[Swap], slow: Survey, slow_ops: int, fast_ops: int
) -> str:
    if fast_ops > 2 * slow_ops:
        return "The second model has more subnormal arithmetic: try the two in the other order."
    if not swaps:
        return "Subnormals don't set these two apart: no layer they share has more of them in the first."
    layer, follows = swaps[0].layer, cost_follows(swaps, swaps[0].layer)
    left = clamped[0].subnormal_ops / swaps[0].subnormal_ops
    cure = "removes it" if left < 0.01 else f"leaves {left:.0%} of it"
    others = [(name, cost_follows(swaps, name)) for name in dict.fromkeys(swap.layer for swap in swaps)]
    exceptions = "".join(f" In {name}, {_CONCLUSIONS[other]}." for name, other in others if other != follows)
    weighted = any(step.layer == layer and slow.plan.tensors(step) for step in slow.plan.steps)
    finding = _CONCLUSIONS[follows] if weighted else "which has no weights, the cost follows the activations"
    return f"In {layer}, {finding}; clamping {cure}.{exceptions}"
