"""TFLite, OpenVINO IR and ncnn in their own engines, against the hardware's count of each library alone."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from layerlag.diagnose import LayerlagError, assert_fast, compare, diagnose, optimize
from layerlag.diagnose.diagnosis.diagnosis import diagnose_source
from layerlag.diagnose.diagnosis.dispatch import diagnose_model, require_complete
from layerlag.diagnose.engines.deployment import Deployment
from layerlag.diagnose.engines.protocol import TrapBudget
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.formats.source import FileSource
from layerlag.probes.machine import host_machine

from support.counted_runs import without_traps
from support.deployed_files import (
    CHAINS,
    ENGINES,
    EXTRAS,
    Tflite,
    faulty,
    image_for,
    ncnn_chain,
    openvino,
    save_ncnn,
    tagged,
)
from support.extras import require
from support.penalty import skip_without_traps

BY_ITSELF = """
import sys
from pathlib import Path
from layerlag.probes import count_subnormal_ops
from support.deployed_files import image_for, loaded
with count_subnormal_ops(cap=None):  # OpenVINO's executors keep the mode that they start in
    run, image = loaded(Path(sys.argv[1]), xnnpack=False), image_for("ncnn")
    run(image)
    with count_subnormal_ops(cap=None) as counted:
        run(image)
