"""`subnormal_ops` of one call, following the loop order and vector width of ONNX Runtime's CPU kernels."""

import math
from dataclasses import dataclass

import numpy as np

from layerlag.diagnose.analysis import bodies, operators
from layerlag.diagnose.analysis.counting import convolution, elementwise, estimates, matrices, recurrent
from layerlag.diagnose.analysis.counting.layout import blocked_values, integer_products
from layerlag.diagnose.analysis.plan import Plan
from layerlag.diagnose.analysis.steps import Call
from layerlag.diagnose.report.diagnosis import Basis

# The multiply-adds to simulate for one layer. A larger layer is sampled.
THOROUGH = 1 << 27
QUICK = 1 << 23
# Running and counting one node of a loop's body takes as long as this many of them.
_INNER_NODE = 1 << 16

_PRODUCTS = {
    "Conv": convolution.count_conv,
    "ConvTranspose": convolution.count_conv_transpose,
    "Gemm": matrices.count_gemm,
    "MatMul": matrices.count_matmul,
    "com.microsoft.FusedConv": convolution.count_conv,
    "com.microsoft.FusedGemm": matrices.count_gemm,
}


@dataclass(frozen=True)
class Count:
    ops: int
    basis: Basis


class Counter:
    def __init__(self, plan: Plan, lanes: int, budget: int = THOROUGH) -> None:
        self._lanes, self._budget = lanes, budget
        self._blocked = blocked_values(plan, lanes)
        self._integer = integer_products(plan)

    def count(self, call: Call) -> Count:
        op = call.step.op_type
        if op in operators.FREE or not any(array.dtype in (np.float32, np.float64) for array in call.arrays):
            return Count(0, "simulated")
        with np.errstate(all="ignore"):
            if call.step in self._integer:  # only the rescaling of each result is in floats
                return Count(estimates.activation_ops("Mul", call.output, self._lanes), "estimated")
            if op in _PRODUCTS and call.operand(0).dtype == np.float32:
                budget = math.ceil(self._budget * call.step.node.share)
                return Count(round(_PRODUCTS[op](call, self._lanes, budget)), "simulated")
            if op in elementwise.OPERATORS:
                blocked = call.step.writes[0] in self._blocked
                return Count(elementwise.count(call, self._lanes, blocked), "simulated")
            return Count(round(self._estimate(call)), "estimated")

    def _estimate(self, call: Call) -> float:
        op = call.step.op_type
        if call.flags and op in bodies.OPERATORS:
            inside = bodies.inner_calls(call, self._budget // _INNER_NODE)
            return sum(repeats * self.count(inner).ops for inner, repeats in inside)
        if call.flags and op in operators.RECURRENT and call.operand(0).dtype == np.float32:
            return recurrent.estimate_recurrent(call, self._lanes, self._budget)
        return estimates.estimate(call, self._lanes)
