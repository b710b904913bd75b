"""The stored tensors that cleaning could change."""

import numpy as np

from layerlag.diagnose.execution.plan import Plan
from layerlag.diagnose.execution.walk import SMALL
from layerlag.diagnose.subnormals.guards import guard_tensors
from layerlag.kernels import floatbits
from layerlag.kernels.counting import holds_below


def suspects(plan: Plan, whole: Plan) -> dict[str, str]:
    """The tensors of `plan` with small values, less the guards of `whole`, and the constant of each."""
    guards = guard_tensors(whole)
    read = {tensor for step in plan.steps for tensor in plan.tensors(step)} - guards
    holders = {
        item.tensor: name
        for name, item in plan.graph.constants.items()
        if item.tensor and item.tensor in read
    }
    return {tensor: name for tensor, name in holders.items() if stores_below(plan, name, SMALL)}


def stores_below(plan: Plan, constant: str, threshold: float) -> bool:
    """`holds_below` for the tensor behind a constant, which is read in pieces."""
    return any(holds_below(chunk, threshold) for chunk in plan.graph.constants[constant].chunks())


def decayed_channels(values: np.ndarray, axes: tuple[int, ...]) -> tuple[int | None, list[int]]:
    """The axis along which the smallest values gather, and the indices along it that hold them."""
    mask = floatbits.nonzero_below(values, floatbits.TINY)
    if not mask.any():
        mask = floatbits.nonzero_below(values, SMALL)
    candidates = [axis for axis in axes if axis < values.ndim and values.shape[axis] > 1]
    if not candidates:
        return None, []
    hit = {
        axis: np.moveaxis(mask, axis, 0).reshape(values.shape[axis], -1).any(axis=1) for axis in candidates
    }
    # The first axis is the usual one, and keeps its place unless nearly all of it is hit.
    axis = candidates[0] if hit[candidates[0]].mean() < 0.9 else min(candidates, key=lambda a: hit[a].mean())
    return axis, np.flatnonzero(hit[axis]).tolist()
