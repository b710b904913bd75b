"""What can be known of a graph's activations without running it."""

import math
from collections.abc import Sequence
from dataclasses import replace

import onnx
from onnx import helper

from layerlag.diagnose.execution.constants import Constants
from layerlag.diagnose.model.graph import Graph, to_onnx
from layerlag.diagnose.model.values import InputSpec

# Shape inference reads the values of shapes, scales and pads, and only the shapes of weights.
_LARGEST_SHAPE_CONSTANT = 64


def infer_values(graph: Graph, constants: Constants, inputs: Sequence[InputSpec]) -> dict[str, InputSpec]:
    """The values whose rank can be inferred. An unknown length is None."""
    specs = [constants.spec(name) for name in graph.constants]
    weights = {
        spec.name: spec for spec in specs if math.prod(constants.shape(spec.name)) > _LARGEST_SHAPE_CONSTANT
    }
    small = {name: constant for name, constant in graph.constants.items() if name not in weights}
    try:
        model = to_onnx(replace(graph, constants=small, inputs=[*inputs, *weights.values()], outputs=[]))
        inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    except (ValueError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}  # running the layer gives the better message
    return {
        value.name: InputSpec(
            value.name,
            helper.tensor_dtype_to_np_dtype(tensor.elem_type or onnx.TensorProto.FLOAT),
            tuple(dimension.dim_value or None for dimension in tensor.shape.dim),
        )
        for value in (*inferred.input, *inferred.value_info)
        if (tensor := value.type.tensor_type).HasField("shape")
    }
