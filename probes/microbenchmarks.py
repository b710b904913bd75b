"""Microbenchmarks of one core: its peak arithmetic and memory rates, and its time on subnormal operands.

A stall is an instruction taking the CPU's slow path on a subnormal. The loops are in
kernels/csrc/microbenchmarks.c, and use the widest vectors of the active instruction set.
"""

import math
import statistics
import time
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

import layerlag.kernels._native as native
from layerlag.kernels.floatbits import bound_bits
from layerlag.kernels.fpmode import Flush, flush_mode, get_flags, set_flags

Operation = Literal[
    "add", "subtract", "multiply", "fma", "divide", "sqrt", "scalef", "max", "compare", "round", "convert",
    "rcp14", "multiply float64", "divide float64",
]  # fmt: skip


def repeat_instruction(operation: Operation, operands: tuple[float, float, float], rounds: int) -> int:
    """Run independent copies of one instruction. Returns how many ran, or 0 if it is unavailable."""
    dtype = np.dtype(np.float64 if operation.endswith("float64") else np.float32)
    bits = [_bit_pattern(operand, dtype) for operand in operands]
    return native.repeat_instruction(get_args(Operation).index(operation), *bits, rounds)


def _bit_pattern(value: float, dtype: np.dtype) -> int:
    """Return a 64-bit pattern that holds `value`: once for float64, and twice for float32.

    It is built with integer arithmetic, since a conversion would turn a subnormal into 0 under flush-to-zero.
    """
    bits = bound_bits(value, dtype) | (value < 0) << (8 * dtype.itemsize - 1)
    return bits if dtype.itemsize == 8 else bits << 32 | bits


_SUBNORMAL = 1e-40
_ORDINARY = (1.5, 1.25, 1.75)
_SAMPLES = 10
_SAMPLE_SECONDS = 2e-4


@dataclass(frozen=True)
class RuleCase:
    """An instruction and its operand `values`, for testing layerlag's rule for stalls on this CPU.

    `operand` describes the values in words. `counted` is whether kernels/csrc/stall_rule.h says that they
    stall.
    """

    operation: Operation
    operand: str
    values: tuple[float, float, float]
    counted: bool


# In both "underflow to zero" and "deep underflow", the result rounds to zero. For multiply, fma and divide,
# these two cases lie on either side of a limit on the operands' exponents: "underflow to zero" still stalls,
# and "deep underflow", whose exact result is half as large, does not. scalef has no such limit.
CASES = (
    RuleCase("multiply", "subnormal operand", (_SUBNORMAL, 1e10, 0), True),
    RuleCase("multiply", "subnormal result", (1e-20, 1e-20, 0), True),
    RuleCase("multiply", "underflow to zero", (2.0**-80, 2.0**-79, 0), True),
    RuleCase("multiply", "deep underflow", (2.0**-80, 2.0**-80, 0), False),
    RuleCase("multiply", "subnormal times zero", (_SUBNORMAL, 0, 0), False),
    RuleCase("multiply", "subnormal times infinity", (_SUBNORMAL, math.inf, 0), False),
    RuleCase("multiply float64", "underflow to zero", (2.0**-544, 2.0**-543, 0), True),
    RuleCase("multiply float64", "deep underflow", (2.0**-544, 2.0**-544, 0), False),
    RuleCase("fma", "subnormal operand", (_SUBNORMAL, 1.25, 1.75), True),
    RuleCase("fma", "subnormal accumulator", (1.5, 1.25, _SUBNORMAL), True),
    RuleCase("fma", "subnormal result", (1e-20, 1e-20, 0), True),
    RuleCase("fma", "underflow to zero", (2.0**-80, 2.0**-79, 0), True),
    RuleCase("fma", "deep underflow", (2.0**-80, 2.0**-80, 0), False),
    RuleCase("fma", "deep underflow onto a subnormal", (2.0**-80, 2.0**-80, _SUBNORMAL), True),
    RuleCase("fma", "subnormal times zero", (_SUBNORMAL, 0, 1.75), False),
    RuleCase("fma", "zero onto a subnormal", (1.5, 0, _SUBNORMAL), False),
    RuleCase("divide", "subnormal operand", (_SUBNORMAL, 1e-10, 0), True),
    RuleCase("divide", "subnormal result", (1e-30, 1e10, 0), True),
    RuleCase("divide", "underflow to zero", (2.0**-80, 1.5 * 2.0**78, 0), True),
    RuleCase("divide", "deep underflow", (2.0**-80, 1.5 * 2.0**79, 0), False),
    RuleCase("divide", "zero over a subnormal", (0, _SUBNORMAL, 0), False),
    RuleCase("divide", "subnormal over zero", (_SUBNORMAL, 0, 0), False),
    RuleCase("divide float64", "underflow to zero", (2.0**-544, 1.5 * 2.0**542, 0), True),
    RuleCase("divide float64", "deep underflow", (2.0**-544, 1.5 * 2.0**543, 0), False),
    RuleCase("add", "subnormal result", (2e-38, -1.9e-38, 0), True),
    RuleCase("add", "subnormal operand", (_SUBNORMAL, 1.25, 0), False),
    RuleCase("add", "subnormal operand and result", (_SUBNORMAL, _SUBNORMAL, 0), False),
    RuleCase("subtract", "subnormal result", (2e-38, 1.9e-38, 0), True),
    RuleCase("sqrt", "subnormal operand", (_SUBNORMAL, 0, 0), True),
    RuleCase("scalef", "subnormal operand", (_SUBNORMAL, 40, 0), True),
    RuleCase("scalef", "subnormal result", (1.1, -135, 0), True),
    RuleCase("scalef", "deep underflow", (1.1, -200, 0), True),
    RuleCase("max", "subnormal operand", (_SUBNORMAL, 0, 0), False),
    RuleCase("compare", "subnormal operand", (_SUBNORMAL, 0, 0), False),
    RuleCase("round", "subnormal operand", (_SUBNORMAL, 0, 0), False),
    RuleCase("convert", "subnormal operand", (_SUBNORMAL, 0, 0), False),
    RuleCase("rcp14", "subnormal operand", (_SUBNORMAL, 0, 0), False),
)


