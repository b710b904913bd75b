"""Translates Caffe's activations and elementwise arithmetic into ONNX nodes.

In each function, `source` is the Caffe layer, and `layer` collects its ONNX nodes.
"""

import math
from collections.abc import Callable

from layerlag.diagnose.formats.caffe.prototxt import NetLayer
from layerlag.diagnose.formats.lowering import formulas
from layerlag.diagnose.formats.lowering.layer import LayerBuilder, Parameter, Role, Value


def unary(op_type: str) -> Callable[[LayerBuilder, NetLayer], Value]:
    return lambda layer, source: layer.emit(op_type, layer.x)


def relu(layer: LayerBuilder, source: NetLayer) -> Value:
    slope = source.options("relu").number("negative_slope", 0)
    return layer.emit("LeakyRelu", layer.x, alpha=slope) if slope else layer.emit("Relu", layer.x)


def clip(layer: LayerBuilder, source: NetLayer) -> Value:
    options = source.options("clip")
    return layer.emit("Clip", layer.x, options.number("min"), options.number("max"))


def prelu(layer: LayerBuilder, source: NetLayer) -> Value:
    x = layer.x
    shape = (1,) if source.options("prelu").flag("channel_shared") else (x.shape[1],)
    slopes = layer.bind(Parameter(source.blob(0)), shape, Role.SLOPE, formulas.align_shape(x, 1, shape))
    return layer.emit("PRelu", x, slopes)


def elu(layer: LayerBuilder, source: NetLayer) -> Value:
    return layer.emit("Elu", layer.x, alpha=source.options("elu").number("alpha", 1.0))


def swish(layer: LayerBuilder, source: NetLayer) -> Value:
    gate = layer.emit("Sigmoid", _affine(layer, layer.x, source.options("swish").number("beta", 1)))
    return layer.emit("Mul", layer.x, gate)


def threshold(layer: LayerBuilder, source: NetLayer) -> Value:
    return layer.to_float(layer.emit("Greater", layer.x, source.options("threshold").number("threshold", 0)))


def dropout(layer: LayerBuilder, source: NetLayer) -> Value:
    """At inference, dropout is normally the identity.

    Faster R-CNN's fork of Caffe has `scale_train: false`, which multiplies by the fraction kept instead.
    """
    options = source.options("dropout")
    kept = 1 if options.flag("scale_train", True) else 1 - options.number("dropout_ratio", 0.5)
    return _affine(layer, layer.x, kept)


def power(layer: LayerBuilder, source: NetLayer) -> Value:
    options = source.options("power")
    base = _affine(layer, layer.x, options.number("scale", 1), options.number("shift", 0))
    exponent = options.number("power", 1)
    return base if exponent == 1 else layer.emit("Pow", base, exponent)


def exp(layer: LayerBuilder, source: NetLayer) -> Value:
    scale, shift, log_base = _scale_shift_and_log_base(source, "exp")
    return layer.emit("Exp", _affine(layer, layer.x, scale * log_base, shift * log_base))


def log(layer: LayerBuilder, source: NetLayer) -> Value:
    scale, shift, log_base = _scale_shift_and_log_base(source, "log")
    return _affine(layer, layer.emit("Log", _affine(layer, layer.x, scale, shift)), 1 / log_base)


def eltwise(layer: LayerBuilder, source: NetLayer) -> Value:
    options, terms = source.options("eltwise"), layer.inputs
    operation = options.choice("operation", ("PROD", "SUM", "MAX"), "SUM")
    if operation == "SUM" and (coefficients := options.numbers("coeff")):
        if len(coefficients) != len(terms):
            raise ValueError("it needs one coeff for each bottom")
        terms = [_affine(layer, term, factor) for term, factor in zip(terms, coefficients, strict=True)]
    return formulas.chain(layer, {"PROD": "Mul", "SUM": "Add", "MAX": "Max"}[operation], terms)


def axpy(layer: LayerBuilder, source: NetLayer) -> Value:
    """Compute gate × input + shortcut, the last step of a squeeze-and-excitation block."""
    x = layer.input(1)
    gate = layer.reshape(layer.x, formulas.align_shape(x, 0, x.shape[:2]))
    return layer.emit("Add", layer.emit("Mul", x, gate), layer.input(2))


def reduction(layer: LayerBuilder, source: NetLayer) -> Value:
    x, options = layer.x, source.options("reduction")
    operation = options.choice("operation", ("NONE", "SUM", "ASUM", "SUMSQ", "MEAN"), "SUM")
    op_types = {"ASUM": "ReduceL1", "SUMSQ": "ReduceSumSquare", "MEAN": "ReduceMean"}
    axes = range(x.axis(options.integer("axis", 0)), x.rank)
    reduced = formulas.reduce_axes(layer, op_types.get(operation, "ReduceSum"), x, axes, keep=False)
    return _affine(layer, reduced, options.number("coeff", 1))


def _affine(layer: LayerBuilder, x: Value, scale: float, shift: float = 0) -> Value:
    scaled = x if scale == 1 else layer.emit("Mul", x, scale)
    return layer.emit("Add", scaled, shift) if shift else scaled


def _scale_shift_and_log_base(source: NetLayer, group: str) -> tuple[float, float, float]:
    options = source.options(group)
    base = options.number("base", -1)
    return options.number("scale", 1), options.number("shift", 0), 1 if base == -1 else math.log(base)
