"""The cycles that each of ONNX Runtime's kernels takes, when its data is in the core's cache.

For products (convolutions, matrix products, attention and recurrent layers), the formulas mirror the kernels'
loops. Other operators have a cost for each value, plus a cost for each row. `lanes` is the number of floats
in a vector, and a "blocked" kernel uses the NCHWc layout, which stores channels in blocks of `lanes`.
"""

import math
from collections.abc import Sequence

import numpy as np

from layerlag.diagnose.execution import work
from layerlag.diagnose.execution.steps import Call
from layerlag.diagnose.model import operators

# Cycles for each value: in a 4-lane loop of one instruction, and in a scalar loop.
PASS = 0.5
SCALAR = 1.75
# Cycles to start copying a run of values, and to start a kernel on a row or a broadcast span.
_RUN = 12
_ROW = 70
# Cycles of a polynomial over one vector, at the target's full width.
_POLYNOMIAL = 9
# Cycles for each value: in a scalar loop with a branch or index arithmetic, and in a libm call.
_BRANCHY = 10
_LIBRARY = 30
# PRelu branches on each value's sign. This is the cost of mispredicting that branch where the sign changes.
_MISPREDICTION = 25
# A fused activation takes this share of its usual cycles, because its row is still in the nearest cache.
_FUSED = 0.6
_INTERPOLATION = {"nearest": 3, "linear": 8, "cubic": 300}
_SOFTMAXES = operators.names("LogSoftmax Softmax")
_COPIES = operators.names("Concat Expand Gather Pad Slice Split Tile")
_ELEMENTWISE = operators.ACTIVATIONS | operators.names(
    "Abs Add BatchNormalization Div Elu Erf Exp Gelu HardSwish Max Min Mish Mul Neg Pow PRelu Softplus Sqrt"
    " Sub Sum"
)
_KNOWN = work.CONVOLUTIONS | work.MATRIX_PRODUCTS | work.RECURRENT
# The cycles of a vector FMA (fused multiply-add) in a matrix product, and in a blocked convolution.
FMA = 0.6
_BLOCKED_FMA = 0.55
# The cycles of an FMA that must wait for a load, because no other FMA shares its operand.
_LONE_FMA = 1.3
# A blocked kernel works on this many blocks of filters at once, and a pointwise one on this many channels.
_FILTER_BLOCKS = 4
_POINTWISE_CHANNELS = 128
# The cycles to broadcast an input value. `_BLOCKED_FMA` includes a quarter of that, as four blocks share it.
_BROADCAST = 0.65
# The extra cycles for each weight at a row's padded ends, where each FMA waits for the one before it.
_EDGES = 5.7
# The cycles to load, bias and store one vector of sums.
_STORE = 3
# The cycles to start: one row of a depthwise convolution, a whole matrix product, and a recurrent layer.
_DEPTHWISE_ENTRY = 110
_GEMM_ENTRY = 400
_RECURRENT_ENTRY = 7_000
# The cycles to bring one value of a product's first matrix into the nearest cache.
_FETCH = 0.8
# The cycles of the activation and elementwise work for one gate of one recurrent unit.
_GATE = 6
# Throughput relative to float32, by bytes per value. An 8-bit vector has 4 times the values, but needs 3
# instructions in place of one FMA.
_WIDTHS = {1: 4 / 3, 8: 1 / 2}


def _table(rates: dict[float, str]) -> dict[str, float]:
    return {op: rate for rate, names in rates.items() for op in operators.names(names)}


