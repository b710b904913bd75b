"""Translates MXNet's convolution, pooling, resizing, dense, normalisation, softmax and RNN layers to ONNX."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from layerlag.diagnose.formats.lowering import formulas
from layerlag.diagnose.formats.lowering.formulas import Window
from layerlag.diagnose.formats.lowering.layer import LayerBuilder, Role, Unsupported, Value
from layerlag.diagnose.formats.mxnet.symbol import Attributes
from layerlag.diagnose.model.values import Shape


def is_channels_last(options: Attributes) -> bool:
    return options.text("layout", "NCHW").endswith("C")


def convolution(layer: LayerBuilder, options: Attributes) -> Value:
    window, filters, groups = _window(options), options.integer("num_filter"), options.integer("num_group", 1)

    def convolve(x: Value) -> Value:
        depth = formulas.channels_per_group(x, window, filters, groups)
        weight = _filters(layer, options, (filters, depth, *window.kernel))
        bias = None if options.flag("no_bias") else layer.weight(2, (filters,), Role.BIAS)
        return formulas.convolve(layer, x, weight, bias, window, groups)

    return _in_layout(layer, options, convolve)


def deconvolution(layer: LayerBuilder, options: Attributes) -> Value:
    window, filters, groups = _window(options), options.integer("num_filter"), options.integer("num_group", 1)

    def deconvolve(x: Value) -> Value:
        formulas.channels_per_group(x, window, filters, groups)
        weight = _filters(layer, options, (x.shape[1], filters // groups, *window.kernel))
        bias = None if options.flag("no_bias", True) else layer.weight(2, (filters,), Role.BIAS)
        target = options.integers("target_shape", ())
        if any(target):
            axes = zip(x.shape[2:], window.stride, window.extent, target, strict=True)
            surplus = [(n - 1) * stride + extent - wanted for n, stride, extent, wanted in axes]
            trimmed = replace(window, pad=tuple((total + 1) // 2 for total in surplus))
            sized = replace(trimmed, output_padding=tuple(total % 2 for total in surplus))
        else:
            sized = replace(window, output_padding=options.integers("adj", ()))
        return formulas.deconvolve(layer, x, weight, bias, sized, groups)

    return _in_layout(layer, options, deconvolve)


def upsampling(layer: LayerBuilder, options: Attributes) -> Value:
    x, scale = layer.x, options.integer("scale")
    if options.text("sample_type") == "bilinear":
        size, channels = 2 * scale - scale % 2, x.shape[1]
        window = Window((size, size), (scale, scale), (scale // 2, scale // 2), (1, 1))
        weight = layer.weight(1, (channels, 1, size, size), Role.FILTER)
        return formulas.deconvolve(layer, x, weight, None, window, channels)
    height = x.shape[2] * scale
    enlarged = [formulas.upsample_nearest(layer, y, [height // y.shape[2]] * 2) for y in layer.inputs]
    if len(enlarged) == 1 or options.text("multi_input_mode", "concat") == "sum":
        return formulas.chain(layer, "Add", enlarged)
    return formulas.concatenate(layer, enlarged, 1)


def bilinear_resize(layer: LayerBuilder, options: Attributes) -> Value:
    x, mode = layer.x, options.text("mode", "size")
    if mode == "like":
        size = list(layer.input(1).shape[2:])
    elif mode != "size":
        raise Unsupported(f"BilinearResize2D with mode={mode} is not supported")
    elif "scale_height" in options:
        scales = options.number("scale_height"), options.number("scale_width", options.number("scale_height"))
        size = [int(length * scale) for length, scale in zip(x.shape[2:], scales, strict=True)]
    else:
        size = [options.integer("height", 1), options.integer("width", 1)]
    return formulas.interpolate(layer, x, size, options.flag("align_corners", True))


def pooling(layer: LayerBuilder, options: Attributes) -> Value:
    return _in_layout(layer, options, lambda x: _pool(layer, options, x, options.text("pool_type", "max")))


def adaptive_average_pooling(layer: LayerBuilder, options: Attributes) -> Value:
    x, size = layer.x, options.integers("output_size", (1,))
    size = size * 2 if len(size) == 1 else size
    if size == (1, 1):
        return layer.emit("GlobalAveragePool", x)
    for axis, count in zip((2, 3), size, strict=True):
        length = x.shape[axis]
        if length % count == 0:
            step = (length // count, 1) if axis == 2 else (1, length // count)
            x = layer.emit("AveragePool", x, kernel_shape=step, strides=step)
            continue
        if not 0 < count <= 4096:
            raise ValueError(f"an output size of {count} is out of range")
        bins = [slice(i * length // count, -(-(i + 1) * length // count)) for i in range(count)]
        parts = [formulas.take_slices(layer, x, {axis: part}) for part in bins]
        means = [formulas.reduce_axes(layer, "ReduceMean", part, [axis]) for part in parts]
        x = formulas.concatenate(layer, means, axis)
    return x


def fully_connected(layer: LayerBuilder, options: Attributes) -> Value:
    x, outputs = layer.x, options.integer("num_hidden")
    axis = 1 if options.flag("flatten", True) else x.rank - 1
    weight = layer.weight(1, (outputs, math.prod(x.shape[axis:])), Role.FILTER)
    bias = None if options.flag("no_bias") else layer.weight(2, (outputs,), Role.BIAS)
    return formulas.dense(layer, x, weight, bias, axis, transposed=True)


def embedding(layer: LayerBuilder, options: Attributes) -> Value:
    table = layer.weight(1, (options.integer("input_dim"), options.integer("output_dim")), Role.FILTER)
    return formulas.lookup(layer, table, layer.x)


def dot(layer: LayerBuilder, options: Attributes) -> Value:
    a, b = layer.x, layer.input(1)
    flip_a, flip_b = options.flag("transpose_a"), options.flag("transpose_b")
    rows = layer.reshape(a, (a.shape[0], -1) if flip_a else (-1, a.shape[-1]))
    columns = layer.reshape(b, (-1, b.shape[-1]) if flip_b else (b.shape[0], -1))
    product = layer.emit("Gemm", rows, columns, transA=int(flip_a), transB=int(flip_b))
    shape = (a.shape[1:] if flip_a else a.shape[:-1]) + (b.shape[:-1] if flip_b else b.shape[1:])
    return layer.reshape(product, shape or (1,))


def batch_dot(layer: LayerBuilder, options: Attributes) -> Value:
    a, b = (
        formulas.swap_axes(layer, layer.input(index), -1, -2) if options.flag(key) else layer.input(index)
        for index, key in enumerate(("transpose_a", "transpose_b"))
    )
    product = layer.emit("MatMul", a, b)
    alpha = options.number("alpha", 1.0)
    return product if alpha == 1 else layer.emit("Mul", product, alpha)


def _window(options: Attributes) -> Window:
    kernel = options.integers("kernel")
    ones, zeros = (1,) * len(kernel), (0,) * len(kernel)
    stride, pad = options.integers("stride", ones), options.integers("pad", zeros)
    return Window(kernel, stride, pad, options.integers("dilate", ones))


def _in_layout(layer: LayerBuilder, options: Attributes, channels_first: Callable[[Value], Value]) -> Value:
    """Apply `channels_first` to the input, with transposes around it if the layer is channels-last."""
    if not is_channels_last(options):
        return channels_first(layer.x)
    y = channels_first(_to_channels_first(layer, layer.x))
    return formulas.permute(layer, y, [0, *range(2, y.rank), 1])


def _to_channels_first(layer: LayerBuilder, x: Value) -> Value:
    return formulas.permute(layer, x, [0, -1, *range(1, x.rank - 1)])


def _filters(layer: LayerBuilder, options: Attributes, shape: Shape) -> Value:
    if not is_channels_last(options):
        return layer.weight(1, shape, Role.FILTER)
    return _to_channels_first(layer, layer.weight(1, (shape[0], *shape[2:], shape[1]), Role.FILTER))


def _pool(layer: LayerBuilder, options: Attributes, x: Value, kind: str) -> Value:
    if kind == "lp":
        power = float(options.integer("p_value"))
        total = _pool(layer, options, layer.emit("Pow", x, power), "sum")
        return layer.emit("Pow", total, 1 / power)
    if kind not in ("max", "avg", "sum"):
        raise Unsupported(f"Pooling with pool_type={kind} is not supported")
    if options.flag("global_pool"):
        if kind == "sum":
            return formulas.reduce_axes(layer, "ReduceSum", x, range(2, x.rank))
        return layer.emit("GlobalMaxPool" if kind == "max" else "GlobalAveragePool", x)
    window, convention = _window(options), options.text("pooling_convention", "valid")
    if convention not in ("valid", "full"):
        raise Unsupported(f"Pooling with pooling_convention={convention} is not supported")
    positions = window.positions(x, round_up=convention == "full")
    if kind == "max":
        return formulas.max_pool(layer, x, window, positions)
    if kind == "avg":
        return formulas.average_pool(layer, x, window, positions, options.flag("count_include_pad", True))
    return formulas.sum_pool(layer, x, window, positions)


def batch_norm(layer: LayerBuilder, options: Attributes) -> Value:
    axis = layer.x.axis(options.integer("axis", 1))
    x = formulas.swap_axes(layer, layer.x, 1, axis)
    channels = x.shape[1:2]
    # With fix_gamma, MXNet uses 1 instead of the stored gamma. Leave that tensor out of the graph, so that no
    # report blames it for a slowdown.
    fixed = options.flag("fix_gamma", True)
    gamma = layer.full(channels, 1.0) if fixed else layer.weight(1, channels, Role.GAIN)
    beta, mean = layer.weight(2, channels, Role.BIAS), layer.weight(3, channels, Role.BIAS)
    variance = layer.weight(4, channels, Role.VARIANCE)
    y = layer.emit("BatchNormalization", x, gamma, beta, mean, variance, epsilon=options.number("eps", 1e-3))
    return formulas.swap_axes(layer, y, 1, axis)


def batch_norm_relu(layer: LayerBuilder, options: Attributes) -> Value:
    return layer.emit("Relu", batch_norm(layer, options))


def instance_norm(layer: LayerBuilder, options: Attributes) -> Value:
    gamma, beta = _gain_and_bias(layer, layer.x.shape[1])
    return layer.emit("InstanceNormalization", layer.x, gamma, beta, epsilon=options.number("eps", 1e-3))


def group_norm(layer: LayerBuilder, options: Attributes) -> Value:
    """MXNet 1 has a gamma and a beta for each group, not for each channel."""
    x, groups = layer.x, options.integer("num_groups", 1)
    gamma, beta = _gain_and_bias(layer, groups)
    grouped = layer.reshape(x, (x.shape[0], groups, -1))
    y = layer.emit("InstanceNormalization", grouped, gamma, beta, epsilon=options.number("eps", 1e-5))
    return layer.reshape(y, x.shape)


def layer_norm(layer: LayerBuilder, options: Attributes) -> Value:
    axis = layer.x.axis(options.integer("axis", -1))
    x = formulas.swap_axes(layer, layer.x, axis, -1)
    gamma, beta = _gain_and_bias(layer, x.shape[-1])
    y = layer.emit("LayerNormalization", x, gamma, beta, axis=-1, epsilon=options.number("eps", 1e-5))
    return formulas.swap_axes(layer, y, axis, -1)


def l2_normalization(layer: LayerBuilder, options: Attributes) -> Value:
    x, mode = layer.x, options.text("mode", "instance")
    axes = [1] if mode == "channel" else range(2 if mode == "spatial" else 1, x.rank)
    return formulas.l2_normalize(layer, x, axes, options.number("eps", 1e-10))


def lrn(layer: LayerBuilder, options: Attributes) -> Value:
    alpha, beta = options.number("alpha", 1e-4), options.number("beta", 0.75)
    bias = options.number("knorm", 2)
    return formulas.across_channel_norm(layer, layer.x, options.integer("nsize"), alpha, beta, bias)


def softmax(layer: LayerBuilder, options: Attributes) -> Value:
    if options.flag("use_length"):
        raise Unsupported(f"{layer.op} with use_length is not supported")
    temperature = options.number("temperature", 1.0) * (-1 if layer.op == "softmin" else 1)
    x = layer.x if temperature == 1 else layer.emit("Div", layer.x, temperature)
    op_type = "LogSoftmax" if layer.op.endswith("log_softmax") else "Softmax"
    return layer.emit(op_type, x, axis=x.axis(options.integer("axis", -1)))


def softmax_activation(layer: LayerBuilder, options: Attributes) -> Value:
    return layer.emit("Softmax", layer.x, axis=1 if options.text("mode", "instance") == "channel" else -1)


def softmax_output(layer: LayerBuilder, options: Attributes) -> Value:
    if options.flag("multi_output"):
        return layer.emit("Softmax", layer.x, axis=1)
    if options.flag("preserve_shape"):
        return layer.emit("Softmax", layer.x, axis=-1)
    # Apply softmax over all axes but the batch axis, as MXNet documents. For an input of four axes, MXNet's
    # oneDNN builds differ: they use only the last axis.
    rows = layer.reshape(layer.x, (layer.x.shape[0], -1))
    return layer.reshape(layer.emit("Softmax", rows, axis=1), layer.x.shape)


def _gain_and_bias(layer: LayerBuilder, length: int) -> tuple[Value, Value]:
    return layer.weight(1, (length,), Role.GAIN), layer.weight(2, (length,), Role.BIAS)


# For each mode of MXNet's RNN: the ONNX operator, and the indices of MXNet's gates in the order that ONNX
# expects them.
_CELLS = {
    "rnn_relu": ("RNN", [0]),
    "rnn_tanh": ("RNN", [0]),
    "lstm": ("LSTM", [0, 3, 1, 2]),
    "gru": ("GRU", [1, 0, 2]),
}


def rnn(layer: LayerBuilder, options: Attributes) -> list[Value]:
    if options.text("mode") not in _CELLS or options.flag("use_sequence_length"):
        raise Unsupported("this mode of RNN is not supported")
    for key in ("projection_size", "lstm_state_clip_min"):
        if key in options:
            raise Unsupported(f"RNN with {key} is not supported")
    op_type, gates = _CELLS[options.text("mode")]
    x, hidden, depth = layer.x, options.integer("state_size"), options.integer("num_layers")
    directions = 2 if options.flag("bidirectional") else 1
    if not 0 < depth <= 1024:
        raise ValueError(f"it can't have {depth} layers")
    widths = [x.shape[2]] + [directions * hidden] * (depth - 1)
    matrices = [(hidden, n) for width in widths for n in (width, hidden) * directions]
    blocks = list(_gate_blocks(layer, matrices + [(hidden,)] * len(matrices), gates))
    weights, biases = blocks[: len(matrices)], blocks[len(matrices) :]
    state_shape = (depth * directions, x.shape[1], hidden)
    states = [_state(layer, index, state_shape) for index in range(2, 4 if op_type == "LSTM" else 3)]
    finals = []
    for level in range(depth):
        of_level = slice(2 * directions * level, 2 * directions * (level + 1))
        rows = {0: slice(directions * level, directions * (level + 1))}
        y, *final = layer.emit_many(
            op_type,
            1 + len(states),
            x,
            _stack(layer, weights[of_level][::2], (directions, len(gates) * hidden, -1)),
            _stack(layer, weights[of_level][1::2], (directions, len(gates) * hidden, -1)),
            _stack(layer, biases[of_level], (directions, -1)),
            None,
            *(formulas.take_slices(layer, state, rows) for state in states),
            hidden_size=hidden,
            direction="bidirectional" if directions == 2 else "forward",
            activations=["Relu"] * directions if options.text("mode") == "rnn_relu" else None,
            linear_before_reset=1 if op_type == "GRU" else None,
        )
        x = layer.reshape(formulas.swap_axes(layer, y, 1, 2), (*x.shape[:2], -1))
        finals.append(final)
    if not options.flag("state_outputs"):
        return [x]
    return [x, *(formulas.concatenate(layer, each, 0) for each in zip(*finals, strict=True))]


def _gate_blocks(layer: LayerBuilder, shapes: list[Shape], gates: list[int]) -> Iterator[Value]:
    """Split MXNet's one flat vector of RNN parameters into its matrices and then its biases.

    `shapes` has the shape of one gate's part of each. The gates are put in ONNX's order.
    """
    sizes = [len(gates) * math.prod(shape) for shape in shapes]
    flat = layer.weight(1, (sum(sizes),), Role.RECURRENT)
    for block, shape in zip(formulas.split(layer, flat, 0, sizes), shapes, strict=True):
        yield layer.emit("Gather", layer.reshape(block, (len(gates), *shape)), gates, axis=0)


def _stack(layer: LayerBuilder, blocks: list[Value], shape: Shape) -> Value:
    return layer.reshape(formulas.concatenate(layer, blocks, 0), shape)


def _state(layer: LayerBuilder, index: int, shape: Shape) -> Value:
    state = layer.input(index)
    return state if state.shape == shape else layer.emit("Expand", state, shape)
