"""Folds BatchNorm and per-channel scales and shifts into the product before them.

The rules and the float32 arithmetic are ONNX Runtime's, since folding can itself make subnormal weights.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import onnx
from onnx import helper

from layerlag.diagnose.analysis.constants import Constants
from layerlag.diagnose.analysis.shapes import infer_values
from layerlag.diagnose.analysis.steps import Step
from layerlag.diagnose.graph import Graph


def fold(steps: Sequence[Step], graph: Graph, constants: Constants) -> list[Step]:
    """The steps after folding. The folded weights are added to `constants`."""
    readers: defaultdict[str, list[Step | None]] = defaultdict(list, {name: [None] for name in graph.outputs})
    for step in steps:
        for name in step.reads:
            readers[name].append(step)
    shapes = cache(
        lambda: {
            name: spec.shape or () for name, spec in infer_values(graph, constants, graph.inputs).items()
        }
    )
    folded: list[Step] = []
    absorbed: set[Step] = set()
    for step in (step for step in steps if step not in absorbed):
        while step.op_type in ("Conv", "MatMul") and len(readers[step.writes[0]]) == 1:
            follower = readers[step.writes[0]][0]
            if follower is None or not _can_absorb(step, follower, constants):
                break
            if step.op_type == "MatMul":
                if len(shapes().get(step.proto.input[0], ())) != 2:
                    break
                step = _as_gemm(step, constants)
            absorbed.add(follower)
            step = _absorb(step, follower, constants)
        folded.append(step)
    return folded


def batchnorm_scale(gamma: np.ndarray, variance: np.ndarray, epsilon: float) -> np.ndarray:
    return gamma / np.sqrt(variance + variance.dtype.type(epsilon))


def _can_absorb(product: Step, follower: Step, constants: Constants) -> bool:
    if follower.op_type not in ("Add", "BatchNormalization", "Dropout", "Identity", "Mul"):
        return False
    if product.overridable or follower.overridable:
        return False
    if product.activations != product.proto.input[:1] or len(follower.writes) != 1:
        return False
    if not all(name in follower.constants for name in follower.proto.input[1:] if name):
        return False
    weights = constants.spec(product.proto.input[1])
    parameters = [constants.spec(name) for name in follower.proto.input[1:] if name]
    if weights.shape is None or any(parameter.shape is None for parameter in parameters):
        return False
    rank = len(weights.shape)
    if product.op_type == "MatMul":
        fits = rank == 2 and [parameter.shape for parameter in parameters] == [weights.shape[1:]] * 4
        return (
            fits
            and follower.op_type == "BatchNormalization"
            and weights.dtype == parameters[0].dtype == np.float32
        )
    if follower.op_type in ("Dropout", "Identity"):
        return True
    if rank < 3 or any(parameter.dtype != weights.dtype for parameter in parameters):
        return False
    if follower.op_type == "BatchNormalization":
        return [parameter.shape for parameter in parameters] == [weights.shape[:1]] * 4
    per_channel = (weights.shape[0], *[1] * (rank - 2))
    scalar = [()] if follower.op_type == "Mul" else []
    return len(parameters) == 1 and parameters[0].shape in (per_channel, (1, *per_channel), *scalar)


def _as_gemm(matmul: Step, constants: Constants) -> Step:
    """The same product with its filters first, as a convolution has them."""
    data, weights = matmul.proto.input
    filters = f"{matmul.writes[0]}::filters"
    constants.derive(filters, [weights], lambda matrix: np.ascontiguousarray(matrix.T))
    constants.declare(replace(constants.spec(weights), name=filters, shape=constants.shape(weights)[::-1]))
    proto = helper.make_node("Gemm", [data, filters], matmul.writes, transB=1)
    return Step(replace(matmul.node, proto=proto), frozenset([filters]))


def _absorb(product: Step, follower: Step, constants: Constants) -> Step:
    data, weights, *bias = filter(None, product.proto.input)
    parameters = follower.proto.input[1:]
    new_weights, new_bias = f"{follower.writes[0]}::weights", f"{follower.writes[0]}::bias"
    if follower.op_type == "BatchNormalization":
        gamma, beta, mean, variance = parameters
        scale, epsilon = f"{follower.writes[0]}::scale", follower.attribute("epsilon", 1e-5)
        constants.derive(scale, [gamma, variance], lambda g, v: batchnorm_scale(g, v, epsilon))
        constants.derive(new_weights, [weights, scale], _scale_filters)
        constants.derive(new_bias, [scale, beta, mean, *bias], lambda s, b, m, old=0: (old - m) * s + b)
        weights, bias = new_weights, [new_bias]
    elif follower.op_type == "Mul":
        constants.derive(new_weights, [weights, parameters[0]], _scale_filters)
        weights = new_weights
        if bias:
            constants.derive(new_bias, [*bias, parameters[0]], _scale_filters)
            bias = [new_bias]
    elif follower.op_type == "Add":
        constants.derive(new_bias, [parameters[0], *bias], lambda shift, old=0: shift.reshape(-1) + old)
        bias = [new_bias]
    constants.declare(replace(constants.spec(product.proto.input[1]), name=weights))
    proto = onnx.NodeProto()
    proto.CopyFrom(product.proto)
    proto.input[:], proto.output[:] = [data, weights, *bias], follower.writes
    return Step(
        replace(product.node, proto=proto), frozenset([weights, *bias]), (*product.folded, follower.node)
    )


def _scale_filters(filters: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return filters * scale.reshape(-1, *[1] * (filters.ndim - 1))
