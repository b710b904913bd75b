"""Two rewrites for float32 operators that onnxruntime runs one element or one row at a time.

expand-powers writes Pow and LRN with products and square roots. LRN needs a fixed number of channels.

    Pow:  x^1.75 = x · √x · √√x, and likewise for constant multiples of ¼ from -8 to 8, except 0, 2 and 3
    LRN:  x · (bias + alpha / size · Σ x²) ^ -beta, where the sum over channels adds shifted copies of x²

expand-softmax writes a Softmax over many rows of two classes as 1 / (1 + e^(other - own)). `own` is the
class's logit. This gives 0 where Softmax may give a subnormal, so the rewrite is skipped if a later step
is sensitive to rounding, as a Log or a comparison is, or if the model multiplies by huge constants.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.rewrites import safety
from layerlag.diagnose.rewrites.editor import Editor, Site
from layerlag.diagnose.rewrites.structure import Structure

# These exponents are not expanded. onnxruntime runs them fast, and needs them to recognise LayerNorm or GELU.
_FAST = (2, 3)
_LARGEST_EXPONENT = 8
_LOWEST_FLOAT = float(np.finfo(np.float32).min)
_FEWEST_ROWS = 256
_OTHER_LESS_OWN = np.array([[-1, 1], [1, -1]], np.float32)  # maps a row (a, b) to (b - a, a - b)


def power_sites(model: Structure) -> list[Site]:
    powers = [step for step in model.steps("Pow") if _exponent(model, step) not in (None, *_FAST)]
    norms = [step for step in model.steps("LRN") if _can_expand_lrn(model, step)]
    return [Site([step], partial(_lrn if step in norms else _pow, step=step)) for step in powers + norms]


def _exponent(model: Structure, step: Step) -> float | None:
    x, name = step.proto.input
    if name not in step.constants or model.dtype(x) != np.float32 or set(model.shape(name)) - {1}:
        return None
    exponent = float(model.constant(name).item())
    keeps_rank = len(model.shape(name)) <= len(model.fixed(x) or ())
    return exponent if keeps_rank and _is_in_quarters(exponent) else None


def _is_in_quarters(exponent: float) -> bool:
    return 0 < abs(exponent) <= _LARGEST_EXPONENT and exponent * 4 % 1 == 0


def _can_expand_lrn(model: Structure, step: Step) -> bool:
    lengths = model.fixed(x := step.proto.input[0]) or ()
    positive = step.attribute("bias", 1.0) > 0 and step.attribute("alpha", 1e-4) > 0
    return len(lengths) == 4 and bool(lengths[1]) and model.dtype(x) == np.float32 and positive


def _write_power(write: Callable[..., str], x: str, exponent: float) -> str:
    """Adds nodes that raise x to a multiple of ¼. No node overflows unless the result does."""
    if exponent <= -1:
        return _write_power(write, write("Reciprocal", x), -exponent)
    if exponent == 1:
        return x
    if exponent < 1:
        return _write_power(write, write("Sqrt", x), exponent * 2)
    if exponent % 2 == 0:
        return _write_power(write, write("Mul", x, x), exponent / 2)
    return write("Mul", x, _write_power(write, x, exponent - 1))


def _pow(editor: Editor, step: Step) -> None:
    write, x = partial(editor.add_before, step), step.proto.input[0]
    exponent = editor.model.constant(step.proto.input[1]).item()
    if exponent <= -1:
        x = write("Reciprocal", x)
    if exponent % 1:  # `pow` treats -inf as +inf, but Sqrt gives NaN. This Max changes only -inf, to +inf.
        x = write("Max", x, write("Sub", _LOWEST_FLOAT, x))
    power = _write_power(write, x, abs(exponent))
    # Sqrt keeps the sign of -0, and `pow` doesn't.
    editor.replace_with_value(step, write("Reciprocal", write("Abs", power)) if -1 < exponent < 0 else power)


def _lrn(editor: Editor, step: Step) -> None:
    x, size, beta = step.proto.input[0], step.attribute("size"), step.attribute("beta", 0.75)
    write, channels = partial(editor.add_before, step), editor.model.shape(x)[1]
    squares = write("Mul", write("Mul", x, x), step.attribute("alpha", 1e-4) / size)
    padded = write("Pad", squares, [0, (size - 1) // 2, 0, 0, 0, size // 2, 0, 0])
    total = write("Sum", *(write("Slice", padded, [start], [start + channels], [1]) for start in range(size)))
    base = write("Add", total, step.attribute("bias", 1.0))
    if _is_in_quarters(beta):
        editor.replace(step, "Mul", x, _write_power(write, base, -beta))
    else:
        editor.replace(step, "Mul", x, write("Exp", write("Mul", write("Log", base), -beta)))


def softmax_sites(model: Structure) -> list[Site]:
    steps = [step for step in model.steps("Softmax") if _has_two_classes(model, step)]
    safe = [step for step in steps if not safety.needs_exact_rounding(model, step.writes[0])]
    return [Site([step], partial(_softmax, step=step)) for step in safe if not safety.has_huge_gain(model)]


def _has_two_classes(model: Structure, step: Step) -> bool:
    x = step.proto.input[0]
    lengths, axis = model.fixed(x) or (), step.attribute("axis", -1 if model.opset >= 13 else 1)
    if lengths[-1:] != (2,) or axis % len(lengths) != len(lengths) - 1:
        return False
    return model.dtype(x) == np.float32 and math.prod(model.shape(x)[:-1]) >= _FEWEST_ROWS


def _softmax(editor: Editor, step: Step) -> None:
    """Uses Exp. Sigmoid would be shorter, but onnxruntime's Sigmoid rounds small probabilities to zero."""
    write = partial(editor.add_before, step)
    odds = write("Exp", write("MatMul", step.proto.input[0], _OTHER_LESS_OWN))
    editor.replace(step, "Reciprocal", write("Add", odds, 1.0))
