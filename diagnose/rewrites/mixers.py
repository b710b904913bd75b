"""Layers that mix channels through a stored weight, seen alike: convolutions, Gemm and MatMul."""

from dataclasses import dataclass

import numpy as np

from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.model.values import Shape

WEIGHT, BIAS = 1, 2


@dataclass(frozen=True)
class Mixer:
    filter_axis: int  # of the weight
    channel_axis: int  # of the activations
    groups: int = 1

    def filters_first(self, weight: np.ndarray) -> np.ndarray:
        """A view as (filters, inputs, *kernel). Applying it again gives the stored order back."""
        return weight.swapaxes(0, 1) if self.filter_axis else weight

    def is_depthwise(self, weight: Shape) -> bool:
        return self.groups > 1 and weight[:2] == (self.groups, 1)


def mixer(step: Step, weight: Shape) -> Mixer | None:
    """None for any other step. `weight` is the shape of the step's second input."""
    data, *operands = step.proto.input
    if step.activations != [data] or data in operands or len(weight) < 2 or 0 in weight:
        return None
    groups = step.attribute("group", 1)
    if step.op_type == "Conv":
        return Mixer(0, 1, groups)
    if step.op_type == "ConvTranspose" and groups == 1:
        return Mixer(1, 1)
    if step.op_type == "MatMul" and len(weight) == 2:
        return Mixer(1, -1)
    unscaled = step.attribute("alpha", 1) == step.attribute("beta", 1) == 1
    if step.op_type == "Gemm" and unscaled and not step.attribute("transA"):
        return Mixer(0, 1) if step.attribute("transB") else Mixer(1, 1)
    return None


def is_padded(step: Step) -> bool:
    return any(step.attribute("pads", ())) or step.attribute("auto_pad", "NOTSET").startswith("SAME")
