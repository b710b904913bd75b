"""`--deploy`: each engine's verdict, against the hardware's count of a run through that engine's own API."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

from layerlag.diagnose import LayerlagError, assert_fast, clean, compare
from layerlag.diagnose.diagnosis.demo_models import write_demo_pair
from layerlag.diagnose.diagnosis.diagnosis import _slowdown_findings, diagnose_source
from layerlag.diagnose.diagnosis.dispatch import diagnose_model, require_complete
from layerlag.diagnose.diagnosis.measuring import Measurements
from layerlag.diagnose.engines.deployment import Deployment
from layerlag.diagnose.engines.registry import call_in_engine
from layerlag.diagnose.engines.registry import require as require_engines
from layerlag.diagnose.execution.opened_model import OpenedModel
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.experiments.model_time import ModelTime, time_model
from layerlag.diagnose.formats.source import FileSource
from layerlag.kernels.isa import host_lanes
from layerlag.probes.machine import host_machine
from layerlag.probes.timing import Ratio
from layerlag.probes.trap.counter import TrapCount

from support.cli import layerlag, layerlag_json
from support.counted_runs import without_traps
from support.extras import require
from support.networks import Net, decayed, normal, session
from support.penalty import skip_without_traps
from support.real_models import real_model

PRELUDE = """
import sys
import numpy as np
from layerlag.probes import count_subnormal_ops
model, feeds = sys.argv[1], dict(np.load(sys.argv[2]))
def show(run):
    run()
    with count_subnormal_ops() as counted:
        run()
    print(counted.total)
"""
BY_ITSELF = {
    "openvino": """
sys.modules["openvino.tools.ovc"] = None
import openvino
with count_subnormal_ops(cap=None):
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    compiled = openvino.Core().compile_model(model, "CPU", settings)
    show(lambda: compiled(feeds))
""",
    "mxnet": """
