"""Conditions that keep a rewrite correct on unusual inputs: exact zeros, extreme scales, NaN and infinity.

Most rewrites are identities over the real numbers, and change only the rounding. These functions find the
places where that is not harmless. They look at the graph's steps (operators) and weights, never at an input's
values. A shift is an added constant, and a gain is a constant factor. An epsilon is a tiny shift that keeps a
value away from 0. A singularity is an input at which an operator jumps or is undefined, such as 0 for Log.
"""

import math
from collections.abc import Set

import numpy as np

from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.model import operators
from layerlag.diagnose.rewrites.channelwise_operators import ELEMENTWISE
from layerlag.diagnose.rewrites.linear_layers import WEIGHT
from layerlag.diagnose.rewrites.structure import Structure

# Adding a larger constant rounds away too many digits of an ordinary value.
LARGEST_SHIFT = 256.0
# A shift below this fraction of another shift is an epsilon, which their float32 sum would lose.
_EPSILON_RATIO = 1e-3
# If the largest weight on an input channel is below this, smaller ones that matter may have underflowed.
_UNDERFLOW = 1e-30
# Gains up to _ORDINARY_GAIN are normal in a trained model. If the product of all the larger ones exceeds
# _MOST_GAIN, the model has a huge gain.
_ORDINARY_GAIN, _MOST_GAIN = 1e3, 1e7

_NAN_TESTS = operators.COMPARISONS | {"IsInf", "IsNaN"}
# These operators have a pole, a jump or the end of their domain at some input.
_SINGULAR = _NAN_TESTS | operators.names(
    "Acos Acosh Asin Atanh Ceil Floor Log Mod NonZero Reciprocal ReduceLogSum Round Sign Sqrt ThresholdedRelu"
)
# These give practically the same nonzero result for 0 and for any tiny value.
HIDES_ZERO = operators.names("Exp LogSoftmax Sigmoid Softmax Softplus")
_NORMALIZES = operators.names("GroupNormalization InstanceNormalization LayerNormalization")
# These never compute a finite number from an infinity.
_KEEPS_INFINITY = (operators.MOVES | operators.PRODUCTS) - {"Cast", "CastLike"} | operators.names(
    "Abs Add AveragePool BatchNormalization GlobalAveragePool LeakyRelu Mul Neg PRelu ReduceMean Sub Sum"
)


def singular_inputs(model: Structure, step: Step) -> list[str]:
    """The step's inputs in which a rounding error can make the result jump, or become NaN or infinite."""
    if step.op_type == "Div":
        return step.proto.input[1:]
    if step.op_type == "Pow" and step.proto.input[1] in step.constants:
        exponent = model.constant(step.proto.input[1])
        return [] if np.all((exponent >= 0) & (exponent % 1 == 0)) else step.activations
    is_truncation = step.op_type in ("Cast", "CastLike") and model.dtype(step.writes[0]).kind in "biu"
    is_opaque = step.node.has_subgraph or step.proto.domain not in ("", "ai.onnx", "com.microsoft")
    return step.activations if step.op_type in {*_SINGULAR, "Pow"} or is_truncation or is_opaque else []


def needs_exact_rounding(model: Structure, value: str) -> bool:
    """Whether a rounding change in the value could matter at a later Log, divisor, comparison or the like."""
    return value in model.once(_before_singularities)


def needs_exact_zeros(model: Structure, value: str) -> bool:
    """Whether the value, if all zeros, could reach a singularity or a normalisation still as zeros."""
    return value in model.once(_zeros_before_singularities)


def is_tested_for_nan(model: Structure, value: str) -> bool:
    """Whether the value reaches a comparison, IsNaN or IsInf before any layer that sums over channels.

    The model may use such a test to replace a NaN.
    """
    return value in model.once(_before_nan_tests)


def is_max_pooled(model: Structure, value: str) -> bool:
    """Whether the value reaches a max pool or ReduceMax before any layer that sums over channels.

    onnxruntime's max pools skip a NaN, but not an infinity.
    """
    return value in model.once(_before_max_pools)


def may_saturate(model: Structure, value: str) -> bool:
    """Whether a later step, such as Relu or Clip, could turn an infinity in the value into a number."""
    return value in model.once(_before_saturation)


