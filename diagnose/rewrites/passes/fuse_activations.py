"""fuse-activations: replaces an activation function made of several operators by its fastest form.

    x · clip(x + 3, 0, 6) / 6  =  x · HardSigmoid(x),  and likewise for clamps, leaky ReLU, SiLU, GELU, Mish

A formula is a set of steps (operators) that computes a function of one value, its root. It is recognised by
evaluating it at test points. It must be in float32 with scalar constants, and match the activation over the
whole range of float32 and on NaN and infinity: `where(x > 0, x, 0)` removes a NaN, so it is not a Relu.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.rewrites import safety
from layerlag.diagnose.rewrites.channelwise_operators import (
    ELEMENTWISE,
    Formula,
    Rule,
    broadcasts_into,
    formulas,
    gelu_gate,
    mish_gate,
    roots,
)
from layerlag.diagnose.rewrites.editor import Editor, Site
from layerlag.diagnose.rewrites.structure import Structure

_RULES: dict[str, Rule] = {name: rule for name, rule in ELEMENTWISE.items() if name != "Dropout"} | {
    "Greater": lambda _step, inputs: 1.0 * (inputs[0] > inputs[1]),
    "GreaterOrEqual": lambda _step, inputs: 1.0 * (inputs[0] >= inputs[1]),
    "Less": lambda _step, inputs: 1.0 * (inputs[0] < inputs[1]),
    "LessOrEqual": lambda _step, inputs: 1.0 * (inputs[0] <= inputs[1]),
    "Where": lambda _step, inputs: np.where(*inputs),
}
# Each of these is already a single fast kernel.
_FAST = ("Abs", "Clip", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu")
_ARITHMETIC = {"Add", "Div", "Mul", "Sub"}
# The relative error of a few roundings of a constant to float32.
_TOLERANCE = 1e-6
_TAIL_FROM = 64  # from this |x| on, almost no absolute error is allowed in a match, only a relative one
# The replacement and the original are both run in onnxruntime on these inputs, and compared.
_EXTREMES = np.outer([1, -1], [np.nan, np.inf, np.finfo("f").max, 1e30, 1e15, 1e4, 1e-30, 0]).astype("f")
# Adds a node from an operator, its inputs and its attributes, and returns the node's output.
Write = Callable[..., str]

_MAX = float(np.finfo(np.float32).max)
_ENDS_AND_ZERO = np.array([-_MAX, 0, _MAX])
_GRID = np.concatenate([np.arange(1, 257) / 32, np.geomspace(1e-6, _MAX, 179)])
_TANH_FACTOR, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715
# Above this, Mish equals x in float32.
_MISH_LINEAR = 20.0


@dataclass(frozen=True)
class Activation:
    values: np.ndarray  # the activation's values at the test points
    write: Callable[[Write, str], str]  # adds the fastest form's nodes for an input, and returns the output
    factor: float = 1.0  # the original formula equals this times what `write` computes


def sites(model: Structure) -> list[Site]:
    found, keeps_extremes = [], dict[tuple, bool]()
    for formula, activation in model.once(activations):
        if _is_fastest(formula, activation) or safety.needs_exact_rounding(model, formula.output):
            continue
        site = Site(formula.steps, partial(_replace, formula=formula, activation=activation))
        if (signature := _signature(model, formula)) not in keeps_extremes:
            keeps_extremes[signature] = _keeps_extremes(model, site, formula.root)
        if keeps_extremes[signature]:
            found.append(site)
    return found


def _keeps_extremes(model: Structure, site: Site, root: str) -> bool:
    """Whether the edit keeps onnxruntime's results for NaN, infinities, and huge and tiny values.

    They may differ only where the original overflows, or gives NaN for an input that is not NaN.
    """
    editor = Editor(model)
    old = editor.evaluate(site.steps, {root: _EXTREMES}).reshape(_EXTREMES.shape)
    site.edit(editor)
    new = editor.evaluate(site.steps, {root: _EXTREMES})
    may_differ = np.where(np.isfinite(_EXTREMES), ~np.isfinite(old), np.isinf(_EXTREMES) & np.isnan(old))
    return bool(np.all(may_differ | np.isclose(new, old, rtol=10 * _TOLERANCE, atol=1e-29, equal_nan=True)))


def activations(model: Structure) -> list[tuple[Formula, Activation]]:
    """Every formula that computes a known activation, with that activation. No two share a step."""
    chosen, taken, known = [], set[Step](), dict[tuple, Activation | None]()
    for root in roots(model, _RULES):
        if taken.issuperset(model.readers(root)):
            continue
        traced = formulas(model, root, _ENDS_AND_ZERO, _RULES, partial(_scalar, model, root))
        plausible = [
            found for found in traced if _is_nonlinear(model, found) and _is_plausible(*found.result)
        ]
        # `plausible` is in graph order, so a formula comes before the longer ones that extend it. Prefer the
        # longest whose replacement needs no final multiplication by a constant. Otherwise take the shortest,
        # so that the fold-scales rewrite can fold the multiplications after it into a layer's weights.
        whole = [found for found in plausible if _is_one(_factor_for(found.result[-1]))]
        for found in whole[::-1] + plausible:
            if taken.isdisjoint(found.steps):
                if (signature := _signature(model, found)) not in known:
                    known[signature] = _match(model, found)
                if activation := known[signature]:
                    taken.update(found.steps)
                    chosen.append((found, activation))
    return chosen


def _scalar(model: Structure, root: str, _step: Step, name: str) -> np.ndarray | None:
    fits = set(model.shape(name)) <= {1} and broadcasts_into(model, name, root)
    return model.constant(name).astype(np.float64).reshape(1) if fits else None


def _signature(model: Structure, formula: Formula) -> tuple:
    """A key that is equal for identical formulas, since a network repeats one activation many times."""
    places = {formula.root: "x"} | {step.writes[0]: str(at) for at, step in enumerate(formula.steps)}
    return tuple(
        (
            step.op_type,
            *(model.constant(n).item() if n in step.constants else places.get(n) for n in step.proto.input),
            *(entry.SerializeToString() for entry in step.proto.attribute),
        )
        for step in formula.steps
    )


def _operands(model: Structure, formula: Formula, last: Step, x: np.ndarray) -> list[np.ndarray]:
    """The inputs of the formula's step `last`, when the root is `x`."""
    values = {formula.root: x}
    for step in formula.steps:
        values |= {name: np.full_like(x, model.constant(name).item()) for name in step.constants}
        operands = [values.get(name, x) for name in step.proto.input]
        if step is last:
            break
        values[step.writes[0]] = _RULES[step.op_type](step, operands)
    return operands


