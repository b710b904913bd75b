"""Compares floats and zeroes small ones ("clamps" them) by working on their bits as integers.

Float comparisons treat subnormals as zero under denormals-are-zero (DAZ). These functions work in any mode.
"""

import struct

import ml_dtypes
import numpy as np

SMALLEST_NORMAL = 2.0**-126
# The square root of SMALLEST_NORMAL: a product of two larger values cannot underflow.
TINY = 2.0**-63
# An array with at most this many values is taken to be a shape or an operator's setting, such as the scales
# of a Resize, and not a weight.
LARGEST_SETTING = 8

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
# The keys are scalar types and not names, since reading `dtype.name` takes microseconds.
_MANTISSA_BITS: dict[type, int] = {np.float16: 10, ml_dtypes.bfloat16: 7, np.float32: 23, np.float64: 52}


def is_float(dtype: np.dtype) -> bool:
    """Whether this is float16, bfloat16, float32 or float64, in either byte order."""
    return dtype.type in _MANTISSA_BITS


def mantissa_bits(dtype: np.dtype) -> int:
    return _MANTISSA_BITS[dtype.type]


def exponent_bias(dtype: np.dtype) -> int:
    return (1 << (dtype.itemsize * 8 - mantissa_bits(dtype) - 2)) - 1


def smallest_normal(dtype: np.dtype) -> float:
    return 2.0 ** (1 - exponent_bias(dtype))


def infinity_bits(dtype: np.dtype) -> int:
    return (2 * exponent_bias(dtype) + 1) << mantissa_bits(dtype)


def bound_bits(threshold: float, dtype: np.dtype) -> int:
    """Return the bits of the smallest `dtype` value that is at least the magnitude of `threshold`."""
    exponent, fraction = divmod(struct.unpack("<Q", struct.pack("<d", threshold))[0] & (2**63 - 1), 1 << 52)
    significand = fraction + (1 << 52 if exponent else 0)
    biased = max(exponent, 1) - 1023 + exponent_bias(dtype)
    dropped = 52 - mantissa_bits(dtype) + max(1 - biased, 0)
    rounded_up = -(-significand >> dropped)
    return min((max(biased - 1, 0) << mantissa_bits(dtype)) + rounded_up, infinity_bits(dtype))


def raw_bits(array: np.ndarray) -> np.ndarray:
    """View the array's memory as unsigned integers of the same width."""
    return array.view(np.dtype(f"u{array.itemsize}").newbyteorder(array.dtype.byteorder))


def magnitude_bits(array: np.ndarray) -> np.ndarray:
    """Return the bits without the sign, as unsigned integers that sort as the absolute values do."""
    bits = raw_bits(array)
    return np.asarray(bits & bits.dtype.type((1 << (array.itemsize * 8 - 1)) - 1))


def nonzero_below(array: np.ndarray, threshold: float) -> np.ndarray:
    """The mask of 0 < |value| < threshold."""
    magnitudes = magnitude_bits(array)
    bound = magnitudes.dtype.type(bound_bits(threshold, array.dtype))
    return np.asarray((magnitudes < bound) & (magnitudes != 0))


def clamp(array: np.ndarray, threshold: float) -> np.ndarray:
    """Replace each 0 < |value| < threshold with a zero of the same sign, as flush-to-zero would.

    Returns `array` itself when nothing changes, and otherwise a copy.
    """
    if not is_float(array.dtype):
        return array
    small = nonzero_below(array, threshold)
    if not small.any():
        return array
    clamped = np.array(array)
    bits = raw_bits(clamped)
    np.bitwise_and(bits, bits.dtype.type(1 << (array.itemsize * 8 - 1)), out=bits, where=small)
    return clamped


def with_other_rounding(array: np.ndarray, seed: int) -> np.ndarray:
    """Return a copy with each normal value moved, at random, to the next float up or down.

    This imitates a different rounding. Whole numbers are left unchanged, and an array of at most
    LARGEST_SETTING values is returned as it is, since those may be indices, sizes or thresholds.
    """
    if not is_float(array.dtype) or array.size <= LARGEST_SETTING:
        return array
    magnitudes, moved = magnitude_bits(array), np.array(array)
    with np.errstate(all="ignore"):
        movable = (
            (magnitudes >> mantissa_bits(array.dtype) != 0) & np.isfinite(array) & (array != np.rint(array))
        )
    up, bits = np.random.default_rng(seed).integers(2, size=array.shape, dtype=bool), raw_bits(moved)
    bits += movable & up
    bits -= movable & ~up
    return moved
