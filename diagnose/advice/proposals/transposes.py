"""Pairs of transposes that undo each other, around layers that could work in either order of axes."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from layerlag.diagnose.advice.profiled import Profiled
from layerlag.diagnose.base.wording import named
from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.rewrites.channels.operators import ELEMENTWISE
from layerlag.diagnose.rewrites.editor import Editor, Proposal, Site

_LONGEST_STRETCH = 24
# The share of the model from which any transposes are named.
_COSTLY = 0.05


def propose(model: Profiled) -> Iterator[Proposal]:
    transposes = [step for step in model.plan.steps if step.op_type == "Transpose"]
    order = {step: index for index, step in enumerate(model.plan.steps)}
    sites: list[Site] = []
    paired: set[Step] = set()
    for opening in transposes:
        if opening not in paired and (stretch := _stretch(model, opening, order)):
            sites.append(Site(stretch, partial(_cancel, stretch=stretch)))
            paired.update(step for step in stretch if step.op_type == "Transpose")
    spent = [node for node in model.profile.nodes if node.op_type == "Transpose"]
    seconds = sum(node.seconds for node in spent)
    cost = f"Transposes take {model.cost(seconds)}" if spent else "The engine already drops them"
    if sites:
        layers = [step.layer for step in transposes if step in paired]
        yield Proposal(
            kind="layout",
            code="layout-conversion",
            observation=f"The transposes in {named(layers)} undo each other. {cost}.",
            layers=layers,
            change="removing the transposes",
            fix="Remove each pair, and run what is between on the original axes (a MatMul as a 1×1 Conv).",
            sites=sites,
        )
    elif detours := _between_convolutions(model, transposes):
        layers = [step.layer for step in detours]
        beside = model.cost(model.seconds_in(filter(None, map(model.projection_before, detours))))
        observation = (
            f"The transposes in {named(layers)} go there and back between convolutions. {cost}. "
            f"The layers before them take {beside}."
        )
        yield Proposal(kind="layout", code="layout-conversion", observation=observation, layers=layers)
    elif transposes and model.share(seconds) >= _COSTLY:
        layers = model.costliest_first(transposes)
        observation = f"The transposes in {named(layers)} take {model.cost(seconds)}."
        yield Proposal(kind="layout", code="layout-conversion", observation=observation, layers=layers)


def _between_convolutions(model: Profiled, transposes: Sequence[Step]) -> list[Step]:
    """Pairs that leave a convolution's order and return to it. Attention and channel shuffles don't."""
    paired: list[Step] = []
    for opening, closing in pairwise(transposes):
        source = model.projection_before(opening)
        if (
            source is not None
            and source.op_type == "Conv"
            and opening not in paired
            and closing.writes[0] in model.hidden_values
            and _permutation(model, closing) == list(np.argsort(_permutation(model, opening)))
            and len(model.shape(closing.writes[0])) == len(model.shape(source.writes[0]))
            and _leads_to(model, opening, closing)
        ):
            paired += [opening, closing]
    return paired


def _leads_to(model: Profiled, start: Step, end: Step) -> bool:
    edge = {start}
    for _ in range(_LONGEST_STRETCH):
        edge = {reader for step in edge for name in step.writes for reader in model.readers(name)}
        if end in edge:
            return True
    return False


def _stretch(model: Profiled, opening: Step, order: dict[Step, int]) -> list[Step]:
    """The steps from `opening` to the transposes that undo it. Empty where anything else sees its order."""
    permutation = _permutation(model, opening)
    stretch, turned, waiting = [opening], set(opening.writes), set(model.readers(opening.writes[0]))
    while waiting and len(stretch) < _LONGEST_STRETCH:
        waiting.remove(step := min(waiting, key=order.__getitem__))
        stretch.append(step)
        if step.op_type == "Transpose" and _permutation(model, step) == list(np.argsort(permutation)):
            continue
        if not turned.issuperset(step.activations) or not _works_unturned(model, step, permutation):
            return []
        turned.update(step.writes)
        waiting.update(model.readers(step.writes[0]))
    closed = len(stretch) > 1 and not waiting and turned.isdisjoint(model.plan.graph.outputs)
    return stretch if closed else []


def _works_unturned(model: Profiled, step: Step, permutation: Sequence[int]) -> bool:
    if len(step.writes) != 1 or len(model.shape(step.writes[0])) != len(permutation):
        return False
    if step.op_type == "MatMul":
        channels_last = len(permutation) > 2 and permutation[-1] == 1
        return channels_last and step in model.projections
    if step.op_type in ("LogSoftmax", "Softmax"):
        # Before opset 13 they flatten every axis from theirs on.
        opsets = model.plan.graph.opsets
        return opsets.get("", opsets.get("ai.onnx", 0)) >= 13
    return step.op_type in ELEMENTWISE


def _cancel(draft: Editor, stretch: Sequence[Step]) -> None:
    permutation = _permutation(draft.model, stretch[0])
    rank = len(permutation)

    def turn_back(value: np.ndarray) -> np.ndarray:
        return value.reshape((1,) * (rank - value.ndim) + value.shape).transpose(np.argsort(permutation))

    for step in stretch:
        if step.op_type == "Transpose":
            draft.bypass(step)
        elif step.op_type == "MatMul":
            draft.node(step).op_type = "Conv"
            draft.transform(step, 1, lambda weight: weight.T.reshape(*weight.shape[::-1], *[1] * (rank - 2)))
        elif step.op_type in ("LogSoftmax", "Softmax"):
            draft.set_attribute(step, "axis", permutation[step.attribute("axis", -1)])
        else:
            for index, name in enumerate(step.proto.input):
                if name in step.constants and draft.model.constant(name).size > 1:
                    draft.transform(step, index, turn_back)


def _permutation(model: Profiled, transpose: Step) -> list[int]:
    return list(transpose.attribute("perm") or reversed(range(len(model.shape(transpose.writes[0])))))
