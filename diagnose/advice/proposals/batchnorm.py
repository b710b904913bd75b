"""BatchNorm and scales that the engine runs by themselves, and that a neighbour's weights could absorb."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from layerlag.diagnose.advice.profiled import Profiled
from layerlag.diagnose.advice.proposals.listed_weights import is_listed_norm
from layerlag.diagnose.base.wording import duration, named
from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.rewrites.editor import Editor, Proposal, Site
from layerlag.diagnose.rewrites.mixers import BIAS, WEIGHT, is_padded

# Dividing a shift by a smaller scale would round the signal away.
_LARGEST_SHIFT = 100.0
_LEAST_SHARE = 0.02


@dataclass(frozen=True)
class _Affine:
    """Consecutive steps that compute `x * scale + shift`, with one scale and shift a channel."""

    steps: tuple[Step, ...]
    scale: np.ndarray
    shift: np.ndarray

    def then(self, other: "_Affine") -> "_Affine":
        return _Affine(
            self.steps + other.steps, self.scale * other.scale, self.shift * other.scale + other.shift
        )

    @property
    def normalises(self) -> bool:
        """Whether it is a BatchNorm or Scale layer, or a frozen one: a scale and a shift for each channel."""
        by_name = any(step.op_type == "BatchNormalization" or step.node.op == "Scale" for step in self.steps)
        return by_name or bool(np.ptp(self.scale) and np.ptp(self.shift))


def propose(model: Profiled) -> Iterator[Proposal]:
    chains = [chain for chain in _chains(model) if model.seconds_in(chain.steps) > 0]
    sites = {chain.steps: site for chain in chains if (site := _folding(model, chain))}
    chains = [chain for chain in chains if chain.normalises or chain.steps in sites]
    chains.sort(key=lambda chain: -model.seconds_in(chain.steps))
    steps = [step for chain in chains for step in chain.steps]
    normalises = any(chain.normalises for chain in chains)
    if not normalises and model.share(model.seconds_in(steps)) < _LEAST_SHARE:
        return
    layers = list(dict.fromkeys(step.layer for step in steps))
    yield Proposal(
        kind="layout",
        code="unfused-batchnorm",
        observation=_describe(model, chains, layers) + ("" if sites else " Nothing can absorb them."),
        layers=layers,
        change="folding the scales into the neighbouring weights",
        fix="Fold each scale into the weights of the layer next to it, and each shift into its bias.",
        sites=list(sites.values()),
        # BatchNorm whose weights are inputs has a plainer cure, in listed_weights.
        quiet=not any(chain.normalises and not any(map(is_listed_norm, chain.steps)) for chain in chains),
    )


def _describe(model: Profiled, chains: Sequence[_Affine], layers: list[str]) -> str:
    what = "BatchNorm or Scale" if any(chain.normalises for chain in chains) else "scales"
    cost = model.cost(model.seconds_in(step for chain in chains for step in chain.steps))
    partners = [partner for chain in chains if (partner := model.projection_before(chain.steps[0]))]
    if partners:
        cost += f", beside {duration(model.seconds_in(partners))} for the {partners[0].op_type} before"
    return f"The engine leaves {what} unfused in {named(layers)}: {cost}."


def _chains(model: Profiled) -> list[_Affine]:
    ending_in: dict[str, _Affine] = {}
    for step in model.plan.steps:
        if affine := _affine(model, step):
            source = step.activations[0]
            if source in ending_in and model.only_reader(source):
                affine = ending_in.pop(source).then(affine)
            ending_in[step.writes[0]] = affine
    return [chain for chain in ending_in.values() if chain.normalises or np.any(chain.scale != 1)]


def _affine(model: Profiled, step: Step) -> _Affine | None:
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
    return _Affine((step,), scale, shift)


def _batchnorm_terms(model: Profiled, step: Step) -> tuple[np.ndarray, np.ndarray] | None:
    if step.op_type != "BatchNormalization" or step.is_constant(0):
        return None
    gamma, beta, mean, variance = (model.constant(name).astype(np.float64) for name in step.proto.input[1:])
    scale = gamma / np.sqrt(variance + step.attribute("epsilon", 1e-5))
    return scale, beta - mean * scale


def _arithmetic_terms(
    model: Profiled, step: Step, shape: Sequence[int]
) -> tuple[np.ndarray, np.ndarray] | None:
    if step.op_type not in ("Add", "Div", "Mul", "Sub") or len(step.constants) != 1:
        return None
    (name,) = step.constants
    aligned = (1,) * (len(shape) - len(model.shape(name))) + model.shape(name)
    if any(length != 1 for axis, length in enumerate(aligned) if axis != 1):
        return None
    value, one, zero = model.constant(name).astype(np.float64), np.ones(1), np.zeros(1)
    either_side = {"Add": (one, value), "Mul": (value, zero)}
    if step.is_constant(0):
        return {**either_side, "Sub": (-one, value)}.get(step.op_type)
    return {**either_side, "Sub": (one, -value), "Div": (1 / value, zero)}[step.op_type]


def _folding(model: Profiled, chain: _Affine) -> Site | None:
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


def _can_absorb(model: Profiled, step: Step) -> bool:
    return step in model.projections and step.op_type != "MatMul"


def _fold_backward(draft: Editor, maker: Step, chain: _Affine) -> None:
    view = draft.model.projections[maker].filters_first
    _ensure_bias(draft, maker)
    draft.transform(maker, WEIGHT, lambda weight: view(view(weight) * _column(chain.scale, weight.ndim)))
    draft.transform(maker, BIAS, lambda bias: bias * chain.scale + chain.shift)
    for step in chain.steps:
        draft.bypass(step)


def _fold_forward(draft: Editor, user: Step, chain: _Affine, keeps_shift: bool) -> None:
    """Padding adds zeros after the shift, so there the shift can't join the bias, and stays as one Add."""
    form = draft.model.projections[user]

    def times_inputs(weight: np.ndarray, factors: np.ndarray) -> np.ndarray:
        filters = form.filters_first(weight)
        grouped = filters.reshape(form.groups, -1, filters.shape[1], filters[0, 0].size)
        return (grouped * factors.astype(weight.dtype).reshape(form.groups, 1, -1, 1)).reshape(filters.shape)

    for step in chain.steps:
        draft.bypass(step)
    if keeps_shift:
        first, source = chain.steps[0], chain.steps[0].activations[0]
        shift = (chain.shift / chain.scale).astype(draft.model.dtype(source))
        shift = shift[:1] if np.all(shift == shift[0]) else _column(shift, len(draft.model.shape(source)) - 1)
        draft.replace(first, "Add", source, draft.constant(shift))
    else:
        _ensure_bias(draft, user)
        load = draft.loader(draft.node(user).input[WEIGHT])
        draft.transform(user, BIAS, lambda bias: bias + _filter_sums(times_inputs(load(), chain.shift)))
    draft.transform(user, WEIGHT, lambda weight: form.filters_first(times_inputs(weight, chain.scale)))


def _ensure_bias(draft: Editor, step: Step) -> None:
    inputs, model = draft.node(step).input, draft.model
    if len(inputs) <= BIAS or not inputs[BIAS]:
        output = step.writes[0]
        inputs[BIAS:] = [draft.constant(np.zeros(model.shape(output)[1], model.dtype(output)))]


def _filter_sums(weight: np.ndarray) -> np.ndarray:
    return weight.reshape(len(weight), -1).sum(axis=1, dtype=np.float64)


def _column(values: np.ndarray, rank: int) -> np.ndarray:
    return values.reshape(-1, *[1] * (rank - 1))
