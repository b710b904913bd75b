"""The `Bounds` of one value in a graph, and the basic ways to make and combine them.

The sample is the one input that the graph is run on. An error is how far the value can move when a stored
tensor is cleaned, that is, has its tiny values set to zero.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import reduce

import numpy as np

from layerlag.diagnose.execution.steps import Value
from layerlag.kernels import floatbits

Errors = Mapping[str, np.ndarray]
ZERO, ONE = np.zeros(()), np.ones(())
# An upper bound is lowered to the sample's largest value, unless it is over this many times that value. So
# large a bound probably comes from a path that the sample left unused.
_LARGEST_OVERESTIMATE = 2.0**12
# An array of bounds with over _MOST_ELEMENTS elements is shortened to length 1 along each axis on which its
# values vary by a factor of at most _EVEN_RATIO.
_MOST_ELEMENTS, _EVEN_RATIO = 1 << 12, 16
# An input with no more distinct magnitudes than this is taken to be a mask or a flag.
_MOST_MASK_LEVELS = 2
# Axis lengths, loop counts and scalar inputs are assumed to stay below this, which is about a million.
LARGEST_COUNT = 2.0**20


class Origin(IntEnum):
    """What a value depends on. An operator's result has the highest origin of its operands."""

    CONSTANT = 0
    SHAPE = 1  # the lengths of dynamic axes, and arithmetic on those
    SWITCH = 2  # masks, indices and saturating functions: their sums can cancel exactly, as in 1 - mask
    SIGNAL = 3  # ordinary data


