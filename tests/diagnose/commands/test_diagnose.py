import json
import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest
from rich.console import Console

from layerlag.diagnose import LayerlagError, assert_fast, compare, diagnose, scan
from layerlag.diagnose.base.wording import times
from layerlag.diagnose.render.terminal import print_report, render_text
from layerlag.diagnose.report.loading import load_report

from support.cli import commands_in, layerlag, layerlag_json, refusal
from support.networks import Net, decayed, normal, slope_net
from support.penalty import penalty_environment, skip_without_traps
from support.real_models import real_model
from support.saved_reports import write


def test_the_report_of_a_slow_model(tmp_path):
    report = layerlag_json("diagnose", slope_net().save(tmp_path), code=1)
    assert (report["schema"], report["command"], report["inputs"]["synthetic"]) == (1, "diagnose", True)
    assert (report["target"]["lanes"], report["target"]["ns_per_op"]) == (16, 41.94)
    summary, layers = report["summary"], {layer["name"]: layer for layer in report["layers"]}
    assert summary["subnormal_ops"] == sum(layer["subnormal_ops"] for layer in layers.values())
    assert summary["projected_slowdown"] == pytest.approx(
        1 + summary["subnormal_ops"] * 41.94e-9 / summary["projected_clean_seconds"]
    )
    assert (layers["conv1"]["replays"], layers["conv1"]["flags"]) == ([], [])
    assert "operand" in layers["conv2"]["flags"]
    assert all(layer["seconds"] > 0 for layer in layers.values())
    replays = [replay for replay in layers["conv2"]["replays"] if replay["engine"] == "onnxruntime"]
    assert [(r["mode"], r["subnormal_seen"]) for r in replays] == [
        ("as-is", True),
        ("ftz", False),
        ("clamp", False),
    ]
    assert all(
        r["max_error"] < 1e-6 and r["interval"][0] <= r["seconds"] <= r["interval"][1] for r in replays
    )
    assert (report["findings"][0]["kind"], report["findings"][0]["severity"]) == ("subnormal", "problem")


def test_one_screen_gives_a_command_that_works(tmp_path):
    net = slope_net()
    np.save(tmp_path / "my input.npy", net.feeds["x"])
    lines = layerlag(
        "diagnose", net.save(tmp_path), "--input", "my input.npy", cwd=tmp_path
    ).stdout.splitlines()
    assert len(lines) <= 40
    verdict = " ".join(lines[: lines.index("")])  # a measured figure makes it wrap
    assert "projected" in verdict and "prelu.w1" in verdict
    assert any("PRelu → Conv" in line for line in lines)
    assert not any(line.startswith("conv1") for line in lines)
    (command,) = commands_in("\n".join(lines), "layerlag clean")
    assert layerlag(*shlex.split(command)[1:], cwd=tmp_path).returncode == 0
    assert assert_fast(tmp_path / "net-clean.onnx").summary.subnormal_ops == 0


def test_a_healthy_model_has_nothing_to_act_on(tmp_path):
    report = diagnose(slope_net(factor=1).save(tmp_path))
    assert (report.summary.subnormal_ops, report.summary.projected_slowdown) == (0, 1)
    assert (report.summary.measured_slowdown, report.causes, report.next_command) == (None, [], None)
    assert not report.reaches("suspect")


def test_fused_layers_have_no_time_of_their_own(tmp_path):
    ones = np.ones(16, np.float32)
    net = (
        Net(normal(1, 16, 32, 32)).conv("conv1").batchnorm("bn", ones, ones).add("relu", "Relu").conv("conv2")
    )
    layers = diagnose(net.save(tmp_path)).layers
    assert [layer.fused_into for layer in layers] == [None, "conv1", "conv1", None]
    assert [layer.seconds > 0 for layer in layers] == [True, False, False, True]


def test_a_cpu_with_a_penalty_leads_with_the_measurement(tmp_path):
    skip_without_traps()
    net = Net(normal(4, 64)).add("fc", "MatMul", decayed(normal(64, 16), np.s_[:, 0]))
    report = layerlag_json("diagnose", net.save(tmp_path), code=1, env=penalty_environment())
    assert report["summary"]["measured_slowdown"] is not None
    assert report["summary"]["verdict"].index("measured") < report["summary"]["verdict"].index("projected")
    text = render_text(load_report(write(report, tmp_path)), 200)
    assert f"Gain: a measured {times(report['summary']['measured_slowdown'])}" in text


def with_unknown_operator(net):
    return net.add("odd", "Mystery", domain="example.custom").conv("after")


def test_layers_before_an_unknown_operator_are_diagnosed(tmp_path):
    report = layerlag_json("diagnose", with_unknown_operator(slope_net()).save(tmp_path), code=1)
    assert [layer["layer"] for layer in report["skipped"]] == ["odd", "after"]
    assert "Mystery" in report["skipped"][0]["reason"]
    assert report["causes"][0]["tensor"] == "prelu.w1"
    assert report["summary"]["seconds"] > 0


def test_a_partial_diagnosis_is_an_error_unless_allowed(tmp_path):
    path = with_unknown_operator(slope_net(factor=1)).save(tmp_path)
    assert "--allow-partial" in refusal("diagnose", path)
    assert layerlag("diagnose", path, "--allow-partial").returncode == 0
    with pytest.raises(LayerlagError, match="allow_partial=True"):
        assert_fast(path)