def _probe(model: Structure, formula: Formula) -> np.ndarray:
    """Sorted test points over the whole range of float32, including the formula's constants and kinks.

    A kink is a point where a step's first input crosses 0, another input, or an attribute such as a bound.
    """
    numbers = [model.constant(name).item() for step in formula.steps for name in step.constants]
    positive = np.concatenate([[0], _GRID, [abs(number) for number in numbers if abs(number) < _MAX]])
    x = np.unique(np.concatenate([-positive, positive]))
    for step in formula.steps:
        first, *others = _operands(model, formula, step, x)
        levels = [0, *others, *(entry.f for entry in step.proto.attribute)]
        x = np.unique(np.concatenate([x, *(_crossings(x, first - level) for level in levels)]))
    return np.union1d(x, (x[:-1] + x[1:]) / 2)


def _is_nonlinear(model: Structure, formula: Formula) -> bool:
    is_float = model.dtype(formula.output) == np.float32
    return is_float and any(step.op_type not in _ARITHMETIC for step in formula.steps)


def _match(model: Structure, formula: Formula) -> Activation | None:
    """The activation that equals the formula at every test point, if there is one."""
    with np.errstate(all="ignore"):
        x, last = _probe(model, formula), formula.steps[-1]
        y = _RULES[last.op_type](last, _operands(model, formula, last, x))
        for activation in _candidates(x, y) if np.isfinite(y).all() else ():
            # In x·gate(x), as in SiLU, the gate's rounding error is large relative to a result near 0. So
            # an absolute error is allowed too, but only while |x| < _TAIL_FROM.
            absolute = np.minimum(np.abs(x), 1) * min(abs(activation.factor), np.abs(y).max())
            allowed = np.abs(y) + absolute * np.where(np.abs(x) < _TAIL_FROM, 1, _TOLERANCE**2)
            if np.all(np.abs(activation.values - y) <= _TOLERANCE * allowed):
                return activation
    return None


def _is_one(factor: float) -> bool:
    return abs(factor - 1) < _TOLERANCE / 2


def _is_fastest(formula: Formula, activation: Activation) -> bool:
    written: list[str] = []

    def note(op_type: str, *_inputs: Any, **_attributes: Any) -> str:
        written.append(op_type)
        return op_type

    activation.write(note, formula.root)
    return any(formula.has_operators(*ops) for ops in (written, *zip(_FAST, strict=True)))


def _replace(editor: Editor, formula: Formula, activation: Activation) -> None:
    write = partial(editor.add_before, last := formula.steps[-1])
    result = activation.write(write, formula.root)
    editor.replace_with_value(
        last, result if _is_one(activation.factor) else write("Mul", result, activation.factor)
    )