print(counted.total)
"""


@pytest.fixture(params=CHAINS)
def name(request):
    skip_without_traps()
    require(EXTRAS[request.param])
    return request.param


def only(*names):
    return pytest.mark.parametrize("name", names, indirect=True)


def counted(name, path, **options):
    options = {"inputs": image_for(name), "deploy": ENGINES[name], "measure": False, **options}
    return diagnose_model(path, None, Options(**options))


def count_by_itself(path):
    tests = str(Path(__file__).parents[2])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([tests, os.environ.get("PYTHONPATH", "")])}
    return int(subprocess.check_output([sys.executable, "-P", "-c", BY_ITSELF, path], env=environment))


@pytest.mark.parametrize(
    ("name", "small"),
    [("tflite", 1e-39), ("ncnn", 1e-39), ("ncnn", 2e-38), ("openvino", 2e-38)],
    indirect=["name"],
)
def test_the_count_is_the_hardwares_and_a_decoy_is_not_blamed(name, small, tmp_path):
    path = CHAINS[name](tmp_path, faulty(small))
    report = counted(name, path)
    assert report.summary.subnormal_ops == pytest.approx(count_by_itself(path), rel=0.02)
    assert report.reaches("problem") and report.format == name
    assert [(cause.tensor, cause.channels) for cause in report.causes] == [("conv1.weight", [0, 1])]
    ops = {layer.name: layer.subnormal_ops for layer in report.layers}
    assert ops["conv0"] == 0 < ops["conv1"] and sum(ops.values()) == report.summary.subnormal_ops
    assert [layer.flops for layer in report.layers] == [2 * 8 * 8 * weight.size for weight in faulty()]


@only("ncnn")
def test_a_decoy_in_the_stalling_layer_of_a_heavy_run_is_not_blamed(name, tmp_path, monkeypatch):
    monkeypatch.setattr("layerlag.diagnose.subnormals.run_analysis._TRIAL_TRAPS", 1)
    weights = [weight[..., :1, :1].copy() for weight in faulty(1.0)]
    weights[0][0] = 1e-39
    weights[1][8:] = 0.1
    weights[2][:] = 0.1
    weights[0][8:], weights[1][:, 8:] = 0, 1e-39
    options = Options(inputs=image_for(name), measure=False)
    report = diagnose_source(FileSource(ncnn_chain(tmp_path, weights)), options, host_machine())
    assert [cause.tensor for cause in report.causes] == ["conv0.weight"]


def test_a_healthy_model_is_clear_and_its_layers_are_timed(name, tmp_path):
    report = diagnose(CHAINS[name](tmp_path, faulty(1.0, decoy=1.0)))
    assert report.summary.engine == EXTRAS[name] and not report.reaches("suspect")
    assert {row.basis for row in report.deployments} == {"hardware"}
    assert [layer.name for layer in report.layers if layer.seconds is not None] == ["conv0", "conv1", "conv2"]


@only("tflite")
def test_xnnpack_gives_the_verdict_and_the_other_kernels_a_row_and_a_warning(name, tmp_path):
    report = counted(name, path := CHAINS[name](tmp_path, faulty(1e-39)), deploy=None)
    rows = {row.engine: row.subnormal_ops for row in report.deployments}
    assert rows == {"litert": 0, "litert-builtin": counted(name, path).summary.subnormal_ops}
    (finding,) = (finding for finding in report.findings if finding.severity != "note")
    assert (finding.code, finding.severity) == ("other-deployment", "suspect")
    assert "conv1.weight" in finding.message


@only("tflite")
def test_an_operator_that_xnnpack_leaves_out_stalls_by_default(name, tmp_path):
    net = Tflite()
    small = net.stored("small", np.full(3, 1e-20, np.float32))
    value = net.layer("MUL", [net.input("image", (1, 8, 8, 3)), small], "scaled", shape=(1, 8, 8, 3))
    options = {"radius": 1, "bias": 1.0, "alpha": 1.0, "beta": 1.0}
    net.layer("LOCAL_RESPONSE_NORMALIZATION", [value], "norm", "LocalResponseNormalizationOptions", **options)
    report = counted(name, net.save(tmp_path / "net.tflite"), deploy=None)
    assert report.summary.engine == "litert"
    assert [layer.name for layer in report.layers if layer.subnormal_ops] == ["norm"]
    assert report.causes[0].tensor == "small"


def test_the_recipe_flushes(name, tmp_path):
    report = counted(name, CHAINS[name](tmp_path, faulty()), flushed=True)
    assert report.summary.subnormal_ops == 0 and report.deployments[0].max_output_change < 1e-6


@only("ncnn")
def test_compare_and_assert_fast(name, tmp_path):
    slow, fast = ncnn_chain(tmp_path, faulty()), ncnn_chain(tmp_path, faulty(1.0, 1.0), name="fast")
    report = compare(slow, fast, image_for(name))
    assert report.first_difference == "conv1" and f"slow only {slow}" in report.conclusion
    with pytest.raises(AssertionError, match=r"conv1\.weight"):
        assert_fast(slow, image_for(name))
    baseline = assert_fast(fast, image_for(name))
    wider = ncnn_chain(tmp_path, [*faulty(1.0, 1.0), faulty(1.0, 1.0)[2]], name="wider")
    with pytest.raises(AssertionError, match="regression"):
        assert_fast(wider, image_for(name), baseline=baseline)


def test_a_run_that_fails_in_openvino_is_no_all_clear(tmp_path):
    require("openvino")
    library, op = openvino()
    x = op.parameter([1, -1], np.float32, name="x")
    model = library.Model([op.reshape(op.relu(x), [2, -1], special_zero=False)], [x])
    library.save_model(model, path := tmp_path / "halves.xml")
    assert assert_fast(path, shape=(1, 8)).layers
    with pytest.raises(LayerlagError, match=r"(?i)reshape"):
        assert_fast(path, shape=(1, 7))


@only("ncnn")
def test_a_wrong_shape_is_refused(name, tmp_path):
    lines = ["Input in 0 1 x", "Pooling pool 1 1 x y 1=2 2=2", "InnerProduct dense 1 1 y z 0=2 2=96"]
    path = save_ncnn(tmp_path / "dense.param", lines, [tagged(np.ones(96, np.float32))])
    assert assert_fast(path, shape=(3, 8, 8)).layers[-1].flops == 2 * 96
    with pytest.raises(LayerlagError, match=r"dense has weights of shape \[2, 48\], and gets \[3, 2, 2\]"):
        assert_fast(path, shape=(3, 4, 4))


@only("ncnn")
def test_a_state_is_fed_back_by_its_blobs_name(name, tmp_path):
    lines = ["Input in 0 1 state 0=64", "BinaryOp decay 1 1 state next 0=2 1=1 2=1.0e-10"]
    path, ones = save_ncnn(tmp_path / "net.param", lines, []), np.ones((1, 64), np.float32)
    report = counted(name, path, inputs=ones, state="next=state", steps=5)
    assert [bool(step.subnormal_ops) for step in report.steps][:4] == [False, False, False, True]


@only("ncnn")
def test_where_the_traps_run_out_the_count_is_a_lower_bound(name, tmp_path, monkeypatch):
    record = Deployment.record
    monkeypatch.setattr(Deployment, "record", lambda self, feeds, _: record(self, feeds, TrapBudget(5, 5)))
    options = Options(inputs=image_for(name), measure=False)
    report = diagnose_source(FileSource(ncnn_chain(tmp_path, faulty())), options, host_machine())
    assert report.summary.hardware_ops is None and any("lower bound" in note for note in report.notes)


def test_a_host_that_cannot_count_says_so(tmp_path, monkeypatch):
    require("ncnn")
    without_traps(monkeypatch)
    monkeypatch.setattr("layerlag.diagnose.engines.deployment.call_in_engine", lambda _, work: work())

    def report_on(weights):
        options = Options(inputs=image_for("ncnn"), measure=False)
        return diagnose_source(FileSource(ncnn_chain(tmp_path, weights)), options, host_machine())

    unsure = report_on(faulty())
    assert unsure.reaches("suspect") and unsure.deployments[0].basis == "estimated"
    with pytest.raises(LayerlagError, match="could not check"):
        require_complete(unsure, "")
    require_complete(report_on([np.ones((16, 3, 1, 1), np.float32)]), "")


@only("tflite")
def test_a_second_signature_with_weights_of_its_own_is_no_all_clear(name, tmp_path):
    net = Tflite()
    for graph in (net.graph, second := net.schema.SubGraphT()):
        net.graph, graph.name = graph, "decode"
        graph.tensors, graph.operators, graph.inputs = [], [], []
        net.layer("MUL", [net.input("x", (8,)), net.stored("w", np.ones(8, np.float32))], "y")
    net.model.subgraphs.append(second)
    with pytest.raises(LayerlagError, match=r"could not check.*decode"):
        assert_fast(net.save(tmp_path / "net.tflite"))


@only("ncnn")
def test_what_needs_a_graph_gives_a_next_step(name, tmp_path):
    path = ncnn_chain(tmp_path, faulty())
    with pytest.raises(LayerlagError, match="runs only in ncnn, and not in onnxruntime"):
        diagnose(path, deploy="onnxruntime")
    with pytest.raises(LayerlagError, match="converted from"):
        optimize(path, tmp_path / "fast.onnx")


@only("ncnn")
def test_a_bias_that_stalls_only_once_its_weights_are_cleaned_is_a_cause_too(name, tmp_path):
    lines = [
        "Input in 0 1 x",
        "Convolution conv 1 1 x y 0=16 1=1 5=1 6=48",
        "BinaryOp scale 1 1 y z 0=2 1=1 2=3.0",
    ]
    tiny = np.full(48, 1e-39, np.float32)
    report = counted(name, save_ncnn(tmp_path / "net.param", lines, [tagged(tiny), tiny[:16].tobytes()]))
    assert [cause.tensor for cause in report.causes] == ["conv.weight", "conv.bias"]
    assert sum(cause.share for cause in report.causes) == pytest.approx(1)


@only("tflite")
def test_a_model_with_resource_variables(name, tmp_path):
    net = Tflite()
    x, weights = net.input("x", (8,)), net.stored("w", np.full(8, 1e-39, np.float32))
    handle = net.layer("VAR_HANDLE", [], "state", "VarHandleOptions", container="", sharedName="state")
    net.graph.tensors[handle].type = net.schema.TensorType.RESOURCE
    net.layer("ASSIGN_VARIABLE", [handle, x], "assign")
    net.graph.operators[-1].outputs = []
    net.layer("MUL", [net.layer("READ_VARIABLE", [handle], "read", shape=(8,)), weights], "y", shape=(8,))
    report = counted(name, net.save(tmp_path / "net.tflite"), inputs=np.ones(8, np.float32))
    assert [layer.name for layer in report.layers if layer.subnormal_ops] == ["y"]


@only("ncnn")
def test_ncnn_gives_its_own_reason_for_refusing_a_file(name, tmp_path):
    path = save_ncnn(tmp_path / "old.param", ["Input in 0 1 x 0=4 1=4", "Softmax soft 1 1 x y 0=1"], [])
    with pytest.raises(LayerlagError, match="param is too old"):
        counted(name, path, inputs=np.ones((1, 4, 4), np.float32))


@only("ncnn")
def test_a_param_may_start_with_a_byte_order_mark(name, tmp_path):
    path = ncnn_chain(tmp_path, faulty())
    path.write_text(path.read_text(), "utf-8-sig")
    report = counted(name, path)
    assert report.causes[0].tensor == "conv1.weight" and any("byte-order" in note for note in report.notes)
