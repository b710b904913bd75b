"""Translates MXNet's activations, elementwise arithmetic and comparisons into ONNX nodes.

A rule is a function that translates one operator. It adds the nodes to `layer`, whose first input is
`layer.x`.
"""

import math
from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from layerlag.diagnose.formats.lowering import formulas
from layerlag.diagnose.formats.lowering.layer import LayerBuilder, Parameter, Role, Unsupported, Value
from layerlag.diagnose.formats.mxnet.symbol import Attributes
from layerlag.diagnose.model.operators import COMPARISONS

Rule = Callable[[LayerBuilder, Attributes], Value]

_ACTIVATIONS = {
    "relu": "Relu",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "softrelu": "Softplus",
    "softsign": "Softsign",
}

# The ONNX types that a cast goes through. MXNet wraps a value that doesn't fit in 8 bits. ONNX does so in a
# cast from an integer, but leaves the result undefined in a cast from a float.
_CASTS = {
    "float32": (),
    "float64": (),
    "float16": (TensorProto.FLOAT16,),
    "bool": (TensorProto.BOOL,),
    "int8": (TensorProto.INT32, TensorProto.INT8),
    "uint8": (TensorProto.INT32, TensorProto.UINT8),
    "int32": (TensorProto.INT32,),
    "int64": (TensorProto.INT64,),
}

_LARGEST = float(np.finfo(np.float32).max)


def unary(*op_types: str) -> Rule:
    """Return a rule that applies these ONNX operators in turn. With no operators, it is the identity."""

    def rule(layer: LayerBuilder, options: Attributes) -> Value:
        x = layer.x
        for op_type in op_types:
            x = layer.emit(op_type, x)
        return x

    return rule


def binary(op_type: str) -> Rule:
    return lambda layer, options: _combine(layer, op_type, layer.x, layer.input(1))


def with_scalar(op_type: str) -> Rule:
    return lambda layer, options: _combine(layer, op_type, layer.x, options.number("scalar"))


def from_scalar(op_type: str) -> Rule:
    return lambda layer, options: _combine(layer, op_type, options.number("scalar"), layer.x)


def maximum_scalar(layer: LayerBuilder, options: Attributes) -> Value:
    """Translate max(x, scalar) to Relu or Clip. onnxruntime fuses those into a convolution, but not Max."""
    floor = options.number("scalar")
    return layer.emit("Relu", layer.x) if floor == 0 else layer.emit("Clip", layer.x, floor, _LARGEST)


def minimum_scalar(layer: LayerBuilder, options: Attributes) -> Value:
    return layer.emit("Clip", layer.x, -_LARGEST, options.number("scalar"))


def clip(layer: LayerBuilder, options: Attributes) -> Value:
    return layer.emit("Clip", layer.x, options.number("a_min"), options.number("a_max"))


def round_half_away(layer: LayerBuilder, options: Attributes) -> Value:
    """Round halves away from zero, as MXNet does. ONNX's Round would round them to even."""
    magnitude = layer.emit("Floor", layer.emit("Add", layer.emit("Abs", layer.x), 0.5))
    return layer.emit("Mul", magnitude, layer.emit("Sign", layer.x))


def hard_sigmoid(layer: LayerBuilder, options: Attributes) -> Value:
    alpha, beta = options.number("alpha", 0.2), options.number("beta", 0.5)
    return layer.emit("HardSigmoid", layer.x, alpha=alpha, beta=beta)


def where(layer: LayerBuilder, options: Attributes) -> Value:
    chosen, other = layer.input(1), layer.input(2)
    condition = layer.reshape(layer.x, formulas.align_shape(chosen, 0, layer.x.shape))
    return layer.emit("Where", layer.emit("Cast", condition, to=TensorProto.BOOL), chosen, other)


def cast(layer: LayerBuilder, options: Attributes) -> Value:
    """Cast, and then cast back, since values between layers are float32."""
    dtype, x = options.text("dtype"), layer.x
    if dtype not in _CASTS:
        raise Unsupported(f"a cast to {dtype} is not supported")
    for element in _CASTS[dtype]:
        x = layer.emit("Cast", x, to=element)
    return layer.to_float(x) if _CASTS[dtype] else x


def activation(layer: LayerBuilder, options: Attributes) -> Value:
    kind = options.text("act_type")
    if kind not in _ACTIVATIONS:
        raise Unsupported(f"Activation with act_type={kind} is not supported")
    return layer.emit(_ACTIVATIONS[kind], layer.x)


def leaky_relu(layer: LayerBuilder, options: Attributes) -> Value:
    x, slope = layer.x, options.number("slope", 0.25)
    match options.text("act_type", "leaky"):
        case "leaky":
            return layer.emit("LeakyRelu", x, alpha=slope)
        case "rrelu":
            middle = (options.number("lower_bound", 0.125) + options.number("upper_bound", 0.334)) / 2
            return layer.emit("LeakyRelu", x, alpha=middle)
        case "prelu":
            return layer.emit("PRelu", x, _slopes(layer))
        case "elu":
            return layer.emit("Elu", x, alpha=slope)
        case "selu":
            return layer.emit("Selu", x)
        case "gelu":
            gate = layer.emit("Add", layer.emit("Erf", layer.emit("Div", x, math.sqrt(2))), 1.0)
            return layer.emit("Mul", layer.emit("Mul", x, gate), 0.5)
        case kind:
            raise Unsupported(f"LeakyReLU with act_type={kind} is not supported")


def _slopes(layer: LayerBuilder) -> Value:
    """Return PReLU's slopes: one for each channel or, as is the default in MXNet's Gluon API, just one."""
    x, gamma = layer.x, layer.operands[1]
    stored = layer.weights.shape_of(gamma) if isinstance(gamma, Parameter) else gamma.shape
    if stored and math.prod(stored) == 1:
        return layer.weight(1, stored, Role.SLOPE)
    return layer.weight(1, x.shape[1:2], Role.SLOPE, formulas.align_shape(x, 1, x.shape[1:2]))


def _combine(layer: LayerBuilder, op_type: str, a: Value | float, b: Value | float) -> Value:
    if op_type == "NotEqual":
        return layer.to_float(layer.emit("Not", layer.emit("Equal", a, b)))
    if op_type == "Mod":  # MXNet's result has the divisor's sign, which ONNX's Mod can't give for floats
        return layer.emit("Sub", a, layer.emit("Mul", layer.emit("Floor", layer.emit("Div", a, b)), b))
    if op_type == "Hypot":
        return layer.emit("Sqrt", layer.emit("Add", layer.emit("Mul", a, a), layer.emit("Mul", b, b)))
    result = layer.emit(op_type, a, b)
    return layer.to_float(result) if op_type in COMPARISONS else result
