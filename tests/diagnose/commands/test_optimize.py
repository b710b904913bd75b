"""`layerlag optimize` as a user runs it. These models are written, or not, whatever the stopwatch says."""

import numpy as np
import onnx
import pytest

from layerlag.diagnose import LayerlagError, optimize

from support.cli import layerlag, layerlag_json, refusal
from support.networks import Net, normal, slope_net
from support.priced import run, saved
from support.saved_reports import with_hostile_text, write


def test_the_report_the_file_and_the_page(tmp_path):
    net = slope_net()
    for seed in range(6):  # long enough that the addresses of its buffers don't decide its time
        net.conv(f"more{seed}", seed=seed)
    path, out = saved(net, tmp_path, ["n", 16, "h", "w"]), tmp_path / "out.onnx"
    out.write_text("old")
    report = layerlag_json("optimize", path, "-o", out, "--force", "--shape", "1,16,40,40")
    assert (report["command"], report["output"]) == ("optimize", str(out))
    summary = report["summary"]
    assert summary["engine"] == "onnxruntime" and summary["max_output_change"] <= 1e-4
    assert summary["interval"][0] <= summary["speedup"] <= summary["interval"][1]
    assert report["before"]["subnormal_ops"] > 0 == report["after"]["subnormal_ops"]
    onnx.checker.check_model(out, full_check=True)
    np.testing.assert_allclose(run(out, net.feeds), run(path, net.feeds), atol=1e-4)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["net.onnx", "out.onnx"]

    report["rewrites"] = [{"name": "fold-scales", "layers": ["conv1"], "speedup": 1.25}]
    shown = layerlag("report", write(with_hostile_text(report), tmp_path), "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "fold-scales" in page and "1.25×" in page and "<img" not in page
    assert "fold-scales" in shown.stdout and "\x1b" not in shown.stdout


def test_with_no_gain_it_exits_0_and_leaves_out_alone(tmp_path):
    path, out = saved(Net(normal(1, 64)).add("sin", "Sin"), tmp_path), tmp_path / "out.onnx"
    out.write_text("old")
    done = layerlag("optimize", path, "-o", out, "--force", "--html", tmp_path / "page.html")
    assert (done.returncode, out.read_text()) == (0, "old")
    assert "nothing was written" in " ".join(done.stdout.split())
    assert "nothing was written" in (tmp_path / "page.html").read_text()


def test_the_users_file_is_never_the_output(tmp_path):
    path = saved(slope_net(), tmp_path)
    assert "never overwritten" in refusal("optimize", path, "-o", path, "--force")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "exists. Add --force"),
        ({"force": True, "tolerance": -1}, "--tolerance"),
        ({"force": True, "deploy": "torch"}, "writes ONNX, which torch doesn't run"),
        ({"force": True, "deploy": ["onnxruntime", "openvino"]}, "one engine"),
    ],
)
def test_refusals(tmp_path, keywords, message):
    (tmp_path / "out.onnx").write_text("old")
    with pytest.raises(LayerlagError, match=message):
        optimize(saved(slope_net(), tmp_path), tmp_path / "out.onnx", **keywords)
    assert (tmp_path / "out.onnx").read_text() == "old"
