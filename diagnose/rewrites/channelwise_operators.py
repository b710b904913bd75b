"""Evaluates in NumPy the operators that treat each channel separately, and formulas made of them.

Pruning uses the operators to propagate constant channels. A formula is a subgraph of steps (operators) that
depends on one value alone, its root. By evaluating it on a probe (an array of test values), a rewrite can
recognise what it computes, however the exporter wrote it.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.rewrites.structure import Structure

# A rule evaluates a step on its inputs. In pruning, an input holds the value of each constant channel, and
# NaN for each channel that varies with the model's input.
Rule = Callable[[Step, Sequence[np.ndarray]], np.ndarray]
_MOST_STEPS = 16


@dataclass(frozen=True)
class Formula:
    """Steps that compute one value from `root`, and whose intermediate values nothing else reads."""

    root: str
    steps: tuple[Step, ...]
    result: np.ndarray  # the formula's value on the probe, in float64

    @property
    def output(self) -> str:
        return self.steps[-1].writes[0]

    def has_operators(self, *op_types: str) -> bool:
        return sorted(step.op_type for step in self.steps) == sorted(op_types)


def _unary(function: Callable[[np.ndarray], np.ndarray]) -> Rule:
    return lambda _step, inputs: function(inputs[0])


def _leaky(x: np.ndarray, slope: np.ndarray | float) -> np.ndarray:
    return np.where(x < 0, x * slope, x)


def _hard_sigmoid(step: Step, inputs: Sequence[np.ndarray]) -> np.ndarray:
    return np.clip(inputs[0] * step.attribute("alpha", 0.2) + step.attribute("beta", 0.5), 0, 1)


def _clip(step: Step, inputs: Sequence[np.ndarray]) -> np.ndarray:
    bounds = [step.attribute("min", -np.inf), step.attribute("max", np.inf)]
    for index in range(1, len(inputs)):
        if step.proto.input[index]:
            bounds[index - 1] = inputs[index]
    return np.clip(inputs[0], *bounds)


def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A product in which 0 times a varying channel (NaN) is 0."""
    return np.where((a == 0) | (b == 0), 0.0, a * b)


def _batchnorm(step: Step, inputs: Sequence[np.ndarray]) -> np.ndarray:
    x, gamma, beta, mean, variance = inputs
    return _product(x - mean, gamma) / np.sqrt(variance + step.attribute("epsilon", 1e-5)) + beta


def _pad(step: Step, inputs: Sequence[np.ndarray]) -> np.ndarray:
    filling = inputs[2] if any(step.proto.input[2:3]) else step.attribute("value", 0.0)
    fills = step.attribute("mode", "constant") == "constant"
    return np.where(fills & (inputs[0] != filling), np.nan, inputs[0])


def only_zeros(x: np.ndarray) -> np.ndarray:
    """The rule for zero padding: a channel of zeros stays zero, and any other one varies (NaN)."""
    return np.where(x == 0, 0.0, np.nan)


