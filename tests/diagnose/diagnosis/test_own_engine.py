"""A report about one engine shows no figure or recipe of another as its own.

onnxruntime also runs in such a diagnosis. Here its times are made 1,000 s a layer and its slowdown 777×, so
they can be recognised anywhere in the report.
"""

import re
from dataclasses import replace

import numpy as np
import pytest

from layerlag.diagnose.diagnosis import diagnosis, measuring
from layerlag.diagnose.engines.registry import load_engine
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.opening import open_source
from layerlag.diagnose.render.markdown import render_markdown
from layerlag.diagnose.render.terminal import render_text
from layerlag.probes.machine import host_machine
from layerlag.probes.timing import Ratio

from support.clock import fake_clock
from support.explained import Net
from support.extras import require
from support.penalty import skip_without_traps

MARKED_SECONDS, MARKED_SLOWDOWN = 1000.0, 777.0
MARKED_TEXT = re.compile(r"\b[\d,]{3,}(\.\d+)? s\b|\de\+0\d s\b|777×")


@pytest.fixture(autouse=True)
def marked_onnxruntime(monkeypatch):
    skip_without_traps()
    time_in = measuring.time_in

    def marking(case, engine, measured, *settings):
        time_in(case, engine, measured, *settings)
        if engine.engine == "onnxruntime":
            time = measured.times[engine.engine]
            seconds = dict.fromkeys(time.profile.seconds, MARKED_SECONDS)
            nodes = [replace(node, seconds=MARKED_SECONDS) for node in time.profile.nodes]
            measured.times[engine.engine] = replace(
                time,
                seconds=MARKED_SECONDS * len(nodes),
                profile=replace(time.profile, seconds=seconds, least=seconds, nodes=nodes),
                slowdown=Ratio(*[MARKED_SLOWDOWN] * 3),
                read_a_subnormal=True,
            )

    monkeypatch.setattr(measuring, "time_in", marking)
    monkeypatch.setenv("LAYERLAG_DEBUG", "1")
    fake_clock(monkeypatch, lambda *_: 0.01)


def flawed_graph(folder):
    """It has dead channels, odd widths, a large pool, transposes and an unfused BatchNorm."""
    net = Net(1, 16, 12, 12)
    x = net.relu(net.conv("x", 16, 33, dead=range(16, 33)))
    x = net.add("MaxPool", net.conv(x, 33, 16), kernel_shape=[9, 9], pads=[4] * 4)
    x = net.add("Transpose", net.relu(net.add("Transpose", x, perm=[0, 2, 3, 1])), perm=[0, 3, 1, 2])
    net.conv(net.batchnorm(x, 16), 16, 16, zeros=0.95)
    return net.save(folder / "net.onnx"), {"x": net.normal(*net.shape)}


def flawed_module(_folder):
    import torch
    from torch import nn

    module = nn.Sequential(nn.Conv2d(16, 33, 3), nn.ReLU(), nn.Conv2d(33, 16, 1), nn.MaxPool2d(9, 1, 4))
    module[0].weight.data[16:] = 0
    return module.eval(), torch.from_numpy(np.ones((1, 16, 12, 12), np.float32))


def paths_of_marked_figures(value, path=""):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else (("", each) for each in value):
            yield from paths_of_marked_figures(item, f"{path}/{key}")
    elif isinstance(value, float):
        yield from [path] * bool(re.search("seconds|slowdown", path) and value > MARKED_SLOWDOWN / 10)
    elif isinstance(value, str) and MARKED_TEXT.search(value):
        yield path


@pytest.mark.parametrize(("engine", "build"), [("opencv", flawed_graph), ("torch", flawed_module)])
def test_onnxruntimes_figures_appear_only_under_its_name(engine, build, tmp_path):
    require(engine)
    model, inputs = build(tmp_path)
    with open_source(model, None, None, Options(inputs=inputs, deploy=engine)) as opened:
        report = diagnosis.diagnose_source(opened.source, opened.options, host_machine())
    own_rows = [row for row in report.deployments if row.engine != "onnxruntime"]
    assert set(paths_of_marked_figures(replace(report, deployments=own_rows).to_dict())) == {
        "/summary/engine_seconds/onnxruntime",
        "/summary/engine_slowdowns/onnxruntime",
    }
    for text in (render_markdown(report), render_text(report, 1000)):
        marked = [line for line in text.splitlines() if MARKED_TEXT.search(line.replace(str(tmp_path), ""))]
        assert marked and all("onnxruntime" in line for line in marked)
    assert not any(load_engine("onnxruntime").recipe in (finding.fix or "") for finding in report.findings)
    assert not report.reaches("suspect") and report.explanation.engine == engine
    assert all(trial.engine for trial in report.explanation.experiments)

    (dead,) = (finding for finding in report.findings if finding.code == "dead-channels")
    assert f"of the model in {engine}" in dead.message
    (unaligned,) = (finding for finding in report.findings if finding.code == "unaligned-channels")
    assert "onnxruntime" in unaligned.headline and not (unaligned.speedup or unaligned.command)
