"""The arithmetic and memory traffic of a call, from its shapes alone."""

import math
from typing import NamedTuple

from layerlag.diagnose.analysis import bodies, operators
from layerlag.diagnose.analysis.counting.estimates import multiply_adds
from layerlag.diagnose.analysis.steps import Call

_TRANSCENDENTAL = operators.names(
    "Elu Erf Exp Gelu Log LogSoftmax LRN Mish Selu Sigmoid Softmax Softplus Tanh"
)
_POLYNOMIAL_FLOPS = 16
_MOST_INNER_NODES = 2048
_SELECTIONS = operators.names("Gather GatherElements GatherND Slice")


class Work(NamedTuple):
    flops: int
    bytes: int


def work(call: Call) -> Work:
    op = call.step.op_type
    if op in operators.VIEWS:
        return Work(0, 0)
    if op in bodies.OPERATORS:
        inside = [(work(inner), repeats) for inner, repeats in bodies.inner_calls(call, _MOST_INNER_NODES)]
        return Work(
            sum(w.flops * repeats for w, repeats in inside), sum(w.bytes * repeats for w, repeats in inside)
        )
    if op in _SELECTIONS:  # an embedding reads only the rows that it returns
        return Work(0, 2 * call.output.nbytes)
    return Work(0 if op in operators.MOVES else _flops(call), sum(array.nbytes for array in call.arrays))


def _flops(call: Call) -> int:
    op, x, weights = call.step.op_type, call.operand(0), call.operand(1)
    if op in ("Conv", "ConvInteger", "com.microsoft.FusedConv"):
        return 2 * call.output.size * math.prod(weights.shape[1:])
    if op == "ConvTranspose":
        return 2 * x.size * math.prod(weights.shape[1:])
    if op in ("Gemm", "MatMul", "MatMulInteger", "com.microsoft.FusedGemm"):
        return 2 * call.output.size * x.shape[0 if call.step.attribute("transA") else -1]
    if op in operators.RECURRENT:
        return 2 * math.prod(x.shape[:-1]) * (weights.size + call.operand(2).size)
    if op in ("AveragePool", "MaxPool"):
        return call.output.size * math.prod(call.step.attribute("kernel_shape"))
    if op in operators.FREE or op in ("Mul", "Div"):
        return max((array.size for array in call.arrays), default=0)
    return multiply_adds(call) * (_POLYNOMIAL_FLOPS if op in _TRANSCENDENTAL else 2)
