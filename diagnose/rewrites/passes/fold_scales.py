"""fold-scales: folds BatchNorm, and other constant scales and shifts, into a neighbouring linear layer.

A linear layer is a convolution or matrix product. A backward fold goes into the layer before the scale, and a
forward fold into the layer after it.

    backward:  (W·x + b)·s + t  =  (s·W)·x + (s·b + t)
    forward:   W·(x·s + t) + b  =  (W·s)·x + (W·t + b)

The new weights must neither overflow nor underflow, and the new bias must not round away an epsilon (a tiny
added constant). The shift stays as an Add if the layer is a MatMul. In a forward fold it also stays if the
layer is not a Gemm or an unpadded Conv, if the shift is large, or if it would round away a tiny bias.

Consecutive steps (operators) that only scale and shift, by one number or per channel, are first merged into a
chain: one `x * scale + shift`. A chain ends where merging would lose digits: after a large shift, and before
an epsilon. A step is left out if a change in its rounding could matter to a later Log, divisor or comparison.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.rewrites import safety
from layerlag.diagnose.rewrites.channelwise_operators import broadcasts_into
from layerlag.diagnose.rewrites.editor import Editor, Site
from layerlag.diagnose.rewrites.linear_layers import WEIGHT, is_padded
from layerlag.diagnose.rewrites.passes.fuse_activations import activations
from layerlag.diagnose.rewrites.passes.fuse_layer_norm import norms
from layerlag.diagnose.rewrites.structure import Structure

# A larger shift probably subtracts a large mean. Folded forward, it would apply only after the layer's sum,
# by when the mean has rounded the signal away.
_LARGEST_FORWARD_SHIFT = 32.0
# In a forward fold, a shift that stays becomes an Add of shift / scale. This is the largest such ratio.
_LARGEST_RATIO = 1e6
# Folding a larger scale or shift could make a weight overflow, even where the layer's output does not.
_LARGEST = 1e12


@dataclass(frozen=True)
class Affine:
    """Consecutive steps that compute `x * scale + shift`."""

    steps: tuple[Step, ...]
    scale: np.ndarray
    shift: np.ndarray
    axis: int | None  # the axis on which scale and shift vary, counted from the last; None for scalars

    def can_precede(self, other: "Affine") -> bool:
        if not self.is_along(other.axis) or np.abs(self.shift).max() > safety.LARGEST_SHIFT:
            return False
        return not safety.loses_shift(self.shift * other.scale, other.shift)

    def then(self, other: "Affine") -> "Affine":
        scale, shift = np.broadcast_arrays(self.scale * other.scale, self.shift * other.scale + other.shift)
        return Affine(self.steps + other.steps, scale, shift, self.axis or other.axis)

    def is_along(self, axis: int | None) -> bool:
        return None in (axis, self.axis) or axis == self.axis

    @property
    def source(self) -> str:
        return self.steps[0].activations[0]

    @property
    def result(self) -> str:
        return self.steps[-1].writes[0]

    @property
    def scales(self) -> bool:
        return not np.allclose(self.scale, 1, rtol=1e-7, atol=0)

    @property
    def normalises(self) -> bool:
        """Whether the chain is a BatchNorm or Scale layer, or has a scale and a shift for each channel."""
        by_name = any(step.op_type == "BatchNormalization" or step.node.op == "Scale" for step in self.steps)
        return by_name or bool(np.ptp(self.scale) and np.ptp(self.shift))


def sites(model: Structure) -> list[Site]:
    return [found for chain in model.once(chains) if (found := site(model, chain))]


def site(model: Structure, chain: Affine) -> Site | None:
    producer, consumer = model.plan.producers.get(chain.source), model.only_reader(chain.result)
    with np.errstate(all="ignore"):
        if producer and _can_absorb(model, producer, chain) and model.only_reader(chain.source):
            return _backward_site(model, producer, chain)
        if consumer and _can_absorb(model, consumer, chain):
            return _forward_site(model, consumer, chain)
    return None


def _can_absorb(model: Structure, step: Step, chain: Affine) -> bool:
    return step in model.linear_layers and chain.is_along(model.channel_axis(step))


def _is_more_than_an_add(chain: Affine) -> bool:
    """Whether folding saves work even if the shift stays."""
    return chain.scales or len(chain.steps) > 1


def _backward_site(model: Structure, producer: Step, chain: Affine) -> Site | None:
    if producer.op_type == "MatMul" and not _is_more_than_an_add(chain):
        return None
    old, groups, bias = model.filters(producer), model.linear_layers[producer].groups, model.bias(producer)
    if safety.leaves_range(model, producer.proto.input[0], old, _scale_filters(old, chain.scale), groups):
        return None
    if safety.loses_shift(bias * chain.scale, chain.shift):
        return None
    fold = partial(_fold_backward, producer=producer, chain=chain)
    return Site([producer, *chain.steps], fold, chain.steps)


def _forward_site(model: Structure, consumer: Step, chain: Affine) -> Site | None:
    old, groups = model.filters(consumer), model.linear_layers[consumer].groups
    if safety.needs_exact_rounding(model, consumer.writes[0]):
        return None
    if chain.shift.any() and safety.needs_exact_zeros(model, chain.result):
        return None
    if safety.leaves_range(model, chain.source, old, _scale_inputs(old, chain.scale, groups), groups):
        return None
    shift, scale = np.abs(chain.shift), np.abs(chain.scale)
    keeps_shift = bool(shift.any()) and not (
        consumer.op_type in ("Conv", "Gemm")
        and not is_padded(consumer)  # padding adds its zeros after the shift
        and np.all((shift <= _LARGEST_FORWARD_SHIFT) & (shift <= safety.LARGEST_SHIFT * scale))
        and not safety.loses_shift(_response(old, chain.shift, groups), model.bias(consumer))
    )
    if keeps_shift and not (_is_more_than_an_add(chain) and np.all(shift < _LARGEST_RATIO * scale)):
        return None
    fold = partial(_fold_forward, consumer=consumer, chain=chain, keeps_shift=keeps_shift)
    return Site([*chain.steps, consumer], fold, chain.steps)


def _scale_filters(filters: np.ndarray, factors: np.ndarray) -> np.ndarray:
    return np.multiply(filters, _column(factors, filters.ndim), out=np.empty_like(filters))


def _scale_inputs(filters: np.ndarray, factors: np.ndarray, groups: int) -> np.ndarray:
    grouped = filters.reshape(groups, -1, filters.shape[1], filters[0, 0].size)
    by_input = np.resize(factors.astype(filters.dtype), (groups, 1, filters.shape[1], 1))
    return (grouped * by_input).reshape(filters.shape)


def _response(filters: np.ndarray, shift: np.ndarray, groups: int) -> np.ndarray:
    """Each filter's output for an input that equals `shift` everywhere."""
    return _scale_inputs(filters, shift, groups).sum(tuple(range(1, filters.ndim)), float)


