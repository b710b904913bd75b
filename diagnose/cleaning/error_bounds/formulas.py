"""Formulas for the `Bounds` of arithmetic, and of operators that move, select or sum values along an axis.

The sample is the one input that the graph is run on. For inputs of its scale, `Bounds` give a value's largest
magnitude (`high`), its smallest typical magnitude (`low`), and how far it can move when each stored tensor's
tiny weights are zeroed (`errors`).
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np
import onnx

from layerlag.diagnose.cleaning.error_bounds.bounds import (
    ONE,
    ZERO,
    Bounds,
    Origin,
    either,
    exact,
    is_float,
    merge_errors,
)
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.execution.steps import Executor, NodeFailed, Value
from layerlag.diagnose.model import operators
from layerlag.diagnose.model.graph import attribute

Operands = Sequence[Bounds]
Contraction = Callable[[np.ndarray, np.ndarray], np.ndarray]
# In a sum of at least this many terms that may each be zero, some are assumed to be nonzero.
MANY_TERMS = 8
# `_squares` raises smaller ratios to this one, so that a product of two squares is still a normal float64.
_SMALLEST_RATIO = 1e-75

PICKS = operators.names("Compress Gather GatherElements GatherND Slice")
SUMS = operators.names("CumSum ReduceL1 ReduceL2 ReduceMean ReduceSum")
EXTREMES = operators.names("ReduceMax ReduceMin")
# These operators give larger magnitudes for larger inputs. So running one on the bounds of its inputs gives
# the bounds of its result.
MONOTONE = (
    PICKS
    | SUMS
    | EXTREMES
    | operators.names(
        "DepthToSpace Expand Flatten Pad Reshape ReverseSequence ScatterElements ScatterND SpaceToDepth Split"
        " Squeeze Tile Trilu Unsqueeze"
    )
)
_MOST_ELEMENTS = 1 << 21


def add(terms: Operands) -> Bounds:
    """Bounds for a sum. If some terms are never zero, only those count towards its lower bound."""
    nonzero = [term for term in terms if not term.may_be_zero and term.low.any()]
    return Bounds(
        None,
        reduce(np.hypot, (_float64(term.high) for term in terms)),
        reduce(np.hypot, (_float64(term.low) for term in nonzero or terms)),
        merge_errors({tensor: _float64(error) for tensor, error in term.errors.items()} for term in terms),
        may_be_zero=not nonzero,
    )


def multiply(a: Bounds, b: Bounds) -> Bounds:
    size = max(np.size(a.value), np.size(b.value))
    # One zero in a broadcast operand zeroes many products at once, so use `least`, which allows for zeros.
    lows = [x.least if np.size(x.value) < size else x.low for x in (a, b)]
    errors = merge_errors(
        {tensor: _times(error, other.high) for tensor, error in x.errors.items()}
        for x, other in ((a, b), (b, a))
    )
    return Bounds(
        a.value, _times(a.high, b.high), _times(*lows), errors, may_be_zero=a.may_be_zero or b.may_be_zero
    )


def divide(a: Bounds, b: Bounds) -> Bounds:
    least = _float64(b.least)
    errors = {
        tensor: np.where(error > 0, error / least / np.maximum(least - error, 0), 0)
        for tensor, error in b.errors.items()
    }
    quotient = multiply(a, Bounds(b.value, 1 / least, 1 / _float64(b.high), errors))
    if a.is_constant or b.is_constant:
        return quotient
    # A computed divisor is usually a norm of the dividend. So for `high`, assume that the divisor is at least
    # min(1, its smallest magnitude on the sample).
    usual = np.fmin(np.abs(b.value).min(), ONE)
    return replace(quotient, high=_times(a.high, 1 / np.maximum(least, usual)))


def prelu(x: Bounds, slope: Bounds) -> Bounds:
    gain = Bounds(slope.value, np.maximum(slope.high, ONE), ONE, slope.errors)
    return replace(multiply(x, gain), may_be_zero=True)


def where(condition: Bounds, a: Bounds, b: Bounds) -> Bounds:
    """An error in the condition means that it may flip, which replaces one choice by the other."""
    chosen, jump = either([a, b]), _float64(a.high) + b.high
    flips = {tensor: np.where(error > 0, jump, 0) for tensor, error in condition.errors.items()}
    return replace(chosen, errors=merge_errors([chosen.errors, flips]))


def batchnorm(node: onnx.NodeProto, operands: Operands) -> Bounds:
    x, *parameters = operands
    trailing = (1,) * (x.value.ndim - 1 - parameters[0].value.ndim)
    gamma, beta, mean, variance = (p.map(lambda a: a.reshape(a.shape + trailing)) for p in parameters)
    epsilon = attribute(node, "epsilon", 1e-5)
    high, low = (np.sqrt(_float64(size) + epsilon) for size in (variance.high, variance.least))
    deviation = Bounds(ONE, high, low, {tensor: error / low for tensor, error in variance.errors.items()})
    centred = replace(add([x, mean]), value=x.value)
    return add([multiply(divide(centred, deviation), gamma), beta])


def matmul(a: Bounds, b: Bounds) -> Bounds:
    depth = a.value.shape[-1]

    def contract(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        x, y = a.with_rank(x), b.with_rank(y)
        x = np.broadcast_to(x, (*x.shape[:-1], depth))
        return x @ np.broadcast_to(y, (*y.shape[:-2], depth, y.shape[-1]) if y.ndim > 1 else depth)

    return _product(a, b, contract, depth)


def gemm(node: onnx.NodeProto, operands: Operands) -> Bounds:
    def scale_by(x: Bounds, name: str) -> Bounds:
        return multiply(x, exact(np.array(attribute(node, name, 1.0))))

    a, b = (
        _transpose(x) if attribute(node, f"trans{n}") else x for x, n in zip(operands, "AB", strict=False)
    )
    return add([scale_by(matmul(a, b), "alpha"), *(scale_by(bias, "beta") for bias in operands[2:])])


def convolution(node: onnx.NodeProto, operands: Operands) -> Bounds:
    """Bounds for each output channel, taking each input channel at its extreme over the whole image."""
    x, w, *bias = operands
    groups, channels, trailing = attribute(node, "group", 1), x.value.shape[1], (1,) * (x.value.ndim - 2)
    taps = math.prod(w.value.shape[2:])

    def contract(image: np.ndarray, filters: np.ndarray) -> np.ndarray:
        inputs = np.broadcast_to(image.reshape(-1), channels).reshape(groups, -1, 1)
        matrix = w.broadcast(filters).reshape(groups, len(w.value) // groups, -1, taps).sum(-1)
        matrix = matrix if node.op_type == "Conv" else matrix.swapaxes(1, 2)
        return (matrix @ inputs).reshape(-1, *trailing)

    total = _product(x.across([0, *range(2, x.value.ndim)]), w, contract, channels // groups * taps)
    return add([total, *(b.map(lambda a: a.reshape(-1, *trailing)) for b in bias)])


def _transpose(x: Bounds) -> Bounds:
    return replace(x.map(lambda array: x.with_rank(array).T), value=x.value.T)


def _product(a: Bounds, b: Bounds, contract: Contraction, terms: int) -> Bounds:
    """Bounds for a sum of `terms` products, as the root of the sum of their squares.

    `contract` multiplies two arrays and sums the products, as the operator does.
    """

    def total(x: tuple[np.ndarray, float], y: tuple[np.ndarray, float]) -> np.ndarray:
        return np.asarray(np.sqrt(contract(x[0], y[0])) * x[1] * y[1])

    highs = _squares(a.high), _squares(b.high)
    errors = merge_errors(
        [
            {tensor: total(_squares(error), highs[1]) for tensor, error in a.errors.items()},
            {tensor: total(highs[0], _squares(error)) for tensor, error in b.errors.items()},
        ]
    )
    lows = (
        high if x.origin == Origin.CONSTANT else _squares(x.low)
        for x, high in zip((a, b), highs, strict=True)
    )
    may_be_zero = (a.may_be_zero or b.may_be_zero) and terms < MANY_TERMS
    return Bounds(ONE, total(*highs), ZERO if may_be_zero else total(*lows), errors)


def _squares(array: np.ndarray) -> tuple[np.ndarray, float]:
    """Returns (array / unit)² and the unit, which is chosen so that tiny float64 values don't underflow."""
    if array.dtype == np.float32:
        return np.square(array, dtype=np.float64), 1.0
    unit = float(array.max(initial=0)) or 1.0
    return np.square(np.where(array > 0, np.maximum(array / unit, _SMALLEST_RATIO), 0)), unit


