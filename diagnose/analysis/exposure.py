"""How close a call comes to subnormal arithmetic: the measure that `clean` drives down.

A count holds for one engine's loop order and one input. Exposure looks at every product, in any order,
and keeps a margin, so that a cleaned model is clean in other engines and on inputs that were not tried.
"""

from dataclasses import replace

import numpy as np
import onnx

from layerlag.diagnose.analysis import operators
from layerlag.diagnose.analysis.counting import elementwise
from layerlag.diagnose.analysis.folding import batchnorm_scale, fold
from layerlag.diagnose.analysis.plan import Plan, make_plan
from layerlag.diagnose.analysis.steps import Call, Step
from layerlag.kernels import floatbits
from layerlag.kernels.census import count_small
from layerlag.kernels.counting import holds_below, least_magnitudes

# Another input may bring an activation this much nearer to zero than any that was seen.
MARGIN = 2.0**16
_NEAR = floatbits.SMALLEST_NORMAL * MARGIN
# A channel that one input leaves at zero may wake on the next, with values of about this size.
_WAKING = 2.0**-12
_LINEAR = elementwise.OPERATORS | operators.names("AveragePool GlobalAveragePool ReduceMean Resize Upsample")


def folded_and_not(plan: Plan) -> Plan:
    """The unfolded steps, each product followed by its folded form, which is looked at but not run."""
    unfolded = make_plan(replace(plan.graph, overridable=frozenset()), folds=False, executor=plan.executor)
    folded = fold(unfolded.steps, plan.graph, unfolded.constants)
    shadows = {step.folded[0].proto.input[0]: _without_outputs(step) for step in folded if step.folded}
    steps: list[Step] = []
    for step in unfolded.steps:
        steps += [step, *(shadows[name] for name in step.writes if name in shadows)]
    return replace(unfolded, steps=steps, unseen=plan.unseen)


def exposure(call: Call) -> int:
    """How many values and channels are within the margin of a subnormal operand or product."""
    op = call.step.op_type
    if op in operators.FREE:
        return 0
    with np.errstate(all="ignore"):
        if op == "BatchNormalization":
            return _batchnorm(call)
        if op not in operators.PRODUCTS and op not in _LINEAR:
            # What goes on inside is unknown, so any two values may meet, and the flags speak for the rest.
            return sum(_near_values(array, _NEAR**0.5) for array in call.arrays) + call.flags.bit_count()
        near = sum(_near_values(array, _NEAR) for array in call.arrays)
        x, other = call.operand(0), call.operand(1)
        if x.dtype != np.float32 or not any(holds_below(array, _NEAR**0.5) for array in call.arrays):
            return near
        if op in operators.PRODUCTS:
            return near + _near_products(*_least_by_channel(call))
        if op in ("Mul", "PRelu"):
            return near + _near_products(np.abs(x, dtype=np.float64), np.abs(other, dtype=np.float64))
        return near


def _without_outputs(step: Step) -> Step:
    proto = onnx.NodeProto()
    proto.CopyFrom(step.proto)
    del proto.output[:]
    return replace(step, node=replace(step.node, proto=proto))


def _near_values(array: np.ndarray, bound: float) -> int:
    if array.dtype == np.float16 or not floatbits.is_float(array.dtype):
        return 0
    # float64 has a range of its own, far below.
    return count_small(
        array, floatbits.smallest_normal(array.dtype) * MARGIN if array.itemsize == 8 else bound
    )


def _near_products(a: np.ndarray, b: np.ndarray) -> int:
    products = a * b
    return int(np.count_nonzero((products < _NEAR) & (products > 0)))


def _least_by_channel(call: Call) -> tuple[np.ndarray, np.ndarray]:
    """The least magnitude of each operand, for each index of the axis that the product sums over."""
    op, step, x, weights = call.step.op_type, call.step, call.operand(0), call.operand(1)
    if op == "Conv":
        groups = step.attribute("group", 1)
        by_input = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1).swapaxes(1, 2)
        weights, x_axis, weight_axis = by_input.reshape(x.shape[1], -1), 1, 0
    elif op == "ConvTranspose":
        x_axis, weight_axis = 1, 0
    elif op == "Gemm":
        x_axis, weight_axis = 0 if step.attribute("transA") else -1, 1 if step.attribute("transB") else 0
    else:
        x_axis, weight_axis = -1, max(weights.ndim - 2, 0)
    return _least_activations(x, x_axis), least_magnitudes(weights, weight_axis)


def _least_activations(x: np.ndarray, axis: int) -> np.ndarray:
    return np.minimum(least_magnitudes(x, axis), _WAKING)


def _batchnorm(call: Call) -> int:
    """Engines order its factors differently: some scale x, some centre it first, some apply gamma last."""
    x, gamma, beta, mean, variance = (call.operand(index) for index in range(5))
    near = sum(_near_values(array, _NEAR) for array in (x, gamma, beta, mean))
    if x.dtype != np.float32 or not any(holds_below(array, _NEAR**0.5) for array in (x, gamma, mean)):
        return near
    gamma, mean, variance = (np.abs(array, dtype=np.float64).reshape(-1) for array in (gamma, mean, variance))
    scale = batchnorm_scale(gamma, variance, call.step.attribute("epsilon", 1e-5))
    least = _least_activations(x, 1) if gamma.size == x.shape[1] else least_magnitudes(x)
    return near + sum(_near_products(value, factor) for value in (least, mean) for factor in (scale, gamma))
