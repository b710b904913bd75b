"""How far one set of outputs is from another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerlag.diagnose.inputs import Sample
from layerlag.kernels import floatbits
from layerlag.kernels.errors import LayerlagError


@dataclass(frozen=True)
class Proof:
    max_output_change: float
    worst_input: str
    bit_identical: bool
    inputs: int


def compare_outputs(samples: Sequence[Sample], before: Sequence[Any], after: Sequence[Any]) -> Proof:
    """`before` and `after` hold each sample's list of outputs, or None where the model refused it."""
    pairs = [(s.source, a, b or []) for s, a, b in zip(samples, before, after, strict=True) if a is not None]
    if not pairs:
        raise LayerlagError(
            "The whole model ran on none of the inputs, so outputs can't be compared. Check --input."
        )
    change, worst = max((output_change(a, b), source) for source, a, b in pairs)
    return Proof(change, worst, all(same_bits(a, b) for _, a, b in pairs), len(pairs))


def output_change(reference: Sequence[Any], changed: Sequence[Any]) -> float:
    """The largest difference, relative to each output's largest magnitude.

    Infinite where a shape, a label or the place of a NaN or an infinity differs.
    """
    if len(reference) != len(changed):
        return math.inf
    return max((_change(a, b) for a, b in zip(reference, changed, strict=True)), default=0.0)


def same_bits(reference: Sequence[Any], changed: Sequence[Any]) -> bool:
    return output_change(reference, changed) == 0 and all(
        a.tobytes() == b.tobytes()
        for a, b in zip(reference, changed, strict=True)
        if isinstance(a, np.ndarray) and floatbits.is_float(a.dtype)
    )


def _change(reference: Any, changed: Any) -> float:
    if isinstance(reference, list | tuple):
        return output_change(reference, changed)
    if isinstance(reference, dict):
        return _change(np.array([*reference.values()]), np.array([*changed.values()]))
    a, b = np.asarray(reference), np.asarray(changed)
    if a.shape != b.shape or not floatbits.is_float(a.dtype):
        return 0.0 if np.array_equal(a, b) else math.inf
    a, b = a.astype(np.float64), b.astype(np.float64)
    finite = np.isfinite(a)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True) or not np.isfinite(b[finite]).all():
        return math.inf
    # An output that is nothing but tiny values is noise, and has no scale to be relative to.
    scale = max(float(np.abs(a[finite]).max(initial=0)), floatbits.TINY)
    return float(np.abs(a[finite] - b[finite]).max(initial=0)) / scale
