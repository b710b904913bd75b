"""Finds `Bounds` for operators with no formula, by running them at the extremes of their operands.

`Bounds` give the largest and smallest magnitude of a value on any input, and its errors: how far it can move
when each stored tensor's tiny weights are zeroed. The runs use the model's own dtypes, so an error that is
lost to rounding inside an operator disappears.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce

import ml_dtypes
import numpy as np
import onnx

from layerlag.diagnose.cleaning.error_bounds.bounds import (
    ZERO,
    Bounds,
    Origin,
    is_float,
    is_number,
    magnitudes,
)
from layerlag.diagnose.execution.steps import Executor, Value

Operands = Mapping[str, Bounds]
# If a function is zero on the whole range of its operand, it is tried on a range this many times larger.
_FAR = 256
# A recurrent layer is run on _SHORT and on _LONG time steps. An error that is over _MOST_GROWTH times larger
# in the long run is taken to be infinite.
_SHORT, _LONG, _MOST_GROWTH = 64, 512, 32


def pointwise(node: onnx.NodeProto, operands: Operands, name: str, executor: Executor) -> Bounds:
    """Bounds for an elementwise function of the operand `name`, from runs at its extremes of either sign."""
    x, feeds = operands[name], {key: operand.value for key, operand in operands.items()}

    def run(points: np.ndarray) -> np.ndarray:
        (result,) = executor.run(node, {**feeds, name: _narrow(points, x.value.dtype)}).outputs.values()
        return result.astype(np.float64)

    shape = np.broadcast_shapes(*(x.with_rank(a).shape for a in (x.high, x.low, *x.errors.values())))
    sizes = [np.broadcast_to(size, shape) for size in (x.high, x.low, x.least, x.high * _FAR)]
    grid = np.stack([sign * size for size in sizes for sign in (1, -1)])
    base = run(grid)
    near, far = np.abs(base[:6]), np.abs(base[6:])
    high = np.fmax.reduce(near)
    errors = {}
    for tensor, error in x.errors.items():
        step = _at_least_one_bit(error, x.value.dtype)
        # The last move stops at zero, which a test such as Equal(x, 0) tells from every other value.
        moved = (grid + step, grid - step, np.where(np.abs(grid) <= step, 0, grid))
        errors[tensor] = np.max([_distance(base, run(points))[:6].max(0) for points in moved], 0)
    # A function that gives the same results at 1e4 and at 1e8, with either sign, saturates as Tanh does.
    ends = run(np.array([[1e4, -1e4], [1e8, -1e8]]).reshape(2, 2, *[1] * len(shape)))
    return Bounds(
        None,
        np.where(high > 0, high, np.fmax.reduce(far)),
        np.where(x.low > 0, np.fmin.reduce(np.where(near[:4] > 0, near[:4], np.inf)), np.fmin.reduce(near)),
        errors,
        Origin.SWITCH
        if np.isfinite(ends).all() and np.allclose(ends[0], ends[1], rtol=0.01)
        else Origin.SIGNAL,
        may_be_zero=bool(((near == 0) & (high > 0) & (x.high > 0)).any()),
    )


def probe(node: onnx.NodeProto, operands: Operands, executor: Executor) -> list[Bounds]:
    """Bounds for any operator, from runs on random operands with and without their errors."""

    def run(feeds: Mapping[str, Value]) -> list[Value]:
        return list(executor.run(node, feeds).outputs.values())

    tensors = list(dict.fromkeys(tensor for operand in operands.values() for tensor in operand.errors))
    results: list[Bounds] = []
    for feeds in _extreme_inputs(operands):
        base = run(feeds)
        moves = _output_errors(run, operands, feeds, base, tensors)
        # On another input any element may be the largest, as in a Softmax, so all share one upper bound.
        latest = [
            Bounds(
                None,
                np.asarray(np.fmax.reduce(size, None, initial=0)),
                size,
                {tensor: moves[tensor][at] for tensor in moves},
            )
            for at, size in enumerate(map(magnitudes, base))
        ]
        results = list(map(_widest, results, latest)) if results else latest
    return results


def recurrent(node: onnx.NodeProto, operands: Operands, executor: Executor) -> list[Bounds]:
    """Bounds for an RNN, GRU or LSTM, from a short and a long sequence, to see whether an error grows."""
    proto = onnx.NodeProto()
    proto.CopyFrom(node)
    proto.input[4:5] = [""] * len(proto.input[4:5])  # sequence_lens doesn't fit the new sequences
    kept = {name: operands[name] for name in proto.input if name}
    for name in filter(None, proto.input[5:7]):
        kept[name] = replace(kept[name].across([1]), value=np.ascontiguousarray(kept[name].value[:, :1]))
    x = operands[proto.input[0]]

    def probe_steps(steps: int) -> list[Bounds]:
        sequence = replace(x.across([0, 1]), value=np.zeros((steps, 1, x.value.shape[2]), x.value.dtype))
        results = probe(proto, {**kept, proto.input[0]: sequence}, executor)
        # The output with four axes holds the state at every time step. Its lower bound is the median over
        # those steps, because a single value may be near zero by chance.
        return [
            r.map(lambda a: a.max(0) if a.ndim else a, lambda a: np.median(a, 0)) if r.low.ndim == 4 else r
            for r in results
        ]

    short = probe_steps(_SHORT)
    if not any(error.any() for result in short for error in result.errors.values()):
        return short
    return [
        replace(
            long,
            errors={
                tensor: error
                if error.max() <= _MOST_GROWTH * early.errors.get(tensor, ZERO).max()
                else error + np.inf
                for tensor, error in long.errors.items()
            },
        )
        for early, long in zip(short, probe_steps(_LONG), strict=True)
    ]


def _extreme_inputs(operands: Operands) -> Iterator[dict[str, Value]]:
    """Yields three random sets of operands: large and positive, large with mixed signs, and small."""
    random = np.random.default_rng(0)
    for large, mixed in ((True, False), (True, True), (False, True)):
        feeds = {name: x.value for name, x in operands.items()}
        for name, x in operands.items():
            if is_float(x.value) and not x.is_constant:
                fractions = random.random(x.value.shape, np.float32) - np.float32(0.5 * mixed)
                fractions = np.copysign(0.5, fractions) + (fractions if mixed else fractions / 2)
                if x.may_be_zero and not large:
                    fractions = np.maximum(fractions, 0)
                feeds[name] = _narrow(fractions * (x.high if large else x.low), x.value.dtype)
        yield feeds


def _output_errors(
    run: Callable[[Mapping[str, Value]], list[Value]],
    operands: Operands,
    feeds: Mapping[str, Value],
    base: Sequence[Value],
    tensors: Sequence[str],
) -> dict[str, list[np.ndarray]]:
    """How far each tensor's error moves each output.

    All the errors are tried together first, because usually they move nothing.
    """
    if not tensors:
        return {}
    moved = dict(feeds)
    for name, x in operands.items():
        if errors := [x.errors[tensor] for tensor in tensors if tensor in x.errors]:
            step = _at_least_one_bit(reduce(np.add, errors), x.value.dtype)
            # Move towards zero, as cleaning does to a weight. That may also flip an activation's sign.
            moved[name] = _narrow(feeds[name] - np.copysign(step, feeds[name]), x.value.dtype)
    distances = list(map(_distance, base, run(moved)))
    if len(tensors) == 1 or not any(distance.any() for distance in distances):
        return dict.fromkeys(tensors, distances)
    return {tensor: _output_errors(run, operands, feeds, base, [tensor])[tensor] for tensor in tensors}


def _widest(a: Bounds, b: Bounds) -> Bounds:
    if a.low.shape != b.low.shape:
        a, b = a.across(), b.across()
    errors = {tensor: np.maximum(error, b.errors[tensor]) for tensor, error in a.errors.items()}
    return Bounds(None, np.fmax(a.high, b.high), np.fmin(a.low, b.low), errors)


def _distance(a: Value, b: Value) -> np.ndarray:
    if not is_number(a) or a.shape != b.shape:
        return np.asarray(np.inf)
    if not is_float(a):
        return np.where(a == b, 0, np.inf)
    # Ignore operands outside the operator's domain, such as negative ones for Sqrt.
    distance = np.where((a == b) | np.isnan(a), 0, np.abs(a.astype(np.float64) - b))
    return np.where(np.isnan(distance), np.where(a == 0, 0, np.abs(a)), distance)


def _at_least_one_bit(error: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Makes each nonzero error at least the smallest subnormal, since any error can flip a last bit."""
    return np.where(error > 0, np.maximum(error, np.float64(ml_dtypes.finfo(dtype).smallest_subnormal)), 0)


def _narrow(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    limit = float(ml_dtypes.finfo(dtype).max)
    return np.array(np.clip(array, -limit, limit), dtype, order="C")
