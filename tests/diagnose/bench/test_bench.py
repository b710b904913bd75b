"""`layerlag bench`, on layers small enough to be quick. Nothing here asserts on a time."""

import json
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from layerlag.diagnose.bench import comparison, suites
from layerlag.diagnose.bench import reporting as command
from layerlag.diagnose.bench.comparison import BenchPlan
from layerlag.diagnose.bench.layers import dense, depthwise, parse_layer
from layerlag.diagnose.engines.worker import run_in_worker
from layerlag.kernels import gpu
from layerlag.kernels.conv.operands import ConvShape
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.gpu.device import DeviceError
from layerlag.probes.machine import host_machine
from layerlag.probes.timing import Timings

from support.cli import layerlag, layerlag_json, refusal
from support.convolutions import device_of
from support.runtime_baseline import audit_baseline

SMALL = "--layer", "channels=16,filters=20,size=9", "--layer", "channels=16,groups=16,size=9"


@pytest.fixture
def no_extras(tmp_path):
    """An environment in which neither GPU library imports."""
    for name in ("pyopencl", "nvidia"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    return {"PYTHONPATH": str(tmp_path)}


@pytest.fixture
def one_run_each(monkeypatch):
    def once(arms, **_limits):
        return Timings({name: [arm()] for name, arm in arms.items()}, [1.0])

    monkeypatch.setattr(comparison, "time_paired", once)


def pairs(report, suite):
    return {(case["variant"], case["baseline"]) for case in report["cases"] if case["suite"] == suite}


def test_the_cpu_suites_need_no_extra(no_extras):
    report = layerlag_json("bench", "conv", "depthwise", "backward-filter", *SMALL, env=no_extras)
    assert pairs(report, "conv") == {("native", "onnxruntime")}
    assert pairs(report, "depthwise") == {("separable", "dense"), ("direct", "im2col")}
    assert pairs(report, "backward-filter") == {("native", "numpy")}
    for case in report["cases"]:
        assert case["max_error"] <= 1e-4
        assert case["speedup"] == pytest.approx(
            np.median(np.divide(case["baseline_samples"], case["samples"]))
        )
    first = report["cases"][0]
    assert first["gflops"] * first["seconds"] * 1e9 == pytest.approx(2 * 16 * 20 * 9 * 81)
    assert first["peak_share"] == pytest.approx(first["gflops"] / report["machine"]["gflops"])
    separable = next(case for case in report["cases"] if case["variant"] == "separable")
    assert separable["theoretical_speedup"] == pytest.approx(1 / (1 / 20 + 1 / 9))


def test_the_sparse_suite_counts_only_the_nonzero_weights(one_run_each):
    cases = suites.run_sparse(BenchPlan(machine=host_machine(), layers=[dense(10, 20, 9, 1)])).cases
    assert all(case.max_error <= 1e-4 for case in cases)
    at_95 = {case.variant: case.theoretical_speedup for case in cases if "95% zeros" in case.name}
    assert at_95 == {"sparse": 20, "pruned": 20}


def test_the_census_suite_checks_its_count(one_run_each, monkeypatch):
    monkeypatch.setattr(suites, "_CENSUS_ARRAYS", [("float32", 8 << 20), ("float16", 2 << 20)])
    cases = suites.run_census(BenchPlan(machine=host_machine())).cases
    assert [(case.variant, case.baseline, case.max_error) for case in cases] == [("census", "numpy", 0)] * 2
    monkeypatch.setattr(suites, "census", lambda array: SimpleNamespace(subnormal=0))
    assert [case.max_error for case in suites.run_census(BenchPlan(machine=host_machine())).cases] == [1, 1]


@pytest.mark.parametrize(("cpu_seconds", "warned"), [(9.9, False), (5.0, True)])
def test_a_suite_that_shared_its_cpu_says_so(monkeypatch, cpu_seconds, warned):
    clocks = SimpleNamespace(
        perf_counter=iter([0, 10]).__next__, process_time=iter([0, cpu_seconds]).__next__
    )
    monkeypatch.setattr(command, "time", clocks)
    monkeypatch.setattr(suites, "_CENSUS_ARRAYS", [])
    assert bool(command.run_suite("census", BenchPlan(machine=host_machine())).conclusions) == warned


def test_with_no_suite_named_one_that_cannot_run_is_a_note(monkeypatch):
    monkeypatch.setattr(command, "SUITES", ["backward-filter"])
    report = command.bench(layers=[dense(4, 4, 5, 3)])
    assert not report.cases
    assert "needs a depthwise layer" in report.notes[0]


def test_a_gpu_that_fails_is_a_note_unless_it_was_asked_for(one_run_each, monkeypatch):
    def refuse(driver):
        raise DeviceError("The GPU could not start.\nThe driver's log")

    monkeypatch.setattr(gpu, "devices_by_engine", lambda: {"cuda": ["GPU (CUDA: broken)"]})
    monkeypatch.setattr(gpu, "open_device", refuse)
    monkeypatch.setattr(command, "run_in_worker", lambda _name, function, *arguments: function(*arguments))
    monkeypatch.setattr(command, "SUITES", ["backward-filter", "tune"])
    report = command.bench(layers=[depthwise(4, 5)])
    assert [case.variant for case in report.cases] == ["native"]
    assert report.notes == [
        "The backward-filter suite left out the GPU. The GPU could not start.",
        "Left out: The tune suite has no usable GPU. The GPU could not start.",
    ]
    for asked in ({"suites": ["tune"]}, {"engines": ["cuda"]}):
        with pytest.raises(LayerlagError, match="could not start"):
            command.bench(layers=[depthwise(4, 5)], **asked)


def test_device_suites_and_tunings_that_move_between_machines(tmp_path):
    label = device_of("opencl").label
    arguments = "bench", "backward-filter", "tune", "--engine", "opencl", *SMALL[2:]
    here, there = ({"LAYERLAG_CACHE": str(tmp_path / name)} for name in ("here", "there"))
    report = layerlag_json(*arguments, "--export-tuning", "first.json", cwd=tmp_path, env=here)
    assert ("private", "barrier") in pairs(report, "backward-filter")
    assert pairs(report, "tune") == {("tuned", "default")}
    assert all(case["max_error"] <= 1e-4 for case in report["cases"])
    assert any("nothing about GPUs" in note for note in report["notes"]) == label.startswith("CPU")

    files = "--merge-tuning", "first.json", "--export-tuning", "second.json"
    assert layerlag_json("bench", *files, cwd=tmp_path, env=there)["cases"] == []
    first, second = (json.loads((tmp_path / name).read_text()) for name in ("first.json", "second.json"))
    assert second == first
    assert [(entry["device"], entry["shape"]["groups"]) for entry in first["tunings"]] == [(label, 16)]


def test_a_models_own_layers_in_the_terminal(tmp_path):
    weights = [
        numpy_helper.from_array(np.ones(shape, np.float32), name)
        for name, shape in (("a", (8, 3, 3, 3)), ("b", (8, 1, 3, 3)))
    ]
    nodes = [
        helper.make_node("Conv", ["x", "a"], ["h"], strides=[2, 2]),
        helper.make_node("Conv", ["h", "b"], ["y"], group=8),
    ]
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1, 3, "h", "w"])
    graph = helper.make_graph(nodes, "g", [x], [onnx.ValueInfoProto(name="y")], weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8),
        tmp_path / "m.onnx",
    )
    done = layerlag("bench", "conv", "--model", tmp_path / "m.onnx", "--shape", "1,3,21,21", "--all")
    assert done.returncode == 0, done.stderr
    for text in ("3→8 3×3 /2 on 21×21", "8→8 3×3 dw on 10×10", "interval", "GFLOP/s", "of peak"):
        assert text in done.stdout


