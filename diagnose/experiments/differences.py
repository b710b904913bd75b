"""Measures how far one set of outputs is from another.

The relative change of an element is its difference divided by its size. The size is the element's own
magnitude or, if that is larger, the typical magnitude of its output. So 0.90 → 0.94 is a large change even if
one other element of the output is 600, and noise in an element that happens to be near zero is not. A label
is an element of an output that is not floating-point, such as a class index.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np

from layerlag.kernels import floatbits
from layerlag.kernels.census import census, exponent_histogram

# An element may move by this many times what rounding alone moves elements of its magnitude.
ROUNDING_FACTOR = 5
# The binary exponents of ordinary outputs. Vanishing values lie below them, and masks and outliers above.
_ORDINARY = range(-26, 6)
# This factor times the smallest normal number is negligible. That is 5e-29 in float32.
_NEGLIGIBLE = 2.0**32
# Outputs are processed this many elements at a time, since logits can be too large to hold in float64.
_CHUNK = 1 << 16
# Added to the exponent of any float64, this gives an index above 0. Index 0 stands for the value zero.
_EXPONENT_OFFSET = 1075
# One element says little about rounding noise, so at least this many of the smallest elements are pooled.
_FEWEST_ERRORS = 16
# A value has jumped if it moves by more than this fraction of its output's largest magnitude.
_JUMP = 0.01


@dataclass(frozen=True)
class Difference:
    """How far two lists of outputs differ.

    `relative` and `absolute` are infinite if a NaN or inf differs, or if a shape or a label differs and
    rounding noise does not explain it.
    """

    relative: float = 0.0  # the largest relative change, apart from those that rounding explains
    absolute: float = 0.0  # the largest difference of any element
    # The largest absolute difference of the elements that exceeded the tolerance but were excused as noise.
    by_rounding: float = 0.0
    # The most elements of one output that moved too far, but were excused because rounding alone flips a
    # comparable number of them (see `RoundingNoise`).
    flips: int = 0

    def __or__(self, other: "Difference") -> "Difference":
        return Difference(*map(max, astuple(self), astuple(other)))


MISMATCH = Difference(math.inf, math.inf)


class RoundingNoise:
    """How far one output moves between runs that differ only in rounding.

    Most elements move a little, by an amount that depends on their magnitude. A few may flip: a label
    changes, a row is added, or a value jumps across a threshold. Flips are counted and never used as an
    amount, since one of them would then excuse any change in every element.
    """

    def __init__(self, output: np.ndarray, least_size: float = 0.0) -> None:
        self._counts, self._errors = np.zeros(2 * _EXPONENT_OFFSET, int), np.zeros(2 * _EXPONENT_OFFSET)
        self._jump = _JUMP * max(largest(output), least_size)  # a larger difference is a flip
        self.flips = 0
        for chunk in _wide_chunks(output) if _is_float(output) else ():
            self._counts += np.bincount(_exponent_index(chunk), minlength=len(self._counts))

    def add(self, output: np.ndarray, rerun: np.ndarray) -> None:
        if output.shape != rerun.shape or not _is_float(output):
            self.flips = max(self.flips, _changed_labels(output, rerun))
            return
        jumps = 0
        for a, b in zip(_wide_chunks(output), _wide_chunks(rerun), strict=True):
            finite = np.isfinite(a) & np.isfinite(b)
            errors = np.abs(a[finite] - b[finite])
            jumps += int(np.count_nonzero(is_jump := errors > self._jump))
            np.maximum.at(self._errors, _exponent_index(a[finite][~is_jump]), errors[~is_jump])
        self.flips = max(self.flips, jumps)

    def allowed(self, values: np.ndarray) -> np.ndarray:
        """How far each value may move, from the errors of the elements that are smaller or about as large."""
        enough = int(np.searchsorted(np.cumsum(self._counts[1:]), _FEWEST_ERRORS)) + 1
        # The _FEWEST_ERRORS smallest elements all use the largest error among them. That group stops at the
        # top of _ORDINARY, because the error of a huge value would excuse too much in a small one.
        lowest = min(enough, _EXPONENT_OFFSET + _ORDINARY.stop)
        errors = np.maximum.accumulate(self._errors)[np.maximum(_exponent_index(values) + 1, lowest)]
        return ROUNDING_FACTOR * errors


def difference(
    expected: Sequence[Any],
    found: Sequence[Any],
    least_sizes: Sequence[float] = (),
    rounding: Sequence[RoundingNoise] = (),
    tolerance: float = 0.0,
    finite_only: bool = False,
) -> Difference:
    """Compares two lists of outputs. `least_sizes` and `rounding` have one entry per array, or are empty.

    `rounding` is consulted for the elements that move by more than `tolerance`. With `finite_only`, an
    element that is not finite in `expected` may become anything.
    """
    old, new = arrays_in(expected), arrays_in(found)
    if len(old) != len(new):
        return MISMATCH
    total = Difference()
    for index, (a, b) in enumerate(zip(old, new, strict=True)):
        noise = rounding[index] if rounding else None
        if a.shape == b.shape and _is_float(a):
            least = least_sizes[index] if index < len(least_sizes) else 0.0
            total |= _float_difference(a, b, least, noise, tolerance, finite_only)
        elif flips := _changed_labels(a, b):
            total |= Difference(flips=flips) if noise and flips <= ROUNDING_FACTOR * noise.flips else MISMATCH
    return total


def _changed_labels(old: np.ndarray, new: np.ndarray) -> int:
    """The number of elements that differ or, where the shapes differ, that were added or removed."""
    return int(np.count_nonzero(old != new)) if old.shape == new.shape else max(abs(old.size - new.size), 1)


def _float_difference(
    old: np.ndarray,
    new: np.ndarray,
    least_size: float,
    noise: RoundingNoise | None,
    tolerance: float,
    finite_only: bool,
) -> Difference:
    total, floor, unexplained, flips = Difference(), None, 0.0, 0
    for a, b in zip(_wide_chunks(old), _wide_chunks(new), strict=True):
        finite = np.isfinite(a)
        if not np.isfinite(b[finite]).all():
            return MISMATCH
        if not finite_only and not np.array_equal(a[~finite], b[~finite], equal_nan=True):
            return MISMATCH
        if not (moved := finite & (a != b)).any():
            continue
        floor = floor or max(least_size, typical(old), negligible(old))
        with np.errstate(all="ignore"):
            absolute = np.abs(a[moved] - b[moved])
            relative = absolute / np.maximum(np.abs(a[moved]), floor)
        over = relative > tolerance
        explained = np.zeros_like(over)
        if noise and over.any():
            explained[over] = absolute[over] <= noise.allowed(a[moved][over])
        flips += int(np.count_nonzero(over & ~explained))
        unexplained = max(unexplained, _max_or_zero(relative[~explained]))
        total |= Difference(
            _max_or_zero(relative[~over]), _max_or_zero(absolute), _max_or_zero(absolute[explained])
        )
    if noise and flips <= ROUNDING_FACTOR * noise.flips:
        return replace(total, flips=flips)
    return replace(total, relative=unexplained)


def arrays_in(outputs: Any) -> list[np.ndarray]:
    """A flat list of the arrays in a model's outputs, which may include sequences and maps."""
    if isinstance(outputs, list | tuple):
        return [array for output in outputs for array in arrays_in(output)]
    return [np.array([*outputs.values()]) if isinstance(outputs, dict) else np.asarray(outputs)]


