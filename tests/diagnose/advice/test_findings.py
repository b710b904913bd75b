"""What `diagnose` says about sparsity, layout and the runtime."""

import json
from dataclasses import replace
from itertools import cycle, repeat

import numpy as np
import onnx
import pytest

from layerlag.diagnose import diagnose
from layerlag.diagnose.advice.explanation import explain
from layerlag.diagnose.advice.proposals import propose
from layerlag.diagnose.advice.run_settings import fresh_outputs
from layerlag.diagnose.advice.trials import AdviceTrials
from layerlag.diagnose.experiments.timing import Flushing
from layerlag.diagnose.inputs.caller import Caller
from layerlag.probes.cpu import allowed_cpus

from support.cli import run_here
from support.clock import fake_clock, scripted_clock
from support.explained import FLAWS, Net, optimize_arguments, profiled, with_times
from support.real_models import real_model


def found(report, code):
    return [finding for finding in report.findings if finding.code == code]


def trials(report, code):
    return [trial for trial in report.explanation.experiments if trial.code == code]


def priced(path):
    """Each layer takes 1 ms, and what the engine inserts next to nothing."""
    model = profiled(path)
    nodes = [replace(node, seconds=1e-6 if node.inserted else 1e-3) for node in model.profile.nodes]
    return with_times(model, nodes)


@pytest.mark.parametrize("gains", [True, False])
@pytest.mark.parametrize("code", FLAWS)
def test_a_flaw_is_reported_with_a_measurement_and_is_advice_only_for_a_gain(
    tmp_path, monkeypatch, code, gains
):
    model = priced(FLAWS[code](flawed=True).save(tmp_path / "net.onnx"))

    scripted_clock(monkeypatch, [0.01 if gains else 1] * 20, model.seconds)
    monkeypatch.setattr(AdviceTrials, "has_time", lambda *_: True)
    explanation, findings = explain(model, {}, Caller(), thorough=False)
    (finding,) = (each for each in findings if each.code == code)
    assert (finding.severity, bool(finding.fix)) == (("advice", True) if gains else ("note", False))
    assert finding.kind == ("sparsity" if code in ("dead-channels", "unstructured-sparsity") else "layout")
    assert "culprit" in finding.layers
    assert 0 < len(finding.headline) <= 70
    assert ("× faster" if gains else "no measurable difference") in finding.message
    assert [trial for trial in explanation.experiments if trial.code == code][-1].max_error <= 1e-4


@pytest.mark.parametrize("code", FLAWS)
def test_a_well_formed_model_has_no_sparsity_or_layout_finding(tmp_path, monkeypatch, code):
    fake_clock(monkeypatch, lambda *_: 1.0)
    _, findings = explain(priced(FLAWS[code](flawed=False).save(tmp_path / "net.onnx")), {}, Caller(), False)
    assert [finding for finding in findings if finding.kind in ("sparsity", "layout")] == []


def test_a_rewrite_that_gains_only_with_flush_to_zero_is_no_advice(tmp_path, monkeypatch):
    model = replace(priced(FLAWS["dead-channels"](True).save(tmp_path / "net.onnx")), flushing=Flushing.BOTH)
    is_original = cycle([True, False])

    def timer(_model, _feeds, flush):
        return repeat(0.25 if not next(is_original) and flush else 1.0).__next__

    monkeypatch.setattr("layerlag.diagnose.experiments.timing.timer", timer)
    _, findings = explain(model, {}, Caller(), thorough=False)
    (finding,) = (each for each in findings if each.code == "dead-channels")
    assert (finding.severity, finding.speedup) == ("note", None) and "4.00×" in finding.message


def einsum(path):
    net = Net(1, 4, 64)
    net.add("Einsum", "x", net.normal(64, 64), equation="bti,oi->bto")
    return net.save(path)


def cubic_resize(path):
    net = Net(1, 8, 12, 12)
    net.add("Resize", net.conv("x", 8, 8), "", np.float32([1, 1, 4, 4]), mode="cubic")
    return net.save(path)