@pytest.mark.parametrize(
    "shape", [dense(3, 16, 9, 3), dense(20, 24, 9, 1), dense(5, 7, 9, 3), depthwise(32, 9)], ids=str
)
def test_the_baseline_times_only_the_convolution_and_computes_it(shape, monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath / "tests"))
    error, operators = run_in_worker("bench-audit", audit_baseline, shape, 3)
    assert error < 1e-4
    assert operators == ["Conv", "Conv", "Conv", "Shape"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gemm"], "no suite 'gemm'"),
        (["conv", "--engine", "tpu"], "no engine 'tpu'"),
        (["tune"], 'pip install ".[opencl]"'),
        (["census", "--engine", "cuda"], 'pip install ".[cuda]"'),
        (["backward-filter", *SMALL[:2]], "needs a depthwise layer"),
        (["--merge-tuning", "absent.json"], "absent.json"),
        (["conv", "--layer", "channels=999999,size=999999"], "more memory"),
        (["--shape", "1,3,8,8"], "--model"),
    ],
)
def test_what_cannot_run_is_exit_2(arguments, message, no_extras):
    assert message in refusal("bench", *arguments, env=no_extras)


def test_a_layer_is_read_with_defaults_and_pairs():
    assert parse_layer("channels=8,size=14") == dense(8, 8, 14, 3)
    assert parse_layer("channels=4, filters=6, size=9x7, kernel=1x5, dilation=2, batch=2") == ConvShape(
        batch=2, channels=4, filters=6, size=(9, 7), kernel=(1, 5), dilation=(2, 2), pads=(0, 4, 0, 4)
    )


@pytest.mark.parametrize(
    "text",
    ["", "channels=8", "channels=8x8,size=4", "channels=8,size=-4", "width=3", "channels=8,size=4,groups=3"],
)
def test_a_bad_layer_is_refused(text):
    with pytest.raises(LayerlagError, match="--layer"):
        parse_layer(text)


@pytest.mark.parametrize(
    ("lows", "words"),
    [
        ((0.5, 0.9, 1.2, 4), "between 50% and 90%"),
        ((0.5, 1.1, 0.9, 4), "between 90% and 99%"),
        ((0.1, 0.2, 0.5, 1), "not measurably faster"),
        ((1.1, 2, 3, 4), "even with no zeros"),
    ],
)
def test_the_crossover_is_where_sparse_starts_to_win_every_time(lows, words):
    cases = {
        zeros: SimpleNamespace(interval=(low, 9)) for zeros, low in zip((0, 50, 90, 99), lows, strict=True)
    }
    assert words in suites.crossover(cases)
