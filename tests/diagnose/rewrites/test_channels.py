"""Dead channels go through the whole graph, and tiny ones stay where something magnifies them."""

import numpy as np
import pytest

from support.rewritten import SIZES, OpenNet


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        (3, {"pads": [1] * 4}),
        (3, {"pads": [0, 2, 2, 0], "strides": [2, 2]}),
        (2, {"pads": [2] * 4, "dilations": [2, 2]}),
    ],
)
def test_constants_behind_a_padded_depthwise_layer_go_at_every_size(after, kernel, options, seed):
    net = OpenNet("n", 8, "h", "w", seed=seed)
    x = net.batchnorm(net.conv("x", 8, 64, 1, dead=range(8, 64)), 64)
    x = net.add(
        "Conv",
        net.add("PRelu", x, net.normal(64, 1, 1)),
        net.normal(64, 1, kernel, kernel),
        group=64,
        **options,
    )
    net.conv(net.add("Tanh", net.batchnorm(x, 64)), 64, 8)
    assert after(net, "prune-channels").widths()[0][0] <= 32


@pytest.mark.parametrize("then", ["pool", "depthwise", "output"])
def test_a_border_that_is_moved_again_or_seen_keeps_its_channels(after, then):
    net = OpenNet("n", 8, "h", "w")
    x = net.conv(net.conv("x", 8, 64, 1, dead=range(8, 64)), 64, 64, group=64)
    if then != "output":
        net.conv(net.add("GlobalAveragePool", x) if then == "pool" else net.conv(x, 64, 64, group=64), 64, 8)
    assert not after(net, "prune-channels").made


def test_dead_channels_go_through_a_concat(after):
    net = OpenNet("n", 8, "h", "w")
    a, b = (net.conv("x", 8, 32, dead=dead) for dead in (range(20), range(5, 31)))
    pooled = net.add("MaxPool", b, kernel_shape=[3, 3], pads=[1] * 4)
    joined = net.relu(net.add("Concat", a, "x", b, pooled, a, axis=1))
    outcome = after(net, "prune-channels", net.conv(joined, 136, 8), net.conv(joined, 136, 8, 1))
    assert outcome.widths() == [(16, 8), (8, 8), (8, 56), (8, 56)]
    assert "Gather" not in outcome.ops


def test_a_concat_that_is_an_output_keeps_its_width(after):
    net = OpenNet("n", 8, "h", "w")
    joined = net.add("Concat", net.conv("x", 8, 32, dead=range(24)), "x", axis=1)
    assert after(net, "prune-channels", joined, net.conv(joined, 40, 8)).widths() == [(8, 8), (8, 40)]


@pytest.mark.parametrize("flatten", [("Flatten",), ("Reshape", [-1, 192])])
def test_dead_channels_go_through_a_flatten(after, flatten):
    net = OpenNet("n", 8, 2, 3)
    x = net.relu(net.conv("x", 8, 32, dead=range(2, 28)))
    net.add("Gemm", net.add(flatten[0], x, *flatten[1:]), net.normal(4, 192), transB=1)
    assert after(net, "prune-channels").widths("Gemm") == [(4, 48)]


@pytest.mark.parametrize("opset", [10, 18])
def test_dead_channels_go_through_resizing_padding_and_means(after, opset):
    net, scales = OpenNet("n", 8, "h", "w", opset=opset), np.float32([1, 1, 2, 2])
    x = net.add("Resize", net.conv("x", 8, 32, dead=range(26)), *[""] * (opset > 10), scales)
    pads = [0, 0, 1, 1] * 2
    x = net.add("Pad", x, pads, mode="edge") if opset > 10 else net.add("Pad", x, pads=pads, mode="edge")
    net.conv(net.add("Mul", x, net.with_axes("ReduceMean", x, [2, 3])), 32, 8)
    assert after(net, "prune-channels").widths() == [(8, 8), (8, 8)]


def test_padding_with_zeros_makes_a_constant_vary(after):
    net = OpenNet("n", 8, "h", "w")
    net.conv(net.add("Pad", net.conv("x", 8, 32, dead=range(26)), [0, 0, 1, 1] * 2), 32, 8)
    assert not after(net, "prune-channels").made


@pytest.mark.parametrize(("name", "width"), [("prune-channels", 32), ("pad-channels", 28)])
def test_an_operand_of_one_channel_in_the_sample_may_have_them_all(after, name, width):
    net = OpenNet("n", 8, 4, 4, sizes=[*SIZES, SIZES[0] | {"c": width}])
    net.inputs["mask"] = (1, "c", 4, 4)
    net.conv(net.add("Add", net.conv("x", 8, width, dead=range(24), bias=0), "mask"), width, 8)
    outcome = after(net, name)
    assert outcome.widths()[1][1] == 32


MAGNIFIERS = {
    "none": lambda net, x: x,
    "scale": lambda net, x: net.add("Mul", x, np.repeat(np.float32([1e22, 1]), [24, 8]).reshape(32, 1, 1)),
    "in steps": lambda net, x: net.add(
        "Div", net.add("Div", x, 1e-11), np.float32([1e-11] * 24 + [1e11] * 8).reshape(32, 1, 1)
    ),
    "sign": lambda net, x: net.add("Sign", x),
    "own size": lambda net, x: net.add("Div", x, net.add("GlobalMaxPool", net.add("Abs", x))),
}


@pytest.mark.parametrize("name", ["prune-channels", "prune-filters"])
@pytest.mark.parametrize("magnifier", MAGNIFIERS)
def test_tiny_filters_go_unless_something_magnifies_them(after, magnifier, name):
    net = OpenNet("n", 8, "h", "w")
    x = net.conv("x", 8, 32, bias=0, name="tiny")
    net.weights["tiny.1"][:24] *= 1e-22
    net.conv(MAGNIFIERS[magnifier](net, x), 32, 8)
    assert bool(after(net, name).made) == (magnifier == "none")


def test_tiny_weights_on_a_huge_input_stay(after):
    net = OpenNet("n", 8, "h", "w")
    net.conv(net.relu(net.conv("x", 8, 32, name="huge")), 32, 8, name="tiny")
    net.weights["huge.1"][:24] *= 1e22
    net.weights["tiny.1"][:, :24] *= 1e-22
    assert not after(net, "prune-channels").made


def test_widths_are_padded_at_every_size_and_aligned_ones_stay(after):
    net = OpenNet("n", 8, "h", "w")
    net.conv(net.relu(net.conv(net.relu(net.conv("x", 8, 13)), 13, 16)), 16, 8)
    assert after(net, "pad-channels").widths() == [(16, 8), (16, 16), (8, 16)]
