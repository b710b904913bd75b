"""Builds the report of `layerlag run`, which counts any program's subnormal operations in hardware.

Each such operation raises a floating-point exception (a trap), which is counted. A gap is a part of the
program that could not be watched. This file runs in the user's process and needs no inference library.
"""

import signal
from collections.abc import Iterator, Sequence

from layerlag.diagnose.base.wording import duration, listed
from layerlag.diagnose.report.base import Finding, Severity
from layerlag.diagnose.report.run import Place, RunBasis, RunReport, RunSummary
from layerlag.diagnose.report.targets import DEFAULT_TARGET, PROBLEM_SLOWDOWN, Target, resolve_target
from layerlag.kernels.errors import LayerlagError
from layerlag.probes.trap.program import DEFAULT_BUDGET, ProgramCount, count_program

_TRAP_SECONDS = 6e-6  # about what one trap costs in a virtual machine
# A cost of at least this share of the CPU time is suspect. The share is low because start-up may take nearly
# all of that time, and so hide a large slowdown of the real work.
_NOTABLE_SHARE = 0.01
_FLUSH = (
    "Turn on flush-to-zero in every thread that runs the work, or set the tiny values in its data to zero. "
    "If it runs a model, `layerlag diagnose` names the tensor that causes them."
)
_CHANGE_VALUES = (
    "Most are in MKL's vector math (exp, tanh, sqrt and the like), which ignores flush-to-zero. Change the "
    "values that reach it: clamp an exponent to -60 or more, and set a decayed state to 0. If it runs a "
    "model, `layerlag diagnose` names the operator."
)


def run(
    program: Sequence[str],
    *,
    max_ops: int | None = None,
    target: str | Target = DEFAULT_TARGET,
    budget: int = DEFAULT_BUDGET,
    ignore: Sequence[str] = (),
    stdout: int | None = None,
) -> RunReport:
    """Count the subnormal operations of `program`, an argument list.

    `stdout` is the file descriptor that gets the program's output.
    """
    if isinstance(program, str) or not program:
        raise LayerlagError("Give the program and its arguments, as in `layerlag run -- python infer.py`.")
    for flag, value in (("--max-ops", max_ops), ("--budget", budget)):
        if value is not None and value < 0:
            raise LayerlagError(f"{flag} must be 0 or more, not {value}.")
    cpu = resolve_target(target)
    count = count_program(program, budget, ignore, stdout)
    total = None if count.gaps and not count.total else count.total
    summary = RunSummary(
        subnormal_ops=total,
        basis=_basis(count),
        exit_code=count.exit_code,
        margin=count.margin,
        max_ops=max_ops,
        vector_math_ops=count.in_vector_math,
        cpu_seconds=count.cpu_seconds,
        projected_seconds=None if total is None else cpu.penalty_seconds(total),
    )
    places = [
        Place(library=library, symbol=symbol, line=line, subnormal_ops=stalls)
        for (library, symbol, line), stalls in count.places.most_common()
    ]
    findings = [*_stall_findings(count, max_ops, cpu), *_coverage_findings(count)]
    return RunReport(program=list(program), summary=summary, places=places, findings=findings, target=cpu)


def _basis(count: ProgramCount) -> RunBasis:
    if count.gaps:
        return "partial" if count.watched else "unwatched"
    return "hardware" if count.margin is None else "sampled"


def _stall_findings(count: ProgramCount, max_ops: int | None, target: Target) -> Iterator[Finding]:
    """Judge the count by `max_ops` if that is given, and otherwise by its projected cost."""
    fix = _CHANGE_VALUES if 2 * count.in_vector_math > count.total else _FLUSH
    if max_ops is not None and count.total > max_ops:
        is_exact = count.margin is None and not count.in_vector_math
        figure = f"{count.total:,}" if is_exact else f"an estimated {count.total:,}"
        message = f"The program has more subnormal operations than the {max_ops:,} allowed: {figure}."
        yield Finding(kind="subnormal", code="max-ops", severity="problem", message=message, fix=fix)
    elif max_ops is None and count.total:
        seconds = target.penalty_seconds(count.total)
        severity, judgement = _judge_cost(count, seconds)
        cost = f"On {target.name}, the subnormal operations are projected to add {duration(seconds)}."
        if severity == "problem" or not count.gaps:  # a partial count can't show that the cost is small
            yield Finding(
                kind="subnormal",
                code="program-subnormals",
                severity=severity,
                message=f"{cost} {judgement}",
                fix=fix,
            )


def _judge_cost(count: ProgramCount, seconds: float) -> tuple[Severity, str]:
    share = PROBLEM_SLOWDOWN - 1
    if seconds >= share * count.cpu_seconds:
        return "problem", f"That is at least {share:.0%} of the program's CPU time."
    if count.traps * _TRAP_SECONDS > count.cpu_seconds / 2:
        return "suspect", "Their share of the CPU time is unknown, since counting took most of that time."
    return (
        "suspect" if seconds >= _NOTABLE_SHARE * count.cpu_seconds else "note",
        f"That is under {share:.0%} of the whole program's CPU time, but may matter in a part of it.",
    )


def _coverage_findings(count: ProgramCount) -> Iterator[Finding]:
    if count.exit_code:
        message = f"The program {_describe_exit(count.exit_code)}. The count covers what it did until then."
        yield Finding(kind="runtime", code="program-failed", severity="suspect", message=message)
    for gap in count.gaps:
        yield Finding(kind="subnormal", code="unwatched", severity="suspect", message=f"Not watched: {gap}.")
    if count.ignored:
        message = f"Not watched, and assumed to do no arithmetic: {listed(count.ignored)}."
        yield Finding(kind="subnormal", code="ignored", severity="note", message=message)


def _describe_exit(exit_code: int) -> str:
    if exit_code > 0:
        return f"exited with status {exit_code}"
    return f"was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})"
