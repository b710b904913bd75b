"""The words that every form of a diagnosis uses."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from layerlag.diagnose.base.wording import counted, duration, percent, sentences, times
from layerlag.diagnose.render.gains import gain_in, ranked
from layerlag.diagnose.report.base import Finding
from layerlag.diagnose.report.diagnosis import UNSETTLED, DeploymentSummary, Diagnosis, Replay
from layerlag.diagnose.report.explanation import Breakdown, PaddingWaste, TimeShare
from layerlag.probes.machine import Machine

_OVERHEADS = {"casts": "added casts", "reorders": "added reorders", "other": "other added work"}


def has_subnormal_problem(report: Diagnosis) -> bool:
    return any(finding.kind == "subnormal" and finding.severity == "problem" for finding in report.findings)


def headline(report: Diagnosis) -> str:
    """The verdict on subnormals, after any other problem, and before a doubt or the best gain."""
    failures = [_opening(f) for f in report.findings if f.severity == "problem" and f.kind != "subnormal"]
    parts = [*failures, report.summary.verdict]
    if not report.reaches("problem"):
        parts += [_opening(f) for f in report.findings if f.severity == "suspect" and f.code != UNSETTLED][:1]
    if not report.reaches("suspect"):
        gains = [gain for finding in agenda(report) if (gain := gain_in(report, finding))]
        if gains:
            parts.append(f"The best change below gains {max(gains, key=lambda gain: gain.ratio).words}.")
        elif report.breakdown and report.breakdown.at_limit:
            parts.append(report.breakdown.conclusion)
    return " ".join(parts)


def _opening(finding: Finding) -> str:
    return f"{(finding.headline or sentences(finding.message)[0]).rstrip('.')}."


def agenda(report: Diagnosis) -> list[Finding]:
    """The findings, the most rewarding first. Earlier releases kept the command only with the report."""
    findings = [
        replace(finding, command=finding.fix)
        if finding.fix == report.next_command and finding.fix
        else finding
        for finding in report.findings
    ]
    return ranked(findings, partial(gain_in, report))


def left_out(report: Diagnosis) -> str:
    first = next((item for item in report.skipped if "depends on" not in item.reason), report.skipped[0])
    weighted = sum(item.has_weights for item in report.skipped)
    extent = counted(len(report.skipped), "layer") + f", {weighted:,} with weights" * bool(weighted)
    return f"Left out: {extent} ({first.layer}: {first.reason})."


def course(report: Diagnosis) -> Iterator[tuple[str, str]]:
    """How the count runs over the steps. Only a prompt and its cached steps have projections of their own."""
    if not report.steps[1:] or not any(step.subnormal_ops for step in report.steps):
        return
    first, *later = report.steps
    worst = max(later, key=lambda step: step.subnormal_ops)
    if first.projected_slowdown is None:
        marks = dict.fromkeys((first, worst, later[-1]))
        yield "by step", ", ".join(f"{step.subnormal_ops:,} at step {step.step:,}" for step in marks)
        return
    for label, step, which in (
        ("prompt", first, ""),
        ("cached", worst, f" in the worst of {len(later):,} steps"),
    ):
        cost = f"a projected {times(step.projected_slowdown or 1)}"
        yield label, f"{counted(step.subnormal_ops, 'operation')}{which}, {cost}"


def padding(waste: PaddingWaste) -> str:
    share = percent(waste.padded / max(waste.positions, 1))
    extent = f"{waste.padded:,} of {waste.positions:,} positions ({share})"
    return f"{extent}, a projected {duration(waste.projected_seconds)}"


def count_basis(report: Diagnosis) -> str:
    return "estimated" if any(row.basis == "estimated" for row in report.deployments[:1]) else "counted"


def count_lanes(report: Diagnosis) -> int:
    return report.target.lanes if report.summary.hardware_ops is None else report.machine.lanes


def time_basis(report: Diagnosis) -> str:
    """Of the layers' times."""
    return report.breakdown.basis if report.breakdown else "measured"


def deployment_name(row: DeploymentSummary) -> str:
    return row.engine + ", flushed" * row.flushed


def with_overhead(shares: Sequence[TimeShare], breakdown: Breakdown) -> list[TimeShare]:
    """With the time that is in no layer, so that the shares add up. The largest first."""
    extra = [
        TimeShare(
            name=f"({_OVERHEADS.get(item.kind, item.kind)})",
            seconds=item.seconds,
            share=item.share,
            layers=item.nodes,
            flops=0,
        )
        for item in breakdown.overhead
    ]
    return sorted([*shares, *extra], key=lambda item: -item.seconds) if shares else []


def is_timed(replay: Replay) -> bool:
    """A single run only checks the output and the flags."""
    return len(replay.samples) != 1


def replays_agree(replays: Sequence[Replay], machine: Machine) -> str | None:
    """Where no mode was faster or slower than as-is, the one sentence that says so."""
    if not replays or any(replay.speedup for replay in replays if replay.mode != "as-is"):
        return None
    if not any(is_timed(replay) for replay in replays):
        return "This CPU has no penalty, so each mode was checked and not timed. --thorough times them."
    why = "" if machine.has_penalty else ": this CPU has no penalty"
    return f"The modes make no measurable difference{why}."
