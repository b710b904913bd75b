"""Counts the arithmetic and memory traffic of one run of an operator (a `Call`), from its shapes alone."""

import math
from typing import NamedTuple

import numpy as np

from layerlag.diagnose.execution.steps import Call
from layerlag.diagnose.model import operators
from layerlag.kernels import floatbits

_TRANSCENDENTAL = operators.names(
    "BiasGelu Elu Erf Exp FastGelu Gelu Log LogSoftmax LRN Mish QuickGelu Selu Sigmoid Softmax Softplus Tanh"
)
_POLYNOMIAL_FLOPS = 16
_SELECTIONS = operators.names("Gather GatherElements GatherND Slice")
CONVOLUTIONS = operators.names("Conv ConvInteger FusedConv QLinearConv")
MATRIX_PRODUCTS = operators.names(
    "DynamicQuantizeMatMul FusedGemm FusedMatMul Gemm MatMul MatMulInteger MatMulIntegerToFloat MatMulNBits"
    " QGemm QLinearMatMul"
)
RECURRENT = operators.RECURRENT | {"DynamicQuantizeLSTM"}
ATTENTION = operators.names("Attention GroupQueryAttention MultiHeadAttention QAttention")


class Work(NamedTuple):
    flops: int
    bytes: int


def work(call: Call) -> Work:
    """The work of one call. The bodies of loops and branches are not included."""
    op = kind(call)
    if op in operators.VIEWS or not any(array.size for array in results(call)):
        return Work(0, 0)
    if op in _SELECTIONS:  # an embedding reads only the rows that it returns
        return Work(0, 2 * call.output.nbytes)
    return Work(0 if op in operators.MOVES else _flops(call), sum(array.nbytes for array in call.arrays))


def kind(call: Call) -> str:
    """The operator's name, without the domain of onnxruntime's own operators."""
    return call.step.op_type.removeprefix("com.microsoft.")


def results(call: Call) -> list[np.ndarray]:
    """The tensors that the call writes, including those inside sequences."""
    items = (
        item for value in call.outputs.values() for item in (value if isinstance(value, list) else [value])
    )
    return [item for item in items if isinstance(item, np.ndarray)]


def largest(call: Call) -> int:
    return max((array.size for array in (*call.arrays, *results(call))), default=0)


def second_factor(call: Call) -> np.ndarray:
    """The weights of a convolution or matrix product. In QLinear and QGemm they are the 4th input."""
    return call.operand(3 if kind(call).startswith(("QLinear", "QGemm")) else 1)


def multiply_adds(call: Call) -> int:
    """The multiply-adds of a call.

    For an operator with no formula here, it is one per element of the largest tensor, or an estimate from the
    tensors' sizes if the operator's name suggests a matrix product.
    """
    op, x = kind(call), call.operand(0)
    if op in CONVOLUTIONS:
        return call.output.size * math.prod(second_factor(call).shape[1:])
    if op == "ConvTranspose":
        return x.size * math.prod(second_factor(call).shape[1:])
    if op in MATRIX_PRODUCTS:
        return call.output.size * x.shape[-2 if call.step.attribute("transA") and x.ndim > 1 else -1]
    if op in RECURRENT:
        return math.prod(x.shape[:-1]) * (call.operand(1).size + call.operand(2).size)
    if op in ATTENTION:
        return _attention(call)
    if op == "Einsum":
        return _einsum(call)
    matrices = [array for array in call.arrays if array.ndim >= 2 and floatbits.is_float(array.dtype)]
    if len(matrices) >= 3 and any(word in op for word in ("Attention", "Conv", "Gemm", "MatMul")):
        # For [m, k] × [k, n] = [m, n], the three element counts multiply to (m k n)².
        return max(math.isqrt(matrices[0].size * matrices[1].size * matrices[-1].size), largest(call))
    return largest(call)


def _flops(call: Call) -> int:
    op = kind(call)
    if op in ("AveragePool", "MaxPool"):
        return call.output.size * math.prod(call.step.attribute("kernel_shape"))
    if op in operators.FREE or op in ("Mul", "Div"):
        return largest(call)
    return multiply_adds(call) * (_POLYNOMIAL_FLOPS if op in _TRANSCENDENTAL else 2)


def _attention(call: Call) -> int:
    """The multiply-adds of the scores and the weighted sum, and of the projections if they are built in."""
    x, second = call.operand(0), call.operand(1)
    projects = second is not None and second.ndim == 2
    keys = x if projects or second is None or not second.size else second
    caches = [array for array in results(call)[1:] if array.ndim >= 4]
    length = (caches[0] if caches else keys).shape[-2]
    return 2 * call.output.size * length + (x.size * second.shape[1] if projects else 0)


def _einsum(call: Call) -> int:
    """An Einsum does one multiply-add for each combination of its indices."""
    lengths: dict[str | int, int] = {}
    for index, term in enumerate(call.step.attribute("equation").replace(" ", "").split("->")[0].split(",")):
        shape, (before, _, after) = call.operand(index).shape, term.partition("...")
        unnamed = range(len(before) + len(after) - len(shape), 0)
        labels: list[str | int] = [*before, *unnamed, *after]
        for label, length in zip(labels, shape, strict=True):
            lengths[label] = max(length, lengths.get(label, 0))
    return math.prod(lengths.values())


def broadcast_span(call: Call) -> int:
    """The length of an elementwise kernel's inner loop, in which each operand is contiguous or constant."""
    return min(_span(value.shape, call.output.shape) for value in call.arrays)


def _span(shape: tuple[int, ...], full: tuple[int, ...]) -> int:
    """For how many consecutive results a broadcast operand either stays one value or advances by one."""
    padded = (1,) * (len(full) - len(shape)) + shape
    axes = [(own == length, length) for own, length in zip(padded, full, strict=True) if length > 1]
    span = 1
    for varies, length in reversed(axes):
        if varies != axes[-1][0]:
            break
        span *= length
    return span
