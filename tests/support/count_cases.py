"""Models whose count in onnxruntime is easy to get wrong. skylake/record.json has the answers for seed 0."""

import numpy as np

from support.nets import Case, Net

C, SIZE = 32, 16


def image(net: Net, channels: int = C, scale: float = 1) -> dict[str, np.ndarray]:
    return {"x": net.normal(1, channels, SIZE, SIZE, scale=scale)}


def folded(net: Net, x: str, w: str, axis: int, inputs: dict[str, np.ndarray]) -> Case:
    """Filters and BatchNorm scales that are normal as stored, and subnormal once multiplied."""
    x, gamma = net.norm(x, C)
    some = net.rng.choice(C, 10, replace=False)
    np.moveaxis(net.weights[w], axis, 0)[some] *= 1e-19
    net.weights[gamma][some] = 1e-20
    return net.case(x, inputs, causes={w, gamma})


def norm_after_conv_transpose(seed: int) -> Case:
    net = Net(seed)
    w = net.weight(net.normal(C, C, 2, 2, scale=0.1))
    return folded(net, net.op("ConvTranspose", "x", w, strides=[2, 2]), w, 1, image(net))


def norm_behind_cast(seed: int) -> Case:
    net = Net(seed)
    x, w = net.conv("x", C, C)
    return folded(net, net.op("Cast", x, to=1), w, 0, image(net))


def norm_behind_reshape(seed: int) -> Case:
    net = Net(seed)
    x, w = net.dense("x", 256, C)
    return folded(net, net.op("Reshape", x, net.weight([-1, C], "int64")), w, 1, {"x": net.normal(64, 256)})


def softmax_of_subnormals(seed: int) -> Case:
    net = Net(seed)
    return net.case(net.op("Softmax", "x"), {"x": net.normal(64, 256, scale=1e-40)}, causes={"x"})


def gemm_with_tiny_alpha(seed: int) -> Case:
    net = Net(seed)
    w = net.weight(net.normal(64, 256, scale=1e-11))
    y = net.op("Gemm", "x", w, alpha=1e-30)
    return net.case(y, {"x": net.normal(64, 64)}, causes={w, y})


def odd_depthwise(seed: int) -> Case:
    net = Net(seed)
    x, w = net.conv("x", 19, 19, group=19)
    net.weights[w][net.rng.choice(19, 6, replace=False)] = 1e-40
    return net.case(x, image(net, 19), causes={w})


def underflow_just_to_zero(seed: int) -> Case:
    """No subnormal is read or written, and every multiply stalls."""
    net = Net(seed)
    x, w = net.conv("x", C, C, 1)
    net.weights[w][:] = 1e-23
    return net.case(x, {"x": np.full((1, C, SIZE, SIZE), 1e-23, "f")}, causes={w, "x"})


def zeros_after_one_subnormal(seed: int) -> Case:
    """Harmless: the accumulator is subnormal all along, but only the first multiply stalls."""
    net, wide = Net(seed), 512
    x, w = net.conv("x", wide, wide, 1)
    net.weights[w][:16] = 0
    net.weights[w][net.rng.integers(16), 0] = 1e-40
    return net.case(x, image(net, wide))


def subnormals_times_zero(seed: int) -> Case:
    """Harmless: the subnormal weights read channels that ReLU has closed."""
    net = Net(seed)
    x, w = net.conv(net.op("Relu", "x"), C, C)
    inputs, some = image(net), net.rng.choice(C, 10, replace=False)
    inputs["x"][:, some] = -1
    net.weights[w][:, some] = 1e-40
    return net.case(x, inputs)


def subnormals_times_tiny(seed: int) -> Case:
    """Harmless: the products fall so far below the range that nothing stalls."""
    net = Net(seed)
    x, w = net.conv("x", C, C)
    net.weights[w][:] = 1e-40
    return net.case(x, image(net, scale=1e-15))


CASES = [
    norm_after_conv_transpose,
    norm_behind_cast,
    norm_behind_reshape,
    softmax_of_subnormals,
    gemm_with_tiny_alpha,
    odd_depthwise,
    underflow_just_to_zero,
    zeros_after_one_subnormal,
    subnormals_times_zero,
    subnormals_times_tiny,
]
