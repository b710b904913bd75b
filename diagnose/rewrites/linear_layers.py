"""Describes linear layers in one common form, and the sparsity of their weights.

A linear layer is a step (operator) that is a Conv, ConvTranspose, Gemm or MatMul with a constant weight. A
filter is the part of the weight that computes one output channel.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.model.values import Shape
from layerlag.kernels import floatbits
from layerlag.kernels.census import census

WEIGHT, BIAS = 1, 2  # indices of a linear layer's inputs
Pattern = Literal["dense", "channels", "blocks", "2:4", "scattered"]
# A weight with at least this fraction of zeros is sparse. It is just under the 50% of 2:4 sparsity (two zeros
# in every four values), which is the lowest sparsity that any kernel gains from.
SPARSE_FROM = 0.45
_BLOCK = 4


@dataclass(frozen=True)
class LinearLayer:
    filter_axis: int  # the weight's axis of output channels
    channel_axis: int  # the axis of the channels in the layer's input and output
    groups: int = 1

    def filters_first(self, weight: np.ndarray) -> np.ndarray:
        """A view of the weight as (filters, inputs, *kernel). Applying it again restores the stored order."""
        return weight.swapaxes(0, 1) if self.filter_axis else weight

    def is_depthwise(self, weight: Shape) -> bool:
        return self.groups > 1 and weight[:2] == (self.groups, 1)


def as_linear_layer(step: Step, weight: Shape) -> LinearLayer | None:
    """The step as a linear layer, or None if it doesn't fit. `weight` is the shape of its second input."""
    data, *operands = step.proto.input
    if step.activations != [data] or data in operands or len(weight) < 2 or 0 in weight:
        return None
    groups = step.attribute("group", 1)
    if step.op_type == "Conv":
        return LinearLayer(0, 1, groups)
    if step.op_type == "ConvTranspose" and groups == 1:
        return LinearLayer(1, 1)
    if step.op_type == "MatMul" and len(weight) == 2:
        return LinearLayer(1, -1)
    unscaled = step.attribute("alpha", 1) == step.attribute("beta", 1) == 1
    if step.op_type == "Gemm" and unscaled and not step.attribute("transA"):
        return LinearLayer(0, 1) if step.attribute("transB") else LinearLayer(1, 1)
    return None


def is_padded(step: Step) -> bool:
    return any(step.attribute("pads", ())) or step.attribute("auto_pad", "NOTSET").startswith("SAME")


@dataclass(frozen=True)
class ReceptiveField:
    """Which inputs each output of a convolution reads."""

    kernel: Shape
    strides: Shape
    dilations: Shape
    pads: Shape | str  # the amounts, or the auto_pad mode if it is SAME_* and the kernel isn't pointwise

    @classmethod
    def pointwise(cls, rank: int) -> "ReceptiveField":
        return cls((1,) * rank, (1,) * rank, (1,) * rank, (0,) * 2 * rank)

    @property
    def is_pointwise(self) -> bool:
        return self == ReceptiveField.pointwise(len(self.kernel))

    def place_in(self, other: "ReceptiveField") -> tuple[slice, ...] | None:
        """Where this kernel lies within the kernel of `other`. None unless it fits at every input size."""
        if self == other:
            return tuple(slice(0, length) for length in self.kernel)
        if isinstance(self.pads, str) or isinstance(other.pads, str) or self.strides != other.strides:
            return None
        if set(self.dilations + other.dilations) != {1}:
            return None
        before, after = np.subtract(other.pads, self.pads).reshape(2, -1)
        if min(*before, *after) < 0 or tuple(before + self.kernel + after) != other.kernel:
            return None
        return tuple(slice(start, start + length) for start, length in zip(before, self.kernel, strict=True))


def receptive_field(step: Step, weight: Shape) -> ReceptiveField:
    kernel, rule = weight[2:], step.attribute("auto_pad", "NOTSET")
    strides, dilations = (tuple(step.attribute(name, [1] * len(kernel))) for name in ("strides", "dilations"))
    follows_size = rule.startswith("SAME") and set(kernel + strides) != {1}
    pads = rule if follows_size else tuple(step.attribute("pads", [0, 0] * len(kernel)))
    return ReceptiveField(kernel, strides, dilations, pads)


@dataclass(frozen=True)
class WeightZeros:
    """The zeros of a weight. Tiny values (below 2⁻⁶³) count as zeros."""

    share: float  # the fraction of the values that are zeros
    dead_filters: np.ndarray  # a mask of the filters that are all zeros
    dead_inputs: np.ndarray  # a mask of the input channels that every filter ignores
    pattern: Pattern


def vanishing(values: np.ndarray) -> np.ndarray:
    """The mask of the values whose magnitude is below 2⁻⁶³."""
    bound = floatbits.bound_bits(floatbits.TINY, values.dtype)
    return floatbits.magnitude_bits(values) < bound


def weight_zeros(weight: np.ndarray, groups: int) -> WeightZeros:
    """Describe the zeros of a weight of shape (filters, inputs of a group, *kernel)."""
    filters, inputs = weight.shape[:2]
    counts = census(weight)
    share = (counts.zero + counts.subnormal + counts.tiny) / weight.size
    if share < 0.999 / max(filters, inputs * groups):  # too few zeros to fill one channel
        return WeightZeros(share, np.zeros(filters, bool), np.zeros(inputs * groups, bool), "dense")
    zero = vanishing(weight).reshape(filters, inputs, -1)
    dead_filters = zero.all(axis=(1, 2))
    dead_inputs = zero.reshape(groups, filters // groups, inputs, -1).all(axis=1).all(axis=2).ravel()
    live = zero[~dead_filters][:, ~dead_inputs.reshape(groups, inputs).all(axis=0)]
    if live.size and np.count_nonzero(live) >= SPARSE_FROM * live.size:
        pattern = _pattern(zero, live)
    else:
        pattern = "channels" if dead_filters.any() or dead_inputs.any() else "dense"
    return WeightZeros(share, dead_filters, dead_inputs, pattern)


def _pattern(zero: np.ndarray, live: np.ndarray) -> Pattern:
    """`zero` is the mask of a weight's zeros, and `live` is that mask without the all-zero channels."""
    # Pruning tools work on runs of four weights: along the inputs, along the filters, or in stored order.
    along_inputs, stored = _runs(zero.swapaxes(1, 2)), _runs(zero.reshape(len(zero), -1))
    share = np.count_nonzero(live) / live.size
    if share < 0.7 and any(runs.size and runs.min() >= 2 for runs in (along_inputs, stored)):
        return "2:4"
    for runs in (along_inputs, stored, _runs(np.moveaxis(zero, 0, -1))):
        # With block sparsity, a run is all zeros or has none. Scattered zeros leave many runs partly zero.
        occupied = runs[runs < _BLOCK]
        if occupied.size and np.count_nonzero(occupied == 0) >= 0.9 * occupied.size:
            return "blocks"
    return "scattered"


def _runs(zero: np.ndarray) -> np.ndarray:
    """The number of zeros in each run of four along the last axis. Empty if 4 doesn't divide its length."""
    if zero.shape[-1] % _BLOCK:
        return np.zeros(0, np.uint8)
    flags = np.ascontiguousarray(zero).view(np.uint8).reshape(-1, _BLOCK)
    return flags[:, 0] + flags[:, 1] + flags[:, 2] + flags[:, 3]
