"""Each proposed change computes what the file does, on an input that the proposal never saw."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from onnx import numpy_helper

from layerlag.diagnose.advice.excerpts import whole_model
from layerlag.diagnose.advice.proposals import propose, reorders
from layerlag.diagnose.advice.stopwatch import Stopwatch
from layerlag.diagnose.engines.onnxruntime.attribution import EngineNode, Profile
from layerlag.diagnose.engines.onnxruntime.sessions import open_session, session_options
from layerlag.diagnose.model.graph import to_onnx
from layerlag.diagnose.rewrites.editor import Editor

from support.explained import Net, profiled


def applied(model, path, proposal):
    """The changed graph, once its outputs have matched those of the file, with no optimisation of either."""
    draft = Editor(model)
    for site in proposal.sites:
        site.apply(draft)
    changed = to_onnx(draft.graph(model.plan.steps, model.plan.graph.inputs, model.plan.graph.outputs))
    feeds = {"x": np.random.default_rng(9).standard_normal(model.shape("x"), np.float32) * 3}
    expected, actual = (
        open_session(each, session_options(False)).run(None, feeds) for each in (path, changed)
    )
    for old, new in zip(expected, actual, strict=True):
        np.testing.assert_allclose(new, old, atol=2e-5 * np.abs(old).max())
    return changed.graph


@pytest.fixture
def change(tmp_path):
    def build(net, code, *outputs):
        model = profiled(path := net.save(tmp_path / "net.onnx", *outputs))
        proposal = next((each for each in propose(model) if each.code == code and each.sites), None)
        return proposal and applied(model, path, proposal)

    return build


def weight_shapes(graph, op="Conv"):
    stored = {tensor.name: numpy_helper.to_array(tensor).shape for tensor in graph.initializer}
    return [stored[node.input[1]][:2] for node in graph.node if node.op_type == op]


def operators(graph):
    return [node.op_type for node in graph.node if node.op_type != "Identity"]


@pytest.mark.parametrize(("bias", "width"), [(0, 8), (0.5, 16)])
def test_dead_filters_go_and_their_constants_survive_a_padded_border(change, bias, width):
    net = Net(1, 8, 6, 6)
    net.conv(net.relu(net.conv("x", 8, 32, dead=range(3, 27), bias=bias)), 32, 8)
    assert weight_shapes(change(net, "dead-channels")) == [(width, 8), (8, width)]


def test_dead_channels_of_an_output_are_put_back(change):
    net = Net(1, 8, 6, 6)
    net.add("Sigmoid", net.conv("x", 8, 32, dead=range(24)))
    assert weight_shapes(change(net, "dead-channels")) == [(8, 8)]


def test_a_zero_gamma_kills_a_channel(change):
    net = Net(1, 8, 6, 6)
    x = net.batchnorm(net.relu(net.conv("x", 8, 32)), 32, gamma=np.repeat(np.float32([1, 0]), [7, 25]))
    net.conv(x, 32, 8)
    assert weight_shapes(change(net, "dead-channels")) == [(8, 8), (8, 8)]


def test_channels_that_no_filter_reads_go(change):
    net = Net(1, 8, 6, 6)
    net.conv(net.relu(net.conv("x", 8, 32)), 32, 8, name="reader")
    net.weights["reader.1"][:, 8:] = 1e-30
    assert weight_shapes(change(net, "dead-channels")) == [(8, 8), (8, 8)]


@pytest.mark.parametrize(
    ("other_dead", "expected"),
    [(range(8, 32), [(16, 8), (16, 8), (8, 16)]), (range(16), [(16, 8), (16, 8), (8, 32)])],
)
def test_a_residual_channel_is_dead_only_in_both_branches(change, other_dead, expected):
    net = Net(1, 8, 6, 6)
    total = net.add(
        "Add", net.conv("x", 8, 32, dead=range(16, 32), bias=0), net.conv("x", 8, 32, dead=other_dead, bias=0)
    )
    net.conv(total, 32, 8)
    assert weight_shapes(change(net, "dead-channels")) == expected


def test_a_constant_stops_being_one_in_a_padded_depthwise_layer(change):
    net = Net(1, 8, 6, 6)
    net.conv(net.conv(net.conv("x", 8, 32, dead=range(24)), 32, 32, group=32), 32, 8)
    assert weight_shapes(change(net, "dead-channels")) == [(8, 8), (32, 1), (8, 32)]


@pytest.mark.parametrize("op", ["Gemm", "MatMul"])
def test_dead_units_of_a_matrix_product_go(change, op):
    net = Net(3, 16)
    first = net.normal(16, 32)
    first[:, 5:] = 0
    hidden = net.add("Add", net.add(op, "x", first), net.normal(32))
    net.add(op, net.add("Tanh", hidden), net.normal(32, 4))
    assert weight_shapes(change(net, "dead-channels"), op) == [(16, 8), (8, 4)]


def test_padding_passes_through_a_squeeze_and_excite_block(change):
    net = Net(1, 33, 6, 6)
    x = net.add("PRelu", net.conv(net.conv("x", 33, 33, 1), 33, 33, group=33), net.normal(33, 1, 1))
    gate = net.add("Sigmoid", net.conv(net.add("GlobalAveragePool", x), 33, 33, 1))
    scaled = net.add("Div", net.add("Mul", x, gate), 2 + np.abs(net.normal(33, 1, 1)))
    last = net.conv(scaled, 33, 10)
    graph = change(net, "unaligned-channels", last, scaled)
    assert weight_shapes(graph) == [(40, 40), (40, 1), (40, 40), (10, 40)]


@pytest.mark.parametrize(("pad", "group", "left"), [(False, 1, []), (False, 4, []), (True, 1, ["Add"])])
def test_batchnorm_folds_forward_and_keeps_its_shift_before_padding(change, pad, group, left):
    net = Net(1, 16, 12, 12)
    x = net.add("Mul", net.batchnorm(net.relu("x"), 16), net.normal(16, 1, 1, scale=0.1) + 1)
    net.conv(x, 16, 16, pad=pad, group=group, bias=0)
    assert operators(change(net, "unfused-batchnorm")) == ["Relu", *left, "Conv"]


def test_batchnorm_folds_back_into_a_matrix_product(change):
    net = Net(256, 8)
    net.relu(net.batchnorm(net.add("Gemm", "x", net.normal(16, 8), transB=1), 16))
    assert operators(change(net, "unfused-batchnorm")) == ["Gemm", "Relu"]


def test_a_scale_folds_into_a_transposed_convolution_and_its_shift_stays(change):
    net = Net(1, 8, 12, 12)
    net.add("ConvTranspose", net.batchnorm(net.relu("x"), 8), net.normal(8, 16, 3, 3), strides=[2, 2])
    assert operators(change(net, "unfused-batchnorm")) == ["Relu", "Add", "ConvTranspose"]


@pytest.mark.parametrize(
    ("channels", "filters", "group", "shape"),
    [(32, 32, 16, (32, 8)), (12, 18, 3, (18, 12)), (8, 16, 8, (16, 1))],
)
def test_groups_are_reshaped(change, channels, filters, group, shape):
    net = Net(1, channels, 6, 6)
    net.conv("x", channels, filters, group=group)
    assert weight_shapes(change(net, "grouped-conv")) == [shape]


def test_a_one_dimensional_depthwise_layer_is_lifted(change):
    net = Net(2, 16, 40)
    net.add("Conv", "x", net.normal(16, 1, 5), group=16, pads=[3, 1], strides=[2], dilations=[2])
    assert operators(change(net, "grouped-conv")) == ["Reshape", "Conv", "Reshape"]


def test_transposes_cancel_around_a_channels_last_block(change):
    net = Net(1, 8, 5, 7)
    x = net.add("Transpose", "x", perm=[0, 2, 3, 1])
    hidden = net.add("Add", net.add("MatMul", x, net.normal(8, 8)), net.normal(8))
    net.add("Transpose", net.add("Softmax", net.add("Mul", hidden, x), axis=-1), perm=[0, 3, 1, 2])
    assert operators(change(net, "layout-conversion")) == ["Conv", "Add", "Mul", "Softmax"]


@pytest.mark.parametrize(("back", "exposed"), [([0, 2, 3, 1], False), ([0, 3, 1, 2], True)])
def test_transposes_stay_if_they_do_not_cancel_or_the_order_is_seen(change, back, exposed):
    net = Net(1, 8, 5, 7)
    between = net.relu(net.add("Transpose", "x", perm=[0, 2, 3, 1]))
    last = net.add("Transpose", between, perm=back)
    assert change(net, "layout-conversion", last, *[between] * exposed) is None


@pytest.mark.parametrize(("share", "named"), [(0.06, ["there", "back"]), (0.02, [])])
def test_transposes_that_follow_no_convolution_are_named_if_they_cost_much(tmp_path, share, named):
    net = Net(1, 16, 8, 8)
    x = net.add("Transpose", "x", perm=[0, 2, 3, 1], name="there")
    net.conv(net.add("Transpose", net.add("CumSum", x, np.array(3)), perm=[0, 3, 1, 2], name="back"), 16, 16)
    nodes = [EngineNode("", "Transpose", share, "there"), EngineNode("", "Conv", 1 - share, "conv0")]
    model = replace(profiled(net.save(tmp_path / "net.onnx")), profile=Profile(nodes, {"there": share}, {}))
    assert [layer for proposal in propose(model) for layer in proposal.layers] == named


def test_prelu_is_expanded_where_it_forces_reorders(tmp_path, monkeypatch):
    net = Net(1, 16, 24, 24)
    net.conv(net.add("PRelu", net.conv("x", 16, 16, 1), net.normal(16, 1, 1)), 16, 16, 1)
    model = profiled(path := net.save(tmp_path / "net.onnx"))
    if not any(node.op_type == "ReorderOutput" for node in model.profile.nodes):
        pytest.skip("onnxruntime has no blocked layout on this CPU")
    monkeypatch.setattr(reorders, "_NOTICEABLE", 0.0)
    proposal = next(reorders.propose(model))
    assert "2 times between layers" in proposal.observation
    assert "PRelu" not in operators(applied(model, path, proposal))


BLOCKS = {
    "conv": lambda net, x, n: net.conv(x, n, n, dead=range(n - 3)),
    "unbiased": lambda net, x, n: net.conv(x, n, n, 1, dead=range(2, n), bias=0),
    "depthwise": lambda net, x, n: net.conv(x, n, n, group=n),
    "grouped": lambda net, x, n: net.conv(x, n, n, group=3),
    "residual": lambda net, x, n: net.add("Add", x, net.conv(x, n, n, dead=range(n - 5))),
    "batchnorm": lambda net, x, n: net.batchnorm(x, n),
    "gate": lambda net, x, n: net.add("Mul", x, net.add("HardSigmoid", x)),
    "clip": lambda net, x, n: net.add("Clip", x, "", np.array(0.25, np.float32)),
    "prelu": lambda net, x, n: net.add("PRelu", x, net.normal(n, 1, 1)),
    "shift": lambda net, x, n: net.add("Sub", net.normal(1, n, 1, 1), x),
    "spatial": lambda net, x, n: net.add("Mul", x, net.normal(4, 4)),
    "pool": lambda net, x, n: net.add(
        "AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1
    ),
    "softmax": lambda net, x, n: net.add("Softmax", x, axis=1),
    "turn": lambda net, x, n: net.add("Transpose", x, perm=[0, 1, 3, 2]),
}


@settings(
    max_examples=80, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
@given(
    st.lists(st.sampled_from(sorted(BLOCKS)), min_size=1, max_size=6),
    st.sampled_from([21, 24]),
    st.booleans(),
)
def test_every_proposal_for_a_random_network_keeps_its_outputs(tmp_path, blocks, width, closed):
    net = Net(2, width, 4, 4)
    x = BLOCKS["conv"](net, "x", width)
    for block in blocks:
        x = BLOCKS[block](net, x, width)
    if closed:
        net.conv(x, width, 8)
    model = profiled(path := net.save(tmp_path / "net.onnx"))
    for proposal in propose(model):
        applied(model, path, proposal)


def test_dead_filters_beside_a_shortcut_are_skipped_and_their_channels_stay(change):
    net = Net(1, 8, 6, 6)
    x = net.conv("x", 8, 32)
    net.conv(net.add("Add", x, net.conv(x, 32, 32, dead=range(3, 27))), 32, 8)
    assert weight_shapes(change(net, "dead-channels")) == [(32, 8), (8, 32), (8, 32)]


def test_a_hidden_width_is_padded_without_a_convolution_and_the_classes_are_not(change):
    net = Net(4, 16)
    net.add("MatMul", net.relu(net.add("MatMul", "x", net.normal(16, 33))), net.normal(33, 10))
    assert weight_shapes(change(net, "unaligned-channels"), "MatMul") == [(16, 40), (40, 10)]


def grouped_dead_filters(net):
    return net.conv("x", 32, 32, dead=range(24), group=2)


def frozen_batchnorm(net):
    scaled = net.add("Mul", net.relu(net.conv("x", 32, 32)), net.normal(32, 1, 1))
    return net.add("Add", scaled, net.normal(32, 1, 1))


def channels_last_norm(net):
    turned = net.add("Transpose", net.conv("x", 32, 32), perm=[0, 2, 3, 1])
    centred = net.add("Sub", turned, net.add("ReduceMean", turned, axes=[3]))
    return net.add("Transpose", centred, perm=[0, 3, 1, 2])


@pytest.mark.parametrize(
    ("flaw", "code"),
    [
        (grouped_dead_filters, "dead-channels"),
        (frozen_batchnorm, "unfused-batchnorm"),
        (channels_last_norm, "layout-conversion"),
    ],
)
def test_a_flaw_is_told_with_its_cost_even_where_no_change_can_be_built(tmp_path, flaw, code):
    net = Net(1, 32, 28, 28)
    net.add("Softmax", net.relu(net.conv(net.relu(flaw(net)), 32, 32)))
    told = [each for each in propose(profiled(net.save(tmp_path / "net.onnx"))) if not each.quiet]
    assert any(each.code == code and "measured" in each.observation for each in told)


def test_weights_that_are_inputs_stay_so_in_every_trial_but_the_one_that_cures_it(tmp_path):
    net = Net(1, 8, 28, 28)
    net.batchnorm(net.conv("x", 8, 8), 8)
    file = onnx.load(path := net.save(tmp_path / "net.onnx"))
    file.graph.input.extend(
        onnx.helper.make_tensor_value_info(each.name, each.data_type, each.dims)
        for each in file.graph.initializer
    )
    onnx.save(file, path)
    model = profiled(path)

    def listed(sites):
        with Stopwatch(model, thorough=False).session(whole_model(model), sites) as session:
            return len(session.get_overridable_initializers())

    proposals = [each for each in propose(model) if each.code == "unfused-batchnorm"]
    assert (listed([]), [listed(each.sites) for each in proposals]) == (6, [2, 0])