def _fold_backward(editor: Editor, producer: Step, chain: Affine) -> None:
    view = editor.model.linear_layers[producer].filters_first
    editor.transform(producer, WEIGHT, lambda weight: view(_scale_filters(view(weight), chain.scale)))
    if producer.op_type == "MatMul":
        _replace_by_shift(editor, chain, chain.shift)
    else:
        _replace_by_shift(editor, chain, np.zeros(1))
        editor.transform_bias(producer, lambda bias: bias * chain.scale + chain.shift)


def _fold_forward(editor: Editor, consumer: Step, chain: Affine, keeps_shift: bool) -> None:
    layer = editor.model.linear_layers[consumer]
    view, groups, load = layer.filters_first, layer.groups, editor.loader(consumer, WEIGHT)
    _replace_by_shift(editor, chain, chain.shift / chain.scale if keeps_shift else np.zeros(1))
    if chain.shift.any() and not keeps_shift:
        editor.transform_bias(consumer, lambda bias: bias + _response(view(load()), chain.shift, groups))
    editor.transform(consumer, WEIGHT, lambda weight: view(_scale_inputs(view(weight), chain.scale, groups)))


def _replace_by_shift(editor: Editor, chain: Affine, shift: np.ndarray) -> None:
    """Replace the chain by one Add, or by nothing if `shift` is zero."""
    for step in chain.steps:
        editor.bypass(step)
    if shift.any():
        shift = _column(shift, -chain.axis) if chain.axis and np.ptp(shift) else np.array(shift[0])
        editor.replace(chain.steps[0], "Add", chain.source, shift.astype(editor.model.dtype(chain.result)))