def host_cases() -> list[RuleCase]:
    """Return the cases whose instruction exists in the active instruction set."""
    return [case for case in CASES if repeat_instruction(case.operation, (1, 1, 1), 1)]


@dataclass(frozen=True, kw_only=True)
class Penalty:
    """The measured time of one RuleCase, in nanoseconds per vector instruction in a loop that repeats it."""

    operation: str
    operand: str
    counted: bool  # whether layerlag's rule says that this case stalls
    ns: float
    normal_ns: float  # the same instruction on ordinary numbers
    flushed_ns: float  # the same operands with flush-to-zero

    @property
    def extra_ns(self) -> float:
        return max(self.ns - self.normal_ns, 0.0)


@dataclass
class _TimedLoop:
    """Times one instruction and keeps the best sample, since other work on the machine only adds time."""

    operation: Operation
    values: tuple[float, float, float]
    mode: Flush
    rounds: int = 64
    ns: float = math.inf

    def sample(self) -> None:
        while True:
            with flush_mode(self.mode):
                start = time.perf_counter()
                instructions = repeat_instruction(self.operation, self.values, self.rounds)
                seconds = time.perf_counter() - start
            self.ns = min(self.ns, round(seconds / instructions * 1e9, 3))
            if seconds >= _SAMPLE_SECONDS:  # in a shorter sample, the call's overhead would matter
                return
            self.rounds *= 2


def measure_penalties() -> list[Penalty]:
    """Time each case three ways: with its own operands, with ordinary numbers, and with flush-to-zero on."""
    loops = {
        case: [
            _TimedLoop(case.operation, values, mode)
            for values, mode in ((case.values, Flush.OFF), (_ORDINARY, Flush.OFF), (case.values, Flush.ON))
        ]
        for case in host_cases()
    }
    flags = get_flags()
    try:
        # The loops take turns, so that a short disturbance can't spoil all the samples of one.
        for loop in [loop for three in loops.values() for loop in three] * _SAMPLES:
            loop.sample()
    finally:
        set_flags(flags)
    return [
        Penalty(
            operation=case.operation,
            operand=case.operand,
            counted=case.counted,
            ns=as_is.ns,
            normal_ns=ordinary.ns,
            flushed_ns=flushed.ns,
        )
        for case, (as_is, ordinary, flushed) in loops.items()
    ]


def typical_penalty(penalties: list[Penalty]) -> float:
    """The median extra nanoseconds of the multiplies and FMAs that stall. Models mostly run those two."""
    return statistics.median_high(
        penalty.extra_ns
        for penalty in penalties
        if penalty.counted and penalty.operation in ("multiply", "fma")
    )


_FMA_ROUNDS = 150_000
_FMA_SAMPLES = 40
# The buffer for timing memory reads is larger than one core's share of any cache.
_BUFFER_BYTES = 128 << 20
_SLICES = 32


def peak_gflops() -> float:
    best = 0.0
    for _ in range(_FMA_SAMPLES):
        start = time.perf_counter()
        flops = native.peak_fma(_FMA_ROUNDS)
        best = max(best, flops / (time.perf_counter() - start))
    return round(best / 1e9, 1)


def peak_gb_per_second() -> float:
    """Measure how fast one core reads main memory."""
    # Fill with ones: the operating system maps untouched zeros to a single page, which would stay cached.
    slices = np.ones((_SLICES, _BUFFER_BYTES // _SLICES // 4), np.uint32)
    rates = []
    for words in (*slices, *slices):
        start = time.perf_counter()
        native.read_memory(words)
        rates.append(words.nbytes / (time.perf_counter() - start))
    # Take the upper quartile: the quickest slices may have been cached, and the slowest interrupted.
    return round(statistics.quantiles(rates, n=4)[-1] / 1e9, 1)
