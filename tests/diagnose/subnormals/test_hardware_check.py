"""The hardware's count of a whole run confirms or corrects the layers' simulated counts."""

import numpy as np
import pytest

from layerlag.diagnose import LayerlagError, assert_fast, diagnose
from layerlag.diagnose.diagnosis.diagnosis import diagnose_source
from layerlag.diagnose.diagnosis.dispatch import require_complete
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.formats.source import FileSource
from layerlag.diagnose.report.targets import resolve_target
from layerlag.diagnose.subnormals.counting import Count, StallCounter
from layerlag.kernels.isa import host_lanes
from layerlag.probes.machine import host_machine

from support.cli import layerlag
from support.counted_runs import without_traps
from support.networks import Net, decayed, hardware_count, host_target, normal, slope_net
from support.penalty import skip_without_traps


def in_process(net, folder, inputs=None):
    options = Options(inputs=inputs or net.feeds, target=resolve_target(host_target()), measure=False)
    return diagnose_source(FileSource(net.save(folder)), options, host_machine())


def weights_unpacked_on_every_run():
    """The layers take the result for a constant. The runtime multiplies by the subnormal scale each time."""
    net = Net(normal(256, 64))
    net.weights["codes"] = np.ones((256, 64), np.int8)
    net.add("unpack", "DequantizeLinear", 1e-40, of="codes").add("positive", "Greater", 1.0)
    return net.add("out", "Where", "x", "x")


def test_stalls_that_no_layer_shows_are_a_problem(tmp_path):
    net = weights_unpacked_on_every_run()
    expected = hardware_count(net.proto(), net.feeds)
    report = diagnose(net.save(tmp_path), net.feeds, target=host_target())
    assert report.summary.subnormal_ops == expected > 0
    assert [f.code for f in report.findings if f.severity == "problem"] == ["uncounted-subnormals"]
    with pytest.raises(AssertionError, match="flush-to-zero"):
        assert_fast(tmp_path / "net.onnx", net.feeds)


def test_without_traps_such_a_model_gets_no_verdict(tmp_path, monkeypatch):
    without_traps(monkeypatch)
    report = in_process(weights_unpacked_on_every_run(), tmp_path)
    assert [finding.code for finding in report.findings] == ["unsettled-subnormals"]
    with pytest.raises(LayerlagError, match="could not check"):
        require_complete(report, "--allow-partial")


def test_without_traps_free_cases_pass_with_a_note(tmp_path, monkeypatch):
    without_traps(monkeypatch)
    net = Net(np.zeros((8, 32), np.float32)).add("fc", "MatMul", decayed(normal(32, 32), ...))
    report = in_process(net, tmp_path)
    assert report.summary.verdict == "No arithmetic stalls on a subnormal."
    assert not report.reaches("suspect") and any("can't count" in note for note in report.notes)


@pytest.mark.parametrize(("factor", "ours"), [(1, 5000), (1e-40, 0), (1e-40, 150), (1e-40, 9000)])
def test_a_wrong_count_is_corrected(tmp_path, monkeypatch, factor, ours):
    net = Net(normal(8, 32)).add("fc", "MatMul", decayed(normal(32, 32), np.s_[:, 0], factor))
    expected = hardware_count(net.proto(), net.feeds)
    monkeypatch.setattr(StallCounter, "count", lambda *_: Count(ours, "simulated"))
    report = in_process(net, tmp_path)
    assert report.summary.subnormal_ops == expected
    assert report.reaches("problem") == (expected > 0)
    assert any("corrected" in note for note in report.notes)


def test_every_input_is_checked(tmp_path, monkeypatch):
    skip_without_traps()
    net = Net(normal(8, 32)).add("fc", "MatMul", normal(32, 32))
    monkeypatch.setattr(StallCounter, "count", lambda *_: Count(0, "simulated"))
    report = in_process(net, tmp_path, [net.feeds["x"], decayed(net.feeds["x"], ...)])
    assert [ops > 0 for ops in report.inputs.subnormal_ops] == [False, True]
    assert report.reaches("problem")


@pytest.mark.parametrize("target", ["intel-avx2", "intel-avx512"])
def test_with_exact_the_headline_is_the_hardwares(tmp_path, target):
    net = slope_net().add("scale", "Mul", decayed(normal(12), [0, 5]))
    expected = hardware_count(net.proto(), net.feeds)
    report = diagnose(net.save(tmp_path), net.feeds, exact=True, target=target)
    summary = report.summary
    assert summary.subnormal_ops == summary.hardware_ops == expected
    assert sum(layer.subnormal_ops for layer in report.layers) == expected
    assert report.layers[2].basis == "hardware"
    assert any(f"{target} has" in note for note in report.notes) == (target != host_target())


def test_exact_says_whose_lanes_it_counted_at(tmp_path):
    skip_without_traps()
    other = "intel-avx2" if host_lanes() == 16 else "intel-avx512"
    shown = layerlag("diagnose", slope_net().save(tmp_path), "--exact", "--target", other).stdout
    assert f"with {host_lanes()} vector lanes" in shown