def gelu_gate(x: np.ndarray, approximate: str) -> np.ndarray:
    if approximate == "tanh":
        return (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return (1 + _erf(x / math.sqrt(2))) / 2


def mish_gate(x: np.ndarray) -> np.ndarray:
    return np.tanh(np.logaddexp(x, 0))


_erf = np.vectorize(math.erf, otypes=[float])
_identity = _unary(lambda x: x)

ELEMENTWISE: dict[str, Rule] = {
    "Abs": _unary(np.abs),
    "Add": lambda _step, inputs: inputs[0] + inputs[1],
    "Clip": _clip,
    "Div": lambda _step, inputs: inputs[0] / inputs[1],
    "Dropout": lambda _step, inputs: np.where(inputs[2], np.nan, inputs[0]) if inputs[2:] else inputs[0],
    "Elu": lambda step, x: np.where(x[0] < 0, step.attribute("alpha", 1.0) * np.expm1(x[0]), x[0]),
    "Erf": _unary(_erf),
    "Exp": _unary(np.exp),
    "Gelu": lambda step, x: x[0] * gelu_gate(x[0], step.attribute("approximate", "none")),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": _unary(lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
    "Identity": _identity,
    "LeakyRelu": lambda step, inputs: _leaky(inputs[0], step.attribute("alpha", 0.01)),
    "Log": _unary(np.log),
    "Max": lambda _step, inputs: reduce(np.maximum, inputs),
    "Min": lambda _step, inputs: reduce(np.minimum, inputs),
    "Mish": _unary(lambda x: x * mish_gate(x)),
    "Mul": lambda _step, inputs: _product(inputs[0], inputs[1]),
    "Neg": _unary(np.negative),
    "PRelu": lambda _step, inputs: _leaky(inputs[0], inputs[1]),
    "Pow": lambda _step, inputs: inputs[0] ** inputs[1],
    "Reciprocal": _unary(np.reciprocal),
    "Relu": _unary(lambda x: np.maximum(x, 0)),
    "Sigmoid": _unary(lambda x: 1 / (1 + np.exp(-x))),
    "Softplus": _unary(lambda x: np.logaddexp(x, 0)),
    "Sqrt": _unary(np.sqrt),
    "Sub": lambda _step, inputs: inputs[0] - inputs[1],
    "Sum": lambda _step, inputs: reduce(np.add, inputs),
    "Tanh": _unary(np.tanh),
}
# These work on each channel's height × width plane. Only BatchNormalization has per-channel constants.
PLANEWISE: dict[str, Rule] = {
    "AveragePool": lambda step, x: only_zeros(x[0]) if step.attribute("count_include_pad") else x[0],
    "BatchNormalization": _batchnorm,
    "GlobalAveragePool": _identity,
    "GlobalMaxPool": _identity,
    "MaxPool": _identity,
    "Pad": _pad,
    "ReduceMean": _identity,
    "Resize": _identity,
    "Upsample": _identity,
}


def is_planewise(model: Structure, step: Step, axis: int) -> bool:
    """Whether the step is in PLANEWISE, and would still work if channels were removed from its input.

    `axis` is the channel axis as a negative index. The result is false unless that is the second axis.
    """
    x, *others = step.proto.input
    rank = len(model.fixed(x) or ())
    if step.op_type not in PLANEWISE or rank + axis != 1 or step.activations != [x] or x in others:
        return False
    if step.op_type == "BatchNormalization":
        return all(len(model.shape(name)) == 1 for name in others)
    if step.op_type == "ReduceMean":
        return bool(step.attribute("keepdims", 1)) and 1 not in (model.axes(step, 1) or [1])
    if step.op_type == "Pad":
        pads = model.constant(others[0]) if others else step.attribute("pads")
        return not any(others[2:]) and not any(pads[1::rank])
    if step.op_type in ("Resize", "Upsample"):
        # Only scales are accepted, because sizes would fix the number of channels.
        name = "".join(others[: 1 + (model.opset >= 11)][-1:])
        scales = model.constant(name) if name else step.attribute("scales", ())
        crops = step.attribute("coordinate_transformation_mode", "").startswith("tf_")
        return len(scales) == rank and scales[1] == 1 and not (crops or step.attribute("axes"))
    return True


def roots(model: Structure, rules: Mapping[str, Rule]) -> list[str]:
    """The float32 activations that `rules`' operators read. In float16, a rewrite's rounding would show."""
    read = (name for step in model.steps(*rules) for name in step.activations)
    return [name for name in dict.fromkeys(read) if model.dtype(name) == np.float32]


def formulas(
    model: Structure,
    root: str,
    probe: np.ndarray,
    rules: Mapping[str, Rule],
    operand: Callable[[Step, str], np.ndarray | None],
) -> Iterator[Formula]:
    """The formulas of `root` with up to `_MOST_STEPS` steps, all in `rules`, ordered by their last steps.

    `probe` stands for the root. The callback `operand(step, name)` returns that constant reshaped to
    broadcast with `probe`, or None to reject the step.
    """
    values, producers = {root: probe}, {root: frozenset[Step]()}
    waiting = set(model.readers(root))
    while waiting:
        waiting.remove(step := min(waiting, key=model.order.__getitem__))
        if step.op_type not in rules or len(step.writes) != 1 or not values.keys() >= set(step.activations):
            continue
        steps = frozenset([step]).union(*(producers[name] for name in step.activations))
        inputs = [
            operand(step, name) if name in step.constants else values.get(name, probe)
            for name in step.proto.input
        ]
        if len(steps) > _MOST_STEPS or any(value is None for value in inputs):
            continue
        with np.errstate(all="ignore"):
            result = rules[step.op_type](step, inputs)  # type: ignore[arg-type]
        values[step.writes[0]], producers[step.writes[0]] = result, steps
        waiting.update(model.readers(step.writes[0]))
        if all(model.is_read_only_by(inner.writes[0], steps) for inner in steps - {step}):
            yield Formula(root, tuple(sorted(steps, key=model.order.__getitem__)), result)


def broadcasts_into(model: Structure, constant: str, value: str) -> bool:
    """Whether broadcasting the constant with `value` keeps the shape of `value`, for every input."""
    if not (shape := model.shape(constant)):
        return True
    lengths = model.fixed(value) or ()
    pairs = zip(reversed(shape), reversed(lengths), strict=False)
    return len(shape) <= len(lengths) and all(length in (1, fixed) for length, fixed in pairs)