def _column(values: np.ndarray, rank: int) -> np.ndarray:
    return values.reshape(-1, *[1] * (rank - 1))


def chains(model: Structure) -> list[Affine]:
    """The chains whose scale and shift are safe from overflow and underflow.

    Steps within activation functions and LayerNorms are left out, since onnxruntime must find those intact.
    """
    formulas = [formula for formula, _ in model.once(activations)] + [n.formula for n in model.once(norms)]
    in_formulas = {step for formula in formulas for step in formula.steps}
    ending_in: dict[str, Affine] = {}
    with np.errstate(all="ignore"):
        for step in model.steps("Add", "BatchNormalization", "Div", "Mul", "Sub"):
            if step not in in_formulas and (affine := _affine(model, step)):
                earlier = ending_in.get(affine.source)
                if earlier and model.only_reader(affine.source) and earlier.can_precede(affine):
                    affine = ending_in.pop(affine.source).then(affine)
                ending_in[affine.result] = affine
    return [chain for chain in ending_in.values() if _is_in_range(model, chain)]


def _is_in_range(model: Structure, chain: Affine) -> bool:
    if not np.all(np.abs([chain.scale, chain.shift]) < _LARGEST):
        return False
    # The scale is checked as if it replaced a filter of ones. A scale of exactly 0 is not an underflow.
    scale = chain.scale[None]
    return not safety.leaves_range(model, chain.source, 1.0 * (scale != 0), scale)


def _affine(model: Structure, step: Step) -> Affine | None:
    # In float16 a product of weights rounds visibly, and may overflow.
    if len(step.activations) != 1 or len(step.writes) != 1 or model.dtype(step.writes[0]) not in ("f4", "f8"):
        return None
    if safety.needs_exact_rounding(model, step.writes[0]):
        return None
    return (_batchnorm if step.op_type == "BatchNormalization" else _arithmetic)(model, step)


def _batchnorm(model: Structure, step: Step) -> Affine | None:
    x, *terms = step.proto.input
    lengths = model.fixed(x) or ()
    if x in step.constants or len(lengths) < 2 or any(len(model.shape(name)) != 1 for name in terms):
        return None
    gamma, beta, mean, variance = (model.constant(name).astype(np.float64) for name in terms)
    scale = gamma / np.sqrt(variance + step.attribute("epsilon", 1e-5))
    return Affine((step,), scale, beta - mean * scale, 1 - len(lengths))


def _arithmetic(model: Structure, step: Step) -> Affine | None:
    if len(step.constants) != 1:
        return None
    (name,) = step.constants
    shape = model.shape(name)
    axes = [axis - len(shape) for axis, length in enumerate(shape) if length != 1]
    if len(axes) > 1 or 0 in shape or not broadcasts_into(model, name, step.activations[0]):
        return None
    value = model.constant(name).astype(np.float64).ravel()
    one, zero = np.ones_like(value), np.zeros_like(value)
    terms = {"Add": (one, value), "Mul": (value, zero), "Sub": (-one, value)}
    if step.proto.input[1] == name:
        terms |= {"Sub": (one, -value), "Div": (1 / value, zero)}
    return Affine((step,), *terms[step.op_type], axes[0] if axes else None) if step.op_type in terms else None