def same_bits(expected: Sequence[Any], found: Sequence[Any]) -> bool:
    old, new = arrays_in(expected), arrays_in(found)
    return len(old) == len(new) and all(
        np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}"))
        if _is_float(a)
        else np.array_equal(a, b)
        for a, b in zip(old, new, strict=True)
    )


def typical(output: Any) -> float:
    """A typical magnitude, at most the median. It stays below 32 even if most elements are a huge mask."""
    if not _is_float(output):
        return 0.0
    counts: Counter[int] = Counter()
    for chunk in _chunks(output):
        counts.update(exponent_histogram(chunk))
    ordinary = {exponent: count for exponent, count in counts.items() if exponent in _ORDINARY}
    return min(_below_median(counts, census(output).zero), _below_median(ordinary, 0) if ordinary else 1.0)


def negligible(output: Any) -> float:
    """The least denominator of a relative change. It matters for an output that is mostly zeros."""
    is_double = getattr(output, "dtype", None) == np.float64
    least = floatbits.smallest_normal(output.dtype) if is_double else floatbits.SMALLEST_NORMAL
    return min(least * _NEGLIGIBLE, largest(output))


def largest(output: Any) -> float:
    """The largest finite magnitude."""
    chunks = _wide_chunks(output) if _is_float(output) else ()
    return max((_max_or_zero(np.abs(chunk[np.isfinite(chunk)])) for chunk in chunks), default=0.0)


def _below_median(counts: Mapping[int, int], zeros: int) -> float:
    """A lower bound on the median magnitude, from a histogram of exponents and the number of zeros."""
    rest = (zeros + sum(counts.values())) // 2 - zeros
    for exponent in sorted(counts) if rest >= 0 else ():
        if (rest := rest - counts[exponent]) < 0:
            return math.ldexp(0.5, exponent)
    return 0.0


def _max_or_zero(values: np.ndarray) -> float:
    return float(values.max(initial=0))


def _exponent_index(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values) & (values != 0), np.frexp(values)[1] + _EXPONENT_OFFSET, 0)


def _is_float(output: Any) -> bool:
    return isinstance(output, np.ndarray) and floatbits.is_float(output.dtype)


def _chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    flat = array.reshape(-1)
    return (flat[start : start + _CHUNK] for start in range(0, flat.size, _CHUNK))


def _wide_chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    return (chunk.astype(np.float64) for chunk in _chunks(array))
