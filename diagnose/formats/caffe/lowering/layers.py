"""Translates Caffe's convolution, pooling, resizing, dense, normalisation and softmax layers into ONNX.

In each function, `source` is the Caffe layer, and `layer` collects its ONNX nodes. `source.blob(N)` is the
name of the layer's stored tensor number N.
"""

import math

from layerlag.diagnose.formats.caffe.prototxt import CaffeMessage, NetLayer
from layerlag.diagnose.formats.lowering import formulas
from layerlag.diagnose.formats.lowering.formulas import Window
from layerlag.diagnose.formats.lowering.layer import LayerBuilder, Parameter, Role, Unsupported, Value
from layerlag.diagnose.model.values import Shape
from layerlag.kernels.floatbits import magnitude_bits


def convolution(layer: LayerBuilder, source: NetLayer) -> list[Value]:
    x, options = layer.x, source.options("convolution")
    window = _window(options, x)
    depthwise = source.type != "Convolution"
    groups = options.integer("group", x.shape[1] if depthwise else 1)
    if source.type == "ConvolutionDepthwise":
        groups = x.shape[1]
    filters = options.integer("num_output", x.shape[1] if depthwise else None)
    shape = (filters, formulas.channels_per_group(x, window, filters, groups), *window.kernel)
    weight, bias = _weight_and_bias(layer, source, options, shape, filters)
    return [formulas.convolve(layer, each, weight, bias, window, groups) for each in layer.inputs]


