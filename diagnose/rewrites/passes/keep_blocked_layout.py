"""Three rewrites that keep float32 feature maps in onnxruntime's blocked (NCHWc) layout.

That layout stores the channels in blocks of one SIMD vector. onnxruntime converts a feature map out of it and
back for every operator that has no blocked kernel.

- keep-blocked: a per-channel scale and shift ahead of a convolution becomes a BatchNormalization, and a mean
  over the height and width becomes a GlobalAveragePool, if neither length can be 0.
- spread-gates: a squeeze-and-excite gate of shape (N, C, 1, 1) is resized to its feature map, whose size must
  be fixed. Mul has a blocked kernel only for inputs of equal shape.
- expand-prelu: a PReLU is written with Relu and per-channel factors.

    always valid:  Relu(x) - slope · Relu(-x)
    short forms:   slope · x + (1 - slope) · Relu(x),  with one of the two factors applied first

Each per-channel factor is a BatchNormalization. A short form is faster, because its first factor folds into a
preceding convolution. But it rounds differently, and may turn an infinity into NaN, so it is used only where
no later operator is sensitive to that. With one slope for all channels, the PReLU becomes a LeakyRelu.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.rewrites import safety
from layerlag.diagnose.rewrites.channelwise_operators import (
    ELEMENTWISE,
    Formula,
    broadcasts_into,
    formulas,
    roots,
)
from layerlag.diagnose.rewrites.editor import Editor, Site
from layerlag.diagnose.rewrites.passes.fold_scales import Affine, chains
from layerlag.diagnose.rewrites.structure import Structure

# A function of x that is made of these operators is linear on each side of zero, unless it adds a constant or
# multiplies two non-constant values. So its results at -1 and 1 show whether it is a PReLU.
_PRELU_RULES = {
    name: ELEMENTWISE[name] for name in ("Abs", "Add", "Max", "Min", "Mul", "Neg", "PRelu", "Relu", "Sub")
}
_KINKED = {"Abs", "Max", "Min", "PRelu", "Relu"}
# The largest |slope| that is rewritten. Above it, a short form's two terms nearly cancel and lose digits.
_STEEPEST = 16.0
_SMALLEST_DIVISOR = 1e-3


def sites(model: Structure) -> list[Site]:
    scales = [chain for chain in model.once(chains) if _should_be_batchnorm(model, chain)]
    means = [step for step in model.steps("ReduceMean") if _is_global_pool(model, step)]
    return [
        *(Site(chain.steps, partial(_as_batchnorm, chain=chain)) for chain in scales),
        *(Site([step], partial(_as_pool, step=step)) for step in means),
    ]


def _channels(model: Structure, value: str) -> int | None:
    """The fixed number of channels of a 4-D float32 value, or None for any other value."""
    lengths = model.fixed(value) or ()
    return lengths[1] if len(lengths) == 4 and model.dtype(value) == np.float32 else None


def _should_be_batchnorm(model: Structure, chain: Affine) -> bool:
    is_done = [step.op_type for step in chain.steps] == ["BatchNormalization"]
    if is_done or not _channels(model, chain.source) or not chain.is_along(-3):
        return False
    return chain.result in model.convolved_values


def _is_global_pool(model: Structure, step: Step) -> bool:
    x = step.proto.input[0]
    is_over_plane = bool(_channels(model, x)) and sorted(model.axes(step, 1) or ()) == [2, 3]
    return is_over_plane and safety.has_nonempty_planes(model, x)


def _as_batchnorm(editor: Editor, chain: Affine) -> None:
    last, scale = chain.steps[-1], np.resize(chain.scale, editor.model.shape(chain.source)[1])
    editor.replace_with_value(last, editor.add_batchnorm(last, chain.source, scale, chain.shift))


def _as_pool(editor: Editor, step: Step) -> None:
    pooled = editor.add_before(step, "GlobalAveragePool", step.proto.input[0])
    if not step.attribute("keepdims", 1):
        pooled = editor.add_before(step, "Squeeze", pooled, [2, 3])
    editor.replace_with_value(step, pooled)


def gate_sites(model: Structure) -> list[Site]:
    products = [step for step in model.steps("Mul") if len(step.activations) == 2 and model.opset >= 11]
    gates = ((step, index) for step in products for index in (0, 1) if _is_gate(model, step, index))
    return [Site([step], partial(_enlarge_gate, step=step, index=index)) for step, index in gates]


def _is_gate(model: Structure, step: Step, index: int) -> bool:
    gate, planes = ((model.fixed(step.proto.input[at]) or ())[1:] for at in (index, 1 - index))
    if len(planes) != 3 or not all(planes) or gate != (planes[0], 1, 1) or gate == planes:
        return False
    return step.writes[0] in model.convolved_values and model.dtype(step.writes[0]) == np.float32


def _enlarge_gate(editor: Editor, step: Step, index: int) -> None:
    scales = np.array([1, 1, *editor.model.shape(step.writes[0])[2:]], np.float32)
    no_region = np.zeros(0, np.float32)
    # The blocked Resize kernel supports only these modes.
    modes = {"coordinate_transformation_mode": "asymmetric", "mode": "nearest", "nearest_mode": "floor"}
    enlarged = editor.add_before(step, "Resize", step.proto.input[index], no_region, scales, **modes)
    editor.set_input(step, index, enlarged)


def prelu_sites(model: Structure) -> list[Site]:
    return [Site(found.steps, partial(_expand_prelu, formula=found)) for found in _prelus(model)]


def _prelus(model: Structure) -> Iterator[Formula]:
    """The PReLUs to rewrite. Each is one operator, or several, as Keras and others export it."""
    taken: set[Step] = set()
    for root in roots(model, _PRELU_RULES):
        lengths = model.fixed(root) or ()
        if len(lengths) < 2 or not lengths[1]:
            continue
        sides = np.repeat([[-1.0], [1.0]], lengths[1], axis=1)
        for found in reversed(
            [*formulas(model, root, sides, _PRELU_RULES, partial(_by_channel, model, root))]
        ):
            if taken.isdisjoint(found.steps) and _is_prelu(found.steps, *found.result):
                taken.update(found.steps)
                yield found


def _by_channel(model: Structure, root: str, step: Step, name: str) -> np.ndarray | None:
    """The constant `name`, if a PReLU may contain it: a per-channel factor, or zeros. Otherwise None."""
    if not broadcasts_into(model, name, root) or name in step.overridable:
        return None
    shape, value = model.shape(name), model.constant(name).astype(np.float64).ravel()
    aligned = (1,) * (len(model.shape(root)) - len(shape)) + shape
    is_factor = step.op_type == "Mul" or (step.op_type == "PRelu" and step.proto.input[1] == name)
    return value if value.size == aligned[1] and (is_factor or not value.any()) else None


def _is_prelu(steps: Sequence[Step], below: np.ndarray, above: np.ndarray) -> bool:
    """Whether steps whose outputs are `below` at -1 and `above` at 1 compute a PReLU to rewrite."""
    ops = {step.op_type for step in steps}
    is_quadratic = any(step.op_type in ("Mul", "PRelu") and not step.constants for step in steps)
    if is_quadratic or ops.isdisjoint(_KINKED):
        return False
    # Without a PRelu operator, the slopes must differ between channels. That leaves out a plain Relu.
    leaks = "PRelu" in ops or bool(np.ptp(below))
    return leaks and bool(np.all(above == 1) and np.all(np.abs(below) <= _STEEPEST))


def _expand_prelu(editor: Editor, formula: Formula) -> None:
    model, x, last, slope = editor.model, formula.root, formula.steps[-1], -formula.result[0]
    scaled, write = partial(editor.add_batchnorm, last), partial(editor.add_before, last)
    # With a slope outside (0, 1), the short forms compute infinity - infinity, or 0 × infinity.
    keeps_infinity = slope.min() > 0 and slope.max() < 1
    may_be_short = not safety.needs_exact_rounding(model, last.writes[0]) and (
        keeps_infinity or not safety.may_saturate(model, last.writes[0])
    )
    if not np.ptp(slope):
        result = write("LeakyRelu", x, alpha=float(slope[0]))
    elif may_be_short and slope.max() < 1 - _SMALLEST_DIVISOR:
        x = scaled(x, 1 - slope)
        result = write("Add", scaled(x, slope / (1 - slope)), write("Relu", x))
    elif may_be_short and slope.min() > _SMALLEST_DIVISOR:
        x = scaled(x, slope)
        result = write("Add", scaled(write("Relu", x), (1 - slope) / slope), x)
    else:
        negative_part = write("Relu", scaled(x, -np.ones_like(slope)))
        result = write("Add", scaled(negative_part, -slope), write("Relu", x))
    editor.replace_with_value(last, result)