np.bool = bool
import mxnet as mx
symbol, weights, statistics = mx.model.load_checkpoint(model, 0)
bound = symbol.simple_bind(mx.cpu(), grad_req="null", data=feeds["data"].shape)
bound.copy_params_from(weights, statistics, allow_extra_params=True)
show(lambda: bound.forward(is_train=False, **feeds)[0].asnumpy())
""",
}


@pytest.fixture(autouse=True)
def with_traps():
    skip_without_traps()


def count_by_itself(engine, model, inputs):
    alone = {"MXNET_ENGINE_TYPE": "NaiveEngine", "OMP_NUM_THREADS": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}
    command = [sys.executable, "-c", PRELUDE + BY_ITSELF[engine], model, inputs]
    return int(subprocess.run(command, env=os.environ | alone, stdout=subprocess.PIPE, check=True).stdout)


def counted(model, inputs, deploy):
    return diagnose_model(model, None, Options(inputs=inputs, deploy=deploy, measure=False))


def two_faults(tiny=1e-21, subnormal=1e-40, size=8):
    """OpenVINO zeroes the subnormal weights of `first` as it loads, and pays for the underflows in `last`."""
    weights = [normal(16, 16, 3, 3, seed=seed, scale=0.1) for seed in range(3)]
    net = Net(normal(1, 16, size, size)).add(
        "first", "Conv", decayed(weights[0], np.s_[:, :8], subnormal), pads=[1] * 4
    )
    net.add("middle", "Conv", decayed(weights[1], [0], tiny), pads=[1] * 4)
    return net.add("last", "Conv", decayed(weights[2], np.s_[:, 0], tiny), pads=[1] * 4)


def saved(net, folder, name="net.onnx"):
    np.savez(folder / "inputs.npz", **net.feeds)
    return net.save(folder, name), folder / "inputs.npz"


def test_engines_side_by_side(tmp_path):
    require("openvino"), require("opencv")
    model, inputs = saved(two_faults(size=24), tmp_path)  # a smaller run is mostly OpenVINO's overhead
    engines = ["--deploy", "openvino", "--deploy", "opencv", "--deploy", "onnxruntime"]
    target = "intel-avx2" if host_lanes() == 16 else "intel-avx512"
    report = layerlag_json("diagnose", model, "--input", inputs, "--target", target, *engines, code=1)
    own, flushing, default = rows = report["deployments"]
    assert [row["engine"] for row in rows] == engines[1::2] and all(row["seconds"] > 0 for row in rows)
    assert (
        own["subnormal_ops"]
        == report["summary"]["subnormal_ops"]
        == count_by_itself("openvino", model, inputs)
    )
    assert default["subnormal_ops"] > own["subnormal_ops"] > flushing["subnormal_ops"] == 0
    assert own["lanes"] == host_lanes() != default["lanes"]
    assert any(f"{host_lanes()} vector lanes, and {target} has" in note for note in report["notes"])
    assert {cause["tensor"] for cause in report["causes"]} == {"middle.w1", "last.w1"}
    assert {layer["basis"] for layer in report["layers"]} == {"estimated"}
    stalling = {layer["name"] for layer in report["layers"] if layer["subnormal_ops"]}
    assert set(report["findings"][0]["layers"]) == stalling
    assert report["next_command"].endswith(" ".join(engines))

    (tmp_path / "report.json").write_text(json.dumps(report))
    shown = layerlag("report", tmp_path / "report.json", "--html", tmp_path / "page.html").stdout
    assert shown.startswith("openvino: ")
    for text in (shown, (tmp_path / "page.html").read_text()):
        assert "opencv" in text and f"{default['subnormal_ops']:,}" in text


@pytest.mark.parametrize("engine", ["openvino", "opencv"])
def test_outputs_and_layer_times(engine, tmp_path):
    require(engine)
    net = Net(normal(1, 16, 48, 48)).conv("conv").add("relu", "Relu").add("pool", "GlobalAveragePool")
    net.add("flat", "Reshape", np.array([16]))
    deployment = Deployment(engine, FileSource(net.save(tmp_path)), None, timed=True)
    (actual,), (expected,) = deployment.outputs(net.feeds), session(net.proto()).run(None, net.feeds)
    assert actual.shape == expected.shape and np.allclose(actual, expected, 1e-4, 1e-6)
    profile = deployment.call(time_model, net.feeds, False).profile
    assert profile.seconds["conv"] > 0 and profile.seconds.get("relu", 0) == 0


def test_a_kernel_that_openvino_makes_up_goes_to_its_layer(tmp_path):
    require("openvino")
    net = Net(normal(4, 1, 8)).add("gru", "GRU", normal(1, 48, 8), normal(1, 48, 16), hidden_size=16)
    deployment = Deployment("openvino", FileSource(net.save(tmp_path)), None, timed=True)
    kernels = deployment.call(time_model, net.feeds, False).profile.nodes
    assert {kernel.layer for kernel in kernels} == {"gru"}


def test_mxnet_times_its_layers(tmp_path):
    require("mxnet")
    deployment = Deployment("mxnet", FileSource(write_demo_pair(tmp_path)[0]), None, timed=True)
    profile = deployment.call(time_model, {"data": normal(1, 3, 16, 16)}, False).profile
    assert min(profile.seconds.values()) > 0 and set(profile.fused_into.values()) <= set(profile.seconds)
    assert profile.fused_into


@pytest.mark.parametrize("engine", ["openvino", "opencv"])
def test_an_output_that_no_input_reaches_keeps_its_place(engine, tmp_path):
    require(engine)
    net = Net(normal(1, 16, 4, 4)).conv("conv").add("priors", "Concat", "conv.w1", of="conv.w1", axis=0)
    model = net.proto()
    model.graph.output.add(name="conv")
    onnx.save(model, tmp_path / "net.onnx")
    actual = Deployment(engine, FileSource(tmp_path / "net.onnx"), None).outputs(net.feeds)
    for ours, theirs in zip(actual, session(model).run(None, net.feeds), strict=True):
        assert np.allclose(ours, theirs, atol=1e-5)


def test_clean_counts_and_proves_in_the_engine(tmp_path):
    require("openvino"), require("opencv")
    model, inputs = saved(two_faults(), tmp_path)
    report = clean(model, tmp_path / "clean.onnx", inputs, deploy=["openvino", "opencv"])
    summary = report.summary
    assert summary.engine == "openvino" and summary.inputs_checked > 1
    assert summary.subnormal_ops_before == counted(model, inputs, "openvino").summary.subnormal_ops > 0
    assert summary.subnormal_ops_after == count_by_itself("openvino", tmp_path / "clean.onnx", inputs) == 0
    assert "In opencv, subnormal operations went from 0 to 0." in report.notes


def test_a_module_is_judged_where_its_export_is_deployed():
    require("torch"), require("openvino")
    import torch

    module = torch.nn.Sequential(*(torch.nn.Conv2d(16, 16, size, bias=False) for size in (1, 3)))
    x = torch.from_numpy(normal(1, 16, 8, 8))
    for weight in module.parameters():
        weight.data *= 1e-20
    with pytest.raises(
        AssertionError, match=r"(?s)engine openvino.*clean\(module, inputs, deploy='openvino'\)"
    ):
        assert_fast(module, x, deploy="openvino")


def test_compare_finds_no_difference_that_the_engine_does_not_pay_for(tmp_path):
    require("openvino")
    slow, inputs = saved(two_faults(tiny=1), tmp_path)
    report = compare(slow, two_faults(1, 1).save(tmp_path, "fast.onnx"), inputs, deploy="openvino")
    assert (report.summary.engine, report.fast_summary.engine) == ("openvino", "openvino")
    assert not report.swaps and not any(pair.slow_ops for pair in report.pairs)
    assert len(report.paired_seconds) == 2
    assert counted(slow, inputs, None).reaches("problem")


@pytest.mark.parametrize("fusion", ["MKLDNN", "NONE"])
def test_mxnet_says_whether_it_fused(fusion, monkeypatch):
    require("mxnet")
    folder = real_model("mx-mobileface-v2")
    monkeypatch.setenv("MXNET_SUBGRAPH_BACKEND", fusion)
    report = counted(folder, folder / "inputs.npz", "mxnet")
    prefix = str(next(folder.glob("*.params"))).removesuffix("-0000.params")
    assert report.summary.subnormal_ops == count_by_itself("mxnet", prefix, folder / "inputs.npz")
    stalling = [(layer.name, layer.basis) for layer in report.layers if layer.subnormal_ops]
    assert stalling == ([] if fusion == "NONE" else [("conv1", "hardware")])
    expected = "MXNet ran the model " + ("unfused" if fusion == "NONE" else "fused")
    assert any(note.startswith(expected) for note in report.notes)


@pytest.mark.parametrize("engine", ["openvino", "opencv"])
def test_a_model_that_the_engine_cannot_load(engine, tmp_path):
    require(engine)
    net = Net(normal(2, 4, 4)).add("odd", "Det")
    with pytest.raises(LayerlagError, match=f"doesn't run in {engine}: .*Det") as error:
        assert_fast(net.save(tmp_path), net.feeds, deploy=engine)
    assert "\n" not in str(error.value) and ".cpp" not in str(error.value)


@pytest.mark.parametrize(
    ("engine", "words"), [("litert", "only .tflite"), ("ncnn", "only .param"), ("tpu", "no such engine")]
)
def test_engines_that_give_no_verdict(engine, words, tmp_path):
    if engine != "tpu":
        require(engine)
    with pytest.raises(LayerlagError, match=words):
        clean(two_faults().save(tmp_path), tmp_path / "out.onnx", deploy=["onnxruntime", engine])
    assert not (tmp_path / "out.onnx").exists()


def test_weights_with_no_graph_run_in_no_engine(tmp_path):
    np.savez(tmp_path / "weights.npz", w=normal(4))
    with pytest.raises(LayerlagError, match="weights and no graph"):
        clean(tmp_path / "weights.npz", tmp_path / "out.npz", deploy="onnxruntime")


def test_without_traps_it_is_an_estimate_and_no_all_clear(tmp_path, monkeypatch):
    require("opencv")
    without_traps(monkeypatch)
    monkeypatch.setattr(Deployment, "count", lambda *_: TrapCount())  # its flags show nothing either

    def estimate(net):
        options = Options(inputs=net.feeds, deploy="opencv", measure=False)
        return diagnose_source(FileSource(net.save(tmp_path)), options, host_machine())

    slow = estimate(two_faults())
    assert slow.deployments[0].basis == "estimated" and slow.reaches("problem")
    assert {layer.basis for layer in slow.layers if layer.subnormal_ops} == {"estimated"}
    with pytest.raises(LayerlagError, match="could not check"):
        require_complete(estimate(two_faults(tiny=1e-30, subnormal=1)), "")
    require_complete(estimate(two_faults(1, 1)), "")


def test_no_library_loads_in_the_caller_and_none_reports_to_its_maker(tmp_path):
    require("openvino"), require("opencv")
    script = f"""
import sys
from layerlag.diagnose import assert_fast
assert_fast({str(two_faults(1, 1).save(tmp_path))!r}, deploy=["openvino", "opencv"])
assert not {{"openvino", "cv2", "onnxruntime"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    call_in_engine("openvino", require_engines, ["openvino"])
    loaded = call_in_engine("openvino", eval, "[*__import__('sys').modules]")
    assert "openvino" in loaded and "openvino_telemetry" not in loaded


@pytest.mark.parametrize(("engine", "findings"), [("opencv", 0), ("onnxruntime", 1)])
def test_a_slowdown_in_onnxruntime_is_no_finding_for_another_engine(engine, findings, tmp_path):
    """Rewrites are timed in onnxruntime, which may be slowed where the user's engine flushes."""
    opened = OpenedModel(FileSource(Net(normal(1, 16, 4, 4)).conv("conv").save(tmp_path)), engine)
    slowed = ModelTime(1.0, None, Ratio(9, 8, 10), read_a_subnormal=True)
    measured = Measurements(times={"opencv": ModelTime(0.1, None), "onnxruntime": slowed})
    assert len([*_slowdown_findings(measured, opened, projected=1.0)]) == findings
