"""Builds the report of `optimize`, which cleans a model (zeroes its tiny weights) and rewrites its graph.

A candidate is a graph with some rewrites applied. The verdict is the report's headline.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from layerlag.diagnose.base.wording import counted, duration, listed, size_of, times
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.experiments.agreement import Agreement
from layerlag.diagnose.experiments.check_inputs import CheckInput
from layerlag.diagnose.experiments.loaded_model import OnnxModel
from layerlag.diagnose.experiments.timing import Speedup
from layerlag.diagnose.formats.source import Source
from layerlag.diagnose.model.graph import Graph
from layerlag.diagnose.optimizing.cleaning_step import CleaningResult, StallCost
from layerlag.diagnose.optimizing.original import Original
from layerlag.diagnose.optimizing.trials import Candidate, Trials
from layerlag.diagnose.optimizing.workloads import MOST_GIVEN_SIZES
from layerlag.diagnose.report.optimization import (
    DroppedRewrite,
    KeptRewrite,
    ModelState,
    Optimization,
    OptimizeSummary,
    TimedSize,
)
from layerlag.diagnose.report.targets import PROBLEM_SLOWDOWN
from layerlag.diagnose.rewrites.registry import REWRITES
from layerlag.probes.cpu import allowed_cpus
from layerlag.probes.timing import Timings

Speedups = Sequence[tuple[CheckInput, Speedup]]  # one for each size, starting with the user's first input


@dataclass
class Attempt:
    """What is known about a run of `optimize`, whether or not it writes a file."""

    source: Source
    options: Options
    trials: Trials
    synthetic_inputs: bool
    cleaning: CleaningResult  # of the original
    notes: Sequence[str]
    dropped: dict[str, str] = field(default_factory=dict)  # the reason for each rewrite that was not kept
    rejected: Speedups = ()  # the times of a result that was not fast enough to write

    @property
    def original(self) -> Original:
        return self.trials.original


@dataclass(frozen=True)
class Draft:
    """A model that was written and timed against the original."""

    candidate: Candidate
    model: OnnxModel  # the written file, which holds the candidate's graph after `cleaning`
    files: list[Path]
    cleaning: CleaningResult
    speedups: Speedups
    agreement: Agreement | None = None  # set once it has passed the full check


def report_of(attempt: Attempt, draft: Draft | None) -> Optimization:
    """Builds the report. Its `output` is None, since the files are not in their final place yet."""
    cleaning = attempt.cleaning
    dropped = {**({"clean-subnormals": cleaning.refusal} if cleaning.refusal else {}), **attempt.dropped}
    kept = {rewrite.name for rewrite in draft.candidate.rewrites} if draft else set()
    speedups = draft.speedups if draft else attempt.rejected
    sizes = [_timed_size(size, speedup, attempt.options.threads) for size, speedup in speedups]
    summary = OptimizeSummary(
        verdict=_verdict(attempt, draft, sizes) if draft else _refusal(attempt, sizes),
        engine=attempt.original.files.engine,
        baseline=attempt.original.baseline,
        target=attempt.options.target.name,
    )
    report = Optimization(
        model=attempt.source.name,
        output=None,
        summary=summary,
        findings=list(cleaning.findings),
        dropped=[DroppedRewrite(name=name, reason=why) for name, why in dropped.items() if name not in kept],
        inapplicable=[name for name in REWRITES if name not in dropped and name not in kept],
        sizes=sizes,
        notes=[
            *_bodies_note(attempt.original.graph),
            *_harmless_subnormals(attempt, cleaning.before),
            *_timing_notes(attempt),
            *attempt.notes,
        ],
    )
    if not (draft and draft.agreement):
        return report
    timings, others = speedups[0][1].timings, [each.name for each in attempt.trials.sizes]
    checked = [f"Other input sizes that were checked: {', '.join(others)}."] if others else []
    return replace(
        report,
        summary=replace(
            summary,
            speedup=sizes[0].speedup,
            interval=sizes[0].interval,
            max_output_change=draft.agreement.change,
            inputs_checked=draft.agreement.inputs,
        ),
        findings=list(draft.cleaning.findings or (cleaning.findings if draft.cleaning.after.ops else ())),
        rewrites=_merge_repeats(draft.candidate.rewrites),
        changes=[*cleaning.changes, *draft.cleaning.changes],
        before=_state(timings, "before", attempt.original.graph, cleaning.before),
        after=_state(timings, "after", draft.candidate.graph, draft.cleaning.after),
        proven=[*draft.agreement.summary(), *checked, *_random_operators_note(draft.candidate.graph)],
        notes=[
            *attempt.original.notes,
            *_cautions(attempt, draft.candidate),
            *_bodies_note(draft.candidate.graph),
            *_harmless_subnormals(attempt, draft.cleaning.after),
            *_timing_notes(attempt),
            *attempt.notes,
        ],
    )


def _bodies_note(graph: Graph) -> list[str]:
    """A note on the If, Loop and Scan nodes that hold layers with weights, since no rewrite enters them."""
    weights = {name for name, constant in graph.constants.items() if len(constant.shape) > 1}
    holders = [node.layer for node in graph.nodes if node.has_subgraph and weights.intersection(node.reads)]
    note = (
        f"No rewrite was tried inside If, Loop or Scan nodes, which hold weights here ({listed(holders, 2)})."
    )
    return [note] if holders else []


def _timed_size(size: CheckInput, speedup: Speedup, threads: int) -> TimedSize:
    return TimedSize(
        shapes={name: list(value.shape) for name, value in size.feeds.items()},
        threads=threads,
        speedup=speedup.ratio.value,
        interval=(speedup.ratio.low, speedup.ratio.high),
        seconds_before=speedup.timings.seconds("before"),
        seconds_after=speedup.timings.seconds("after"),
    )


def _refusal(attempt: Attempt, sizes: Sequence[TimedSize]) -> str:
    """The verdict if nothing was written."""
    baseline = attempt.original.baseline
    if attempt.original.is_export and sizes and all(size.interval[1] < 1 for size in sizes):
        loss = _range_of([1 / size.speedup for size in sizes])
        return f"As ONNX it is {loss} slower than {baseline}, so nothing was written."
    seconds = sizes[0].seconds_before if sizes else attempt.trials.seconds
    threads = attempt.options.threads if sizes else 1
    return (
        f"No rewrite makes it measurably faster than {baseline}, so nothing was written. "
        f"It takes {duration(seconds)} on {counted(threads, 'thread')}."
    )


def _verdict(attempt: Attempt, draft: Draft, sizes: Sequence[TimedSize]) -> str:
    baseline, engine = attempt.original.baseline, attempt.original.files.engine
    where = "" if baseline.endswith(engine) else f" in {engine}"
    gains, slower = [size.speedup for size in sizes], [size for size in sizes if size.interval[1] < 1]
    at = ", ".join(f"{times(1 / size.speedup)} faster at {size_of(size.shapes)}" for size in slower)
    losses = f" The original is {at}." if slower else ""
    measured = f", measured at {len(sizes)} input sizes."
    if len(sizes) == 1:
        measured = f": {duration(sizes[0].seconds_before)} to {duration(sizes[0].seconds_after)}, measured."
    if all(size.interval[0] > 1 for size in sizes):
        return f"{_range_of(gains)} faster{where} than {baseline}{measured}"
    before, after = attempt.cleaning.before, draft.cleaning.after
    if attempt.cleaning.changes and not any(size.interval[0] > 1 for size in sizes):
        return (
            f"With its tiny weights zeroed, it is a projected {times(before.slowdown / after.slowdown)} "
            f"faster on {attempt.options.target.name}, with no measurable gain on this CPU. "
            f"Counted subnormal operations went from {before.ops:,} to {after.ops:,}.{losses}"
        )
    equal = [size_of(size.shapes) for size in sizes if size.interval[0] <= 1 <= size.interval[1]]
    ties = f" There is no measurable difference at {listed(equal)}." if equal else ""
    return f"{_range_of(gains)} as fast{where} as {baseline}{measured}{losses}{ties}"


def _range_of(ratios: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(map(times, (min(ratios), max(ratios)))))


def _merge_repeats(applied: Sequence[KeptRewrite]) -> list[KeptRewrite]:
    """One entry for each rewrite, however many times it was applied."""
    merged: dict[str, KeptRewrite] = {}
    for later in applied:
        if (first := merged.setdefault(later.name, later)) is not later:
            gains = [each.speedup for each in (first, later) if each.speedup]
            merged[later.name] = replace(
                first,
                layers=list(dict.fromkeys([*first.layers, *later.layers])),
                sites=first.sites + later.sites,
                sites_left=later.sites_left,
                speedup=math.prod(gains) if gains else None,
                timed_with=list(dict.fromkeys([*first.timed_with, *later.timed_with])),
            )
    return list(merged.values())


def _state(timings: Timings, arm: str, graph: Graph, stalls: StallCost) -> ModelState:
    return ModelState(
        seconds=timings.seconds(arm),
        samples=list(timings.samples[arm]),
        operators=dict(Counter(node.proto.op_type for node in graph.nodes).most_common()),
        subnormal_ops=stalls.ops,
        projected_slowdown=stalls.slowdown,
    )


def _random_operators_note(graph: Graph) -> list[str]:
    sentence = (
        "Both models were checked and timed with the same fixed values in place of random numbers, and the "
        "written file keeps the original's random operators."
    )
    return [sentence] if graph.random_nodes else []


def _cautions(attempt: Attempt, candidate: Candidate) -> list[str]:
    notes = []
    if candidate.changes_precision:
        notes.append("Its precision changed: check its accuracy on your own data.")
    notes += filter(None, dict.fromkeys(REWRITES[rewrite.name].caution for rewrite in candidate.rewrites))
    if (weights := attempt.original.graph.overridable) and not candidate.graph.overridable:
        notes.append(
            f"These weights are no longer inputs that a caller can set: {listed(sorted(weights), 3)}."
        )
    if attempt.synthetic_inputs:
        notes.append("The inputs were generated. Real ones, given with --input, make a stronger check.")
    return notes


def _harmless_subnormals(attempt: Attempt, stalls: StallCost) -> list[str]:
    if not stalls.ops or stalls.slowdown >= PROBLEM_SLOWDOWN:
        return []
    return [
        f"Its subnormals are no problem: a projected {times(stalls.slowdown)} slowdown on "
        f"{attempt.options.target.name}, from {counted(stalls.ops, 'operation')}."
    ]


def _timing_notes(attempt: Attempt) -> Iterator[str]:
    if (given := len(attempt.trials.given_sizes)) > MOST_GIVEN_SIZES:
        yield f"Your inputs have {given:,} sizes. At most {MOST_GIVEN_SIZES} are timed, from small to large."
    if (threads := attempt.options.threads) > (cpus := allowed_cpus()):
        yield f"The {threads} threads shared {counted(cpus, 'CPU')}, so gains may differ on a larger machine."
