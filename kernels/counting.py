"""Counts the vector instructions that would meet a subnormal, at any lane count, without running one."""

import math

import numpy as np

import layerlag.kernels._native as native
from layerlag.kernels import floatbits
from layerlag.kernels.census import count_small

_ROUNDS_TO_ZERO = 2.0**-150
# Sums of larger products reach the subnormal range only by a rare cancellation.
_SAFE_PRODUCT = 2.0**-116


def count_fmas(
    rows: np.ndarray, columns: np.ndarray, lanes: int, restart: int, rescales: bool = False
) -> int:
    """The FMAs of `rows @ columns.T` with a subnormal operand, accumulator or result.

    Each value of `rows` is broadcast, and a NaN there is a step that isn't taken. Lanes run across
    `columns`. Sums start from zero every `restart` steps and, with `rescales`, end in one more multiply.
    """
    if not rows.size or not columns.size:
        return 0
    rows, columns = (np.require(matrix, np.float32, ["C", "A"]) for matrix in (rows, columns))
    return native.count_fmas(rows, columns, rows.shape[1], lanes, restart, rescales)


def count_lanewise(x: np.ndarray, w: np.ndarray, lanes: int, accumulates: bool) -> int:
    """The same for `sum(x[k] * w[k])`, where lanes run along the last axis of both.

    Without `accumulates` the products are multiplies, and are added by separate instructions.
    """
    total, sums, before = 0, np.zeros(()), np.zeros((), bool)
    for x_step, w_step in zip(x.astype(np.float64), w.astype(np.float64), strict=True):
        taken = ~np.isnan(x_step)
        sums = np.where(taken, x_step, 0) * w_step + (sums if accumulates else 0)
        sums[np.abs(sums) <= _ROUNDS_TO_ZERO] = 0
        after = in_subnormal_range(sums)
        hits = after | in_subnormal_range(x_step) | in_subnormal_range(w_step) | before
        total += count_vectors(hits & taken, lanes)
        before = after if accumulates else before
    return total


def count_vectors(mask: np.ndarray, lanes: int) -> int:
    """How many runs of `lanes` values along the last axis hold a True."""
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


def in_subnormal_range(wide: np.ndarray) -> np.ndarray:
    """The float64 values that would round to a float32 subnormal."""
    magnitudes = np.abs(wide)
    return (magnitudes < floatbits.SMALLEST_NORMAL) & (magnitudes > _ROUNDS_TO_ZERO)


def holds_below(value: object, threshold: float) -> bool:
    """Whether this is a float array with some 0 < |value| < threshold, or a subnormal.

    Never for float16: engines widen it, and its subnormals are then ordinary numbers.
    """
    if not isinstance(value, np.ndarray) or value.dtype == np.float16 or not floatbits.is_float(value.dtype):
        return False
    return count_small(value, threshold) > 0


def least_magnitudes(array: np.ndarray, axis: int | None = None) -> np.ndarray:
    """The least nonzero |value| in all, or for each index of `axis`, as float64; infinite where none is."""
    magnitudes = np.atleast_1d(floatbits.magnitude_bits(array))
    one, none = magnitudes.dtype.type(1), floatbits.infinity_bits(array.dtype) - 1
    others = tuple(index for index in range(magnitudes.ndim) if axis is None or index != axis % array.ndim)
    magnitudes -= one  # zero wraps round to the top
    least = np.asarray(magnitudes.min(axis=others, initial=none) + one)
    return least.view(array.dtype).astype(np.float64)


def products_are_safe(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether no sum of products of the two can meet a subnormal. One read of each, where it is so."""
    if not any(holds_below(array, math.sqrt(_SAFE_PRODUCT)) for array in (a, b)):
        return True
    least_a, least_b = float(least_magnitudes(a)), float(least_magnitudes(b))
    return min(least_a, least_b) >= floatbits.SMALLEST_NORMAL and least_a * least_b >= _SAFE_PRODUCT
