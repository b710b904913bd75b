"""What this CPU charges for each kind of instruction and subnormal operand."""

import statistics
import time
from dataclasses import dataclass

from layerlag.kernels.fpmode import Flush, flush_mode, get_flags, set_flags
from layerlag.kernels.microbench import Operation, repeat_instruction

_SUBNORMAL = 1e-40
_ORDINARY = (1.5, 1.25, 1.75)
_SAMPLES = 7
_SAMPLE_SECONDS = 2e-4


@dataclass(frozen=True)
class Case:
    operation: Operation
    operand: str
    values: tuple[float, float, float]
    counted: bool


CASES = (
    Case("multiply", "subnormal operand", (_SUBNORMAL, 1e10, 0), True),
    Case("multiply", "subnormal result", (1e-20, 1e-20, 0), True),
    Case("multiply", "subnormal times zero", (_SUBNORMAL, 0, 0), True),
    Case("multiply", "underflow to zero", (1e-30, 1e-30, 0), False),
    Case("fma", "subnormal operand", (_SUBNORMAL, 1.25, 1.75), True),
    Case("fma", "subnormal accumulator", (1.5, 1.25, _SUBNORMAL), True),
    Case("fma", "subnormal result", (1e-20, 1e-20, 0), True),
    Case("fma", "subnormal times zero", (_SUBNORMAL, 0, 1.75), True),
    Case("fma", "underflow to zero", (1e-30, 1e-30, 0), False),
    Case("divide", "subnormal operand", (_SUBNORMAL, 1e-10, 0), True),
    Case("divide", "subnormal result", (1e-30, 1e10, 0), True),
    Case("sqrt", "subnormal operand", (_SUBNORMAL, 0, 0), True),
    Case("add", "subnormal operand", (_SUBNORMAL, 1.25, 0), False),
    Case("add", "subnormal result", (_SUBNORMAL, _SUBNORMAL, 0), False),
    Case("max", "subnormal operand", (_SUBNORMAL, 0, 0), False),
    Case("compare", "subnormal operand", (_SUBNORMAL, 0, 0), False),
)


@dataclass(frozen=True, kw_only=True)
class Penalty:
    """Nanoseconds for one vector instruction, in a stream of independent ones."""

    operation: str
    operand: str
    counted: bool  # whether `subnormal_ops` includes it
    ns: float
    normal_ns: float  # the same instruction on ordinary numbers
    flushed_ns: float  # the same operands with flush-to-zero

    @property
    def extra_ns(self) -> float:
        return max(self.ns - self.normal_ns, 0.0)


def measure_penalties() -> list[Penalty]:
    """Leaves the thread's FP mode and flags as it found them."""
    flags = get_flags()
    try:
        return [_measure(case) for case in CASES]
    finally:
        set_flags(flags)


def typical_penalty(penalties: list[Penalty]) -> float:
    """The extra nanoseconds of a counted multiply or FMA, which are nearly all that a model runs."""
    return statistics.median(
        penalty.extra_ns
        for penalty in penalties
        if penalty.counted and penalty.operation in ("multiply", "fma")
    )


def _measure(case: Case) -> Penalty:
    arms = (case.values, Flush.OFF), (_ORDINARY, Flush.OFF), (case.values, Flush.ON)
    rounds = [_rounds_for_a_sample(case.operation, *arm) for arm in arms]
    samples = [
        [_nanoseconds(case.operation, *arm, count) for arm, count in zip(arms, rounds, strict=True)]
        for _ in range(_SAMPLES)
    ]
    # Other work only ever adds time, and a sample is too short for most of them to be interrupted.
    ns, normal_ns, flushed_ns = (round(min(column), 3) for column in zip(*samples, strict=True))
    return Penalty(
        operation=case.operation,
        operand=case.operand,
        counted=case.counted,
        ns=ns,
        normal_ns=normal_ns,
        flushed_ns=flushed_ns,
    )


def _rounds_for_a_sample(operation: Operation, values: tuple[float, float, float], mode: Flush) -> int:
    rounds = 64
    while min(_run(operation, values, mode, rounds)[0] for _ in range(2)) < _SAMPLE_SECONDS:
        rounds *= 4
    return rounds


def _nanoseconds(operation: Operation, values: tuple[float, float, float], mode: Flush, rounds: int) -> float:
    seconds, instructions = _run(operation, values, mode, rounds)
    return seconds / instructions * 1e9


def _run(
    operation: Operation, values: tuple[float, float, float], mode: Flush, rounds: int
) -> tuple[float, int]:
    with flush_mode(mode):
        start = time.perf_counter()
        instructions = repeat_instruction(operation, values, rounds)
        return time.perf_counter() - start, instructions
