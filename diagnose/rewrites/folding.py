"""Folds BatchNorm, and scales and shifts by channel, into the weights of the layer before or after."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.rewrites.editor import Editor, Site
from layerlag.diagnose.rewrites.mixers import BIAS, WEIGHT, is_padded
from layerlag.diagnose.rewrites.structure import Structure

# Dividing a shift by a smaller scale would round the signal away.
_LARGEST_SHIFT = 100.0
_Terms = tuple[np.ndarray, np.ndarray]  # a scale and a shift


@dataclass(frozen=True)
class Affine:
    """Consecutive steps that compute `x * scale + shift`, with one scale and shift a channel."""

    steps: tuple[Step, ...]
    scale: np.ndarray
    shift: np.ndarray

    def then(self, other: "Affine") -> "Affine":
        scale, shift = self.scale * other.scale, self.shift * other.scale + other.shift
        return Affine(self.steps + other.steps, scale, shift)

    @property
    def normalises(self) -> bool:
        """Whether it is a BatchNorm or Scale layer, or a frozen one: a scale and a shift for each channel."""
        by_name = any(step.op_type == "BatchNormalization" or step.node.op == "Scale" for step in self.steps)
        return by_name or bool(np.ptp(self.scale) and np.ptp(self.shift))


def sites(model: Structure) -> list[Site]:
    return [found for chain in chains(model) if (found := site(model, chain))]


def chains(model: Structure) -> list[Affine]:
    ending_in: dict[str, Affine] = {}
    for step in model.plan.steps:
        if affine := _affine(model, step):
            source = step.activations[0]
            if source in ending_in and model.only_reader(source):
                affine = ending_in.pop(source).then(affine)
            ending_in[step.writes[0]] = affine
    return [chain for chain in ending_in.values() if chain.normalises or np.any(chain.scale != 1)]


def _affine(model: Structure, step: Step) -> Affine | None:
    if len(step.activations) != 1 or len(step.writes) != 1:
        return None
    shape = model.shape(step.activations[0])
    if len(shape) < 2 or shape != model.shape(step.writes[0]) or model.dtype(step.writes[0]).kind != "f":
        return None
    with np.errstate(all="ignore"):
        terms = _batchnorm_terms(model, step) or _arithmetic_terms(model, step, shape)
    if terms is None or not all(np.isfinite(term).all() and np.size(term) in (1, shape[1]) for term in terms):
        return None
    scale, shift = (np.broadcast_to(np.ravel(term), shape[1]) for term in terms)
    return Affine((step,), scale, shift)


def _batchnorm_terms(model: Structure, step: Step) -> _Terms | None:
    if step.op_type != "BatchNormalization" or step.proto.input[0] in step.constants:
        return None
    gamma, beta, mean, variance = (model.constant(name).astype(np.float64) for name in step.proto.input[1:])
    scale = gamma / np.sqrt(variance + step.attribute("epsilon", 1e-5))
    return scale, beta - mean * scale


def _arithmetic_terms(model: Structure, step: Step, shape: Sequence[int]) -> _Terms | None:
    if step.op_type not in ("Add", "Div", "Mul", "Sub") or len(step.constants) != 1:
        return None
    (name,) = step.constants
    aligned = (1,) * (len(shape) - len(model.shape(name))) + model.shape(name)
    if any(length != 1 for axis, length in enumerate(aligned) if axis != 1):
        return None
    value, one, zero = model.constant(name).astype(np.float64), np.ones(1), np.zeros(1)
    either_side = {"Add": (one, value), "Mul": (value, zero)}
    if step.proto.input[0] == name:
        return {**either_side, "Sub": (-one, value)}.get(step.op_type)
    return {**either_side, "Sub": (one, -value), "Div": (1 / value, zero)}[step.op_type]


def site(model: Structure, chain: Affine) -> Site | None:
    source = chain.steps[0].activations[0]
    maker, user = model.plan.producers.get(source), model.only_reader(chain.steps[-1].writes[0])
    if maker and _can_absorb(model, maker) and model.only_reader(source):
        return Site([maker, *chain.steps], partial(_fold_backward, maker=maker, chain=chain), chain.steps)
    if not user or not _can_absorb(model, user):
        return None
    keeps_shift = bool(chain.shift.any()) and (is_padded(user) or user.op_type == "ConvTranspose")
    if keeps_shift and not np.all(np.abs(chain.shift) < _LARGEST_SHIFT * np.abs(chain.scale)):
        return None
    fold = partial(_fold_forward, user=user, chain=chain, keeps_shift=keeps_shift)
    return Site([*chain.steps, user], fold, chain.steps)


def _can_absorb(model: Structure, step: Step) -> bool:
    return step in model.mixers and step.op_type != "MatMul"


def _fold_backward(editor: Editor, maker: Step, chain: Affine) -> None:
    view = editor.model.mixers[maker].filters_first
    editor.ensure_bias(maker)
    scale = view(_column(chain.scale, len(editor.model.shape(maker.proto.input[WEIGHT]))))
    editor.transform(maker, WEIGHT, lambda weight: np.multiply(weight, scale, out=np.empty_like(weight)))
    editor.transform(maker, BIAS, lambda bias: bias * chain.scale + chain.shift)
    for step in chain.steps:
        editor.bypass(step)


def _fold_forward(editor: Editor, user: Step, chain: Affine, keeps_shift: bool) -> None:
    """Padding adds zeros after the shift, so there the shift can't join the bias, and stays as one Add."""
    form = editor.model.mixers[user]

    def times_inputs(weight: np.ndarray, factors: np.ndarray) -> np.ndarray:
        filters = form.filters_first(weight)
        grouped = filters.reshape(form.groups, -1, filters.shape[1], filters[0, 0].size)
        return (grouped * factors.astype(weight.dtype).reshape(form.groups, 1, -1, 1)).reshape(filters.shape)

    for step in chain.steps:
        editor.bypass(step)
    if keeps_shift:
        first, source = chain.steps[0], chain.steps[0].activations[0]
        shift = (chain.shift / chain.scale).astype(editor.model.dtype(source))
        shift = (
            shift[:1] if np.all(shift == shift[0]) else _column(shift, len(editor.model.shape(source)) - 1)
        )
        editor.replace(first, "Add", source, shift)
    else:
        editor.ensure_bias(user)
        load = editor.loader(user, WEIGHT)
        axes = tuple(range(1, len(editor.model.shape(user.proto.input[WEIGHT]))))
        editor.transform(user, BIAS, lambda bias: bias + times_inputs(load(), chain.shift).sum(axes, float))
    editor.transform(user, WEIGHT, lambda weight: form.filters_first(times_inputs(weight, chain.scale)))


def _column(values: np.ndarray, rank: int) -> np.ndarray:
    return values.reshape(-1, *[1] * (rank - 1))
