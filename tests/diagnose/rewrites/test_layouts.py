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
    net.with_axes("ReduceMean", net.add("Add", "x", net.conv("x", 8, 8)), axes, keepdims=keep)
    assert after(net, "keep-blocked").ops == f"Conv Add {ops}"


def test_a_mean_over_a_plane_that_may_be_empty_stays(after):
    net = OpenNet("n", 8, "h", "w")
    net.with_axes("ReduceMean", "x", [2, 3])
    assert not after(net, "keep-blocked").made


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


def test_one_slice_is_not_worth_transposing(after):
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
    x = net.add("MatMul", net.add("Transpose", net.conv("x", 8, 8), perm=[0, 2, 3, 1]), net.normal(8, 4))
    net.add("Transpose", net.add("Gelu" if net.opset >= 20 else "Erf", x), perm=[0, 3, 1, 2])
    assert after(net, "cancel-transposes").ops == "Conv Conv Erf"


@pytest.mark.parametrize("opset", [9, 17])
def test_groups_are_reshaped_at_any_size(after, opset):
    net = OpenNet("n", 16, "w", opset=opset)
    net.add("Conv", "x", net.normal(16, 2, 3), group=8, pads=[1, 1])
    assert after(net, "regroup-filters").widths() == [(16, 1), (16, 1)]


def test_a_dense_convolution_is_not_regrouped(after):
    net = OpenNet("n", 12, "h", "w")
    net.add("Conv", "x", np.ones((12, 12, 1, 1), np.float32))
    assert not after(net, "regroup-filters").made


@pytest.mark.parametrize(("plane", "made"), [((5, 7), True), ((5, "w"), False)])
def test_a_gate_is_spread_only_over_a_plane_of_a_fixed_size(after, plane, made):
    net = OpenNet("n", 8, *plane, opset=11)
    net.conv(net.either("Mul", "x", net.conv(net.add("GlobalAveragePool", "x"), 8, 8, 1)), 8, 8)
    assert bool(after(net, "spread-gates").made) == made


def test_shapes_that_follow_from_earlier_ones_fold_in_one_pass(after):
    net, x = OpenNet("n", 32, "h", "w"), "x"
    for _ in range(3):
        x = net.add("Slice", x, [0], net.add("Div", length(net, x, 1), 2), [1])
        x = net.add(
            "Reshape",
            x,
            net.add("Concat", length(net, x, 0), [-1], length(net, x, 2), length(net, x, 3), axis=0),
        )
    outcome = after(net, "fold-shapes")
    assert (outcome.made, outcome.ops) == (["fold-shapes"], " ".join(["Slice Reshape"] * 3))


def test_a_computed_target_may_be_minus_one_and_is_no_length(after):
    net = OpenNet("n", "h", "w")
    target = net.add("Sub", net.add("Mul", length(net, "x", 0), 0), 1)
    flat, doubled = (net.add("Reshape", x, target) for x in ("x", net.add("Concat", "x", "x", axis=0)))
    rows = net.add("Reshape", doubled, net.add("Concat", length(net, flat, 0), [-1], axis=0))
    assert after(net, "fold-shapes", rows).ops.count("Shape") == 1


def test_the_rank_behind_a_squeeze_of_every_axis_is_not_trusted(after):
    net = OpenNet("n", "h", 3)
    net.add("Shape", net.add("Shape", net.add("Squeeze", "x")))
    assert not after(net, "fold-shapes").made


@pytest.mark.parametrize(("back", "made"), [((2, 3), True), ((3, 2), False)])
def test_a_channel_shuffle_becomes_a_gather_if_the_plane_is_restored(after, back, made):
    net = OpenNet("n", 6, "h", "w")
    n, _, *plane = lengths = [length(net, "x", axis) for axis in range(4)]
    cut = net.add("Reshape", "x", net.add("Concat", n, [2, 3], *plane, axis=0))
    target = net.add("Concat", n, [-1], *(lengths[axis] for axis in back), axis=0)
    net.add("Reshape", net.add("Transpose", cut, perm=[0, 2, 1, 3, 4]), target)
    assert (after(net, "shuffle-as-gather").ops == "Gather") == made