# Cycles for each value. An operator in neither table takes PASS cycles.
_PER_VALUE = _table(
    {
        0.7: "BatchNormalization Clip DequantizeLinear Div GlobalAveragePool GlobalMaxPool HardSigmoid"
        " LeakyRelu",
        SCALAR: "DynamicQuantizeLinear HardSwish InstanceNormalization"
        " QuantizeLinear Reciprocal ReduceL1 ReduceL2 ReduceSumSquare Sqrt",
        4: "CumSum GroupNormalization LayerNormalization LpNormalization RMSNormalization"
        " SimplifiedLayerNormalization TopK",
        _BRANCHY: "ArgMax ArgMin Cos DepthToSpace Elu Log Selu Sin SpaceToDepth Where",
        2 * _BRANCHY: "EmbedLayerNormalization SkipLayerNormalization SkipSimplifiedLayerNormalization",
        _LIBRARY: "Pow",
        2 * _LIBRARY: "Mish Softplus",
        4 * _LIBRARY: "LRN",
    }
)
# The cost of each vector, as a multiple of _POLYNOMIAL.
_POLYNOMIALS = _table(
    {1: "Exp Sigmoid Tanh", 1.5: "LogSoftmax QuickGelu Softmax", 2: "Erf", 3: "BiasGelu FastGelu Gelu"}
)


def loop_cycles(call: Call, lanes: int, blocked: bool) -> float:
    op, x = work.kind(call), call.operand(0)
    written = sum(array.size for array in work.results(call))
    width = lanes if blocked else 1
    if op in ("AveragePool", "LpPool", "MaxPool"):
        taps = math.prod(call.step.attribute("kernel_shape"))
        return call.output.size * taps * (SCALAR / lanes if blocked else PASS) + x.size * PASS
    if op in ("Resize", "Upsample"):
        return written * max(
            _INTERPOLATION.get(call.step.attribute("mode", "nearest"), _BRANCHY) / width, PASS
        )
    if op in _COPIES:
        return written * PASS + _RUN * _runs(call)
    if op == "Transpose":
        return written * _transposition(x.shape, call.step.attribute("perm") or range(x.ndim)[::-1])
    return work.largest(call) * _per_value(call, lanes) + _ROW * _rows(call) / width


def fused_cycles(call: Call, lanes: int) -> float:
    """A convolution applies a sum or a ReLU in its registers, and any other activation row by row."""
    if work.kind(call) in ("Add", "Relu", "Sum"):
        return call.output.size / lanes
    return loop_cycles(call, lanes, blocked=True) * _FUSED


def _per_value(call: Call, lanes: int) -> float:
    op = work.kind(call)
    if op == "Pow" and call.operand(1).size == 1 and call.operand(1).item() in (2, 3):
        return SCALAR  # these powers are computed by multiplying
    if (
        op.startswith("Reduce") and call.output.shape[-1:] == call.operand(0).shape[-1:]
    ):  # the last axis is kept
        return SCALAR
    if op == "PRelu":
        return SCALAR + _MISPREDICTION * _sign_changes(call.operand(0))
    if op not in _POLYNOMIALS:
        return _PER_VALUE.get(op, PASS)
    # A softmax over any axis but the last transposes that axis to the end and back.
    transposes = op in _SOFTMAXES and _row_length(call) < math.prod(call.output.shape[_axis(call) :])
    return _POLYNOMIALS[op] * _POLYNOMIAL / lanes + 2 * _BRANCHY * transposes


def _sign_changes(values: np.ndarray) -> float:
    """The share of values that are on the other side of zero from the value before them."""
    positive = values.reshape(-1).view(f"i{values.itemsize}") > 0  # as integers, so no FPU flag is raised
    return np.count_nonzero(positive[1:] != positive[:-1]) / positive.size


def _transposition(shape: tuple[int, ...], order: Sequence[int]) -> float:
    """The cycles for each value of a Transpose. Moving whole rows, or a single axis, has a fast path."""
    moved = [axis for axis in order if shape[axis] > 1]
    if moved == sorted(moved):
        return PASS
    if moved[-1] == max(moved):
        return PASS + _RUN / shape[moved[-1]]
    rests = ([axis for axis in moved if axis != one] for one in moved)
    return SCALAR if any(rest == sorted(rest) for rest in rests) else _BRANCHY


def _is_flat_softmax(call: Call) -> bool:
    return work.kind(call) in _SOFTMAXES and call.executor.opsets.get("", 13) < 13


