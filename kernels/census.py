"""Counts an array's subnormal, tiny, zero and non-finite values, whether or not flush-to-zero is on.

A "tiny" value is normal, but below a bound. The default bound is 1.08e-19, under which a product of two
float32 values can underflow. The counting loops are in csrc/census.c.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

import layerlag.kernels._native as native
from layerlag.kernels import floatbits

_CHUNK = 1 << 20


@dataclass(frozen=True)
class Census:
    """How many values an array has (`size`), and how many of them are of each kind."""

    size: int = 0
    subnormal: int = 0
    tiny: int = 0
    zero: int = 0
    nonfinite: int = 0

    def __add__(self, other: "Census") -> "Census":
        return Census(
            self.size + other.size,
            self.subnormal + other.subnormal,
            self.tiny + other.tiny,
            self.zero + other.zero,
            self.nonfinite + other.nonfinite,
        )


def census(array: np.ndarray, tiny_below: float = floatbits.TINY) -> Census:
    """Count an array's values.

    An array of 16-, 32- or 64-bit floats is copied only if it is strided or byte-swapped, a chunk at a time.
    """
    if not floatbits.is_float(array.dtype):
        return _census_of_other_types(array, tiny_below)
    bounds = _bounds(array.dtype, tiny_below)
    total = Census()
    for bits in _contiguous_bits(array):
        total += _from_cumulative_counts(bits.size, *native.census(bits, array.itemsize, *bounds))
    return total


def census_of_file(descriptor: int, offset: int, count: int, dtype: np.dtype) -> Census:
    """Classify `count` floats of native byte order at `offset` in an open file, with the GIL released.

    Raises EOFError if the file ends first.
    """
    size, bounds = count * dtype.itemsize, _bounds(dtype, floatbits.TINY)
    return _from_cumulative_counts(
        count, *native.census_file(descriptor, offset, size, dtype.itemsize, *bounds)
    )


def count_small(array: np.ndarray, threshold: float) -> int:
    """How many values are subnormal, or nonzero and below `threshold`."""
    counts = census(array, threshold)
    return counts.subnormal + counts.tiny


def exponent_histogram(array: np.ndarray) -> dict[int, int]:
    """Count the finite, nonzero values by floor(log2(|value|)). Subnormals get their true exponent."""
    mantissa, bias = floatbits.mantissa_bits(array.dtype), floatbits.exponent_bias(array.dtype)
    counts = np.zeros(mantissa + 2 * bias, np.int64)
    for bits in _contiguous_bits(array):
        for start in range(0, bits.size, _CHUNK):
            magnitudes = floatbits.magnitude_bits(bits[start : start + _CHUNK]).astype(np.int64)
            fields = magnitudes >> mantissa
            counts[mantissa:] += np.bincount(fields, minlength=2 * bias + 2)[1:-1]
            subnormals = magnitudes[(fields == 0) & (magnitudes != 0)].astype(np.float64)
            counts[:mantissa] += np.bincount(np.frexp(subnormals)[1] - 1, minlength=mantissa)
    return {int(index) + 1 - bias - mantissa: int(counts[index]) for index in np.flatnonzero(counts)}


def _from_cumulative_counts(size: int, zero: int, below_normal: int, below_tiny: int, finite: int) -> Census:
    return Census(size, below_normal - zero, below_tiny - below_normal, zero, size - finite)


def _census_of_other_types(array: np.ndarray, tiny_below: float) -> Census:
    """Count an array that is not of 16-, 32- or 64-bit floats.

    A complex value is classified by its larger part. The subnormals of an 8-bit float can't slow a CPU, so
    they are not counted.
    """
    if array.dtype.kind == "c" and floatbits.is_float(array.real.dtype):
        magnitudes = np.maximum(floatbits.magnitude_bits(array.real), floatbits.magnitude_bits(array.imag))
        return census(np.asarray(magnitudes).view(array.real.dtype.newbyteorder("=")), tiny_below)
    if array.dtype.itemsize == 1 and array.dtype.kind not in "biuSU":
        # This is an 8-bit float. ml_dtypes is slow, since it tests one value at a time. So test each of the
        # 256 bit patterns once, and count how often each occurs.
        with np.errstate(invalid="ignore"):
            codes = np.arange(256, dtype=np.uint8).view(array.dtype).astype(np.float32)
        uses = np.bincount(array.view(np.uint8).ravel(), minlength=256)
        zero = floatbits.magnitude_bits(codes) == 0
        return Census(array.size, zero=int(uses[zero].sum()), nonfinite=int(uses[~np.isfinite(codes)].sum()))
    return Census(size=array.size, zero=array.size - int(np.count_nonzero(array)))


@cache
def _bounds(dtype: np.dtype, tiny_below: float) -> tuple[int, int, int]:
    """Return the bit patterns of the smallest normal value, the smallest that is not tiny, and infinity."""
    normal = 1 << floatbits.mantissa_bits(dtype)
    return normal, max(normal, floatbits.bound_bits(tiny_below, dtype)), floatbits.infinity_bits(dtype)


def _contiguous_bits(array: np.ndarray) -> Iterator[np.ndarray]:
    bits = floatbits.raw_bits(array)
    if bits.dtype.isnative and (bits.flags.c_contiguous or bits.flags.f_contiguous):
        yield bits.ravel(order="K")
        return
    unsigned = bits.dtype.newbyteorder("=")
    for chunk in np.nditer(
        bits, flags=["external_loop", "buffered", "zerosize_ok"], op_dtypes=[unsigned], buffersize=_CHUNK
    ):
        yield np.ascontiguousarray(chunk)
