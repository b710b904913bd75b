"""How symbols bind to weights, what is skipped, and what is refused."""

import json
import pickle
import zlib

import numpy as np
import pytest

from layerlag.diagnose.formats import mxnet
from layerlag.diagnose.model.values import Skipped
from layerlag.kernels.errors import LayerlagError

from support.lowered import assert_matches, lower, optimised_operators, run
from support.mxnet_files import CONV, NORM, WEIGHTS, write_symbol, write_weights
from support.real_models import real_model

X = np.random.default_rng(0).standard_normal((1, 3, 6, 6), np.float32)
DENSE = ("FullyConnected", "fc", "bn fc_weight", {"num_hidden": "2", "no_bias": "1"})


@pytest.fixture
def pair(tmp_path):
    def write(layers, weights=WEIGHTS, **options):
        return write_symbol(tmp_path / "net.json", layers, **options), write_weights(
            tmp_path / "net.params", **weights
        )

    return write


def model_of(symbol, weights):
    return mxnet.read_model(symbol, mxnet.read(weights))


def stored(graph):
    return {constant.tensor for constant in graph.constants.values()} - {None}


def test_batch_norm_and_a_clamp_fuse_into_the_convolution(pair):
    clamp = [
        ("_maximum_scalar", "low", "bn", {"scalar": "0"}),
        ("_minimum_scalar", "high", "low", {"scalar": "6"}),
    ]
    graph = lower(mxnet, *pair([CONV, NORM, *clamp]), data=X.shape)
    assert optimised_operators(graph) == {"FusedConv": 1}
    assert [(node.op, node.layer) for node in graph.nodes] == [layer[:2] for layer in (CONV, NORM, *clamp)]


def test_prelu_goes_by_its_own_name(pair):
    prelu = ("LeakyReLU", "act", "conv bn_gamma", {"act_type": "prelu"})
    assert lower(mxnet, *pair([CONV, prelu]), data=X.shape).nodes[-1].op == "PReLU"


def test_fixed_gamma_is_not_read(pair):
    files = pair([CONV, NORM])
    assert stored(lower(mxnet, *files, data=X.shape)) == set(WEIGHTS) - {"bn_gamma"}
    assert mxnet.graph_tensors(files[0])["bn_gamma"] == "statistic"
    files = pair([CONV, (*NORM[:3], {"fix_gamma": "False"})])
    assert stored(lower(mxnet, *files, data=X.shape)) == set(WEIGHTS)
    assert list(mxnet.graph_tensors(files[0]).values()) == ["filters", *["weight"] * 2, *["statistic"] * 2]


@pytest.mark.parametrize("key", ["param", "attr", "attrs"])
@pytest.mark.parametrize("kernel", ["(3,3)", "(3L, 3L)", "[3, 3]", [3, 3]])
def test_every_spelling_of_an_old_graph_gives_the_same_outputs(pair, key, kernel):
    expected = run(lower(mxnet, *pair([CONV, NORM]), data=X.shape), X)
    options = {"kernel": kernel, "num_filter": 4, "no_bias": "1", "stride": "()", "layout": "None"}
    old = [(*CONV[:3], options), ("BatchNorm", "bn", "conv bn_gamma bn_beta", {})]
    assert_matches(run(lower(mxnet, *pair(old, key=key), data=X.shape), X), expected)


def test_channels_last_convolution_matches_channels_first(pair, tmp_path):
    symbol, weights = pair([CONV])
    [expected] = run(lower(mxnet, symbol, weights, data=X.shape), X)
    filters = mxnet.read(weights).tensors["conv_weight"].load()
    mxnet.params.save(weights, {"arg:conv_weight": filters.transpose(0, 2, 3, 1)})
    write_symbol(symbol, [(*CONV[:3], CONV[3] | {"layout": "NHWC"})])
    assert model_of(symbol, weights).network.inputs[0].shape == (None, None, None, 3)
    last = X.transpose(0, 2, 3, 1)
    assert_matches(
        run(lower(mxnet, symbol, weights, data=last.shape), last), [expected.transpose(0, 2, 3, 1)]
    )


def test_running_statistics_stand_in_for_moving_ones_with_a_note(pair):
    respelled = {name.replace("moving", "running"): shape for name, shape in WEIGHTS.items()}
    model = model_of(*pair([CONV, NORM], respelled))
    assert {"bn_running_mean", "bn_running_var"} < stored(model.network.lower({"data": X.shape}))
    assert "bn_moving_mean is read from bn_running_mean" in model.notes[0]


def test_half_precision_weights_run_in_float32_with_a_note(pair):
    symbol, weights = pair([CONV])
    mxnet.params.save(weights, {"arg:conv_weight": np.ones((4, 3, 3, 3), np.float16)})
    model = model_of(symbol, weights)
    assert (run(model.network.lower({"data": X.shape}), np.ones_like(X))[0] == 27).all()
    assert model.notes == ["Its float16 weights were run in float32."]


def test_one_error_names_every_tensor_that_does_not_match(pair):
    weights = WEIGHTS | {"bn_beta": (5,), "conv_weight": (4, 3, 5, 5)}
    del weights["bn_moving_var"]
    with pytest.raises(LayerlagError) as refusal:
        lower(mxnet, *pair([CONV, NORM, DENSE], weights), data=X.shape)
    for part in (
        "lacks bn_moving_var, fc_weight",
        "conv_weight is 4x3x5x5 and not 4x3x3x3",
        "bn_beta is 5 and",
    ):
        assert part in str(refusal.value)


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ((1, 3, 7, 7), "fc_weight is 2x64 and not 2x100"),
        ((1, 3, 2, 2), "window is larger than its 2x2 input"),
        ((1, 108), "needs an input of 4 axes"),
        ((1, 3, 10**6, 10**6), "over the limit"),
    ],
)
def test_wrong_input_shape_names_the_cause_and_the_flag(pair, shape, cause):
    with pytest.raises(LayerlagError, match=f"{cause}.*--shape"):
        lower(mxnet, *pair([CONV, NORM, DENSE], WEIGHTS | {"fc_weight": (2, 64)}), data=shape)


