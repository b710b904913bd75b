"""Passes that move less data, or keep it in a blocked layout."""

import numpy as np
import pytest
from onnx import TensorProto

from support.rewritten import OpenNet


def length(net, x, axis):
    if net.opset < 13:
        return net.with_axes("Unsqueeze", net.add("Gather", net.add("Shape", x), axis), [0])
    narrow = net.sliced(net.add("Cast", net.add("Shape", x), to=TensorProto.INT32), 0, axis, axis + 1)
    return net.add("Cast", narrow, to=TensorProto.INT64)


@pytest.mark.parametrize("opset", [9, 17])
@pytest.mark.parametrize(
    ("target", "folds"),
    [("n h -1", True), ("n h w 2 4", True), ("n w h c", False), ("h -1", False), ("n -1 c", True)],
)
def test_a_reshape_gets_a_constant_target_only_if_one_is_always_right(after, target, folds, opset):
    net = OpenNet("n", "h", "w", 8, opset=opset)
    parts = [
        length(net, "x", "nhwc".index(part)) if part.isalpha() else [int(part)] for part in target.split()
    ]
    net.add("Reshape", net.relu("x"), net.add("Concat", *parts, axis=0))
    assert (after(net, "fold-shapes").ops == "Relu Reshape") == folds


def test_lengths_of_two_inputs_that_agree_in_the_sample_stay_apart(after):
    net = OpenNet("h", "w", 4)
    net.inputs["y"] = ("w", "h")
    net.add("Reshape", "x", net.add("Concat", length(net, "y", 0), length(net, "y", 1), [4], axis=0))
    assert not after(net, "fold-shapes").made


def test_only_a_fixed_length_is_computed_with(after):
    net = OpenNet("n", 8)
    halves = [net.add("Div", length(net, "x", axis), 2) for axis in (0, 1)]
    assert after(net, "fold-shapes", *halves).ops == "Shape Cast Slice Cast Div Identity"


@pytest.mark.parametrize("seed", range(3))
def test_a_shift_before_a_padded_convolution_becomes_batchnorm(after, seed):
    net = OpenNet("n", 8, "h", "w", seed=seed)
    x = net.either("Mul", net.relu(net.conv("x", 8, 8)), 0.3)
    net.conv(net.either("Add", x, net.normal(8, 1, 1) if seed else 0.7), 8, 8, group=8)
    assert after(net, "fold-scales keep-blocked").ops == "Conv Relu BatchNormalization Conv"


def test_a_shift_for_each_column_is_no_batchnorm(after):
    net = OpenNet("n", 8, "h", 8)
    net.conv(net.add("Add", net.relu(net.conv("x", 8, 8)), net.normal(8)), 8, 8)
    assert not after(net, "fold-scales keep-blocked").made


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize(
    ("axes", "keep", "ops"),
    [([2, 3], 1, "GlobalAveragePool"), ([-1, -2], 0, "GlobalAveragePool Squeeze"), ([1, 2], 1, "ReduceMean")],
)
def test_a_mean_over_the_plane_becomes_a_pool(after, axes, keep, ops, opset):
    net = OpenNet("n", 8, "h", "w", opset=opset)
    net.with_axes("ReduceMean", "x", axes, keepdims=keep)
    assert after(net, "keep-blocked").ops == ops


@pytest.mark.parametrize("opset", [9, 17])
def test_boxes_are_decoded_along_the_long_axis(after, opset):
    net = OpenNet("n", "rows", 4, opset=opset)
    centre = net.add("Mul", net.sliced("x", 2, 0, 2), net.normal(2))
    half = net.add("Exp", net.add("Mul", net.sliced("x", 2, 2, 4), 0.2))
    boxes = net.add("Concat", net.add("Sub", centre, half), net.add("Add", centre, half), axis=2)
    left, _ = net.add("Split", boxes, outputs=2, axis=2)
    outcome = after(net, "turn-short-axes cancel-transposes", left, half)
    assert outcome.made == ["turn-short-axes"]
    assert outcome.ops.count("Transpose") == 3


def test_one_slice_is_not_worth_turning(after):
    net = OpenNet("n", "rows", 4)
    net.add("Softmax", net.sliced("x", 2, 0, 2))
    assert not after(net, "turn-short-axes").made


def halves(net, how):
    x = net.conv("x", 8, 32)
    x = net.add("Mul", x, net.add("Sigmoid", x))
    if how == "slices":
        return x, [net.sliced(x, 1, 0, 16), net.sliced(x, 1, -16, 99)]
    return x, net.add("Split", x, outputs=2, axis=1)


@pytest.mark.parametrize("how", ["split", "slices"])
def test_each_half_of_a_split_gets_its_own_convolution(after, how):
    net = OpenNet("n", 8, "h", "w")
    _, (a, b) = halves(net, how)
    net.add("Concat", a, b, net.conv(b, 16, 16), axis=1)
    assert after(net, "split-filters merge-siblings").ops == "Conv Sigmoid Mul Conv Sigmoid Mul Conv Concat"


def test_a_split_of_what_is_also_read_whole_stays(after):
    net = OpenNet("n", 8, "h", "w")
    whole, parts = halves(net, "split")
    assert not after(net, "split-filters", whole, *parts).made


def test_transposes_cancel_at_any_size(after):
    net = OpenNet("n", 8, "h", "w")
    x = net.add("MatMul", net.add("Transpose", "x", perm=[0, 2, 3, 1]), net.normal(8, 4))
    net.add("Transpose", net.add("Gelu" if net.opset >= 20 else "Erf", x), perm=[0, 3, 1, 2])
    assert after(net, "cancel-transposes").ops == "Conv Erf"


@pytest.mark.parametrize("opset", [9, 17])
def test_groups_are_reshaped_at_any_size(after, opset):
    net = OpenNet("n", 16, "w", opset=opset)
    net.add("Conv", "x", net.normal(16, 2, 3), group=8, pads=[1, 1])
    assert after(net, "regroup-filters").widths() == [(16, 8)]


def test_a_dense_convolution_is_not_regrouped(after):
    net = OpenNet("n", 12, "h", "w")
    net.add("Conv", "x", np.ones((12, 12, 1, 1), np.float32))
    assert not after(net, "regroup-filters").made