def pyramid(path):
    net = Net(1, 8, 12, 12)
    x = net.conv("x", 8, 8, 1)
    net.add(
        "Concat", *(net.add("MaxPool", x, kernel_shape=[k, k], pads=[k // 2] * 4) for k in (5, 9)), axis=1
    )
    return net.save(path)


def has_the_slow_operator(path):
    """Whether the model still has the flaw of one of the cases around this function."""
    return any(
        node.op_type in ("ConvInteger", "Einsum", "Resize")
        or [9, 9] in [each.ints for each in node.attribute]
        for node in onnx.load(path, load_external_data=False).graph.node
    )


def dynamic_int8(path):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    net = Net(1, 8, 12, 12)
    net.conv(net.relu(net.conv("x", 8, 8)), 8, 8)
    model = onnx.load(net.save(path))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info(net.nodes[-1].name, 1, net.shape))
    quantize_dynamic(model, path, weight_type=QuantType.QUInt8)
    return path


@pytest.mark.parametrize(
    ("case", "code", "flags"),
    [
        (einsum, "slow-operator", ""),
        (cubic_resize, "slow-operator", ""),
        (pyramid, "slow-operator", ""),
        (dynamic_int8, "slow-dtype", " --change-precision"),
    ],
)
def test_a_reported_cause_comes_first_with_its_gain_and_its_command(tmp_path, monkeypatch, case, code, flags):
    model = priced(path := case(tmp_path / "net.onnx"))
    scripted_clock(monkeypatch, [0.25] * 20)
    first, *_ = explain(model, {}, Caller(), False, optimize_arguments(path))[1]
    assert (first.code, first.severity, first.speedup) == (code, "advice", 4), first.message
    assert first.command == f"layerlag optimize {path} -o net-fast.onnx{flags}"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("layerlag.diagnose.optimizing.writing.call_in_engine", lambda _, f, *args: f(*args))
    fake_clock(monkeypatch, lambda loaded, _: 0.008 if has_the_slow_operator(loaded.path) else 0.002)
    code, text = run_here(f"{first.command} --json")
    assert (code, json.loads(text)["summary"]["speedup"]) == (0, pytest.approx(first.speedup))
    assert not has_the_slow_operator("net-fast.onnx")


@pytest.mark.parametrize("code", sorted(FLAWS.keys() - {"unstructured-sparsity"}))
def test_the_command_for_a_flaw_writes_a_model_without_it(tmp_path, monkeypatch, code):
    def is_flawed(path):
        return any(each.code == code and each.sites for each in propose(priced(path)))

    model = priced(path := FLAWS[code](flawed=True).save(tmp_path / "net.onnx"))
    scripted_clock(monkeypatch, [0.25] * 20)
    findings = explain(model, {}, Caller(), False, optimize_arguments(path))[1]
    (finding,) = (each for each in findings if each.code == code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("layerlag.diagnose.optimizing.writing.call_in_engine", lambda _, f, *args: f(*args))
    fake_clock(monkeypatch, lambda loaded, _: 0.008 if is_flawed(loaded.path) else 0.002)
    status, text = run_here(f"{finding.command} --json")
    assert (status, json.loads(text)["summary"]["speedup"]) == (0, pytest.approx(finding.speedup))
    assert not is_flawed(tmp_path / "net-fast.onnx")


def test_a_model_that_was_timed_only_in_part_gets_the_command_and_no_promised_gain(tmp_path, monkeypatch):
    monkeypatch.setattr("layerlag.diagnose.advice.trials.AdviceTrials.whole_model_fits", False)
    model = priced(path := pyramid(tmp_path / "net.onnx"))
    scripted_clock(monkeypatch, [0.25] * 20)
    first, *_ = explain(model, {}, Caller(), False, optimize_arguments(path))[1]
    assert (first.command, first.speedup) == (f"layerlag optimize {path} -o net-fast.onnx", None)


def test_the_roofline_counts_work_and_adds_up(tmp_path):
    net = Net(1, 64, 28, 28)
    x = net.relu(net.conv("x", 64, 64, name="dense"))
    net.add("Softmax", net.add("GlobalMaxPool", x, name="pool"), axis=1, name="small")
    report = diagnose(net.save(tmp_path / "net.onnx"))
    points = {point.layer: point for point in report.explanation.roofline}
    values = 64 * 28 * 28
    assert (points["dense"].flops, points["dense"].bound) == (2 * values * 64 * 9 + values, "compute")
    assert points["dense"].bytes == 4 * (2 * values + 64 * 64 * 9 + 64)
    assert points["dense"].gflops == pytest.approx(points["dense"].flops / points["dense"].seconds / 1e9)
    assert points["small"].bound == "overhead"
    account = report.explanation.account
    assert account.layer_seconds == pytest.approx(sum(layer.seconds for layer in report.layers))
    assert account.layer_seconds == pytest.approx(sum(account.seconds_by_bound.values()))


def test_the_sparsity_table_counts_dead_filters_and_outputs(tmp_path):
    net = Net(1, 8, 6, 6)
    net.conv("x", 8, 32, dead=range(24), bias=0)
    (row,) = diagnose(net.save(tmp_path / "net.onnx")).explanation.sparsity
    assert (row.filters, row.dead_filters, row.dead_inputs, row.dead_outputs) == (32, 24, 0, 24)
    assert (row.pattern, row.weight_zeros, row.output_zeros) == ("channels", 0.75, 0.75)


def test_a_sparse_matrix_product_is_checked_against_the_sparse_kernel(tmp_path, monkeypatch):
    net = Net(2, 40, 96)
    net.add("MatMul", "x", net.normal(96, 80) * (net.random.random((96, 80)) < 0.2))
    monkeypatch.setattr(AdviceTrials, "has_time", lambda *_: True)
    explanation, _ = explain(priced(net.save(tmp_path / "net.onnx")), {}, Caller(), False)
    control, sparse = (trial for trial in explanation.experiments if trial.code == "unstructured-sparsity")
    assert control.max_error is None
    assert sparse.max_error <= 1e-4


def misaligned(array):
    shifted = np.frombuffer(bytearray(array.nbytes + 1), array.dtype, offset=1).reshape(array.shape)
    shifted[...] = array
    return shifted


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda x: x, None),
        (lambda x: x.astype(np.float64), "float64 where the model takes float32"),
        (np.asfortranarray, "in Fortran order"),
        (lambda x: x.repeat(2, axis=3)[..., ::-2], "strided"),
        (lambda x: x.astype(x.dtype.newbyteorder()), "byte-swapped"),
        (misaligned, "misaligned"),
    ],
)
def test_an_input_that_needs_a_copy_is_named(tmp_path, spoil, words):
    net = Net(1, 8, 16, 16)
    net.conv("x", 8, 8)
    report = diagnose(net.save(tmp_path / "net.onnx"), spoil(net.normal(1, 8, 16, 16)))
    described = [finding.message.partition(".")[0] for finding in found(report, "strided-array")]
    assert described == ([f"The input x is {words}"] if words else [])


