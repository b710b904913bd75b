"""1-D convolutions become 2-D ones that stay in onnxruntime's blocked layout."""

import numpy as np
import onnx
import pytest

from layerlag.diagnose.engines.onnxruntime.sessions import open_session, session_options
from layerlag.diagnose.formats.onnx.saving import read_header, save

from support.rewritten import OpenNet, assert_same, run

LIFT = "lift-convolutions"
SIZES = [{"n": 1, "w": 6}, {"n": 3, "w": 1}, {"n": 2, "w": 2}, {"n": 1, "w": 37}]


def signal(channels=8, **settings):
    return OpenNet("n", channels, "w", sizes=SIZES, **settings)


def conv(net, x, width=8, gap=1):
    weight, bias = net.normal(width, width, 3, scale=0.2), net.normal(width)
    return net.add("Conv", x, weight, bias, pads=[gap, gap], dilations=[gap])


@pytest.mark.parametrize("opset", [9, 17])
def test_only_a_one_dimensional_convolution_is_lifted(after, opset):
    net = OpenNet("n", 8, "w", opset=opset)
    x = net.add("Conv", "x", net.normal(4, 8, 3), net.normal(4), pads=[3, 1], strides=[2], dilations=[2])
    net.conv(net.with_axes("Unsqueeze", x, [3]), 4, 4)
    assert after(net, LIFT).ops == "Unsqueeze Conv Squeeze Unsqueeze Conv"


def test_a_lone_pointwise_convolution_stays(after):
    net = signal()
    net.add("Conv", "x", net.normal(8, 8, 1))
    assert not after(net, LIFT).made


@pytest.mark.parametrize(("opset", "biases"), [(9, 0), (17, 1)])
def test_a_single_filter_becomes_one_filter_for_each_tap(after, opset, biases):
    net = signal(opset=opset)
    net.add(
        "Conv", conv(net, "x"), net.normal(1, 8, 3), *[net.normal(1)] * biases, pads=[1, 4], dilations=[2]
    )
    assert after(net, LIFT).widths() == [(8, 8), (3, 8)]


@pytest.mark.parametrize(
    ("is_shared", "widths"), [(True, [(8, 8), (8, 1), (8, 8)]), (False, [(8, 8), (8, 8)])]
)
def test_a_leaky_relu_gets_a_convolution_only_if_it_has_none_to_fuse_into(after, is_shared, widths):
    net = signal()
    first = conv(net, "x")
    x = net.add("Add", net.add("Div", first, net.normal(8, 1)), 0.5)
    last = conv(net, net.add("LeakyRelu", x))
    outcome = after(net, LIFT, last, *[first] * is_shared)
    assert (outcome.widths(), "Div" not in outcome.ops) == (widths, is_shared)


def test_the_steps_between_convolutions_keep_the_new_axis(after):
    net = signal()
    net.inputs |= {"mask": ("n", 1, "w"), "row": (1, "w"), "ramp": ("w",)}
    first = conv(net, "x")
    x = net.add("Mul", net.add("Sub", net.batchnorm(first, 8), net.normal(8, 1)), "mask")
    x = net.add("Add", net.add("Add", net.clip(x, -2.0, 2.0), "row"), "ramp")
    last = net.add("Conv", net.add("Concat", x, first, axis=-2), net.normal(8, 16, 1))
    assert after(net, LIFT, first, last).ops.split().count("Squeeze") == 2


def test_an_operand_of_a_higher_rank_and_a_concat_in_time_end_the_region(after):
    net = signal()
    x = conv(net, "x")
    outputs = net.add("Add", x, net.normal(2, 1, 8, 1)), net.add("Concat", x, x, axis=2)
    assert after(net, LIFT, *outputs).ops == "Unsqueeze Conv Squeeze Add Concat"


def test_a_depthwise_layer_that_is_already_lifted_joins_the_region(after):
    net = signal()
    x = net.add("Conv", conv(net, "x"), net.normal(8, 1, 3), group=8, pads=[1, 1])
    net.add("Conv", net.relu(x), net.normal(8, 8, 1))
    assert after(net, f"regroup-filters {LIFT}").ops == "Unsqueeze Conv Conv Relu Conv Squeeze"


@pytest.mark.parametrize(
    ("kernel", "stride", "settings", "is_rewritten"),
    [
        (16, 8, {"pads": [4, 4]}, True),
        (4, 4, {}, True),
        (3, 1, {"pads": [0, 2]}, True),
        (9, 3, {"pads": [5, 2], "output_padding": [2]}, True),
        (4, 2, {"output_padding": [1]}, False),
        (5, 2, {}, False),
        (4, 2, {"dilations": [2]}, False),
        (4, 2, {"auto_pad": "SAME_UPPER"}, False),
    ],
)
@pytest.mark.parametrize("opset", [9, 17])
def test_a_transposed_convolution_becomes_a_plain_one(after, opset, kernel, stride, settings, is_rewritten):
    net = signal(opset=opset)
    bias = [net.normal(3)] * (kernel > 4)
    net.add("ConvTranspose", "x", net.normal(8, 3, kernel), *bias, strides=[stride], **settings)
    assert ("ConvTranspose" not in after(net, LIFT).ops) == is_rewritten


def test_a_vocoder_stage_runs_blocked_with_its_additions_fused(after, tmp_path):
    net = signal(16)
    x = net.add("ConvTranspose", "x", net.normal(16, 16, 4, scale=0.2), strides=[2], pads=[1, 1])
    for gap in (1, 3, 5):
        x = net.add("Add", conv(net, net.add("LeakyRelu", x, alpha=0.1), 16, gap), x)
    net.add("Tanh", x)
    save(after(net, LIFT).graph, read_header(tmp_path / "net.onnx"), path := tmp_path / "out.onnx")
    options = session_options()
    options.optimized_model_filepath = str(tmp_path / "run.onnx")
    session = open_session(path, options)
    for feeds in map(net.feeds, SIZES):
        assert_same(run(net.model(), feeds), session.run(None, feeds), 1e-5)
    ops = [node.op_type for node in onnx.load(tmp_path / "run.onnx").graph.node]
    if "ReorderInput" in ops:  # some CPUs have no blocked layout
        assert (ops.count("ReorderOutput"), ops.count("Add")) == (2, 0)


def test_lengths_that_may_differ_are_not_declared_equal(after, tmp_path):
    net = signal()
    shorter = net.add("Conv", "x", net.normal(8, 8, 3), dilations=[2], pads=[1, 1])
    net.relu(net.add("Add", conv(net, shorter, gap=2), conv(net, "x", gap=2)))
    net.sizes, net.empty_axes = [{"n": 1, "w": 3}], []
    save(after(net, LIFT).graph, read_header(tmp_path / "net.onnx"), path := tmp_path / "out.onnx")
    assert not onnx.load(path).graph.value_info
    assert open_session(path).run(None, {"x": np.ones((1, 8, 3), np.float32)})[0].shape == (1, 8, 3)
