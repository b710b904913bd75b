"""The sentences and tables in the report of `layerlag run`, which counts a program's subnormal operations.

A process is "watched" if layerlag can count in it. The target is the CPU for which the cost is projected.
"""

from collections.abc import Iterator

from layerlag.diagnose.base.wording import counted, duration
from layerlag.diagnose.render.blocks import Block, Fact, Facts, Number, Section, Table, Verdict
from layerlag.diagnose.render.content.findings import FindingBlocks, verdict_tone
from layerlag.diagnose.report.run import RunReport, RunSummary

_MAX_PLACES = 12
_MAX_TITLE = 120


def run_blocks(report: RunReport, full: bool) -> Iterator[Block]:
    summary, program = report.summary, " ".join(report.program)
    findings = FindingBlocks(report.findings, full)
    yield Verdict(_verdict(summary), verdict_tone(report, bool(summary.subnormal_ops)), program[:_MAX_TITLE])
    yield Facts(list(_cost_facts(report)))
    yield from findings.actions()
    rows = [
        (
            Number.of(place.subnormal_ops),
            Number.percent(place.subnormal_ops / (summary.subnormal_ops or 1)),
            place.library.rpartition("/")[2] if place.library else "generated code",
            place.symbol or "",
            place.line or "",
            place.library or "",
        )
        for place in report.places
    ]
    basis = "counted" if summary.margin is None and not summary.vector_math_ops else "estimated"
    headings = basis, "share", "library", "symbol", "line", "path"
    table = Table(headings, rows, _MAX_PLACES, "place", detail=("path",))
    yield Section("places", "Where the subnormal operations are", [table])
    yield findings.notes()
    if full:
        limit = [] if summary.max_ops is None else [Fact("--max-ops", f"{summary.max_ops:,}")]
        facts = [Fact("command", program), Fact("exit code", str(summary.exit_code)), *limit]
        yield Section("setup", "Program", [Facts(facts)])


def _cost_facts(report: RunReport) -> Iterator[Fact]:
    summary, target = report.summary, report.target
    if summary.vector_math_ops:
        text = (
            "of them are in MKL's vector math (exp, tanh and so on). That number is rough, because MKL runs "
            "different code on Intel CPUs"
        )
        yield Fact("estimated", text, f"{summary.vector_math_ops:,}")
    if target and summary.subnormal_ops and summary.projected_seconds is not None:
        cost = f"{'an assumed' if target.assumed else 'its measured'} {target.ns_per_op:.3g} ns each"
        more = "or more " if summary.basis == "partial" else ""
        yield Fact(
            "projected", f"{more}added on {target.name}, at {cost}", duration(summary.projected_seconds)
        )
    if summary.subnormal_ops and summary.cpu_seconds is not None:
        yield Fact(
            "measured", "of CPU time on this machine, including the counting", duration(summary.cpu_seconds)
        )


def _verdict(summary: RunSummary) -> str:
    if summary.basis == "unwatched":
        return "No count: the program could not be watched."
    if summary.subnormal_ops is None:
        return "No count: part of the program could not be watched, and the rest had no subnormal operation."
    count = counted(summary.subnormal_ops, "subnormal operation")
    if summary.margin is None and summary.vector_math_ops:
        verdict = f"About {count}, partly counted in hardware and partly estimated"
    elif summary.margin is None:
        verdict = f"{count}, counted in hardware"
    elif summary.subnormal_ops:
        verdict = f"About {count} (±{summary.margin:,}), estimated from a sample"
    else:
        verdict = "No subnormal operation in a sample of the run, which may miss a few"
    return verdict + (", in the part that could be watched." if summary.basis == "partial" else ".")