def test_a_model_whose_first_layer_cannot_run(tmp_path):
    report = diagnose(with_unknown_operator(Net(normal(1, 16, 4, 4))).save(tmp_path))
    assert (report.layers, len(report.skipped)) == ([], 2)


def test_the_exported_layer_reproduces_the_count(tmp_path):
    report = diagnose(slope_net().save(tmp_path), export=tmp_path / "bug")
    onnx.checker.check_model(tmp_path / "bug" / "layer.onnx")
    again = assert_fast(tmp_path / "bug" / "layer.onnx", tmp_path / "bug" / "inputs.npz", np.inf)
    assert again.summary.subnormal_ops == report.layers[2].subnormal_ops > 0
    with pytest.raises(LayerlagError, match="not an empty folder"):
        diagnose(tmp_path / "net.onnx", export=tmp_path / "bug")


def test_assert_fast_names_the_layer_the_tensor_and_the_fix(tmp_path):
    with pytest.raises(AssertionError, match=r"(?s)layer conv2.*cause prelu\.w1.*layerlag clean"):
        assert_fast(slope_net().save(tmp_path))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engines": ["tpu"]}, "--engine tpu"),
        ({"threshold": float("nan")}, "--threshold"),
        ({"threshold": -1}, "--threshold"),
        ({"export_layer": "conv1"}, "--export DIR"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(LayerlagError, match=message):
        diagnose(slope_net().save(tmp_path), **options)


def test_an_object_in_place_of_a_path_is_one_error():
    for command in (diagnose, scan, lambda model: compare(model, model)):
        with pytest.raises(LayerlagError, match="path"):
            command(object())


def test_a_layer_that_refuses_its_input_is_named(tmp_path):
    path = Net(normal(2, 8)).add("fc", "MatMul", normal(9, 4)).save(tmp_path)
    with pytest.raises(LayerlagError, match=r"Layer fc .*\[2, 8\].*--shape"):
        diagnose(path)


def test_a_huge_activation_is_refused_before_it_is_made(tmp_path):
    path = Net(normal(1, 1)).add("grow", "Expand", np.array([1 << 20, 1 << 20])).save(tmp_path)
    with pytest.raises(LayerlagError, match=r"Layer grow .* limit is 8 GiB"):
        diagnose(path)


def test_names_stay_text_in_the_terminal(tmp_path):
    name = "[/bold]\x1b[31m:x:"
    net = Net(normal(1, 16, 8, 8)).add(name, "Conv", decayed(normal(16, 16, 3, 3), [0]))
    shown = layerlag("diagnose", net.save(tmp_path)).stdout
    assert "[/bold]\\x1b[31m:x:" in shown and "\x1b" not in shown


def test_the_callers_process_is_left_alone(tmp_path):
    script = """
import os, sys
from layerlag.diagnose import diagnose
# For a torch module, the worker has the caller run functions from these.
from layerlag.diagnose.advice import padding, torch_modules
from layerlag.diagnose.execution import feedback
from layerlag.diagnose.render.terminal import print_report
from layerlag.kernels.fpmode import Flush, get_flush, set_flush
environment = dict(os.environ)
set_flush(Flush.ON)
print(diagnose(sys.argv[1]).summary.subnormal_ops)
assert get_flush() == Flush.ON and environment == dict(os.environ) and "onnxruntime" not in sys.modules
"""
    path = slope_net().save(tmp_path)
    printed = subprocess.run([sys.executable, "-c", script, path], capture_output=True, check=True).stdout
    assert json.loads(printed) == assert_fast(path, None, np.inf).summary.subnormal_ops


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("mx-mobileface-v1", (1, 1, 100, 100)),
        ("mx-lffd-plate-small", (1, 3, 128, 160)),
        ("onnx-ultraface-rfb320", None),
        ("onnx-squeezenet-fp16", None),
        ("onnx-silero-vad", None),
    ],
)
def test_healthy_real_models(name, shape):
    report = diagnose(real_model(name), shape=shape)
    assert report.skipped == [] and not report.reaches("suspect")
    assert sum(layer.seconds for layer in report.layers) > 0
    lines = render_text(report, 80).splitlines()
    assert len(lines) <= 40 and all(len(line) <= 80 or report.model in line for line in lines)


def test_a_linear_layer_on_a_sequence_keeps_its_own_time(tmp_path):
    net = (
        Net(normal(1, 64, 128))
        .add("tanh", "Tanh")
        .add("fc", "MatMul", normal(128, 128))
        .add("bias", "Add", normal(128))
    )
    layers = diagnose(net.add("out", "Softmax").save(tmp_path)).layers
    assert [layer.fused_into for layer in layers] == [None, None, "fc", None]
    assert [layer.seconds > 0 for layer in layers] == [True, True, False, True]


def test_long_names_stay_whole_on_a_narrow_terminal(tmp_path):
    name = "/backbone/stages.3/blocks.11/mlp/conv_pw/Conv"
    net = Net(normal(1, 16, 8, 8)).add(name, "Conv", decayed(normal(16, 16, 3, 3), [0]))
    console = Console(width=80, record=True)
    print_report(console, diagnose(net.save(tmp_path)))
    assert {name, f"{name}.w1"} <= {
        line.split()[0] for line in console.export_text().splitlines() if line.strip()
    }
