"""The cycles of the operators that are no products: so many for each value, and so many for each row."""

import math

import numpy as np

from layerlag.diagnose.analysis import operators
from layerlag.diagnose.analysis.steps import Call
from layerlag.diagnose.analysis.work import kind, largest, results

# For each value: a 4-lane loop of one instruction, and a scalar loop.
PASS = 0.55
SCALAR = 2.0
# Starting to copy a run of values, and starting a kernel on a row or a broadcast span.
RUN = 20
_ROW = 100
# A polynomial over one vector, at the target's full width.
_POLYNOMIAL = 16


def _table(rates: dict[float, str]) -> dict[str, float]:
    return {op: rate for rate, names in rates.items() for op in operators.names(names)}


# The operators that aren't listed take one PASS.
_PER_VALUE = _table(
    {
        0.9: "BatchNormalization Clip Div GlobalAveragePool HardSigmoid LeakyRelu Reciprocal Sqrt",
        SCALAR: "DequantizeLinear DynamicQuantizeLinear InstanceNormalization QuantizeLinear Where",
        5: "ArgMax ArgMin CumSum Elu GroupNormalization LayerNormalization Log LpNormalization Pow"
        " RMSNormalization Selu SimplifiedLayerNormalization SkipLayerNormalization"
        " SkipSimplifiedLayerNormalization EmbedLayerNormalization",
        10: "PRelu",  # a scalar loop, with a branch on each sign
        40: "LRN Mish Softplus TopK",
    }
)
_POLYNOMIALS = _table(
    {1: "Exp QuickGelu Sigmoid Tanh", 1.5: "LogSoftmax Softmax", 2: "BiasGelu Erf FastGelu Gelu"}
)
_INTERPOLATION = {"nearest": SCALAR, "linear": 8, "cubic": 200}
_COPIES = operators.names("Concat Expand Gather Pad Slice Split Tile")


def cycles(call: Call, lanes: int, blocked: bool) -> float:
    op, x = kind(call), call.operand(0)
    written = sum(array.size for array in results(call))
    width = lanes if blocked else 1
    if op in ("AveragePool", "LpPool", "MaxPool"):
        taps = math.prod(call.step.attribute("kernel_shape"))
        return call.output.size * taps * SCALAR / width + x.size * PASS / 2
    if op in ("Resize", "Upsample"):
        return written * max(_INTERPOLATION.get(call.step.attribute("mode"), SCALAR) / width, PASS)
    if op in _COPIES:
        return written * PASS + RUN * _runs(call)
    if op == "Transpose":
        order = call.step.attribute("perm")
        keeps_rows = order and order[-1] == x.ndim - 1
        return written * (PASS + RUN / x.shape[-1] if keeps_rows else SCALAR)
    values = largest(call)
    each = _POLYNOMIALS[op] * _POLYNOMIAL / lanes if op in _POLYNOMIALS else _PER_VALUE.get(op, PASS)
    return values * each + _ROW * _rows(call) / width


def fused_cycles(call: Call, lanes: int) -> float:
    """A convolution applies a sum or a ReLU in its registers, and any other activation row by row."""
    if kind(call) in ("Add", "Relu", "Sum"):
        return call.output.size / lanes
    return call.output.size * PASS + cycles(call, lanes, blocked=True)


def _rows(call: Call) -> float:
    op, output = kind(call), call.output
    if not isinstance(output, np.ndarray) or not output.size or not output.ndim:
        return 0
    if op in ("LogSoftmax", "Softmax") or op.endswith("LayerNormalization"):
        return output.size / output.shape[call.step.attribute("axis", -1)]
    if op in ("Add", "Div", "Mul", "PRelu", "Sub"):
        return output.size / min(_span(value.shape, output.shape) for value in call.values.values())
    return 0


def _span(shape: tuple[int, ...], full: tuple[int, ...]) -> int:
    """The consecutive results over which a broadcast operand is either one value or consecutive values."""
    padded = (1,) * (len(full) - len(shape)) + shape
    axes = [(own == length, length) for own, length in zip(padded, full, strict=True) if length > 1]
    span = 1
    for varies, length in reversed(axes):
        if varies != axes[-1][0]:
            break
        span *= length
    return span


def _runs(call: Call) -> float:
    """The pieces of a copy: each ends at the last axis whose length changes."""
    source, output = call.operand(0), results(call)[0]
    run = 1
    for before, after in zip(reversed(source.shape), reversed(output.shape), strict=False):
        run *= min(before, after) if kind(call) != "Gather" or before == after else 1
        if before != after:
            break
    return sum(array.size for array in results(call)) / run if run else 0