def _times(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A product in which zero times infinity is zero."""
    return np.where((a == 0) | (b == 0), 0, _float64(a) * b)


def _float64(array: np.ndarray) -> np.ndarray:
    return np.asarray(array, np.float64)


def concatenate(node: onnx.NodeProto, parts: Sequence[Bounds]) -> Bounds:
    parts = [part for part in parts if part.value.size]
    axis = attribute(node, "axis", 1) % parts[0].value.ndim

    def join(arrays: Sequence[np.ndarray]) -> np.ndarray:
        ranked = [part.with_rank(array) for part, array in zip(parts, arrays, strict=True)]
        shape = np.max([array.shape for array in ranked], axis=0)
        shapes = [(*shape[:axis], part.value.shape[axis], *shape[axis + 1 :]) for part in parts]
        return np.concatenate(list(map(np.broadcast_to, ranked, shapes)), axis)

    tensors = dict.fromkeys(tensor for part in parts for tensor in part.errors)
    return Bounds(
        None,
        join([part.high for part in parts]),
        join([part.low for part in parts]),
        {tensor: join([part.errors.get(tensor, ZERO) for part in parts]) for tensor in tensors},
        may_be_zero=any(part.may_be_zero for part in parts),
    )


def transpose(node: onnx.NodeProto, x: Bounds) -> Bounds:
    return x.map(lambda array: x.with_rank(array).transpose(attribute(node, "perm")))


def monotone(
    node: onnx.NodeProto, operands: Mapping[str, Bounds], outputs: Sequence[Value], executor: Executor
) -> list[Bounds]:
    data = {name: operand for name, operand in operands.items() if is_float(operand.value)}
    indices = max((x.origin for name, x in operands.items() if name not in data), default=Origin.CONSTANT)
    x, op = operands[node.input[0]], node.op_type
    # Treat the indices as arbitrary if they depend on the input's values. For a constant table, do so also if
    # they depend on the input's size, since a longer input reads more of its rows.
    if op in PICKS and indices > (Origin.CONSTANT if x.origin == Origin.CONSTANT else Origin.SHAPE):
        return [_any_row(node, operands, outputs[0])]
    size = max(value.size for value in (x.value, *outputs))
    if (indices <= Origin.SHAPE or op in ("Expand", "Reshape", "Tile")) and size <= _MOST_ELEMENTS:
        try:
            results = _run_on_bounds(node, operands, data, outputs, executor)
            if op in PICKS and indices == Origin.SHAPE:  # another input size picks other elements
                rows = _any_row(node, operands, outputs[0])
                return [replace(results[0], high=rows.high, errors=rows.errors)]
            return results
        except (CannotRun, NodeFailed):  # onnxruntime can't run this operator in float64
            pass
    terms = x.value.size if op in SUMS - {"ReduceMean"} else 1
    anywhere = either([operand.across() for operand in data.values()])
    return [anywhere.map(lambda array: np.asarray(array * np.float64(terms)), lambda low: low)] * len(outputs)


def _run_on_bounds(
    node: onnx.NodeProto,
    operands: Mapping[str, Bounds],
    data: Mapping[str, Bounds],
    outputs: Sequence[Value],
    executor: Executor,
) -> list[Bounds]:
    """Runs the operator itself on the upper bounds, the lower bounds and each error."""

    def run(arrays: Sequence[np.ndarray], extreme: str = "ReduceMax") -> list[np.ndarray]:
        proto = onnx.NodeProto()
        proto.CopyFrom(node)
        proto.op_type = extreme if node.op_type in EXTREMES else node.op_type
        feeds = {name: operand.value for name, operand in operands.items()}
        for (name, operand), array in zip(data.items(), arrays, strict=True):
            feeds[name] = np.array(operand.broadcast(array), np.float64, order="C")
        return list(executor.run(proto, feeds).outputs.values())

    parts, x = data.values(), operands[node.input[0]]
    tensors = dict.fromkeys(tensor for part in parts for tensor in part.errors)
    errors = {tensor: run([part.errors.get(tensor, ZERO) for part in parts]) for tensor in tensors}
    copies = node.op_type in ("Expand", "Tile")  # if an element is zero, so are all its copies
    highs = run([part.high for part in parts])
    lows = run([part.least if copies else part.low for part in parts], "ReduceMin")
    sums_many = node.op_type in SUMS and x.value.size >= MANY_TERMS * outputs[0].size
    may_be_zero = any(part.may_be_zero for part in parts) and not sums_many
    return [
        Bounds(None, high, low, {tensor: errors[tensor][at] for tensor in errors}, may_be_zero=may_be_zero)
        for at, (high, low) in enumerate(zip(highs, lows, strict=True))
    ]


def _any_row(node: onnx.NodeProto, operands: Mapping[str, Bounds], output: np.ndarray) -> Bounds:
    """Bounds for a lookup whose indices may select any row.

    The zeros of a constant table, such as a padding row, are left out of the lower bound.
    """
    table, op = operands[node.input[0]], node.op_type
    axes: Sequence[int] = range(table.value.ndim)
    if op in ("Gather", "GatherElements") or (op == "Compress" and attribute(node, "axis") is not None):
        axes = [attribute(node, "axis", 0)]
    elif op == "GatherND":
        axes = range(attribute(node, "batch_dims", 0) + operands[node.input[1]].value.shape[-1])
    elif op == "Slice" and len(node.input) > 3 and node.input[3]:
        axes = operands[node.input[3]].value.tolist()
    if table.origin == Origin.CONSTANT and not table.low.all():
        table = replace(table, low=np.where(table.low > 0, table.low, math.inf), may_be_zero=True)
    rows = table.across(axes)
    if op in ("Gather", "GatherND", "Compress"):
        # In the output, the axes of the indices replace the axes that they index.
        first, last = min(axes) % table.value.ndim, max(axes) % table.value.ndim + 1
        new = (1,) * (output.ndim - table.value.ndim + last - first)
        rows = rows.map(lambda array: array.reshape(array.shape[:first] + new + array.shape[last:]))
    return replace(rows, origin=Origin.SIGNAL)