def _axis(call: Call) -> int:
    return call.step.attribute("axis", 1 if _is_flat_softmax(call) else -1)


def _row_length(call: Call) -> int:
    """How many values a softmax or a layer normalisation normalises together."""
    covered = call.output.shape[_axis(call) :]
    return math.prod(covered[:1] if work.kind(call) in _SOFTMAXES and not _is_flat_softmax(call) else covered)


def _rows(call: Call) -> float:
    op, output = work.kind(call), call.output
    if op in _SOFTMAXES or op.endswith("LayerNormalization"):
        return output.size / _row_length(call)
    if op in ("Add", "Div", "Mul", "PRelu", "Sub"):
        return output.size / work.broadcast_span(call)
    return 0


def _runs(call: Call) -> float:
    """How many contiguous pieces a copy has. A piece ends at the last axis whose length changes."""
    source, output = call.operand(0), work.results(call)[0]
    run = 1
    for before, after in zip(reversed(source.shape), reversed(output.shape), strict=False):
        run *= min(before, after) if work.kind(call) != "Gather" or before == after else 1
        if before != after:
            break
    return sum(array.size for array in work.results(call)) / run if run else 0


def is_product(call: Call) -> bool:
    return work.kind(call) in _KNOWN or work.multiply_adds(call) > work.largest(call)


def product_cycles(call: Call, lanes: int, blocked: bool) -> float:
    op = work.kind(call)
    if blocked:
        return _blocked_convolution(call, lanes)
    if op in work.CONVOLUTIONS:
        return _lowered_convolution(call, lanes)
    if op in work.MATRIX_PRODUCTS:
        return _matrix_product(call, lanes)
    if op in work.RECURRENT:
        return _recurrent(call, lanes)
    arithmetic = work.multiply_adds(call) / lanes * FMA
    if op == "ConvTranspose":  # a matrix product, whose results are then added into the output one by one
        results = work.multiply_adds(call) * _groups(call) / max(len(call.operand(1)), 1)
        return arithmetic + SCALAR * results
    if op == "Einsum":  # every call transposes the operands after the first, with a slow loop
        return arithmetic + _BRANCHY * sum(array.size for array in call.arrays[1:-1])
    # Attention copies each head into place, and takes a softmax.
    return arithmetic + SCALAR * sum(array.size for array in call.arrays)


def is_elementwise(call: Call) -> bool:
    return work.kind(call) in _ELEMENTWISE


def vector_cycles(call: Call, lanes: int) -> float:
    """The cycles of an elementwise operator in an engine that generates code for the full vector width."""
    is_simple = work.kind(call) not in _POLYNOMIALS and _PER_VALUE.get(work.kind(call), 0) < _BRANCHY
    return call.output.size / lanes * (2 if is_simple else 2 * _POLYNOMIAL)


def reads_planes(call: Call, lanes: int) -> bool:
    """Whether a blocked convolution has too few input channels for a block, as a first layer does."""
    return _groups(call) == 1 and call.operand(1).shape[1] < lanes


def _groups(call: Call) -> int:
    return max(call.step.attribute("group", 1), 1)


def _blocked_convolution(call: Call, lanes: int) -> float:
    """The cycles of an NCHWc convolution. Each pass over the output adds some of the input channels to it."""
    filters, channels, *kernel = call.operand(1).shape
    taps, blocks = math.prod(kernel) * _share_of_rows_inside(call), math.ceil(filters / lanes)
    vectors = blocks * call.output.size / filters
    if channels == 1 and _groups(call) > 1:
        return vectors * (taps * _LONE_FMA + _STORE + _DEPTHWISE_ENTRY / call.output.shape[-1])
    if reads_planes(call, lanes):
        passes = channels
    else:
        passes = math.ceil(channels / (_POINTWISE_CHANNELS if math.prod(kernel) == 1 else lanes))
        channels = math.ceil(channels / lanes) * lanes
    blocks = math.ceil(blocks / _groups(call))
    together = blocks / math.ceil(blocks / _FILTER_BLOCKS)
    edges = _EDGES / call.output.shape[-1] * _has_padded_ends(call)
    each = _BLOCKED_FMA + (_BROADCAST * (1 - together / _FILTER_BLOCKS) + edges) / together
    return vectors * (channels * taps * each + passes * _STORE)