def test_more_threads_than_the_process_may_use_are_priced(tmp_path, monkeypatch):
    asked = allowed_cpus() + 2
    monkeypatch.setenv("OMP_NUM_THREADS", str(asked))
    net = Net(1, 8, 16, 16)
    net.conv("x", 8, 8)
    report = diagnose(net.save(tmp_path / "net.onnx"), thorough=True)
    (finding,) = found(report, "threads")
    assert "lets this process use" in finding.message
    assert report.explanation.threads[-1].threads >= asked
    assert [trial.scope for trial in trials(report, "threads")] == ["model"]


def test_large_outputs_are_tried_in_arrays_that_are_kept(tmp_path):
    net = Net(1, 16, 128, 128)
    net.relu("x")
    model = replace(profiled(net.save(tmp_path / "net.onnx")), seconds=1e-5)
    (outcome,) = fresh_outputs(AdviceTrials(model, tmp_path, thorough=False))
    assert (outcome.description, outcome.only_if_gain) == ("Each run returns 1.0 MB in new arrays.", True)
    assert outcome.experiments[0].max_error == 0


def test_thorough_sweeps_threads_and_prices_allocation(tmp_path):
    net = Net(1, 8, 16, 16)
    net.add("Softmax", net.conv("x", 8, 8), axis=1)
    report = diagnose(net.save(tmp_path / "net.onnx"), thorough=True)
    assert report.explanation.threads[0].threads == 1
    assert report.explanation.buffers.bytes == 2 * 4 * 8 * 16 * 16
    assert "zero-filled" in found(report, "allocation")[0].message


def test_every_change_to_the_ocr_model_keeps_its_outputs():
    folder = real_model("onnx-ppocr-v4-rec")
    report = diagnose(folder, folder / "inputs.npz")
    assert report.explanation.experiments
    assert all(trial.max_error <= 1e-4 for trial in report.explanation.experiments)
    assert not any("is unknown" in finding.message for finding in report.findings)
