"""Counts one layer's stalls: the instructions that take an Intel CPU's slow path on a subnormal.

Common operators are simulated, in `simulated_kernels.py`. Any other layer runs alone in onnxruntime, and the
hardware counts by trapping each such instruction. Where it can't, a formula gives a rough estimate. `lanes`
is the number of floats in a vector, and a "blocked" value is stored with its channels in vector-sized groups.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx

from layerlag.diagnose.engines.protocol import CannotRun, LayerCase
from layerlag.diagnose.engines.runner import can_trap
from layerlag.diagnose.execution.optimised import NARROW_BYTES, engine_layout, integer_products
from layerlag.diagnose.execution.plan import Plan
from layerlag.diagnose.execution.steps import Call, layer_runner
from layerlag.diagnose.execution.walk import CONTROL_FLOW, inner_calls
from layerlag.diagnose.execution.work import multiply_adds
from layerlag.diagnose.model import operators
from layerlag.diagnose.report.diagnosis import Basis
from layerlag.diagnose.subnormals import simulated_kernels as simulated
from layerlag.diagnose.subnormals.simulated_kernels import count_product, spread
from layerlag.kernels import floatbits
from layerlag.kernels.counting import count_vectors, holds_below, holds_subnormals
from layerlag.kernels.fpmode import Flags
from layerlag.kernels.isa import host_lanes
from layerlag.probes.trap.counter import TrapCount

# Budgets: the most multiply-adds to simulate for one layer. Only part of a larger layer is simulated.
THOROUGH = 1 << 27
QUICK = 1 << 23
# The cost, in simulated multiply-adds, of one node in a loop's body, and of one trap.
_INNER_NODE = 1 << 16
_TRAP = 1 << 15

_SIMULATED = {
    "Conv": simulated.count_conv,
    "ConvTranspose": simulated.count_conv_transpose,
    "Gemm": simulated.count_gemm,
    "LogSoftmax": simulated.count_softmax,
    "MatMul": simulated.count_matmul,
    "Softmax": simulated.count_softmax,
    "com.microsoft.FusedConv": simulated.count_conv,
    "com.microsoft.FusedGemm": simulated.count_gemm,
    "com.microsoft.FusedMatMul": simulated.count_matmul,
}
# These only add. An addition stalls only if normal values cancel to a subnormal.
_SUMS = operators.names("CumSum Range ReduceL1 ReduceSum Sum")

# onnxruntime runs these operators with at most 8 lanes, even on AVX-512.
_NEVER_WIDER = operators.names("Sigmoid Tanh com.microsoft.FastGelu")
_FIRST_ROWS = 16
# A hardware count stops at this many times `traps`, the number of traps that the layer's budget allows.
_TRAP_HEADROOM = 8
_SSE_LANES = NARROW_BYTES // 4
# The square of a smaller value is so far below the subnormals that it causes no stall.
_LEAST_SQUARED = 2.0**-79
_AVERAGES = operators.names("AveragePool GlobalAveragePool Mean ReduceMean")
_NORMALISATIONS = operators.names(
    "GroupNormalization InstanceNormalization LayerNormalization RMSNormalization"
)
# How many elementwise multiplies mix a recurrent layer's state with its gates.
_STATE_MULTIPLIES = 2


@dataclass(frozen=True)
class Count:
    ops: int
    basis: Basis


class StallCounter:
    """Counts the stalls of a plan's calls at `lanes` vector lanes. A larger `budget` is more accurate."""

    def __init__(self, plan: Plan, lanes: int, budget: int = THOROUGH) -> None:
        self._plan, self._lanes, self._budget = plan, lanes, budget
        self._blocked = engine_layout(plan, lanes).blocked
        self._integer = integer_products(plan)

    def count(self, call: Call) -> Count:
        step, op, dtype = call.step, call.step.op_type, getattr(call.operand(0), "dtype", None)
        with np.errstate(all="ignore"):
            if _has_extra_arithmetic(call):
                return self._count_without_simulation(call)
            if step in self._integer:  # only the rescaling of each result is in floats
                return Count(_activation_ops("Mul", call.output, self._lanes), "estimated")
            if op in _SIMULATED and dtype == np.float32:
                budget = math.ceil(self._budget * step.node.share)
                return Count(round(_SIMULATED[op](call, self._lanes, budget)), "simulated")
            if op in simulated.ELEMENTWISE | simulated.ADDITIONS and dtype in (np.float32, np.float64):
                blocked = step.writes[0] in self._blocked
                return Count(simulated.count_elementwise(call, self._lanes, blocked), "simulated")
            if op in operators.FREE - _SUMS:
                return Count(0, "simulated")
            return self._count_without_simulation(call)

    def _count_without_simulation(self, call: Call) -> Count:
        # An exact subnormal result raises no FPU flag, so look at the outputs too.
        if not call.flags and not any(holds_subnormals(value) for value in call.outputs.values()):
            return Count(0, "hardware")
        blocked = call.step.writes[0] in self._blocked
        trapped = _count_trapped(call, self._plan.case(call), self._lanes, blocked, self._budget // _TRAP)
        if trapped and not trapped.capped:
            return Count(round(trapped.ops), "hardware" if trapped.exact else "estimated")
        op = call.step.op_type
        if op in CONTROL_FLOW or (op in operators.RECURRENT and call.operand(0).dtype == np.float32):
            guess = self._estimate_from_parts(call)
        elif op in _SUMS or (trapped and not trapped.ops):  # a formula can't tell which of these stall
            guess = 0
        else:
            guess = estimate(call, self._lanes)
        return Count(round(max(guess, trapped.ops if trapped else 0)), "estimated")

    def _estimate_from_parts(self, call: Call) -> float:
        if call.step.op_type in operators.RECURRENT:
            return _estimate_recurrent(call, self._lanes, self._budget)
        inside = inner_calls(call, self._budget // _INNER_NODE)
        return sum(repeats * self.count(inner).ops for inner, repeats in inside)


def _has_extra_arithmetic(call: Call) -> bool:
    """Whether training mode, or a Scatter's reduction, adds arithmetic that is not simulated."""
    step = call.step
    trains = step.attribute("training_mode") or (step.op_type == "Dropout" and call.operand(2))
    return bool(trains) or (step.op_type.startswith("Scatter") and bool(step.attribute("reduction")))


class Trapped(NamedTuple):
    ops: float
    exact: bool  # `ops` was neither scaled up from some rows nor converted from another vector width
    capped: bool = False  # `ops` is then a lower bound


def at_lanes(reading: TrapCount, lanes: int) -> float:
    """Converts this CPU's count to another vector width.

    A stall with subnormals in both halves of its vector becomes two at half the width. Any other stays one.
    """
    if not reading.wide:
        return reading.total
    growth = (reading.wide_halves / reading.wide) ** math.log2(host_lanes() / lanes)
    return reading.total + reading.wide * (growth - 1)


def _count_trapped(call: Call, case: LayerCase, lanes: int, blocked: bool, traps: int) -> Trapped | None:
    """Has the hardware count all or part of the layer. None if it can't trap, or the layer can't run."""
    if not can_trap():
        return None
    never_wider = call.step.op_type in _NEVER_WIDER or call.step.attribute("approximate") == "tanh"
    lanes = min(lanes, 8) if never_wider and host_lanes() == 8 else lanes
    try:
        if sampled := _count_some_rows(call, case, lanes, blocked, traps):
            return sampled
        reading, _ = count_layer(case, _TRAP_HEADROOM * traps, blocked)
    except CannotRun:
        return None
    return Trapped(at_lanes(reading, lanes), lanes == host_lanes() or not reading.wide, reading.capped)


def count_layer(case: LayerCase, traps: int, blocked: bool = False) -> tuple[TrapCount, np.ndarray]:
    """The hardware's count of one layer in onnxruntime, and its first output. Raises CannotRun."""
    runner = layer_runner(case, blocked)
    return runner.count(traps, traps), runner.outputs()[0]


def _count_some_rows(call: Call, case: LayerCase, lanes: int, blocked: bool, traps: int) -> Trapped | None:
    """Counts some rows, planes or images of a large layer, and scales the count up.

    None if the layer is small, if it traps rarely, or if its rows can't be run independently.
    """
    x, output = call.operand(0), call.output
    if not isinstance(x, np.ndarray) or not isinstance(output, np.ndarray) or x.size <= traps:
        return None
    for axes in range(x.ndim - 1, 0, -1):
        if blocked and axes > 2:  # picking such rows would split the vectors, which span channels
            continue
        rows, wanted = math.prod(x.shape[:axes]), _FIRST_ROWS
        while output.shape[:axes] == x.shape[:axes] and wanted * 2 <= rows:
            # onnxruntime picks its kernel by this axis's length modulo 16, so keep that remainder.
            chosen = spread(rows, wanted + x.shape[axes - 1] % _FIRST_ROWS)
            try:
                reading, result = count_layer(
                    _rows_of(case, x.shape[:axes], chosen), _TRAP_HEADROOM * traps, blocked
                )
            except CannotRun:
                break
            expected = _pick(output, axes, chosen)
            if result.shape != expected.shape or not np.allclose(result, expected, 1e-3, 1e-44, True):
                break
            taken = reading.total + reading.free
            if taken * 2 >= traps:
                return Trapped(at_lanes(reading, lanes) * rows / len(chosen), False, reading.capped)
            wanted *= min(traps // max(taken, 1), _FIRST_ROWS)
        else:
            if wanted > _FIRST_ROWS:  # the stalls are so few that the whole layer can be counted
                return None
    return None


def _rows_of(case: LayerCase, leading: tuple[int, ...], chosen: np.ndarray) -> LayerCase:
    feeds = {
        name: _pick(value, len(leading), chosen) if np.shape(value)[: len(leading)] == leading else value
        for name, value in case.feeds.items()
    }
    return replace(case, feeds=feeds)


def _pick(array: np.ndarray, axes: int, chosen: np.ndarray) -> np.ndarray:
    """The chosen rows of `array`, whose first `axes` axes number the rows. The result keeps the rank."""
    return array[np.unravel_index(chosen, array.shape[:axes])][(None,) * (axes - 1)]


class _PerVector(NamedTuple):
    """How many instructions stall on one vector, as the hardware counted in ONNX Runtime's kernel."""

    lanes: int | None  # None means the target's full width
    subnormal_input: int  # if an input is subnormal
    subnormal_square: int  # if the square of an input is subnormal


_PROFILES = {
    "Sigmoid": _PerVector(8, 3, 10),
    "Tanh": _PerVector(8, 3, 10),
    "Erf": _PerVector(None, 2, 6),
    "Gelu": _PerVector(None, 8, 6),
    "Exp": _PerVector(_SSE_LANES, 5, 0),
    "Elu": _PerVector(_SSE_LANES, 3, 5),
    "Selu": _PerVector(_SSE_LANES, 4, 5),
    "Softplus": _PerVector(_SSE_LANES, 6, 10),
    "Mul": _PerVector(None, 1, 0),
    "Pow": _PerVector(1, 1, 1),
    "ReduceL2": _PerVector(_SSE_LANES, 1, 1),
    "ReduceSumSquare": _PerVector(_SSE_LANES, 1, 1),
    "LpNormalization": _PerVector(_SSE_LANES, 2, 2),
    "LRN": _PerVector(_SSE_LANES, 2, 2),
}


def estimate(call: Call, lanes: int) -> float:
    op = call.step.op_type
    if op in _PROFILES:
        made = _subnormal_vectors(call.output, _PROFILES[op].lanes or lanes)
        return max(_activation_ops(op, call.operand(0), lanes), made)
    if op in _AVERAGES:  # the additions don't stall, and there is one division for each result
        return _subnormal_vectors(call.output, _SSE_LANES)
    if op in _NORMALISATIONS:
        squares = _activation_ops("ReduceSumSquare", call.operand(0), lanes)
        return max(squares, _estimate_from_operands(call, lanes, call.output.size))
    if op in ("Resize", "Upsample"):
        interpolates = call.step.attribute("mode", "nearest") != "nearest"
        return 4 * _subnormal_vectors(call.output, 1) if interpolates else 0
    visible = _estimate_from_operands(call, lanes, multiply_adds(call))
    if visible or Flags.OPERAND not in call.flags:
        return visible
    # The flag shows that the kernel read a subnormal that no operand holds. Assume one for each result.
    return max(sum(getattr(output, "size", 1) for output in call.outputs.values()) // lanes, 1)


def _estimate_from_operands(call: Call, lanes: int, work: int) -> float:
    """Assumes that `work` multiplies stall as often as the worst operand or result is subnormal."""
    shares = [_subnormal_vectors(array, lanes) * lanes / max(array.size, lanes) for array in call.arrays]
    return min(max(shares, default=0), 1) * math.ceil(work / lanes)


def _subnormal_vectors(array: np.ndarray, lanes: int) -> int:
    if not holds_subnormals(array):
        return 0
    subnormal = floatbits.nonzero_below(array, floatbits.smallest_normal(array.dtype))
    return count_vectors(subnormal.ravel(), lanes)


def _activation_ops(op: str, x: np.ndarray, lanes: int) -> int:
    """The instructions of an elementwise function that meet its subnormal inputs, or their squares."""
    profile = _PROFILES[op]
    lanes = profile.lanes or lanes
    total = profile.subnormal_input * _subnormal_vectors(x, lanes)
    if profile.subnormal_square and x.dtype == np.float32 and holds_below(x, floatbits.TINY):
        squares = floatbits.nonzero_below(x, floatbits.TINY) & ~floatbits.nonzero_below(x, _LEAST_SQUARED)
        total += profile.subnormal_square * count_vectors(squares.reshape(-1), lanes)
    return total


def _estimate_recurrent(call: Call, lanes: int, budget: int) -> float:
    """Estimates an LSTM, GRU or RNN from its input and state products and its gates' activations."""
    x, input_weights, state_weights, biases = (call.operand(index) for index in range(4))
    rows, states = x.reshape(-1, x.shape[-1]), _states(call)
    total = 0.0
    for direction, (inputs, recurrence) in enumerate(zip(input_weights, state_weights, strict=True)):
        # Each step's state stands in for the previous step's, assuming that the same channels are tiny.
        state = states[:, direction].reshape(-1, states.shape[-1])
        total += count_product(rows, inputs.T, lanes, budget, packed=True)
        total += count_product(state, recurrence.T, lanes, budget, packed=True)
        gates = rows @ inputs.T.astype(np.float64) + state @ recurrence.T.astype(np.float64)
        if biases is not None:
            gates += biases[direction].reshape(2, -1).sum(axis=0)
        total += _activation_ops("Sigmoid", gates.astype(np.float32), lanes)
        total += _activation_ops("Tanh", state, lanes) * (call.step.op_type == "LSTM")
        total += _STATE_MULTIPLIES * _activation_ops("Mul", state, lanes)
    return total


def _states(call: Call) -> np.ndarray:
    """The state at every time step, as [step, direction, batch, hidden]. Reruns a layer that omits it."""
    node = call.step.proto
    if node.output[0]:
        return call.outputs[node.output[0]]
    whole = onnx.NodeProto()
    whole.CopyFrom(node)
    whole.output[:] = ["states"]
    return call.executor.run(whole, call.values).outputs["states"]