def loses_shift(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether `x + (first + second)` may be far from `(x + first) + second`, as in `1 - p + 1e-8`."""
    large, small = np.abs(first).max(), np.abs(second).max()
    return bool(small and (large > LARGEST_SHIFT or small < _EPSILON_RATIO * large))


def leaves_range(model: Structure, source: str, old: np.ndarray, new: np.ndarray, groups: int = 1) -> bool:
    """Whether the weights `new`, which replace `old` in multiplying `source`, overflow or underflow.

    Both have the shape (filters, inputs, *kernel). Underflow counts only if `source` may be huge.
    """
    if not np.isfinite(new).all():
        return True
    if not may_be_huge(model, source):
        return False
    before, after = (
        np.abs(weight).reshape(groups, len(weight) // groups, weight.shape[1], -1).max(axis=(1, 3))
        for weight in (old, new)
    )
    return bool(np.any((after < _UNDERFLOW) & (after < before)))


def may_be_huge(model: Structure, value: str) -> bool:
    """Whether some channels of the value may be so large that even a tiny weight on them matters."""
    return has_huge_gain(model) or value in model.once(_unbounded_values)


def has_huge_gain(model: Structure) -> bool:
    """Whether the model multiplies by constants so large that they could make a tiny value matter."""
    return model.once(_excess_gain) > _MOST_GAIN


def has_nonempty_planes(model: Structure, value: str) -> bool:
    """Whether it is known that no axis after the second has length 0, on any input that the model accepts.

    onnxruntime's convolutions, pools and edge padding refuse such a length. Most operators accept it.
    """
    lengths = model.lengths.of.get(value)
    return lengths is not None and all(n > 0 or n in model.once(_positive_lengths) for n in lengths[2:])


def _before_singularities(model: Structure) -> set[str]:
    return model.upstream_of(
        lambda step: singular_inputs(model, step), until=lambda step: _hides_rounding(model, step)
    )


def _zeros_before_singularities(model: Structure) -> set[str]:
    normalizes = {*_NORMALIZES, "LpNormalization"}
    return model.upstream_of(
        lambda step: step.activations if step.op_type in normalizes else singular_inputs(model, step),
        until=lambda step: _replaces_zero(model, step),
    )


def _replaces_zero(model: Structure, step: Step) -> bool:
    """Whether the step turns an input of zeros into ordinary numbers. Adding an epsilon doesn't count."""
    if step in model.linear_layers:
        return bool(np.abs(model.bias(step)).max(initial=0) > _EPSILON_RATIO)
    shifts = {"Add": step.proto.input, "Sub": step.proto.input, "BatchNormalization": step.proto.input[2:4]}
    constants = [model.constant(name) for name in shifts.get(step.op_type, ()) if name in step.constants]
    return step.op_type in HIDES_ZERO or any(np.abs(x).max(initial=0) > _EPSILON_RATIO for x in constants)


def _before_nan_tests(model: Structure) -> set[str]:
    return _read_by(model, _NAN_TESTS)


def _before_max_pools(model: Structure) -> set[str]:
    return _read_by(model, {"GlobalMaxPool", "MaxPool", "ReduceMax"})


def _read_by(model: Structure, op_types: Set[str]) -> set[str]:
    """The values that reach one of these operators without passing a layer that sums over channels.

    Such a layer's output is NaN if any input channel is, so it hides which of the channels were NaN.
    """
    return model.upstream_of(
        lambda step: step.activations if step.op_type in op_types else [],
        until=lambda step: _sums_channels(model, step),
    )


def _before_saturation(model: Structure) -> set[str]:
    return model.upstream_of(lambda step: [] if step.op_type in _KEEPS_INFINITY else step.activations)


def _sums_channels(model: Structure, step: Step) -> bool:
    return step in model.linear_layers and model.shape(step.proto.input[WEIGHT])[1] > 1


def _hides_rounding(model: Structure, step: Step) -> bool:
    """Whether rounding the step's input differently makes its output no likelier to hit a singularity."""
    if step in model.linear_layers:  # with weights of both signs, the output's sign was never guaranteed
        filters = model.filters(step)
        rest = tuple(range(1, filters.ndim))
        return bool(np.all((filters.min(rest) < 0) == (filters.max(rest) > 0)))
    if step.op_type in ("ReduceMean", "ReduceSum"):  # a sum of squares can't round to below 0
        square = model.producer(step.proto.input[0], "Mul", "Pow")
        if not square or len(square.activations) != 1:
            return False
        if square.op_type == "Mul":
            return not square.constants
        exponent = square.proto.input[1]
        return exponent in square.constants and bool(np.all(model.constant(exponent) % 2 == 0))
    return step.op_type in {*HIDES_ZERO, *_NORMALIZES, "ReduceL2"}


def _unbounded_values(model: Structure) -> set[str]:
    """The values that may have any magnitude, such as the model's inputs and the results of Exp or Div.

    What is computed from them counts too, until a step sums over the channels, normalises or saturates.
    """
    values = {name for name in model.values if name not in model.plan.producers}
    for step in model.plan.steps:
        inherits = any(name in values and model.dtype(name).kind == "f" for name in step.activations)
        rescales = _sums_channels(model, step) or step.op_type in {*_NORMALIZES, "Sigmoid", "Softmax", "Tanh"}
        is_unbounded = step.op_type == "Exp" or (
            step.op_type in ("Cast", "Div", "Pow", "Reciprocal")
            and not set(singular_inputs(model, step)) <= step.constants
        )
        if is_unbounded or (inherits and not rescales):
            values.update(step.writes)
    return values


def _excess_gain(model: Structure) -> float:
    """The product of the steps' largest constant factors, counting only those above _ORDINARY_GAIN."""
    with np.errstate(all="ignore"):
        gains = [
            float(np.max(np.abs(factors), initial=0))
            for step in model.plan.steps
            for factors in _constant_factors(model, step)
        ]
    return math.prod(gain for gain in gains if not gain <= _ORDINARY_GAIN)


def _constant_factors(model: Structure, step: Step) -> list[np.ndarray]:
    inputs = step.proto.input
    if step.op_type == "BatchNormalization" and step.constants >= {inputs[1], inputs[4]}:
        gamma, variance = model.constant(inputs[1]), model.constant(inputs[4])
        return [gamma / np.sqrt(variance + step.attribute("epsilon", 1e-5))]
    if step.op_type == "Div" and inputs[1] in step.constants:
        return [1 / model.constant(inputs[1])]
    if step.op_type in operators.PRODUCTS | {"Einsum", "Mul", "PRelu"}:
        stored = [model.constant(name) for name in inputs[:2] if name in step.constants]
        return [*stored, np.array(step.attribute("alpha", 1))]
    return [np.array(step.attribute("alpha", 1))] if step.op_type == "LeakyRelu" else []


def _positive_lengths(model: Structure) -> set[int]:
    """The axis lengths that are at least 1 in any successful run. A negative id names a varying length."""
    positive, lengths = set[int](), model.lengths.of
    for step in model.steps("AveragePool", "Conv", "ConvTranspose", "MaxPool"):
        positive.update(lengths.get(step.writes[0], ())[2:])
        if step.op_type == "Conv":
            kernel = model.fixed(step.proto.input[WEIGHT]) or ()
            padding = np.reshape(step.attribute("pads") or [0, 0] * len(kernel[2:]), (2, -1)).sum(axis=0)
            axes = zip(lengths.get(step.proto.input[0], ())[2:], kernel[2:], padding, strict=False)
            positive.update(length for length, taps, padded in axes if taps and padded < taps)
    # The output lengths of these steps may get new ids, but they are positive if the inputs' lengths are.
    for step in model.steps("Concat", "Resize", *ELEMENTWISE):
        inputs = [lengths.get(name) for name in step.activations]
        if step.op_type == "Resize":
            scales = [model.constant(name) for name in step.proto.input[1:3][-1:] if name in step.constants]
            inputs = inputs if scales and scales[0].size and scales[0].min() >= 1 else [None]
        for axis, length in enumerate(reversed(lengths.get(step.writes[0], ())), 1):
            aligned = (0 if shape is None else shape[-axis] if axis <= len(shape) else 1 for shape in inputs)
            if all(each > 0 or each in positive for each in aligned):
                positive.add(length)
    return positive - {0}
