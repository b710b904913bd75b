"""fuse-norms: rewrites a LayerNorm or RMSNorm made of several operators, so that onnxruntime fuses it.

    (x - mean(x)) / √(variance(x) + ε) · scale + shift,  or for RMSNorm the same without subtracting the mean

A formula is a set of steps (operators) that computes a function of one value, its root. It must be in float32
and normalise a last axis of fixed length. It is recognised by evaluating it on random rows of many scales.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.rewrites import safety
from layerlag.diagnose.rewrites.channelwise_operators import (
    ELEMENTWISE,
    Formula,
    Rule,
    broadcasts_into,
    formulas,
    roots,
)
from layerlag.diagnose.rewrites.editor import Editor, Site
from layerlag.diagnose.rewrites.structure import Structure

# These operators are smooth, so two formulas made of them that agree on random rows agree everywhere.
_ARITHMETIC = {
    name: ELEMENTWISE[name] for name in ("Add", "Div", "Mul", "Neg", "Pow", "Reciprocal", "Sqrt", "Sub")
}
_RMS_NORM = ("Pow", "ReduceMean", "Add", "Sqrt", "Div", "Mul")
_LAYER_NORM = ("ReduceMean", "Sub", *_RMS_NORM, "Add")
_FEWEST_STEPS = 5
# The magnitudes of the random rows that a formula is tried on. `_fit` needs the first to be 0 and the last 1.
_ROW_SCALES = np.array([[0, 1e-30, 1e-20, 1e-14, 1e-8, 1e-5, 1e-3, 0.1, 1e3, 1e12, 1]]).T


@dataclass(frozen=True)
class Norm:
    formula: Formula
    centred: bool  # true for a LayerNorm, false for an RMSNorm
    epsilon: float
    scale: np.ndarray
    shift: np.ndarray


def sites(model: Structure) -> list[Site]:
    return [
        Site(norm.formula.steps, partial(_replace, norm=norm))
        for norm in model.once(norms)
        if not _has_usual_form(norm) and not safety.needs_exact_rounding(model, norm.formula.output)
    ]


def norms(model: Structure) -> list[Norm]:
    """Every formula that computes a LayerNorm or an RMSNorm. No two share a step."""
    means = {step for step in model.steps("ReduceMean") if _is_over_last_axis(model, step)}
    rules: dict[str, Rule] = _ARITHMETIC | {
        "ReduceMean": lambda step, x: x[0].mean(-1, keepdims=True) if step in means else x[0] * np.nan
    }
    chosen, taken = [], set[Step]()
    for root in roots(model, rules) if means else ():
        near = {far for step in model.readers(root) for far in (step, *model.readers(step.writes[0]))}
        if near.isdisjoint(means - taken) or not (width := (model.fixed(root) or [0])[-1]) or width < 3:
            continue
        rows = np.random.default_rng(0).normal(0.5, 1, (len(_ROW_SCALES), width)) * _ROW_SCALES
        for formula in reversed([*formulas(model, root, rows, rules, partial(_vector, model, root))]):
            is_candidate = len(formula.steps) >= _FEWEST_STEPS and taken.isdisjoint(formula.steps)
            if is_candidate and (norm := _fit(model, rows, formula)):
                taken.update(formula.steps)
                chosen.append(norm)
    return chosen


def _is_over_last_axis(model: Structure, step: Step) -> bool:
    last = len(model.shape(step.proto.input[0])) - 1
    return model.axes(step, 1) == [last] and step.attribute("keepdims", 1)


def _vector(model: Structure, root: str, _step: Step, name: str) -> np.ndarray | None:
    fits = set(model.shape(name)[:-1]) <= {1} and broadcasts_into(model, name, root)
    return model.constant(name).astype(np.float64).ravel() if fits else None


def _fit(model: Structure, rows: np.ndarray, formula: Formula) -> Norm | None:
    """The norm that gives the formula's results on `rows`, if there is one."""
    y, added = formula.result, (step.constants for step in formula.steps if step.op_type == "Add")
    scalars = [model.constant(name) for names in added for name in names if set(model.shape(name)) <= {1}]
    # A norm adds two constants, epsilon and the shift. A formula that adds more is refused, as they would
    # be merged into one shift, and in float32 (y + a) + b can differ greatly from y + (a + b).
    shifts = sum(bool(step.constants) for step in formula.steps if step.op_type in ("Add", "Sub"))
    if y.shape != rows.shape or not np.all(np.abs(y) < np.finfo(np.float32).max) or shifts > 2:
        return None
    for epsilon in (scalar.item() for scalar in scalars if scalar > 0):
        for centred in (True, False):
            x = rows - centred * rows.mean(-1, keepdims=True)
            x /= np.sqrt(np.mean(x * x, -1, keepdims=True) + epsilon)
            scale = (y[-1] - y[0]) / x[-1]
            if np.allclose(x * scale + y[0], y, rtol=1e-9, atol=1e-10 * np.abs(y).max(axis=0)):
                return Norm(formula, centred, epsilon, scale.astype(np.float32), y[0].astype(np.float32))
    return None


def _has_usual_form(norm: Norm) -> bool:
    """Whether the norm is already made of the operators that onnxruntime recognises and fuses."""
    usual = _LAYER_NORM if norm.centred else _RMS_NORM
    return any(
        norm.formula.has_operators(*usual, *more) for more in ((), ("Sub",) if norm.centred else ("Add",))
    )


def _replace(editor: Editor, norm: Norm) -> None:
    x, last = norm.formula.root, norm.formula.steps[-1]
    write = partial(editor.add_before, last)
    if norm.centred and editor.model.opset >= 17:
        editor.replace(last, "LayerNormalization", x, norm.scale, norm.shift, epsilon=norm.epsilon)
        return
    if norm.centred:
        x = write("Sub", x, editor.add_before(last, "ReduceMean", x, [-1]))
    variance = editor.add_before(last, "ReduceMean", write("Pow", x, 2.0), [-1])
    y = write("Mul", write("Div", x, write("Sqrt", write("Add", variance, norm.epsilon))), norm.scale)
    editor.replace_with_value(last, write("Add", y, norm.shift) if norm.centred or norm.shift.any() else y)
