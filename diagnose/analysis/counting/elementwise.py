"""Counts for layers that multiply or divide each value once or twice."""

import functools

import numpy as np

from layerlag.diagnose.analysis import operators
from layerlag.diagnose.analysis.folding import batchnorm_scale
from layerlag.diagnose.analysis.steps import Call
from layerlag.kernels import floatbits
from layerlag.kernels.counting import count_vectors, holds_below, in_subnormal_range, products_are_safe

OPERATORS = operators.names(
    "BatchNormalization Div HardSigmoid HardSwish LeakyRelu Mul PRelu Reciprocal Sqrt"
)
# These kernels are compiled for the baseline instruction set, whatever the CPU offers.
NARROW_BYTES = 16


def count(call: Call, lanes: int, blocked: bool) -> int:
    op, x = call.step.op_type, call.operand(0)
    if op == "BatchNormalization":
        return _count_batchnorm(call, lanes, blocked)
    hits = subnormal_anywhere(call.arrays)
    if hits is None:
        return 0
    hits = np.broadcast_to(hits, call.output.shape)
    if op == "PRelu":  # a scalar loop that skips the positive values
        return int(np.count_nonzero(hits & (x <= 0)))
    if blocked and hits.ndim == 4:
        hits = hits.transpose(0, 2, 3, 1)
    return count_vectors(hits.reshape(-1), NARROW_BYTES // x.itemsize) * (2 if op == "HardSwish" else 1)


def subnormal_anywhere(arrays: list[np.ndarray]) -> np.ndarray | None:
    """Where any of the arrays, broadcast together, is subnormal; None where that is nowhere."""
    masks = [subnormal_mask(array) for array in arrays if holds_below(array, 0.0)]
    return functools.reduce(np.logical_or, masks) if masks else None


def subnormal_mask(array: np.ndarray) -> np.ndarray:
    return floatbits.nonzero_below(array, floatbits.smallest_normal(array.dtype))


def _count_batchnorm(call: Call, lanes: int, blocked: bool) -> int:
    """One multiply by gamma / sqrt(variance + epsilon), then an add."""
    x, gamma, _, mean, variance = (call.operand(index) for index in range(5))
    scale = batchnorm_scale(gamma, variance, call.step.attribute("epsilon", 1e-5))
    narrow = NARROW_BYTES // x.itemsize
    # Outside the blocked layout, the scale and shift are worked out again on every run.
    per_run = (
        ()
        if blocked
        else (subnormal_anywhere([gamma, scale]), subnormal_anywhere([mean, scale, mean * scale]))
    )
    total = sum(count_vectors(mask.reshape(-1), narrow) for mask in per_run if mask is not None)
    if not x.size or products_are_safe(x, scale):
        return total
    values, scale = x.reshape(len(x), scale.size, -1), scale.reshape(-1, 1)
    hits = subnormal_mask(values) | subnormal_mask(scale)
    if x.dtype == np.float32:
        hits |= in_subnormal_range(values * scale.astype(np.float64))
    return total + (count_vectors(hits.transpose(0, 2, 1), lanes) if blocked else count_vectors(hits, narrow))
