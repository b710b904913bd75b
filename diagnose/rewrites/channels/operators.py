"""Operators that treat each channel by itself, and what they make of a channel that is constant."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from layerlag.diagnose.execution.steps import Step

# A vector holds each channel's one value, or NaN for a channel that varies.
Rule = Callable[[Step, Sequence[np.ndarray]], np.ndarray]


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
    return np.where((a == 0) | (b == 0), 0.0, a * b)


def _batchnorm(step: Step, inputs: Sequence[np.ndarray]) -> np.ndarray:
    x, gamma, beta, mean, variance = inputs
    return _product(x - mean, gamma) / np.sqrt(variance + step.attribute("epsilon", 1e-5)) + beta


def only_zeros(x: np.ndarray) -> np.ndarray:
    """What is still constant after an operator that keeps only zero as it is."""
    return np.where(x == 0, 0.0, np.nan)


_same = _unary(lambda x: x)

# These work along any axis, and broadcast their operands.
ELEMENTWISE: dict[str, Rule] = {
    "Abs": _unary(np.abs),
    "Add": lambda _step, inputs: inputs[0] + inputs[1],
    "Clip": _clip,
    "Div": lambda _step, inputs: inputs[0] / inputs[1],
    "Dropout": _same,
    "Elu": lambda step, x: np.where(x[0] < 0, step.attribute("alpha", 1.0) * np.expm1(x[0]), x[0]),
    "Erf": _unary(np.vectorize(math.erf)),
    "Gelu": _unary(only_zeros),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": _unary(lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
    "Identity": _same,
    "LeakyRelu": lambda step, inputs: _leaky(inputs[0], step.attribute("alpha", 0.01)),
    "Max": lambda _step, inputs: np.max(inputs, axis=0),
    "Min": lambda _step, inputs: np.min(inputs, axis=0),
    "Mul": lambda _step, inputs: _product(inputs[0], inputs[1]),
    "Neg": _unary(np.negative),
    "PRelu": lambda _step, inputs: _leaky(inputs[0], inputs[1]),
    "Relu": _unary(lambda x: np.maximum(x, 0)),
    "Sigmoid": _unary(lambda x: 1 / (1 + np.exp(-x))),
    "Softplus": _unary(lambda x: np.logaddexp(x, 0)),
    "Sub": lambda _step, inputs: inputs[0] - inputs[1],
    "Sum": lambda _step, inputs: np.sum(inputs, axis=0),
    "Tanh": _unary(np.tanh),
}
# These take channels on axis 1, and their other inputs are vectors with one value a channel.
PLANEWISE: dict[str, Rule] = {
    "AveragePool": lambda step, x: only_zeros(x[0]) if step.attribute("count_include_pad") else x[0],
    "BatchNormalization": _batchnorm,
    "GlobalAveragePool": _same,
    "GlobalMaxPool": _same,
    "MaxPool": _same,
}
