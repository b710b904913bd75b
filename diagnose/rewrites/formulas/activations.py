"""Respells hard-swish, hard-sigmoid, clamps, leaky ReLU, SiLU, GELU and Mish in their fastest form."""

from functools import partial
from typing import Any

import numpy as np

from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.rewrites.channels.operators import ELEMENTWISE, Rule
from layerlag.diagnose.rewrites.editor import Editor, Site
from layerlag.diagnose.rewrites.formulas import curves
from layerlag.diagnose.rewrites.formulas.tracing import Formula, broadcasts_into, formulas, roots
from layerlag.diagnose.rewrites.structure import Structure

_RULES: dict[str, Rule] = {name: rule for name, rule in ELEMENTWISE.items() if name != "Dropout"} | {
    "Greater": lambda _step, inputs: 1.0 * (inputs[0] > inputs[1]),
    "GreaterOrEqual": lambda _step, inputs: 1.0 * (inputs[0] >= inputs[1]),
    "Less": lambda _step, inputs: 1.0 * (inputs[0] < inputs[1]),
    "LessOrEqual": lambda _step, inputs: 1.0 * (inputs[0] <= inputs[1]),
    "Where": lambda _step, inputs: np.where(*inputs),
}
# An engine has these as one loop already, and they would only be respelled as themselves.
_FAST = ("Abs", "Clip", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu")
_STRAIGHT = {"Add", "Div", "Mul", "Sub"}
# A few roundings of a constant to float32.
_TOLERANCE = 1e-6
_CLOSED_FROM = 64


def sites(model: Structure) -> list[Site]:
    return [
        Site(formula.steps, partial(_respell, formula=formula, curve=curve))
        for formula, curve in model.once(activations)
        if not _is_fastest(formula, curve)
    ]


def activations(model: Structure) -> list[tuple[Formula, curves.Curve]]:
    """In whatever spelling. No two share a step."""
    chosen, taken = [], set[Step]()
    for root in roots(model, _RULES):
        if taken.issuperset(model.readers(root)):
            continue
        operand = partial(_scalar, model, root)
        hopeful = {
            found.steps
            for found in formulas(model, root, curves.ENDS_AND_ZERO, _RULES, operand)
            if _bends(model, found) and curves.is_plausible(*found.result)
        }
        if not hopeful:
            continue
        reached = {step for steps in hopeful for step in steps}
        x = curves.probe(np.array([0, *(number for step in reached for number in _numbers(model, step))]))
        probed = (found for found in formulas(model, root, x, _RULES, operand) if found.steps in hopeful)
        matches = [(found, curve) for found in probed if (curve := _curve(x, found.result))]
        # The longest that needs no factor, or else the shortest, whose factor a neighbour can take.
        whole = [match for match in reversed(matches) if _is_one(match[1].factor)]
        for found, curve in whole + matches:
            if taken.isdisjoint(found.steps):
                taken.update(found.steps)
                chosen.append((found, curve))
    return chosen


def _scalar(model: Structure, root: str, _step: Step, name: str) -> np.ndarray | None:
    fits = set(model.shape(name)) <= {1} and broadcasts_into(model, name, root)
    return model.constant(name).astype(np.float64).reshape(1) if fits else None


def _numbers(model: Structure, step: Step) -> list[float]:
    return [*(model.constant(name).item() for name in step.constants), *(a.f for a in step.proto.attribute)]


def _bends(model: Structure, formula: Formula) -> bool:
    is_float = model.dtype(formula.steps[-1].writes[0]) == np.float32
    return is_float and any(step.op_type not in _STRAIGHT for step in formula.steps)


def _curve(x: np.ndarray, y: np.ndarray) -> curves.Curve | None:
    if not np.isfinite(y).all():
        return None
    with np.errstate(all="ignore"):
        for curve in curves.guesses(x, y):
            # Near zero, where a gate closes, the error is relative to what it would let through.
            let_through = np.minimum(np.abs(x), 1) * min(abs(curve.factor), np.abs(y).max())
            room = np.abs(y) + let_through * np.where(np.abs(x) < _CLOSED_FROM, 1, _TOLERANCE**2)
            if np.all(np.abs(curve.values - y) <= _TOLERANCE * room):
                return curve
    return None


def _is_one(factor: float) -> bool:
    return abs(factor - 1) < _TOLERANCE / 2


def _is_fastest(formula: Formula, curve: curves.Curve) -> bool:
    written: list[str] = []

    def note(op_type: str, *_inputs: Any, **_attributes: Any) -> str:
        written.append(op_type)
        return op_type

    curve.write(note, formula.root)
    return any(formula.is_spelled(*ops) for ops in (written, *zip(_FAST, strict=True)))


def _respell(editor: Editor, formula: Formula, curve: curves.Curve) -> None:
    write = editor.writer(last := formula.steps[-1])
    result = curve.write(write, formula.root)
    editor.become(last, result if _is_one(curve.factor) else write("Mul", result, curve.factor))
