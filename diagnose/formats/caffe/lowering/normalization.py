"""Caffe's normalisations, and the Scale and Bias layers that complete them."""

from layerlag.diagnose.formats.caffe.lowering.net import CaffeMessage, NetLayer
from layerlag.diagnose.formats.lowering import formulas, windows
from layerlag.diagnose.formats.lowering.layer import SourceLayer, Value
from layerlag.diagnose.formats.lowering.weights import Parameter, Role
from layerlag.diagnose.formats.lowering.windows import Window
from layerlag.diagnose.model.values import Shape
from layerlag.kernels.floatbits import magnitude_bits


def batch_norm(layer: SourceLayer, source: NetLayer) -> Value:
    """The runtime folds the divisions away, and then the whole layer into a convolution before it."""
    x, options = layer.x, source.options("batch_norm")
    channels, epsilon = (x.shape[1],), options.number("eps", 1e-5)
    if options.flag("use_global_stats", True):
        mean, variance = _stored_statistics(layer, source, channels)
    else:
        axes = [0, *range(2, x.rank)]
        centre = formulas.reduce_axes(layer, "ReduceMean", x, axes)
        mean = layer.reshape(centre, channels)
        variance = layer.reshape(_mean_square(layer, layer.emit("Sub", x, centre), axes), channels)
    # NVIDIA's fork can hold gamma and beta here too.
    if options.flag("scale_bias") or layer.weights.has(source.blob(4)):
        gamma = layer.bind(Parameter(source.blob(3)), channels, Role.GAIN)
        beta = layer.bind(Parameter(source.blob(4)), channels, Role.BIAS)
    else:
        gamma, beta = layer.full(channels, 1.0), layer.full(channels, 0.0)
    return layer.emit("BatchNormalization", x, gamma, beta, mean, variance, epsilon=epsilon)


def scale(layer: SourceLayer, source: NetLayer) -> Value:
    options = source.options("scale")
    shape, view = _operand_shapes(layer, options)
    y = layer.emit("Mul", layer.x, _operand(layer, source, shape, view, Role.GAIN))
    bias = source.blob(0 if len(layer.operands) > 1 else 1)
    if options.flag("bias_term"):
        return layer.emit("Add", y, layer.bind(Parameter(bias), shape, Role.BIAS, view))
    layer.weights.forbid(bias)
    return y


def bias(layer: SourceLayer, source: NetLayer) -> Value:
    shape, view = _operand_shapes(layer, source.options("bias"))
    return layer.emit("Add", layer.x, _operand(layer, source, shape, view, Role.BIAS))


def normalize(layer: SourceLayer, source: NetLayer) -> Value:
    x = layer.x
    options = source.options("norm" if "norm_param" in source.message else "normalize")
    axes = range(1, x.rank) if options.flag("across_spatial", True) else [1]
    shape = (1,) if options.flag("channel_shared", True) else (x.shape[1],)
    gain = layer.bind(Parameter(source.blob(0)), shape, Role.GAIN, formulas.along(x, 1, shape))
    return layer.emit("Mul", formulas.unit_length(layer, x, axes, options.number("eps", 1e-10)), gain)


def lrn(layer: SourceLayer, source: NetLayer) -> Value:
    x, options = layer.x, source.options("lrn")
    size, alpha, beta = (
        options.integer("local_size", 5),
        options.number("alpha", 1),
        options.number("beta", 0.75),
    )
    if options.choice("norm_region", ("ACROSS_CHANNELS", "WITHIN_CHANNEL"), "0") == "ACROSS_CHANNELS":
        return formulas.across_channel_norm(layer, x, size, alpha, beta, options.number("k", 1))
    window = Window((size, size), (1, 1), (size // 2, size // 2), (1, 1))
    local = windows.average_pool(layer, layer.emit("Mul", x, x), window, x.shape[2:], count_padding=True)
    base = layer.emit("Add", layer.emit("Mul", local, alpha), 1.0)
    return layer.emit("Mul", x, layer.emit("Pow", base, -beta))


def mvn(layer: SourceLayer, source: NetLayer) -> Value:
    x, options = layer.x, source.options("mvn")
    axes = list(range(1 if options.flag("across_channels") else 2, x.rank))
    centred = layer.emit("Sub", x, formulas.reduce_axes(layer, "ReduceMean", x, axes))
    if not options.flag("normalize_variance", True):
        return centred
    deviation = layer.emit("Sqrt", _mean_square(layer, centred, axes))
    return layer.emit("Div", centred, layer.emit("Add", deviation, options.number("eps", 1e-9)))


def softmax(layer: SourceLayer, source: NetLayer) -> Value:
    return layer.emit("Softmax", layer.x, axis=layer.x.axis(source.options("softmax").integer("axis", 1)))


def _stored_statistics(layer: SourceLayer, source: NetLayer, channels: Shape) -> tuple[Value, Value]:
    """Caffe stores sums, and the factor that divides them. A factor of zero makes both zero."""
    mean = layer.bind(Parameter(source.blob(0)), channels, Role.BIAS)
    variance = layer.bind(Parameter(source.blob(1)), channels, Role.VARIANCE)
    factor = layer.bind(Parameter(source.blob(2)), (1,), Role.VARIANCE)
    stored = layer.constants.get(factor.name)
    op_type = "Mul" if stored and not magnitude_bits(stored.load()).any() else "Div"
    return layer.emit(op_type, mean, factor), layer.emit(op_type, variance, factor)


def _mean_square(layer: SourceLayer, x: Value, axes: list[int]) -> Value:
    return formulas.reduce_axes(layer, "ReduceMean", layer.emit("Mul", x, x), axes)


def _operand_shapes(layer: SourceLayer, options: CaffeMessage) -> tuple[Shape, Shape]:
    """The shape of a Scale's or a Bias's second operand, and the one in which it broadcasts."""
    x, count = layer.x, options.integer("num_axes", 1)
    axis = x.axis(options.integer("axis", 1))
    if len(layer.operands) > 1:
        shape = layer.input(1).shape
        while len(shape) > x.rank - axis and shape[-1] == 1:
            shape = shape[:-1]
    else:
        shape = x.shape[axis:] if count == -1 else x.shape[axis : axis + count]
    return shape, formulas.along(x, axis, shape)


def _operand(layer: SourceLayer, source: NetLayer, shape: Shape, view: Shape, role: Role) -> Value:
    if len(layer.operands) > 1:
        return layer.reshape(layer.input(1), view)
    return layer.bind(Parameter(source.blob(0)), shape, role, view)
