"""Counts one layer's stalls by following the loop order and vector width of ONNX Runtime's kernel for it.

A stall is an instruction that takes an Intel CPU's slow path on a subnormal. This covers matrix products,
convolutions, elementwise layers and Softmax. Beyond `budget` multiply-adds, a fixed subset is simulated,
and its count is scaled up. `lanes` is the number of floats in a vector, and an FMA is a fused multiply-add. A
"blocked" kernel uses the NCHWc layout, which stores the channels in blocks of `lanes`.
"""

import math
from collections.abc import Iterator

import numpy as np
from onnx import helper

from layerlag.diagnose.engines.onnx_models import explicit_pads
from layerlag.diagnose.execution.optimised import NARROW_BYTES, runs_blocked
from layerlag.diagnose.execution.plan import batchnorm_scale
from layerlag.diagnose.execution.steps import Call
from layerlag.diagnose.execution.work import broadcast_span
from layerlag.diagnose.model import operators
from layerlag.kernels.counting import (
    Operation,
    count_fmas,
    count_lanewise,
    count_vectors,
    holds_below,
    holds_subnormals,
    products_are_safe,
    stalls,
)

# The matrix-vector kernel has at most 8 lanes, even with AVX-512. It uses no FMA, so only multiplies count.
_ONE_ROW_LANES = 8
# How many terms of a dot product the engine sums before it stores the accumulators and restarts from zero.
_PACKED_RESTART = 256
_RESTART = 128
# The 1×1 kernel starts a new sum after this many input channels.
_POINTWISE_RESTART = 128
# Gathering or simulating one value in NumPy takes as long as this many multiply-adds in C.
_SLOW_STEP = 64
_GOLDEN = (5**0.5 - 1) / 2
_FEWEST_INDICES = 16

ELEMENTWISE = operators.names(
    "BatchNormalization Div HardSigmoid HardSwish LeakyRelu Mul PRelu Reciprocal Sqrt"
)
ADDITIONS = operators.names("Add Sub")
# The constants below are for Softmax. If its inputs span less than this, no output is near a subnormal.
_SAFE_SPREAD = 60
# Only values below this can have a subnormal difference.
_CANCELS = 2.0**-100
# How many FMAs read the exponential's argument: one to find its power of two, the rest in a polynomial.
_FMAS = 7
# The kernel raises exp's argument to at least this. With AVX-512 exp then underflows, so -inf logits stall.
_LOWEST, _LOWEST_AVX512 = -88.37626, -103.97208
_LEAST_POWER = -126
# Softmax's multiply by 1 / sum has at most 8 lanes, even with AVX-512.
_OUTPUT_LANES = 8