def _has_padded_ends(call: Call) -> bool:
    stride, dilation = ((call.step.attribute(name) or [1])[-1] for name in ("strides", "dilations"))
    last = (call.output.shape[-1] - 1) * stride + (call.operand(1).shape[-1] - 1) * dilation
    return last >= call.operand(0).shape[-1]


def _share_of_rows_inside(call: Call) -> float:
    """The share of a filter's rows that lie inside the image. A blocked kernel skips those in the padding."""
    if call.output.ndim != 4:
        return 1
    height, rows = call.operand(0).shape[2], call.operand(1).shape[2]
    stride, dilation = ((call.step.attribute(name) or [1])[0] for name in ("strides", "dilations"))
    places = np.add.outer(np.arange(call.output.shape[2]) * stride, np.arange(rows) * dilation)
    places -= (call.step.attribute("pads") or [max(places.max() + 1 - height, 0) // 2])[0]
    return np.count_nonzero((places >= 0) & (places < height)) / places.size


def _lowered_convolution(call: Call, lanes: int) -> float:
    """The cycles of a convolution that runs as im2col and a matrix product, for each image and group."""
    filters, *window = work.second_factor(call).shape
    depth, area, groups = math.prod(window), math.prod(call.output.shape[2:]), _groups(call)
    stride = (call.step.attribute("strides") or [1])[-1]
    if work.kind(call) == "QLinearConv":  # it stores channels last, and needs no im2col copy
        each = _LONE_FMA if window[0] == 1 else FMA
        return call.output.size * (depth * each / (lanes * _WIDTHS[1]) + SCALAR)
    each = _gemm(filters // groups, depth, area, lanes, packed=False)
    if stride > 1 or math.prod(window[1:]) > 1:
        gather = SCALAR if stride > 1 else PASS
        each += depth * area * (gather + _RUN / call.output.shape[-1])
    return len(call.output) * groups * each


def _matrix_product(call: Call, lanes: int) -> float:
    second, output = work.second_factor(call), call.output
    columns = output.shape[-1] if second.ndim > 1 else 1
    stacked = second.ndim > 2 and work.kind(call) != "MatMulNBits"
    matrices = math.prod(output.shape[:-2]) if stacked else 1
    rows, depth = output.size // (matrices * columns), work.multiply_adds(call) // output.size
    width = lanes * _WIDTHS.get(second.itemsize, 1)
    packed = not stacked and any(
        call.values[name] is second for name in call.step.constants - call.step.overridable
    )
    return matrices * _gemm(rows, depth, columns, width, packed)


def _recurrent(call: Call, lanes: int) -> float:
    """The cycles of a recurrent layer: one product for all inputs, and one for the state per time step."""
    x, recurrence = call.operand(0), call.operand(2)
    steps, batch, features = x.shape
    directions, (hidden, gates) = len(recurrence), sorted(recurrence.shape[1:])
    each = _gemm(batch, hidden, gates, lanes, packed=True) + batch * gates * _GATE
    inputs = _gemm(steps * batch, features, gates, lanes, packed=True)
    return directions * (_RECURRENT_ENTRY + inputs + steps * each)


def _gemm(rows: int, depth: int, columns: int, lanes: float, packed: bool) -> float:
    """The cycles of a matrix product that is vectorised over its columns.

    With several rows, that includes packing the second matrix, unless it is `packed` already.
    """
    vectors = rows * math.ceil(columns / lanes)
    packing = 0 if packed or rows == 1 else depth * columns * PASS
    arithmetic = vectors * (depth * (_LONE_FMA if rows == 1 else FMA) + _STORE)
    return _GEMM_ENTRY + packing + rows * depth * _FETCH + arithmetic
