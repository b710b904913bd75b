"""The commands on Caffe and MXNet pairs, with each cleaned file loaded by an outside reader."""

import numpy as np
import pytest

from layerlag.diagnose import clean, compare, diagnose, scan
from layerlag.diagnose.formats import caffe, mxnet

from support import mxnet_reference
from support.caffe_files import run_in_opencv, write_net
from support.extras import require
from support.lowered import assert_matches, lower, run
from support.mxnet_files import CONV, write_symbol
from support.mxnet_reference import in_mxnet

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((1, 3, 16, 16), np.float32)
FIRST, SECOND = (
    RANDOM.standard_normal((4, 3, 3, 3), np.float32),
    RANDOM.standard_normal((32, 4, 3, 3), np.float32),
)
# Half of these gains are subnormal.
GAINS = np.uint32([0x3F800000, 1 << 16, 0x3F800000, 1 << 17]).view(np.float32)


def write_caffe(folder, gains):
    folder.mkdir()
    options = "convolution_param {{ num_output: {} kernel_size: 3 bias_term: false }}".format
    statistics = np.zeros(4), np.full(4, 500), np.float32([500])
    layers = [
        ("Convolution", "data", options(4), [FIRST]),
        ("BatchNorm", "l0", "", statistics),
        ("Scale", "l1", "", [gains]),
        ("ReLU", "l2", "", []),
        ("Convolution", "l3", options(32), [SECOND]),
    ]
    return write_net(folder, X.shape, layers)


@pytest.fixture
def decayed(tmp_path):
    return write_caffe(tmp_path / "decayed", GAINS)


def test_caffe_scale_is_blamed_and_opencv_loads_the_cleaned_pair(decayed, tmp_path):
    assert {tensor.name: tensor.subnormal for tensor in scan(decayed[1]).files[0].tensors}["l2[0]"] == 2
    assert diagnose(decayed[0], X).causes[0].tensor == "l2[0]"
    report = clean(decayed[1], tmp_path / "clean.caffemodel", X)
    assert report.summary.subnormal_ops_before > 0 == report.summary.subnormal_ops_after
    cleaned = run_in_opencv(tmp_path / "clean.prototxt", tmp_path / "clean.caffemodel", X, ["l4"])
    assert_matches(cleaned, run(lower(caffe, *decayed), X))


def test_caffe_cost_follows_the_activations(decayed, tmp_path):
    _, healthy = write_caffe(tmp_path / "healthy", np.ones(4))
    swaps = [swap for swap in compare(decayed[1], healthy, X).swaps if swap.layer == "l4"]
    assert {(swap.weights, swap.activations) for swap in swaps if swap.subnormal_ops} == {
        ("slow", "slow"),
        ("fast", "slow"),
    }


def test_graph_alone_is_diagnosed_and_labelled(decayed):
    decayed[1].unlink()
    report = diagnose(decayed[0])
    assert report.summary.subnormal_ops == 0
    assert any("seeded" in note for note in report.notes)


def test_real_mxnet_loads_a_cleaned_checkpoint(tmp_path):
    second = ("Convolution", "out", "prelu out_weight", CONV[3] | {"num_filter": "32"})
    prelu = ("LeakyReLU", "prelu", "conv prelu_gamma", {"act_type": "prelu"})
    files = write_symbol(tmp_path / "net-symbol.json", [CONV, prelu, second]), tmp_path / "net-0007.params"
    mxnet.params.save(
        files[1], {"arg:conv_weight": FIRST, "arg:prelu_gamma": GAINS, "arg:out_weight": SECOND}
    )
    report = clean(files[1], tmp_path / "clean-0000.params", X)
    assert [change.tensor for change in report.changes] == ["prelu_gamma"]
    cleaned = in_mxnet(mxnet_reference.run_checkpoint, tmp_path / "clean", X)
    assert_matches(cleaned, run(lower(mxnet, *files, data=X.shape), X))


def test_mxnet_weights_saved_as_npz_are_timed_in_mxnet(tmp_path):
    require("mxnet")
    symbol = write_symbol(tmp_path / "net-symbol.json", [CONV])
    np.savez(tmp_path / "net-0000.npz", **{"arg:conv_weight": FIRST})
    assert diagnose(tmp_path / "net-0000.npz", X, graph=symbol).summary.engine_seconds["mxnet"] > 0
