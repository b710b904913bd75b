"""Refuses a run whose activations can't fit, before anything is allocated."""

import math
from dataclasses import replace

import onnx
from onnx import helper

from layerlag.diagnose.analysis.plan import Plan
from layerlag.diagnose.formats.limits import MAX_ACTIVATION_BYTES
from layerlag.diagnose.graph import Feeds, InputSpec, to_onnx
from layerlag.kernels.errors import LayerlagError

# Shape inference reads the values of shapes, scales and pads, and only the shapes of weights.
_LARGEST_SHAPE_CONSTANT = 64


def check_activation_sizes(plan: Plan, feeds: Feeds) -> None:
    graph = plan.graph
    weights = {
        name for name in graph.constants if math.prod(plan.constant_shape(name)) > _LARGEST_SHAPE_CONSTANT
    }
    inputs = [InputSpec(name, value.dtype, value.shape) for name, value in feeds.items()]
    inputs += [plan.constant_spec(name) for name in weights]
    small = {name: constant for name, constant in graph.constants.items() if name not in weights}
    try:
        model = to_onnx(replace(graph, constants=small, inputs=inputs, outputs=[]))
        inferred = onnx.shape_inference.infer_shapes(model, data_prop=True)
    except (ValueError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return  # running the layer gives the better message
    layers = {name: node.layer for node in graph.nodes for name in node.proto.output}
    for value in inferred.graph.value_info:
        tensor = value.type.tensor_type
        shape = [dimension.dim_value for dimension in tensor.shape.dim]
        size = math.prod(shape) * helper.tensor_dtype_to_np_dtype(tensor.elem_type or 1).itemsize
        if size > MAX_ACTIVATION_BYTES:
            raise LayerlagError(
                f"Layer {layers.get(value.name, value.name)} would make a "
                f"{size / 2**30:,.0f} GiB value of shape "
                f"{shape}, and the limit is {MAX_ACTIVATION_BYTES >> 30} GiB. "
                "Use a smaller --shape or --input."
            )