@dataclass(frozen=True)
class Bounds:
    """Bounds on the magnitude and the error of a value, over all inputs of the sample's scale.

    The arrays broadcast to the value's shape.
    """

    value: Value  # the value that the sample gave
    high: np.ndarray  # the largest magnitude
    low: np.ndarray  # the smallest typical magnitude
    # By stored tensor, how far cleaning it can move the value. Infinite if there is no bound.
    errors: Errors = field(default_factory=dict)
    origin: Origin = Origin.SIGNAL
    # True if a single element may be zero, as after a Relu. `low` then applies only when many are summed.
    may_be_zero: bool = False

    @property
    def least(self) -> np.ndarray:
        """The smallest magnitude of any single element."""
        return ZERO if self.may_be_zero else self.low

    @property
    def is_constant(self) -> bool:
        return self.origin == Origin.CONSTANT

    def map(
        self,
        upper: Callable[[np.ndarray], np.ndarray],
        lower: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> "Bounds":
        """Applies `upper` to `high` and to the errors, and `lower` (by default the same) to `low`."""
        errors = {tensor: upper(error) for tensor, error in self.errors.items()}
        return replace(self, high=upper(self.high), low=(lower or upper)(self.low), errors=errors)

    def across(self, axes: Iterable[int] | None = None) -> "Bounds":
        """Bounds that hold at every position along the given axes, or along all axes."""
        if axes is None:
            return self.map(lambda a: np.asarray(a.max(initial=0)), lambda a: np.asarray(_least(a)))
        along = tuple(axes)
        return self.map(
            lambda a: self.with_rank(a).max(along, keepdims=True),
            lambda a: self.with_rank(a).min(along, keepdims=True),
        )

    def with_rank(self, array: np.ndarray) -> np.ndarray:
        return array.reshape((1,) * (self.value.ndim - array.ndim) + array.shape)

    def broadcast(self, array: np.ndarray) -> np.ndarray:
        return np.broadcast_to(array, self.value.shape)


def is_float(value: Value) -> bool:
    return isinstance(value, np.ndarray) and floatbits.is_float(value.dtype)


def is_number(value: Value) -> bool:
    return is_float(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "biu")


def magnitudes(value: Value) -> np.ndarray:
    """Absolute values in float64, or in float32 for a float32 array, since widening weights costs memory."""
    if not is_number(value):
        return ONE
    return np.asarray(np.abs(value if value.dtype == np.float32 else value.astype(np.float64)))


def exact(value: Value, errors: Errors | None = None, origin: Origin = Origin.CONSTANT) -> Bounds:
    """The bounds of a value whose magnitudes are the same on every input."""
    sizes = magnitudes(value)
    return Bounds(value, sizes, sizes, errors or {}, origin)


def from_sample(value: Value) -> Bounds:
    """Bounds judged only from the value that the sample gave, as for a model input."""
    sizes = magnitudes(value)
    sizes = sizes[np.isfinite(sizes)]
    peak = np.asarray(sizes.max(initial=0), np.float64)
    if len(np.unique(sizes[:: sizes.size // _MOST_ELEMENTS | 1])) <= _MOST_MASK_LEVELS:
        # A single number is a count or a setting, and one sample says nothing of its range.
        is_setting = is_number(value) and value.size == 1 and value.dtype != np.bool_
        top = np.maximum(peak, LARGEST_COUNT if is_setting else ONE)
        return Bounds(value, top, ZERO, origin=Origin.SWITCH)
    origin = Origin.SIGNAL if is_float(value) else Origin.SWITCH
    low = np.asarray(np.median(sizes[sizes > 0]), np.float64)
    return Bounds(value, peak, low, origin=origin, may_be_zero=not sizes.all())


def unbounded(value: Value, operands: Iterable[Bounds]) -> Bounds:
    """Bounds for an operator that can't be analysed: any error in its operands becomes infinite."""
    errors = {tensor: np.asarray(np.inf) for operand in operands for tensor in operand.errors}
    return replace(from_sample(value), low=ZERO, errors=errors)


def merge_errors(
    errors: Iterable[Errors], combine: Callable[..., np.ndarray] = np.add
) -> dict[str, np.ndarray]:
    result: dict[str, np.ndarray] = {}
    for some in errors:
        for tensor, error in some.items():
            result[tensor] = combine(result[tensor], error) if tensor in result else error
    return result


def either(choices: Sequence[Bounds]) -> Bounds:
    """Bounds for a value that may be any one of `choices`."""
    return Bounds(
        choices[0].value,
        reduce(np.maximum, (choice.high for choice in choices)),
        reduce(np.minimum, (choice.low for choice in choices)),
        merge_errors((choice.errors for choice in choices), np.maximum),
        max(Origin.SWITCH, *(choice.origin for choice in choices)),
        any(choice.may_be_zero for choice in choices),
    )


def fit_to(bounds: Bounds, value: Value) -> Bounds:
    """Attaches the bounds to `value`, reducing them to single numbers if their shape doesn't match it."""
    shape = getattr(value, "shape", ())
    fits = all(
        array.ndim <= len(shape)
        and all(a in (1, b) for a, b in zip(array.shape[::-1], shape[::-1], strict=False))
        for array in (bounds.high, bounds.low, *bounds.errors.values())
    )
    return replace(bounds if fits else bounds.across(), value=value)


def simplify(bounds: Bounds, matches_sample: bool) -> Bounds:
    """Shrinks the arrays, and drops the errors that are too small to survive rounding.

    With `matches_sample`, the bounds of ordinary data are also adjusted towards the largest magnitude that
    the sample gave. That is not valid inside a loop, where the value changes in every iteration.
    """
    value = bounds.value
    if not is_number(value) or not value.size:
        return bounds.across()
    high = _compact(np.where(np.isnan(bounds.high), np.inf, bounds.high), np.max)
    low = _compact(np.where(np.isfinite(bounds.low), bounds.low, 0), np.min)
    if matches_sample and bounds.origin == Origin.SIGNAL:
        peak, top = max(abs(float(value.max())), abs(float(value.min()))), float(high.max())
        if 0 < top < peak < np.inf:
            high = high * (peak / top)
        elif top <= peak * _LARGEST_OVERESTIMATE:
            high = np.minimum(high, peak)
        low = np.fmin(low, peak)
    rounding = 2.0 ** (-55 if value.dtype == np.float64 else -26) * (ZERO if bounds.may_be_zero else low)
    errors = {}
    for tensor, error in bounds.errors.items():
        left = np.where(error <= rounding, 0, np.where(np.isnan(error), np.inf, error))
        if left.any():
            errors[tensor] = _compact(left, np.max)
    return replace(bounds, high=high, low=low, errors=errors)


def _least(array: np.ndarray) -> float:
    return array.min() if array.size else 0.0


def _compact(array: np.ndarray, extreme: Callable[..., np.ndarray]) -> np.ndarray:
    """Shortens a large array to length 1 along the axes on which it varies little, the longest first."""
    for axis in np.argsort(array.shape, kind="stable")[::-1]:
        if array.size > _MOST_ELEMENTS and array.shape[axis] > 1:
            profile = array.max(tuple(other for other in range(array.ndim) if other != axis))
            if profile.max() / _EVEN_RATIO <= profile.min():
                array = extreme(array, axis, keepdims=True)
    return np.asarray(array, np.float64)