def count_gemm(call: Call, lanes: int, budget: int) -> float:
    step, bias = call.step, call.operand(2)
    a, b = _apply_transposes(call, *np.atleast_2d(call.operand(0), call.operand(1)))
    beta, scaling = step.attribute("beta", 1.0), 0
    if bias is not None and beta not in (0, 1):
        hits = np.broadcast_to(stalls(Operation.FMA, bias, beta), call.output.shape)
        scaling, bias = count_vectors(hits, NARROW_BYTES // bias.itemsize), bias * np.float32(beta)
    alpha = step.attribute("alpha", 1.0)
    return scaling + count_product(a, b, lanes, budget, step.is_constant(1), alpha, bias if beta else None)


def count_matmul(call: Call, lanes: int, budget: int) -> float:
    a, b, alpha = np.atleast_2d(call.operand(0)), call.operand(1), call.step.attribute("alpha", 1.0)
    if products_are_safe(a, b, alpha):
        return 0
    if b.ndim == 1:  # onnxruntime multiplies one value at a time here
        return int(np.count_nonzero(stalls(Operation.FMA, a, b)))
    a, b = _apply_transposes(call, a, b)
    if b.ndim == 2:
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return count_product(rows, b, lanes, budget, call.step.is_constant(1), alpha)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = np.broadcast_to(a, batch + a.shape[-2:]), np.broadcast_to(b, batch + b.shape[-2:])
    chosen = spread(math.prod(batch), budget // max(a.shape[-2] * b.shape[-2] * b.shape[-1], 1 << 16))
    total = sum(
        count_product(a[index], b[index], lanes, budget // len(chosen), alpha=alpha)
        for index in zip(*np.unravel_index(chosen, batch), strict=True)
    )
    return total * math.prod(batch) / max(len(chosen), 1)


def _apply_transposes(call: Call, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    def operand(matrices: np.ndarray, side: str) -> np.ndarray:
        if call.step.attribute(f"transBatch{side}"):
            matrices = np.moveaxis(matrices, 0, -2)
        return matrices.swapaxes(-1, -2) if call.step.attribute(f"trans{side}") else matrices

    return operand(a, "A"), operand(b, "B")


def count_product(
    a: np.ndarray,
    b: np.ndarray,
    lanes: int,
    budget: int,
    packed: bool = False,
    alpha: float = 1.0,
    addends: np.ndarray | None = None,
) -> float:
    """The stalls of `alpha * a @ b + addends`. `packed` says that `b` is a weight, rearranged at load."""
    if not a.size or not b.size or (not holds_subnormals(addends) and products_are_safe(a, b, alpha)):
        return 0
    if not packed and alpha == 1 and 1 in (len(a), b.shape[1]):
        matrix, vector = (b, a.T) if len(a) == 1 else (a, b.T)
        if matrix.strides[0] < matrix.strides[1]:  # vectors follow the matrix's order in memory
            matrix, vector = matrix.T, vector.T
        return count_vectors(stalls(Operation.FMA, matrix, vector), min(lanes, _ONE_ROW_LANES))
    rows = spread(len(a), budget // b.size)
    restart = _PACKED_RESTART if packed else _unpacked_restart(*b.shape)
    first = None if addends is None else np.broadcast_to(addends, (len(a), b.shape[1]))[rows]
    return count_fmas(a[rows], b.T, lanes, restart, alpha, first) * len(a) / len(rows)


def _unpacked_restart(depth: int, width: int) -> int:
    """The terms summed per pass. B is packed in a 128 × 128 buffer, so a narrower B gets more terms."""
    restart, panel_width = _RESTART, _RESTART
    while width < depth and panel_width > 16 and panel_width // 2 >= width:
        restart, panel_width = restart * 2, panel_width // 2
    return restart


def count_conv(call: Call, lanes: int, budget: int) -> float:
    x, weights = call.operand(0), call.operand(1)
    if not call.output.size or products_are_safe(x, weights):
        return 0
    cost = max(weights.size, _SLOW_STEP * x.shape[1] * weights[0, 0].size)  # to simulate one output position
    count = _count_blocked if runs_blocked(call.step, weights.shape, lanes) else _count_im2col
    return count(call, lanes, budget // cost)


def count_conv_transpose(call: Call, lanes: int, budget: int) -> float:
    """A matrix product for each image and group, whose columns are the input's positions."""
    x, weights = call.operand(0), call.operand(1)
    if not x.size or products_are_safe(x, weights):
        return 0
    groups = call.step.attribute("group", 1)
    channels = x.shape[1] // groups
    filters, images = weights.reshape(groups, channels, -1), x.reshape(len(x) * groups, channels, -1)
    chosen = spread(len(images), budget >> 16)
    total = sum(count_product(filters[i % groups].T, images[i], lanes, budget // len(chosen)) for i in chosen)
    return total * len(images) / len(chosen)


def _count_blocked(call: Call, lanes: int, affordable: int) -> float:
    """The blocked kernel: a vector holds several filters, and each sum covers one block of input channels."""
    weights, groups = call.operand(1), call.step.attribute("group", 1)
    filters = weights.reshape(*weights.shape[:2], -1).transpose(0, 2, 1)  # [filter, tap, channel]
    positions = call.output.size // len(weights)
    chosen = spread(positions, affordable)
    patches = _patches(call, chosen)
    taps, channels = filters.shape[1:]
    if groups > 1 and channels == 1:
        total = count_lanewise(patches.transpose(1, 0, 2), filters[:, :, 0].T, lanes)
        return total * positions / len(chosen)
    block = 1 if channels < lanes else lanes
    restart = _POINTWISE_RESTART if taps == 1 and block > 1 else taps * block
    total = sum(
        count_fmas(_by_block(rows, block), _by_block(columns, block), lanes, restart)
        for rows, columns in zip(np.split(patches, groups, axis=2), np.split(filters, groups), strict=True)
    )
    return total * positions / len(chosen)


def _count_im2col(call: Call, lanes: int, affordable: int) -> float:
    """im2col and a matrix product for each group: a vector holds several output positions."""
    weights, groups = call.operand(1), call.step.attribute("group", 1)
    area = math.prod(call.output.shape[2:])
    one_row = len(weights) == groups
    lanes = min(lanes, _ONE_ROW_LANES) if one_row else lanes
    per_image = -(-area // lanes)
    vectors = len(call.output) * per_image
    chosen = spread(vectors, affordable // lanes)
    image, vector = np.divmod(chosen, per_image)
    positions = image[:, None] * area + np.minimum(vector[:, None] * lanes + np.arange(lanes), area - 1)
    columns = _patches(call, positions.ravel()).transpose(0, 2, 1).reshape(positions.size, groups, -1)
    filters = weights.reshape(groups, len(weights) // groups, -1)
    total: float
    if one_row:
        hits = stalls(Operation.FMA, columns.transpose(1, 2, 0), filters.swapaxes(1, 2))
        total = count_vectors(hits, lanes)
    elif area == 1:
        total = sum(
            count_product(filters[g], column[g, :, None], lanes, weights.size)
            for column in columns[::lanes]
            for g in range(groups)
        )
    else:
        restart = _unpacked_restart(filters.shape[2], area)
        total = sum(count_fmas(filters[g], columns[:, g], lanes, restart, scale=1) for g in range(groups))
    return total * vectors / len(chosen)


def _by_block(values: np.ndarray, block: int) -> np.ndarray:
    """Flattens [row, tap, channel] to the kernel's order: channel block, tap (filter position), channel."""
    rows, taps, channels = values.shape
    if spare := -channels % block:
        values = np.pad(values, [(0, 0), (0, 0), (0, spare)])
    return values.reshape(rows, taps, -1, block).transpose(0, 2, 1, 3).reshape(rows, -1)


def _patches(call: Call, positions: np.ndarray) -> np.ndarray:
    """The inputs under the filter at some output positions, as [position, tap, channel]."""
    x, kernel, size = call.operand(0), call.operand(1).shape[2:], call.output.shape[2:]
    image, *origins = np.unravel_index(positions, (len(x), *size))
    offsets = np.indices(kernel).reshape(len(kernel), -1)
    flat, inside = np.zeros((), np.int64), np.ones((), bool)
    options = {item.name: helper.get_attribute_value(item) for item in call.step.proto.attribute}
    strides, dilations = (options.get(name) or [1] * len(kernel) for name in ("strides", "dilations"))
    pads = explicit_pads(options, x.shape[2:], kernel, strides, dilations) or [0] * len(kernel)
    for axis, (stride, dilation, before) in enumerate(zip(strides, dilations, pads, strict=False)):
        length = x.shape[2 + axis]
        index = origins[axis][:, None] * stride - before + offsets[axis] * dilation
        inside = inside & (index >= 0) & (index < length)
        flat = flat * length + np.clip(index, 0, length - 1)
    patches = x.reshape(*x.shape[:2], -1)[image[:, None], :, flat]
    patches[~inside] = 0
    return patches


def spread(total: int, wanted: int) -> np.ndarray:
    """`wanted` evenly spread indices below `total`, but at least _FEWEST_INDICES and at most `total`."""
    wanted = max(wanted, _FEWEST_INDICES)
    if total <= wanted:
        return np.arange(total)
    stretches = np.arange(wanted)
    # The offset differs in each stretch, so that the indices don't all fall in one column of an image.
    return ((stretches + (stretches + 1) * _GOLDEN % 1) * (total / wanted)).astype(np.int64)


def count_elementwise(call: Call, lanes: int, blocked: bool) -> int:
    op, x = call.step.op_type, call.operand(0)
    if op == "BatchNormalization":
        return _count_batchnorm(call, lanes, blocked)
    # With no subnormal output, Add and Sub did not stall, and other operators did only if they raised a flag.
    if not call.output.size or (not holds_subnormals(call.output) and (op in ADDITIONS or not call.flags)):
        return 0
    total = 0
    for hits in _instructions(call):
        hits = np.broadcast_to(hits, call.output.shape)
        if blocked and hits.ndim == 4:
            hits = hits.transpose(0, 2, 3, 1)
        if blocked and op == "Mul" and call.step.constants:  # it runs as a depthwise convolution
            total += count_vectors(hits, lanes)
        else:
            narrow = 1 if op == "PRelu" else NARROW_BYTES // x.itemsize
            total += _count_in_rows(hits.reshape(-1, broadcast_span(call)), narrow)
    return total


def _count_in_rows(hits: np.ndarray, lanes: int) -> int:
    """The stalls if each row of `hits` runs in whole vectors, and its remainder one value at a time."""
    whole = hits.shape[-1] // lanes * lanes
    return count_vectors(hits[..., :whole], lanes) + int(np.count_nonzero(hits[..., whole:]))


def _instructions(call: Call) -> Iterator[np.ndarray]:
    """Yields, for each instruction of the kernel, a mask of the values on which it stalls."""
    op, x, other, attribute = call.step.op_type, call.operand(0), call.operand(1), call.step.attribute
    dtype = x.dtype
    if op in ADDITIONS:
        yield stalls(Operation.ADD, x, other if op == "Add" else -other, dtype=dtype)
    elif op == "Div":
        yield stalls(Operation.DIVIDE, x, other, dtype=dtype)
    elif op == "Reciprocal":
        yield stalls(Operation.DIVIDE, 1.0, x, dtype=dtype)
    elif op == "Sqrt":
        yield stalls(Operation.SQRT, x, dtype=dtype)
    elif op == "Mul":
        yield stalls(Operation.FMA, x, other, dtype=dtype)
    elif op == "PRelu":  # a scalar loop that skips the positive values
        yield stalls(Operation.FMA, x, other, dtype=dtype) & np.signbit(x)
    elif op == "HardSwish":
        yield stalls(Operation.FMA, x, 1 / 6, dtype=dtype)
        yield stalls(Operation.FMA, x, np.clip(x / 6 + 0.5, 0, 1), dtype=dtype)
    else:
        yield stalls(Operation.FMA, x, attribute("alpha", 0.01 if op == "LeakyRelu" else 0.2), dtype=dtype)


def _count_batchnorm(call: Call, lanes: int, blocked: bool) -> int:
    """BatchNorm is one multiply by gamma / sqrt(variance + epsilon), and then an add."""
    x, gamma, _, mean, variance = (call.operand(index) for index in range(5))
    epsilon = call.step.attribute("epsilon", 1e-5)
    scale, narrow, total = batchnorm_scale(gamma, variance, epsilon), NARROW_BYTES // x.itemsize, 0
    if not blocked:  # the scale and shift are then worked out again on every run
        factors = (gamma, batchnorm_scale(np.ones_like(gamma), variance, epsilon)), (mean, scale)
        for pair in factors:
            total += _count_in_rows(stalls(Operation.FMA, *pair, dtype=x.dtype).ravel(), narrow)
    if not x.size or products_are_safe(x, scale):
        return total
    hits = stalls(Operation.FMA, x.reshape(len(x), scale.size, -1), scale.reshape(-1, 1), dtype=x.dtype)
    if blocked:
        return total + count_vectors(hits.transpose(0, 2, 1), lanes)
    return total + _count_in_rows(hits[:, :, 0] if hits.shape[2] == 1 else hits, narrow)


def count_softmax(call: Call, lanes: int, budget: int) -> float:
    """Simulates Softmax or LogSoftmax. The exponential stalls on different values with AVX-512 (16 lanes)."""
    x = call.operand(0)
    if not x.size or (np.ptp(x) < _SAFE_SPREAD and not holds_below(x, _CANCELS)):
        return 0
    if call.executor.opsets.get("", 13) < 13:  # before opset 13 it covers every axis from `axis` on
        every_row = x.reshape(math.prod(x.shape[: call.step.attribute("axis", 1)]), -1)
    else:
        moved = np.moveaxis(x, call.step.attribute("axis", -1), -1)
        every_row = moved.reshape(-1, moved.shape[-1])
    chosen = spread(len(every_row), budget // _SLOW_STEP // every_row.shape[1])
    rows = every_row[chosen].astype(np.float64)
    shift = -rows.max(axis=-1, keepdims=True)
    total = count_vectors(stalls(Operation.ADD, rows, shift), lanes)
    arguments = np.maximum(rows + shift, _LOWEST_AVX512 if lanes >= 16 else _LOWEST)
    total += _FMAS * count_vectors(stalls(Operation.FMA, arguments, 1.0, 1.0), lanes)
    powers = np.rint(arguments / math.log(2))
    fractions = np.exp(arguments - powers * math.log(2))
    factors = np.where((powers < _LEAST_POWER) & (lanes < 16), 0, np.exp2(powers))
    last = (Operation.SCALEF, fractions, powers) if lanes >= 16 else (Operation.FMA, fractions, factors)
    total += count_vectors(stalls(*last), lanes)
    if call.step.op_type == "Softmax":
        made = (fractions * factors).astype(np.float32)
        scales = 1 / made.sum(axis=-1, keepdims=True, dtype=np.float64)
        total += _count_in_rows(stalls(Operation.FMA, made, scales), min(lanes, _OUTPUT_LANES))
    return total * len(every_row) / len(chosen)