def test_unknown_operator_is_skipped_with_what_depends_on_it(pair):
    layers = [CONV, ("ROIPooling", "bn", "conv rois", {}), DENSE, ("relu", "other", "data", {})]
    model = model_of(*pair(layers, WEIGHTS | {"fc_weight": (2, 64)}, heads=["fc", "other"]))
    graph = model.network.lower({"data": X.shape})
    assert [spec.name for spec in model.network.inputs] == ["data"]
    assert [(skipped.layer, skipped.has_weights) for skipped in graph.skipped] == [
        ("bn", False),
        ("fc", True),
    ]
    assert graph.skipped[0] == Skipped("bn", "the operator ROIPooling is not supported", False)
    assert graph.outputs == ["other_output", "conv_output"]
    assert [output.shape for output in run(graph, X)] == [X.shape, (1, 4, 4, 4)]


def test_graph_in_which_nothing_runs_is_refused(pair):
    with pytest.raises(LayerlagError, match=r"no layer that can run: at op, the operator Custom"):
        lower(mxnet, *pair([("Custom", "op", "data", {})]))


def test_labels_are_not_inputs_and_repeated_names_are_numbered(pair):
    layers = [CONV, ("relu", "conv", "conv", {}), ("SoftmaxOutput", "softmax", "conv softmax_label", {})]
    network = model_of(*pair(layers)).network
    assert [spec.name for spec in network.inputs] == ["data"]
    graph = network.lower({"data": X.shape})
    assert list(dict.fromkeys(node.layer for node in graph.nodes)) == ["conv", "conv#2", "softmax"]
    assert not graph.skipped


@pytest.mark.parametrize(
    ("before", "shape"),
    [
        (("_minus_scalar", "x", "data", {"scalar": "127.5"}), (None, 3, None, None)),
        (("transpose", "x", "data", {"axes": "(0, 3, 1, 2)"}), (None, None, None, 3)),
        (("Reshape", "x", "data", {"shape": "(-1, 3, 6, 6)"}), None),
    ],
)
def test_input_has_the_rank_and_channels_that_its_convolution_needs(pair, before, shape):
    [spec] = model_of(*pair([before, (*CONV[:2], "x conv_weight", CONV[3])])).network.inputs
    assert (spec.shape, spec.usual_shape) == (shape, None)


def test_dense_input_has_a_usual_shape_and_takes_any_of_its_size(pair):
    files = pair([("Flatten", "bn", "data", {}), DENSE], {"fc_weight": (2, X.size)})
    [spec] = model_of(*files).network.inputs
    assert (spec.shape, spec.usual_shape) == (None, (1, X.size))
    assert run(lower(mxnet, *files, data=X.shape), X)[0].shape == (1, 2)


def test_network_can_be_sent_to_a_worker(pair):
    network = model_of(*pair([CONV, NORM])).network
    sent = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(network)).lower({"data": X.shape})))
    assert_matches(run(sent, X), run(network.lower({"data": X.shape}), X))


def test_graph_with_no_weights_runs_on_the_same_seeded_ones_each_time(pair):
    symbol, _ = pair([CONV, NORM, DENSE])
    model = mxnet.read_model(symbol, None)
    assert model.network.seeded_weights and "seeded" in model.notes[0]
    graph = lower(mxnet, symbol, data=X.shape)
    assert stored(graph) == set()
    # Reports from other runs and releases are compared, so the seed may depend on the name alone.
    uniform = np.random.default_rng(zlib.crc32(b"bn_beta")).random(4, np.float32)
    np.testing.assert_allclose(graph.constants["bn_beta"].load(), 0.4 * uniform - 0.2, atol=1e-7)
    assert np.isfinite(run(graph, X)[0]).all()


@pytest.mark.parametrize("residual", [False, True])
def test_seeded_weights_keep_a_deep_network_in_range(tmp_path, residual):
    layers = [("relu", "x0", "data", {})]
    for n in range(120):
        layers.append(("Convolution", f"c{n}", f"x{n} w{n} b{n}", {"kernel": "(1, 1)", "num_filter": "16"}))
        layers.append(("BatchNorm", f"n{n}", f"c{n} g{n} h{n}", {"fix_gamma": "False"}))
        adds = residual and n % 2
        layers.append(
            ("_plus", f"x{n + 1}", f"n{n} x{n - 1}", {}) if adds else ("relu", f"x{n + 1}", f"n{n}", {})
        )
    data = np.random.default_rng(0).standard_normal((1, 16, 4, 4), np.float32)
    [output] = run(lower(mxnet, write_symbol(tmp_path / "deep.json", layers), data=data.shape), data)
    assert 0.01 < np.abs(output).max() < 100


def test_real_graph_from_mxnet_0_8_lowers():
    symbol = real_model("mx-legacy-tests") / "save_000800.json"
    graph = lower(mxnet, symbol, data=(2, 20))
    assert [node["name"] for node in json.loads(symbol.read_text())["nodes"] if node["op"] != "null"] == [
        node.layer for node in graph.nodes
    ]
    np.testing.assert_allclose(run(graph, np.ones((2, 20), np.float32))[0].sum(axis=1), 1, rtol=1e-5)
