"""Reorders: the engine leaves its blocked layout for a layer that lacks a blocked kernel, and comes back."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from layerlag.diagnose.advice.profiled import Profiled
from layerlag.diagnose.engines.onnxruntime.attribution import EngineNode
from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.rewrites.editor import Editor, Proposal, Site

# Shares of the model: a change to PReLU may pay off from the first, and the second is worth telling.
_NOTICEABLE, _COSTLY = 0.04, 0.15


def propose(model: Profiled) -> Iterator[Proposal]:
    reorders = _between_layers(model.profile.nodes)
    seconds = sum(node.seconds for node in reorders)
    if model.share(seconds) < _NOTICEABLE:
        return
    costliest = sorted(reorders, key=lambda node: -node.seconds)
    plain = Proposal(
        kind="layout",
        code="layout-conversion",
        observation=(
            f"The engine reorders activations {len(reorders):,} times between layers, to and from its "
            f"blocked layout ({model.cost(seconds)})."
        ),
        layers=list(dict.fromkeys(node.layer for node in costliest if node.layer)),
        change="turning the blocked layout off",
        fix="Set SessionOptions.graph_optimization_level to ORT_ENABLE_EXTENDED.",
        sites=[Site(model.plan.steps, _turn_blocking_off)],
        quiet=model.share(seconds) < _COSTLY,
    )
    if prelus := [step for step in model.plan.steps if _is_channelwise_prelu(model, step)]:
        yield replace(
            plain,
            change="writing PReLU with operators that have blocked kernels",
            fix="Write each PReLU as slope·x + (1 − slope)·Relu(x), with BatchNormalization for the scales.",
            sites=[Site([step], partial(_expand_prelu, step=step)) for step in prelus],
        )
    if not plain.quiet:
        yield plain


def _between_layers(nodes: Sequence[EngineNode]) -> list[EngineNode]:
    """Every model converts its inputs and outputs once, and no change to its layers avoids that."""
    entering = [index for index, node in enumerate(nodes) if node.op_type == "ReorderInput"]
    leaving = [index for index, node in enumerate(nodes) if node.op_type == "ReorderOutput"]
    if not entering or not leaving:
        return []
    return [nodes[index] for index in sorted(entering + leaving) if leaving[0] <= index <= entering[-1]]


def _turn_blocking_off(draft: Editor) -> None:
    draft.blocked_layout = False


def _is_channelwise_prelu(model: Profiled, step: Step) -> bool:
    if step.op_type != "PRelu" or not step.is_constant(1):
        return False
    shape, slope = model.shape(step.writes[0]), model.shape(step.proto.input[1])
    return len(shape) == 4 and slope in ((shape[1], 1, 1), (1, shape[1], 1, 1), (1,), ())


def _expand_prelu(draft: Editor, step: Step) -> None:
    x, channels = step.proto.input[0], draft.model.shape(step.writes[0])[1]
    slope = np.resize(draft.model.constant(step.proto.input[1]), channels)
    # With the default epsilon, this variance makes BatchNormalization a plain scale.
    zeros, variance = (draft.constant(np.full_like(slope, value)) for value in (0, 1 - 1e-5))

    def scaled(value: str, scale: np.ndarray) -> str:
        return draft.before(step, "BatchNormalization", value, draft.constant(scale), zeros, zeros, variance)

    draft.replace(step, "Add", scaled(x, slope), scaled(draft.before(step, "Relu", x), 1 - slope))
