"""What `diagnose` says about sparsity, layout and the runtime, whichever arm turns out faster."""

import numpy as np
import pytest

from layerlag.diagnose import diagnose
from layerlag.diagnose.rewrites.zeros import weight_zeros
from layerlag.probes.cpu import allowed_cpus

from support.explained import FLAWS, Net, widths
from support.real_models import real_model


def found(report, code):
    return [finding for finding in report.findings if finding.code == code]


def trials(report, code):
    return [trial for trial in report.explanation.experiments if trial.code == code]


@pytest.mark.parametrize("code", FLAWS)
def test_a_flaw_is_reported_with_a_measurement_and_is_advice_only_for_a_gain(tmp_path, code):
    report = diagnose(FLAWS[code](flawed=True).save(tmp_path / "net.onnx"))
    (finding,) = found(report, code)
    assert "culprit" in finding.layers
    assert "measured" in finding.message
    last = trials(report, code)[-1]
    assert last.max_error < 1e-4
    assert len(last.before_samples) == len(last.after_samples) >= 6
    if finding.severity == "advice":
        assert last.interval[0] > 1
        assert finding.fix
    else:
        assert (finding.severity, finding.fix) == ("note", None)


@pytest.mark.parametrize("code", FLAWS)
def test_a_well_formed_twin_has_no_sparsity_or_layout_finding(tmp_path, code):
    report = diagnose(FLAWS[code](flawed=False).save(tmp_path / "net.onnx"))
    assert [finding for finding in report.findings if finding.kind in ("sparsity", "layout")] == []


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


MASKS = {
    "dense": lambda random: random.random((32, 32, 3, 3)) < 0.02,
    "scattered": lambda random: random.random((32, 32, 3, 3)) < 0.95,
    "blocks": lambda random: (random.random((8, 32, 3, 3)) < 0.7).repeat(4, axis=0),
    "2:4": lambda random: (random.random((32, 8, 4, 3, 3)).argsort(axis=2) < 2).reshape(32, 32, 3, 3),
    "channels": lambda random: np.broadcast_to(np.arange(32)[:, None, None] == 7, (32, 32, 3, 3)),
}


@pytest.mark.parametrize("pattern", MASKS)
def test_patterns_of_zeros_are_told_apart(pattern):
    mask = MASKS[pattern](np.random.default_rng(0))
    zeros = weight_zeros(np.where(mask, 1e-25, 1).astype(np.float32), groups=1)
    assert (zeros.pattern, zeros.share) == (pattern, pytest.approx(mask.mean()))


def test_a_sparse_matrix_product_is_checked_against_the_sparse_kernel(tmp_path):
    net = Net(2, 40, 96)
    net.add("MatMul", "x", net.normal(96, 80) * (net.random.random((96, 80)) < 0.2))
    control, sparse = trials(diagnose(net.save(tmp_path / "net.onnx")), "unstructured-sparsity")
    assert control.max_error is None
    assert sparse.max_error < 1e-5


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
    report = diagnose(widths(flawed=False).save(tmp_path / "net.onnx"))
    (finding,) = found(report, "threads")
    assert "lets this process use" in finding.message
    priced = [timing.threads for timing in report.explanation.threads if timing.threads >= asked]
    assert priced or "--thorough" in finding.message  # as on a large host with a small quota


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
    assert trials(report, "dead-channels")
    assert all(trial.max_error < 1e-4 for trial in report.explanation.experiments)
    assert not any("same outputs" in finding.message for finding in report.findings)
