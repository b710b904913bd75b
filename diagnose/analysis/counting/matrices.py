"""Counts for matrix products. Lanes run across the output's columns."""

import math

import numpy as np

from layerlag.diagnose.analysis.counting.elementwise import subnormal_mask
from layerlag.diagnose.analysis.counting.sampling import spread
from layerlag.diagnose.analysis.steps import Call
from layerlag.kernels.counting import (
    count_fmas,
    count_lanewise,
    count_vectors,
    holds_below,
    products_are_safe,
)

# How many steps the engine sums before it stores the accumulators and starts again from zero.
_PACKED_RESTART = 256
_RESTART = 128


def count_gemm(call: Call, lanes: int, budget: int) -> float:
    a, b = np.atleast_2d(call.operand(0), call.operand(1))
    a, b = a.T if call.step.attribute("transA") else a, b.T if call.step.attribute("transB") else b
    total = count_product(a, b, lanes, budget, packed=call.step.is_constant(1))
    if (bias := call.operand(2)) is not None and holds_below(bias, 0.0):  # the addend of each last FMA
        biases = count_vectors(np.broadcast_to(subnormal_mask(bias), (len(a), b.shape[1])), lanes)
        return max(total, biases)
    return total


def count_matmul(call: Call, lanes: int, budget: int) -> float:
    a, b = np.atleast_2d(call.operand(0)), call.operand(1)
    if products_are_safe(a, b):
        return 0
    if b.ndim <= 2:
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return count_product(rows, b if b.ndim == 2 else b[:, None], lanes, budget, call.step.is_constant(1))
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = np.broadcast_to(a, batch + a.shape[-2:]), np.broadcast_to(b, batch + b.shape[-2:])
    chosen = spread(math.prod(batch), budget // max(a.shape[-2] * b.shape[-2] * b.shape[-1], 1 << 16))
    indices = zip(*np.unravel_index(chosen, batch), strict=True)
    total = sum(count_product(a[index], b[index], lanes, budget // len(chosen)) for index in indices)
    return total * math.prod(batch) / max(len(chosen), 1)


def count_product(a: np.ndarray, b: np.ndarray, lanes: int, budget: int, packed: bool = False) -> float:
    """The count for `a @ b`. `packed` says that `b` is a weight, which the engine rearranges at load."""
    if not a.size or not b.size or products_are_safe(a, b):
        return 0
    if len(a) == 1 and not packed:  # the one-row kernel multiplies and adds separately
        return count_lanewise(a.T[None], b[None], lanes, accumulates=False)
    rows = spread(len(a), budget // b.size)
    restart = _PACKED_RESTART if packed else unpacked_restart(*b.shape)
    return count_fmas(a[rows], b.T, lanes, restart, rescales=True) * len(a) / len(rows)


def unpacked_restart(depth: int, width: int) -> int:
    """The engine's panel has a fixed area, so a narrow matrix is summed in longer runs."""
    restart, panel_width = _RESTART, _RESTART
    while width < depth and panel_width > 16 and panel_width // 2 >= width:
        restart, panel_width = restart * 2, panel_width // 2
    return restart
