"""`--state` and `--steps`, against a loop over onnxruntime that the hardware counts."""

import numpy as np
import pytest
from onnx import helper

from layerlag.diagnose import LayerlagError, assert_fast, clean, diagnose
from layerlag.diagnose.diagnosis.diagnosis import diagnose_source
from layerlag.diagnose.engines import worker
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.formats.source import FileSource
from layerlag.probes import count_subnormal_ops
from layerlag.probes.machine import host_machine

from support.cli import layerlag, layerlag_json
from support.counted_runs import without_traps
from support.extras import require
from support.nets import Net
from support.networks import host_target, session
from support.penalty import skip_without_traps
from support.real_models import real_model

HIDDEN, STEPS, FED_BACK = 64, 300, "state_out=state"


@pytest.fixture
def gru(tmp_path):
    """Its state decays through silence."""
    net = Net(0)
    bias = np.zeros((1, 6 * HIDDEN))
    bias[0, :HIDDEN] = 0.6
    weights = net.normal(1, 3 * HIDDEN, 32, scale=0.2), net.normal(1, 3 * HIDDEN, HIDDEN, scale=0.02), bias
    inputs = ["x", *map(net.weight, weights), "", "state"]
    net.nodes.append(helper.make_node("GRU", inputs, ["", "state_out"], "gru", hidden_size=HIDDEN))
    y, _ = net.dense("state_out", HIDDEN, 32)
    feeds = {"x": np.zeros((1, 1, 32), "f"), "state": net.normal(1, 1, HIDDEN)}
    return net.case([y, "state_out"], feeds).write(tmp_path)


def real_counts(path, inputs, floor=0.0):
    skip_without_traps()
    loaded, feeds, counts = session(path), dict(np.load(inputs)), []
    for _ in range(STEPS):
        with count_subnormal_ops() as counted:
            _, state = loaded.run(None, feeds)
        counts.append(counted.total)
        feeds["state"] = np.where(abs(state) < floor, np.float32(0), state)
    return counts


def test_one_call_is_clean_and_hundreds_are_not(gru):
    expected = real_counts(*gru)
    assert assert_fast(*gru).steps == []
    assert assert_fast(*gru, state=FED_BACK, steps=1).summary.subnormal_ops == 0
    flags = "--input", gru[1], "--state", FED_BACK, "--steps", STEPS, "--target", host_target()
    report = layerlag_json("diagnose", gru[0], *flags, code=1)
    summary = report["summary"]
    assert [item["step"] for item in report["steps"]] == list(range(STEPS))
    assert [item["subnormal_ops"] for item in report["steps"]] == pytest.approx(expected, rel=0.15)
    assert all(item["seconds"] > 0 for item in report["steps"]) and summary["tokens_per_second"] is None
    assert summary["worst_step"] == np.argmax(expected) > summary["first_costly_step"]
    assert summary["first_costly_step"] >= np.flatnonzero(expected)[0] > 0
    assert f"step {summary['worst_step']}" in summary["verdict"]
    assert report["causes"][0]["tensor"] == "state"
    assert "state[abs(state) < 1e-08] = 0" in report["findings"][0]["fix"]
    assert max(real_counts(*gru, floor=1e-08)) < max(expected) / 50


@pytest.mark.parametrize("state", [[FED_BACK], {"state_out": "state"}, {1: "state"}])
def test_assert_fast_names_the_step(gru, state):
    with pytest.raises(AssertionError, match=r"at step \d+.*at step \d+"):
        assert_fast(*gru, state=state, steps=STEPS)


def test_without_traps_the_steps_that_raise_flags_are_simulated(gru, monkeypatch):
    without_traps(monkeypatch)
    monkeypatch.setattr(worker, "_serving", ("onnxruntime", None))
    options = Options(inputs=gru[1], state=FED_BACK, steps=STEPS, measure=False)
    report = diagnose_source(FileSource(gru[0]), options, host_machine())
    assert report.reaches("problem") and report.summary.worst_step > 50
    assert report.summary.hardware_ops is None


def test_clean_says_that_no_weight_fixes_a_state(gru, tmp_path):
    report = clean(gru[0], tmp_path / "clean.onnx", gru[1], state=FED_BACK, steps=STEPS)
    assert report.changes == [] and report.reaches("problem")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 5}, "needs --state"),
        ({"state": FED_BACK, "steps": 0}, "from 1"),
        ({"state": "state"}, "OUTPUT=INPUT"),
        ({"state": "hidden=state"}, "no output hidden.*state_out"),
        ({"state": "state_out=hidden"}, "no input hidden"),
        ({"state": "7=state"}, "only 2 outputs"),
        ({"state": "state_out=x", "steps": 2}, "step 1 failed"),
    ],
)
def test_bad_wiring(gru, options, message):
    with pytest.raises(LayerlagError, match=message):
        diagnose(*gru, **options)


def test_a_modules_output_is_fed_back_by_its_place():
    require("torch")
    import torch

    class Leaky(torch.nn.Module):
        def forward(self, x, state):
            return x.sum(), state * 0.1 + x

    example = torch.zeros(64, 256), torch.ones(64, 256)
    assert assert_fast(Leaky(), example).summary.subnormal_ops == 0
    report = assert_fast(Leaky(), example, np.inf, state="1=state", steps=50)
    assert report.reaches("problem") and 36 <= report.summary.worst_step <= 45


def test_silero_vad_with_its_state():
    report = assert_fast(real_model("onnx-silero-vad"), state="stateN=state", steps=50)
    assert (len(report.steps), report.skipped) == (50, [])


def test_the_steps_are_not_described_as_separate_inputs(gru, tmp_path):
    page = tmp_path / "report.html"
    done = layerlag(
        "diagnose", gru[0], "--input", gru[1], "--state", FED_BACK, "--steps", STEPS, "--html", page
    )
    for text in (" ".join(done.stdout.split()), page.read_text()):
        assert "of inputs.npz" in text
        assert "the worst of" not in text
