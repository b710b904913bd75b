"""Counts, by simulation and for any vector width, the vector instructions that would stall.

To stall is to take an Intel CPU's slow path on a subnormal. csrc/stall_rule.h says which operands cause that.
A lane is one element of a vector, and an instruction stalls once if any of its lanes does. An FMA is a fused
multiply-add.
"""

import math
from collections.abc import Iterator
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import layerlag.kernels._native as native
from layerlag.kernels import floatbits
from layerlag.kernels.census import count_small
from layerlag.kernels.fpmode import Flush, flush_mode

# A product above this is assumed not to stall, since only a rare cancellation could make a sum of such
# products subnormal.
_SAFE_PRODUCT = 2.0**-116
_PIECE_VALUES = 1 << 14


class Operation(IntEnum):
    FMA = 0  # a × b + c; also a plain multiply, with c = 0
    DIVIDE = 1
    ADD = 2
    SQRT = 3
    SCALEF = 4  # AVX-512's a × 2**floor(b)


def stalls(
    operation: Operation, a: ArrayLike, b: ArrayLike = 0.0, c: ArrayLike = 0.0, dtype: DTypeLike = np.float32
) -> np.ndarray:
    """Return the mask of the lanes in which an instruction of `dtype` would stall on these operands.

    The operands are broadcast together, and may be held in a wider type than `dtype`.
    """
    operands = np.broadcast_arrays(a, b, c)
    result = np.empty(operands[0].shape, bool)
    with flush_mode(Flush.OFF):
        for piece in _pieces(result.shape):
            wide = (np.ascontiguousarray(operand[piece], np.float64) for operand in operands)
            native.mark_stalls(operation, np.dtype(dtype) == np.float64, *wide, result[piece])
    return result


def _pieces(shape: tuple[int, ...]) -> Iterator[tuple]:
    """Yield indices that cut an array into pieces small enough to stay in the cache as float64."""
    if math.prod(shape) <= _PIECE_VALUES:
        yield (...,)
    elif rows := _PIECE_VALUES // math.prod(shape[1:]):
        yield from ((slice(start, start + rows),) for start in range(0, shape[0], rows))
    else:
        yield from ((row, *piece) for row in range(shape[0]) for piece in _pieces(shape[1:]))


def count_fmas(
    rows: np.ndarray,
    columns: np.ndarray,
    lanes: int,
    restart: int,
    scale: float = 0.0,
    addends: np.ndarray | None = None,
) -> int:
    """Count the vector FMAs that stall in `rows @ columns.T`.

    Each FMA multiplies one value of `rows` by one value from each of `lanes` rows of `columns`. As in a
    blocked matrix product, the terms are summed in groups of `restart`, each starting from zero. If `scale`
    is not 0, one more FMA multiplies each group's sum by `scale` and adds it to the result, which starts as
    `addends`.
    """
    if not rows.size or not columns.size:
        return 0
    first = np.empty(0) if addends is None else np.broadcast_to(addends, (len(rows), len(columns)))
    arrays = (np.require(matrix, np.float32, ["C", "A"]) for matrix in (rows, columns, first))
    return native.count_fmas(*arrays, rows.shape[1], lanes, restart, scale)


def count_lanewise(x: np.ndarray, w: np.ndarray, lanes: int) -> int:
    """Count the vector FMAs that stall in `(x * w).sum(axis=0)`.

    The terms are added in order, and each vector holds `lanes` neighbouring values of the last axis.
    """
    total, sums = 0, np.zeros(())
    with flush_mode(Flush.OFF), np.errstate(all="ignore"):
        for x_step, w_step in zip(x, w.astype(np.float64), strict=True):
            total += count_vectors(stalls(Operation.FMA, x_step, w_step, sums), lanes)
            sums = (x_step * w_step + sums).astype(np.float32)
    return total


def count_vectors(mask: np.ndarray, lanes: int) -> int:
    """Split the last axis into vectors of `lanes` values, and count the vectors that hold a True."""
    mask = np.atleast_1d(mask)
    if spare := -mask.shape[-1] % lanes:
        mask = np.concatenate([mask, np.zeros((*mask.shape[:-1], spare), bool)], axis=-1)
    mask = np.ascontiguousarray(mask).reshape(-1)
    word = math.gcd(lanes, 8)  # reading several flags as one integer is far quicker than any()
    words = mask.view(f"u{word}").reshape(-1, lanes // word)
    merged = words[:, 0]
    for index in range(1, words.shape[1]):
        merged = merged | words[:, index]
    return int(np.count_nonzero(merged))


def holds_below(value: object, threshold: float) -> bool:
    """Whether `value` is a float array that holds a subnormal, or a nonzero magnitude below `threshold`.

    It is always false for float16, whose subnormals are normal numbers once an engine widens them to float32.
    """
    if not isinstance(value, np.ndarray) or value.dtype == np.float16 or not floatbits.is_float(value.dtype):
        return False
    return count_small(value, threshold) > 0


def holds_subnormals(value: object) -> bool:
    """Whether `value` is a bfloat16, float32 or float64 array that holds a subnormal."""
    return holds_below(value, 0.0)


def least_magnitudes(array: np.ndarray, axis: int | None = None) -> np.ndarray:
    """Return the smallest nonzero magnitude of the whole array, or at each index of `axis`.

    The result is float64, and is infinite where every value is zero.
    """
    magnitudes = np.atleast_1d(floatbits.magnitude_bits(array))
    one, none = magnitudes.dtype.type(1), floatbits.infinity_bits(array.dtype) - 1
    others = tuple(index for index in range(magnitudes.ndim) if axis is None or index != axis % array.ndim)
    magnitudes -= one  # zero wraps round to the largest integer, so `min` skips it
    least = np.asarray(magnitudes.min(axis=others, initial=none) + one)
    return least.view(array.dtype).astype(np.float64)


def products_are_safe(a: np.ndarray, b: np.ndarray, scale: float = 1.0) -> bool:
    """Whether the nonzero values of `a` and `b` are so large that no product, times `scale`, stalls."""
    if abs(scale) < floatbits.SMALLEST_NORMAL:
        return not scale
    safe = _SAFE_PRODUCT / min(abs(scale), 1.0)
    if not any(holds_below(array, math.sqrt(safe)) for array in (a, b)):
        return True
    if holds_subnormals(a) or holds_subnormals(b):
        return False
    least_a, least_b = float(least_magnitudes(a)), float(least_magnitudes(b))
    return min(least_a, least_b) >= floatbits.SMALLEST_NORMAL and least_a * least_b >= safe