def deconvolution(layer: LayerBuilder, source: NetLayer) -> list[Value]:
    x, options = layer.x, source.options("convolution")
    window, filters, groups = _window(options, x), options.integer("num_output"), options.integer("group", 1)
    formulas.channels_per_group(x, window, filters, groups)
    shape = (x.shape[1], filters // groups, *window.kernel)
    weight, bias = _weight_and_bias(layer, source, options, shape, filters)
    return [formulas.deconvolve(layer, each, weight, bias, window, groups) for each in layer.inputs]


def inner_product(layer: LayerBuilder, source: NetLayer) -> Value:
    x, options = layer.x, source.options("inner_product")
    axis, outputs = x.axis(options.integer("axis", 1)), options.integer("num_output")
    shape = outputs, math.prod(x.shape[axis:])
    outputs_first = not options.flag("transpose")
    weight, bias = _weight_and_bias(layer, source, options, shape if outputs_first else shape[::-1], outputs)
    return formulas.dense(layer, x, weight, bias, axis, outputs_first)


def embed(layer: LayerBuilder, source: NetLayer) -> Value:
    options = source.options("embed")
    shape = options.integer("input_dim"), options.integer("num_output")
    table, bias = _weight_and_bias(layer, source, options, shape, shape[1])
    rows = formulas.lookup(layer, table, layer.x)
    return layer.emit("Add", rows, bias) if bias else rows


def pooling(layer: LayerBuilder, source: NetLayer) -> Value:
    x, options = layer.x, source.options("pooling")
    kind = options.choice("pool", ("MAX", "AVE", "STOCHASTIC"), "MAX")
    if kind == "STOCHASTIC":
        raise Unsupported("stochastic pooling is not supported")
    if options.flag("global_pooling"):
        return layer.emit("GlobalMaxPool" if kind == "MAX" else "GlobalAveragePool", x)
    window = _window(options, x)
    rounding = options.choice("round_mode", ("CEIL", "FLOOR"), "CEIL")
    positions = window.positions(x, round_up=rounding == "CEIL" and options.flag("ceil_mode", True))
    # Caffe drops a last window that starts beyond the image, but only if there is padding.
    if any(window.pad):
        axes = zip(positions, window.stride, window.image_of(x), window.pad, strict=True)
        positions = tuple(count - ((count - 1) * stride >= n + pad) for count, stride, n, pad in axes)
    if kind == "MAX":
        return formulas.max_pool(layer, x, window, positions)
    return formulas.average_pool(layer, x, window, positions, count_padding=True)


def upsample(layer: LayerBuilder, source: NetLayer) -> Value:
    if len(layer.operands) > 1:
        raise Unsupported("upsampling by a pooling mask is not supported")
    options = source.options("upsample")
    scale = options.integer("scale", options.integer("stride", 2))
    factors = [options.integer(f"scale_{axis}", scale) for axis in "hw"]
    return formulas.upsample_nearest(layer, layer.x, factors)


def interp(layer: LayerBuilder, source: NetLayer) -> Value:
    x, options = layer.x, source.options("interp")
    if options.integer("pad_beg", 0) or options.integer("pad_end", 0):
        raise Unsupported("Interp with padding is not supported")
    if "height" in options:
        size = [options.integer("height"), options.integer("width")]
    elif len(layer.operands) > 1:
        size = list(layer.input(1).shape[2:])
    else:
        shrink, zoom = options.integer("shrink_factor", 1), options.integer("zoom_factor", 1)
        size = [(length - 1) // shrink * zoom + 1 for length in x.shape[2:]]
    return formulas.interpolate(layer, x, size, align_corners=True)


def _window(options: CaffeMessage, x: Value) -> Window:
    if options.integer("axis", 1) != 1:
        raise Unsupported("a channel axis other than 1 is not supported")

    def per_axis(key: str, stem: str, default: int | None) -> Shape:
        if f"{stem}_h" in options or f"{stem}_w" in options:
            return options.integer(f"{stem}_h", default), options.integer(f"{stem}_w", default)
        values = options.integers(key) or (options.integer(key, default),)
        return values * (x.rank - 2) if len(values) == 1 else values

    if x.rank < 3:
        raise ValueError("its input has no image axes")
    kernel, stride = per_axis("kernel_size", "kernel", None), per_axis("stride", "stride", 1)
    return Window(kernel, stride, per_axis("pad", "pad", 0), per_axis("dilation", "dilation", 1))


def _weight_and_bias(
    layer: LayerBuilder, source: NetLayer, options: CaffeMessage, shape: Shape, outputs: int
) -> tuple[Value, Value | None]:
    weight = layer.bind(Parameter(source.blob(0)), shape, Role.FILTER)
    if options.flag("bias_term", True):
        return weight, layer.bind(Parameter(source.blob(1)), (outputs,), Role.BIAS)
    layer.weights.expect_absent(source.blob(1))
    return weight, None


def batch_norm(layer: LayerBuilder, source: NetLayer) -> Value:
    """Emit one BatchNormalization, which onnxruntime can fold into a convolution before it."""
    x, options = layer.x, source.options("batch_norm")
    channels, epsilon = (x.shape[1],), options.number("eps", 1e-5)
    if options.flag("use_global_stats", True):
        mean, variance = _stored_statistics(layer, source, channels)
    else:
        axes = [0, *range(2, x.rank)]
        centre = formulas.reduce_axes(layer, "ReduceMean", x, axes)
        mean = layer.reshape(centre, channels)
        variance = layer.reshape(_mean_square(layer, layer.emit("Sub", x, centre), axes), channels)
    # NVIDIA's fork of Caffe can store gamma and beta in this layer too.
    if options.flag("scale_bias") or layer.weights.has(source.blob(4)):
        gamma = layer.bind(Parameter(source.blob(3)), channels, Role.GAIN)
        beta = layer.bind(Parameter(source.blob(4)), channels, Role.BIAS)
    else:
        gamma, beta = layer.full(channels, 1.0), layer.full(channels, 0.0)
    return layer.emit("BatchNormalization", x, gamma, beta, mean, variance, epsilon=epsilon)


def scale(layer: LayerBuilder, source: NetLayer) -> Value:
    options = source.options("scale")
    shape, view = _operand_shapes(layer, options)
    y = layer.emit("Mul", layer.x, _operand(layer, source, shape, view, Role.GAIN))
    bias = source.blob(0 if len(layer.operands) > 1 else 1)
    if options.flag("bias_term"):
        return layer.emit("Add", y, layer.bind(Parameter(bias), shape, Role.BIAS, view))
    layer.weights.expect_absent(bias)
    return y


def bias(layer: LayerBuilder, source: NetLayer) -> Value:
    shape, view = _operand_shapes(layer, source.options("bias"))
    return layer.emit("Add", layer.x, _operand(layer, source, shape, view, Role.BIAS))


def normalize(layer: LayerBuilder, source: NetLayer) -> Value:
    x = layer.x
    options = source.options("norm" if "norm_param" in source.message else "normalize")
    axes = range(1, x.rank) if options.flag("across_spatial", True) else [1]
    shape = (1,) if options.flag("channel_shared", True) else (x.shape[1],)
    gain = layer.bind(Parameter(source.blob(0)), shape, Role.GAIN, formulas.align_shape(x, 1, shape))
    return layer.emit("Mul", formulas.l2_normalize(layer, x, axes, options.number("eps", 1e-10)), gain)


def lrn(layer: LayerBuilder, source: NetLayer) -> Value:
    x, options = layer.x, source.options("lrn")
    size = options.integer("local_size", 5)
    alpha, beta = options.number("alpha", 1), options.number("beta", 0.75)
    if options.choice("norm_region", ("ACROSS_CHANNELS", "WITHIN_CHANNEL"), "0") == "ACROSS_CHANNELS":
        return formulas.across_channel_norm(layer, x, size, alpha, beta, options.number("k", 1))
    window = Window((size, size), (1, 1), (size // 2, size // 2), (1, 1))
    local = formulas.average_pool(layer, layer.emit("Mul", x, x), window, x.shape[2:], count_padding=True)
    base = layer.emit("Add", layer.emit("Mul", local, alpha), 1.0)
    return layer.emit("Mul", x, layer.emit("Pow", base, -beta))


def mvn(layer: LayerBuilder, source: NetLayer) -> Value:
    x, options = layer.x, source.options("mvn")
    axes = list(range(1 if options.flag("across_channels") else 2, x.rank))
    centred = layer.emit("Sub", x, formulas.reduce_axes(layer, "ReduceMean", x, axes))
    if not options.flag("normalize_variance", True):
        return centred
    deviation = layer.emit("Sqrt", _mean_square(layer, centred, axes))
    return layer.emit("Div", centred, layer.emit("Add", deviation, options.number("eps", 1e-9)))


def softmax(layer: LayerBuilder, source: NetLayer) -> Value:
    return layer.emit("Softmax", layer.x, axis=layer.x.axis(source.options("softmax").integer("axis", 1)))


def _stored_statistics(layer: LayerBuilder, source: NetLayer, channels: Shape) -> tuple[Value, Value]:
    """Return the mean and variance. Caffe stores running sums, and a third tensor by which to divide both.

    If that divisor is zero, Caffe takes the mean and the variance to be zero.
    """
    mean = layer.bind(Parameter(source.blob(0)), channels, Role.BIAS)
    variance = layer.bind(Parameter(source.blob(1)), channels, Role.VARIANCE)
    factor = layer.bind(Parameter(source.blob(2)), (1,), Role.VARIANCE)
    stored = layer.constants.get(factor.name)
    op_type = "Mul" if stored and not magnitude_bits(stored.load()).any() else "Div"
    return layer.emit(op_type, mean, factor), layer.emit(op_type, variance, factor)


def _mean_square(layer: LayerBuilder, x: Value, axes: list[int]) -> Value:
    return formulas.reduce_axes(layer, "ReduceMean", layer.emit("Mul", x, x), axes)


def _operand_shapes(layer: LayerBuilder, options: CaffeMessage) -> tuple[Shape, Shape]:
    """Return the shape of a Scale's or Bias's second operand, and that shape padded for broadcasting."""
    x, count = layer.x, options.integer("num_axes", 1)
    axis = x.axis(options.integer("axis", 1))
    if len(layer.operands) > 1:
        shape = layer.input(1).shape
        while len(shape) > x.rank - axis and shape[-1] == 1:
            shape = shape[:-1]
    else:
        shape = x.shape[axis:] if count == -1 else x.shape[axis : axis + count]
    return shape, formulas.align_shape(x, axis, shape)


def _operand(layer: LayerBuilder, source: NetLayer, shape: Shape, view: Shape, role: Role) -> Value:
    if len(layer.operands) > 1:
        return layer.reshape(layer.input(1), view)
    return layer.bind(Parameter(source.blob(0)), shape, role, view)