def _crossings(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The points where y crosses zero, by linear interpolation."""
    at = np.flatnonzero((y[:-1] * y[1:] < 0) & np.isfinite(np.diff(y)))
    return x[at] + (x[at + 1] - x[at]) * y[at] / (y[at] - y[at + 1])


def _is_plausible(left: float, middle: float, right: float) -> bool:
    """Whether a formula's values at `_ENDS_AND_ZERO` could be those of a known activation."""
    return middle in (0, left, right) or (left == 0 and math.isclose(right, 1, rel_tol=1e-6))


def _factor_for(right: float) -> float:
    """A function's slope for large x, given its value `right` at the largest float32. 1 if it is bounded."""
    return right / _MAX if abs(right) > math.sqrt(_MAX) else 1.0


def _candidates(x: np.ndarray, y: np.ndarray) -> Iterator[Activation]:
    """Each kind of activation, with the parameters that it needs to pass through the points (x, y)."""
    low = -math.inf if y[0] == x[0] else float(y[0])
    high = math.inf if y[-1] == x[-1] else float(y[-1])
    if (low, high) != (-math.inf, math.inf):
        yield Activation(np.clip(x, low, high), partial(_clip, low=low, high=high))
    if (slope := float(y[0] / x[0])) != 1:
        yield Activation(np.where(x < 0, slope * x, x), lambda write, v: write("LeakyRelu", v, alpha=slope))
    if ramp := _ramp(x, y):
        yield ramp
    if not (factor := float(y[-1] / x[-1])) or abs(y[0]) > abs(factor):
        return
    gate, line = y / (factor * x), factor * x
    if ramp := _ramp(x, gate):
        yield Activation(line * ramp.values, partial(_gated, gate=ramp.write), factor)
    at_one = np.interp(1, x, gate)
    steepness = _snap(float(np.log(at_one / (1 - at_one))), 1.0)
    yield Activation(line / (1 + np.exp(-steepness * x)), partial(_swish, steepness=steepness), factor)
    yield Activation(line * gelu_gate(x, "none"), _gelu, factor)
    yield Activation(line * gelu_gate(x, "tanh"), _tanh_gelu, factor)
    yield Activation(line * mish_gate(x), _mish, factor)


def _ramp(x: np.ndarray, y: np.ndarray) -> Activation | None:
    """The HardSigmoid through the points, or None if they don't rise from 0."""
    rising = np.flatnonzero((y > 0.01) & (y < 0.99))
    if len(rising) < 2 or y[0] != 0:
        return None
    first, last = rising[0], rising[-1]
    slope = float((y[last] - y[first]) / (x[last] - x[first]))
    # onnxruntime fuses hard-swish into a convolution only if alpha and beta are exactly 1/6 and 0.5.
    alpha, beta = _snap(slope, 1 / 6), _snap(float(y[first] - slope * x[first]), 0.5)
    return Activation(
        np.clip(alpha * x + beta, 0, 1), lambda write, v: write("HardSigmoid", v, alpha=alpha, beta=beta)
    )


def _snap(value: float, usual: float) -> float:
    return usual if math.isclose(value, usual, rel_tol=5e-7) else value


def _clip(write: Write, x: str, low: float, high: float) -> str:
    return write("Relu", x) if (low, high) == (0, math.inf) else write("Clip", x, low, high)


def _gated(write: Write, x: str, gate: Callable[[Write, str], str]) -> str:
    return write("Mul", x, gate(write, x))


def _swish(write: Write, x: str, steepness: float) -> str:
    return write("Mul", x, write("Sigmoid", x if steepness == 1 else write("Mul", x, steepness)))


def _gelu(write: Write, x: str) -> str:
    gate = write("Add", write("Erf", write("Div", x, math.sqrt(2))), 1.0)
    return write("Mul", write("Mul", x, 0.5), gate)


def _tanh_gelu(write: Write, x: str) -> str:
    inner = write("Add", x, write("Mul", write("Pow", x, 3.0), _TANH_CUBIC))
    gate = write("Add", write("Tanh", write("Mul", inner, _TANH_FACTOR)), 1.0)
    return write("Mul", write("Mul", x, 0.5), gate)


def _mish(write: Write, x: str) -> str:
    """Softplus has no vector kernel, so this uses tanh(softplus(x)) = n / (n + 2), where n = eˣ(eˣ + 2)."""
    power = write("Exp", write("Clip", x, -math.inf, _MISH_LINEAR))
    n = write("Mul", power, write("Add", power, 2.0))
    return write("Mul", x, write("Div", n, write("Add", n, 2.0)))
