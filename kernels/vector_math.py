"""Estimates the stalls of MKL's vector math functions, such as exp, tanh and sqrt, from their operands.

A stall is an instruction that takes an Intel CPU's slow path on a subnormal. MKL loads an FP mode of its own,
with exceptions masked and flush-to-zero off. So its stalls raise no exception and no status flag that
layerlag could count, and they happen even if the caller has turned flush-to-zero on. MKL also picks its
kernels by the CPU, so running it on this machine would not show what an Intel server does.

The figures are for MKL's AVX-512 kernels; docs/method.md says how they were found. This module compares tiny
values by their bits, so it raises no floating-point exception itself, and gives the same estimate in any FP
mode.
"""

from typing import NamedTuple

import numpy as np

from layerlag.kernels.floatbits import bound_bits, magnitude_bits, nonzero_below, raw_bits, smallest_normal

FUNCTIONS = frozenset("acos asin atan cos erf erfc erfinv exp log log10 log2 sin sqrt tan tanh".split())  # noqa: SIM905
# An operand of a larger magnitude than this causes a stall only if the result underflows.
TINY = 2.0**-42
_VECTOR_BYTES = 64
# How many stalls one vector causes if it holds a subnormal operand: for these functions, and for any other.
_ON_SUBNORMALS, _USUAL_ON_SUBNORMALS = {"exp": 3, "sqrt": 3, "tanh": 6}, 5
# A normal operand causes stalls if a term of the function's polynomial approximation underflows. The outer
# keys are 4 for float32 and 8 for float64. An entry (low, high, n) means that a vector causes n stalls if it
# holds a magnitude between 2**low and 2**high.
_ON_TINY_VALUES = {
    4: {
        "acos": [(-80, -63, 5)],
        "asin": [(-80, -63, 5)],
        "atan": [(-80, -63, 3), (-52, -42, 2)],
        "erf": [(-80, -63, 1)],
        "exp": [(-80, -63, 2)],
        "tan": [(-80, -63, 2), (-52, -42, 2)],
        "tanh": [(-126, -96, 1), (-64, -48, 2)],
    },
    8: {
        "acos": [(-544, -511, 10)],
        "asin": [(-544, -511, 9)],
        "atan": [(-544, -511, 4)],
        "cos": [(-544, -511, 8)],
        "exp": [(-544, -511, 3)],
        "sin": [(-544, -511, 7)],
        "tan": [(-544, -511, 5)],
        "tanh": [(-1022, -960, 1), (-512, -480, 2)],
    },
}
# For each function whose result can underflow: the operand at which the result becomes subnormal, and the
# operand at which it becomes zero.
_UNDERFLOWS = {
    4: {"exp": (-87.34, -103.97), "erfc": (9.19, 10.05)},
    8: {"exp": (-708.4, -745.1), "erfc": (26.54, 27.23)},
}
# exp recomputes each result that underflows, in scalar code. That takes 13 tenths of the time of a stall.
_RECOMPUTING_TENTHS = 13
# sqrt handles each zero with scalar code, which takes this many cycles.
_ZERO_ROOT_CYCLES = 12
# An attention mask adds -10,000 or less to a score, and uses only a few different amounts. So the operands of
# exp below -_MASK_MAGNITUDE are assumed to be masked scores if they fall into at most _MOST_MASK_BINS bins of
# width _MASK_BIN_WIDTH. Their underflows are intended, and are not counted.
_MASK_MAGNITUDE, _MOST_MASK_BINS, _MASK_BIN_WIDTH = 9_000.0, 8, 128


class Estimate(NamedTuple):
    """The stalls of one call, by their reason."""

    on_tiny_operands: int = 0
    on_underflows: int = 0
    tiny_below: float = 0.0  # setting operands below this to zero would make `on_tiny_operands` 0
    masked: int = 0  # how many operands of exp were assumed to be masked attention scores, and not counted
    # The cycles that sqrt spends in scalar code for operands that are zero or subnormal. They are not stalls.
    cycles: int = 0

    @property
    def total(self) -> int:
        return self.on_tiny_operands + self.on_underflows


def estimate(function: str, operands: np.ndarray) -> Estimate:
    """Estimate the stalls of one call. `function` is in FUNCTIONS, and `operands` are float32 or float64."""
    values = operands.ravel(order="K")
    magnitudes, dtype, lanes = magnitude_bits(values), values.dtype, _VECTOR_BYTES // values.itemsize

    def at_least(bound: float) -> np.ndarray:
        return magnitudes >= magnitudes.dtype.type(bound_bits(bound, dtype))

    on_subnormals = _ON_SUBNORMALS.get(function, _USUAL_ON_SUBNORMALS)
    stalls = nonzero_below(values, tiny_below := smallest_normal(dtype)) * np.uint8(on_subnormals)
    for low, high, count in _ON_TINY_VALUES[values.itemsize].get(function, ()):
        stalls[at_least(2.0**low) & ~at_least(2.0**high)], tiny_below = count, 2.0**high
    on_tiny_operands = _sum_over_vectors(stalls, lanes)
    if function == "sqrt":
        zeros = values.size - int(np.count_nonzero(at_least(tiny_below)))
        return Estimate(on_tiny_operands, 0, tiny_below, cycles=zeros * _ZERO_ROOT_CYCLES)
    if function not in _UNDERFLOWS[values.itemsize]:
        return Estimate(on_tiny_operands, 0, tiny_below)
    to_subnormal, to_zero = _UNDERFLOWS[values.itemsize][function]
    is_negative = raw_bits(values) != magnitudes
    underflows = (is_negative == (to_zero < 0)) & at_least(to_subnormal) & ~at_least(np.inf)
    is_subnormal = underflows & ~at_least(to_zero)
    if function != "exp":
        return Estimate(on_tiny_operands, _sum_over_vectors(is_subnormal, lanes), tiny_below)
    masked = underflows & at_least(_MASK_MAGNITUDE)
    if len(np.unique(values[masked] // _MASK_BIN_WIDTH)) > _MOST_MASK_BINS:
        masked[:] = False
    underflows &= ~masked
    on_underflows = _sum_over_vectors(underflows, lanes) + _sum_over_vectors(is_subnormal, lanes)
    on_underflows += int(np.count_nonzero(underflows)) * _RECOMPUTING_TENTHS // 10
    return Estimate(on_tiny_operands, on_underflows, tiny_below, int(np.count_nonzero(masked)))


def _sum_over_vectors(stalls: np.ndarray, lanes: int) -> int:
    """Group the values' stall counts into vectors of `lanes`, and add up the largest count of each vector.

    An instruction stalls only once, however many of its lanes hold a subnormal.
    """
    return (
        int(np.pad(stalls, (0, -stalls.size % lanes)).reshape(-1, lanes).max(1).sum()) if stalls.any() else 0
    )
