"""What came of `optimize`, as its report."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from layerlag.diagnose.base.wording import counted, duration, times
from layerlag.diagnose.execution.options import PROBLEM_SLOWDOWN, Options
from layerlag.diagnose.formats.source import Source
from layerlag.diagnose.model.graph import Graph
from layerlag.diagnose.optimizing.curing import Cure, StallCost
from layerlag.diagnose.optimizing.original import Original
from layerlag.diagnose.optimizing.proving import Agreement
from layerlag.diagnose.optimizing.racing import Measurement
from layerlag.diagnose.optimizing.tolerance import Tolerance
from layerlag.diagnose.optimizing.versions import Version
from layerlag.diagnose.report.optimization import (
    DroppedRewrite,
    KeptRewrite,
    ModelState,
    Optimization,
    OptimizeSummary,
)
from layerlag.probes.timing import Ratio, Timings


@dataclass
class Account:
    source: Source
    options: Options
    engine: str
    tolerance: Tolerance
    original: Original
    cure: Cure
    sizes: Sequence[str]  # the other ones that the proof covers
    limits: Sequence[str]  # of any file that is written
    notes: Sequence[str]
    dropped: dict[str, str] = field(default_factory=dict)
    tried: Ratio | None = None  # of a result that did not gain


@dataclass(frozen=True)
class Written:
    version: Version
    files: list[Path]
    cure: Cure  # of the written model
    agreement: Agreement


@dataclass(frozen=True)
class Delivery(Written):
    measured: Measurement


def report_of(account: Account, delivery: Delivery | None) -> Optimization:
    """Its `output` is for the caller to fill in, once the files are in place."""
    cure = account.cure
    dropped = {**({"clean-subnormals": cure.refusal} if cure.refusal else {}), **account.dropped}
    summary = OptimizeSummary(
        verdict=_verdict(account, delivery),
        engine=account.engine,
        baseline=account.original.baseline,
        target=account.options.target.name,
    )
    report = Optimization(
        model=account.source.name,
        output=None,
        summary=summary,
        findings=list(cure.findings),
        dropped=[DroppedRewrite(name=name, reason=reason) for name, reason in dropped.items()],
        notes=list(account.notes),
    )
    if not delivery:
        return replace(report, notes=[*_uncleaned(account), *account.notes])
    ratio, timings = delivery.measured.ratio, delivery.measured.timings
    made = {rewrite.name for rewrite in delivery.version.rewrites}  # a second try of one may have lost
    return replace(
        report,
        summary=replace(
            summary,
            speedup=ratio.value,
            interval=(ratio.low, ratio.high),
            max_output_change=delivery.agreement.change,
            inputs_checked=delivery.agreement.inputs,
        ),
        findings=list(delivery.cure.findings or (cure.findings if delivery.cure.after.ops else ())),
        rewrites=_each_once(delivery.version.rewrites),
        dropped=[each for each in report.dropped if each.name not in made],
        changes=[*cure.changes, *delivery.cure.changes],
        before=_state(timings, "before", account.original.graph, cure.before),
        after=_state(timings, "after", delivery.version.graph, delivery.cure.after),
        proven=_proven(account, delivery),
        notes=[*account.limits, *_cautions(account, delivery), *account.notes],
    )


def _verdict(account: Account, delivery: Delivery | None) -> str:
    baseline = account.original.baseline
    if not delivery:
        if account.tried and account.tried.high < 1:
            loss = times(1 / account.tried.value)
            return f"As ONNX it is {loss} slower than {baseline}, so nothing was written."
        return f"No rewrite makes it measurably faster than {baseline}, so nothing was written."
    ratio, timings = delivery.measured.ratio, delivery.measured.timings
    if ratio.low > 1:
        figures = f"{duration(timings.seconds('before'))} to {duration(timings.seconds('after'))}"
        where = "" if baseline.endswith(account.engine) else f" in {account.engine}"
        return f"{times(ratio.value)} faster{where} than {baseline}: {figures}, measured."
    before, after = account.cure.before, delivery.cure.after
    return (
        f"Cleaned: a projected {times(before.slowdown / after.slowdown)} faster on "
        f"{account.options.target.name}, and no measurable difference here. "
        f"Counted subnormal operations went from {before.ops:,} to {after.ops:,}."
    )


def _each_once(applied: Sequence[KeptRewrite]) -> list[KeptRewrite]:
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


def _proven(account: Account, delivery: Delivery) -> list[str]:
    agreement, lossy = delivery.agreement, delivery.version.is_lossy
    measure = "an output's largest value" if lossy else "their size"
    moved = f"moved by at most {agreement.change:.1e} of {measure}" if agreement.change else "were the same"
    lines = [
        f"On {counted(agreement.inputs, 'input')}, the outputs {moved}. "
        f"The tolerance is {account.tolerance.limit(lossy):g}."
    ]
    if account.sizes:
        lines.append(
            f"That includes {counted(len(account.sizes), 'other size')}: {', '.join(account.sizes)}."
        )
    return lines


def _cautions(account: Account, delivery: Delivery) -> list[str]:
    notes = []
    if delivery.version.is_lossy:
        notes.append("Its precision changed: check its accuracy on your own data.")
    if account.original.graph.overridable and not delivery.version.graph.overridable:
        notes.append("Its weights are no longer listed as inputs, so they can't be fed.")
    if account.options.inputs.synthetic:
        notes.append("The inputs were synthetic. Real ones, given with --input, make a stronger proof.")
    if account.source.is_live:
        notes.append("The export holds only the Python branches that the first input took.")
    return notes


def _uncleaned(account: Account) -> list[str]:
    stalls = account.cure.before
    if not account.cure.changes or stalls.slowdown >= PROBLEM_SLOWDOWN:
        return []
    return [
        f"Its subnormals are no problem. {counted(stalls.ops, 'operation')} cost a projected "
        f"{times(stalls.slowdown)} on {account.options.target.name}; `layerlag clean` removes them."
    ]
