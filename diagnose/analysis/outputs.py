"""How far one set of outputs is from another."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerlag.diagnose.inputs import Sample
from layerlag.kernels import floatbits
from layerlag.kernels.errors import LayerlagError

# The inputs that a proof adds, and their scales. 255 is the usual mistake in scaling pixels.
GENERATED = {
    "a generated input": 1.0,
    "an input of zeros": 0.0,
    "an input 255× larger": 255.0,
    "an input 255× smaller": 1 / 255,
}
_PIECE = 1 << 16


@dataclass(frozen=True)
class Proof:
    max_output_change: float
    worst_input: str
    bit_identical: bool
    inputs: int


def compare_outputs(samples: Sequence[Sample], before: Iterable[Any], after: Iterable[Any]) -> Proof:
    """`before` and `after` hold each sample's list of outputs, or None where the model refused it.

    On a generated input, such as zeros, an output may be nothing but the noise that was cleaned away. It is
    then held to the magnitude that it has on the first of the user's inputs.
    """
    changes: list[tuple[float, str]] = []
    usual: list[float] = []
    identical = True
    for sample, a, b in zip(samples, before, after, strict=True):
        if a is not None:
            usual = usual if changes else [_largest(output) for output in a]
            change = output_change(a, b or [], usual if sample.source in GENERATED else ())
            changes.append((change, sample.source))
            identical = identical and same_bits(a, b or [])
    if not changes:
        raise LayerlagError(
            "The whole model ran on none of the inputs, so outputs can't be compared. Check --input."
        )
    return Proof(*max(changes), identical, len(changes))


def output_change(reference: Sequence[Any], changed: Sequence[Any], usual: Sequence[float] = ()) -> float:
    """The largest difference, relative to each output's largest magnitude, or its `usual` one if larger.

    Infinite where a shape, a label or the place of a NaN or an infinity differs.
    """
    if len(reference) != len(changed):
        return math.inf
    return max(itertools.starmap(_change, itertools.zip_longest(reference, changed, usual)), default=0.0)


def same_bits(reference: Sequence[Any], changed: Sequence[Any]) -> bool:
    return output_change(reference, changed) == 0 and all(
        left.tobytes() == right.tobytes()
        for a, b in zip(reference, changed, strict=True)
        if isinstance(a, np.ndarray) and floatbits.is_float(a.dtype)
        for left, right in zip(_pieces(a), _pieces(b), strict=True)
    )


def _change(reference: Any, changed: Any, usual: float | None = None) -> float:
    if isinstance(reference, list | tuple):
        return output_change(reference, changed)
    if isinstance(reference, dict):
        return _change(np.array([*reference.values()]), np.array([*changed.values()]))
    a, b = np.asarray(reference), np.asarray(changed)
    if a.shape != b.shape or not floatbits.is_float(a.dtype):
        return 0.0 if np.array_equal(a, b) else math.inf
    difference = max(map(_difference, _pieces(a), _pieces(b)), default=0.0)
    scale = max(_largest(a), usual or 0.0)
    return difference / scale if scale else math.inf if difference else 0.0


def _difference(a: np.ndarray, b: np.ndarray) -> float:
    a, b = a.astype(np.float64), b.astype(np.float64)
    finite = np.isfinite(a)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True) or not np.isfinite(b[finite]).all():
        return math.inf
    return float(np.abs(a[finite] - b[finite]).max(initial=0))


def _largest(output: Any) -> float:
    if not isinstance(output, np.ndarray) or not floatbits.is_float(output.dtype):
        return 0.0
    wide = (piece.astype(np.float64) for piece in _pieces(output))
    return max((float(np.abs(piece[np.isfinite(piece)]).max(initial=0)) for piece in wide), default=0.0)


def _pieces(array: np.ndarray) -> Iterator[np.ndarray]:
    """A language model's logits are too large to widen at once."""
    flat = array.reshape(-1)
    return (flat[start : start + _PIECE] for start in range(0, flat.size, _PIECE))
