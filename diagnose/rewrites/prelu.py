"""Writes PReLU as slope·x + (1 − slope)·Relu(x), in operators that have kernels for a blocked layout."""

from functools import partial

import numpy as np

from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.rewrites.editor import Editor, Site
from layerlag.diagnose.rewrites.structure import Structure


def sites(model: Structure) -> list[Site]:
    prelus = [step for step in model.plan.steps if _is_channelwise(model, step)]
    return [Site([step], partial(_expand, step=step)) for step in prelus]


def _is_channelwise(model: Structure, step: Step) -> bool:
    if step.op_type != "PRelu" or not step.is_constant(1):
        return False
    shape, slope = model.shape(step.writes[0]), model.shape(step.proto.input[1])
    return len(shape) == 4 and slope in ((shape[1], 1, 1), (1, shape[1], 1, 1), (1,), ())


def _expand(editor: Editor, step: Step) -> None:
    x, channels = step.proto.input[0], editor.model.shape(step.writes[0])[1]
    slope = np.resize(editor.model.constant(step.proto.input[1]), channels)
    # With the default epsilon, this variance makes BatchNormalization a plain scale.
    zeros, variance = np.zeros_like(slope), np.full_like(slope, 1 - 1e-5)

    def scaled(value: str, scale: np.ndarray) -> str:
        return editor.before(step, "BatchNormalization", value, scale, zeros, zeros, variance)

    editor.replace(step, "Add", scaled(x, slope), scaled(editor.before(step, "Relu", x), 1 - slope))
