"""`--flushed` makes a failing check pass, unless the engine's recipe had no effect."""

import os
from pathlib import Path

import numpy as np
import pytest

from layerlag.diagnose import LayerlagError, assert_fast
from layerlag.diagnose.diagnosis.demo_models import write_demo_pair
from layerlag.diagnose.engines import registry
from layerlag.diagnose.engines.deployment import Deployment
from layerlag.diagnose.engines.worker import stop_workers
from layerlag.diagnose.formats.source import FileSource
from layerlag.kernels.fpmode import Flush, flush_mode, get_flush

from support.cli import layerlag
from support.extras import require
from support.networks import Net, decayed, normal
from support.penalty import skip_without_traps

TINY = np.float32(1e-21)


@pytest.fixture(autouse=True)
def with_traps():
    skip_without_traps()


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    stop_workers()
    yield lambda name, *entry: monkeypatch.setitem(registry.ENGINES, name, registry.Entry(*entry))
    stop_workers()


def underflowing():
    """Large enough for two threads to share."""
    return Net(np.full((1, 32, 24, 24), TINY)).add("conv", "Conv", np.full((32, 32, 1, 1), TINY))


def test_the_command_passes_and_says_what_flushing_does(tmp_path):
    net = underflowing()
    np.savez(tmp_path / "x.npz", **net.feeds)
    with pytest.raises(AssertionError, match="projected slowdown"):
        assert_fast(path := net.save(tmp_path), net.feeds)
    done = layerlag("diagnose", path, "--input", tmp_path / "x.npz", "--flushed", "--all")
    assert done.returncode == 0 and done.stdout.startswith("onnxruntime with flush-to-zero: No arithmetic")
    assert "at most 1 in relative terms and 3.2e-41 in absolute terms" in " ".join(done.stdout.split())


def test_a_recipe_is_run_and_never_helped(register, tmp_path):
    net = Net(decayed(normal(16, 32), np.s_[:, :16])).add("only", "MatMul", normal(32, 32))
    path = net.save(tmp_path)
    for name in ("FLUSHING", "FORGETFUL", "ENGINE"):
        register(name, "support.toy_engine", name)
    (row,) = assert_fast(path, net.feeds, deploy="FLUSHING", flushed=True).deployments
    assert (row.flushed, row.subnormal_ops, row.basis, row.max_output_change) == (True, 0, "hardware", 0)
    with pytest.raises(AssertionError, match="did not take effect on every thread of FORGETFUL"):
        assert_fast(path, net.feeds, deploy="FORGETFUL", flushed=True)
    with pytest.raises(LayerlagError, match="flush-to-zero raised NameError"):
        assert_fast(path, net.feeds, deploy="ENGINE", flushed=True)


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino", "mxnet"])
def test_each_recipe_takes_unless_it_comes_late(engine, register, tmp_path):
    require(engine)
    net = underflowing()
    path, feeds = net.save(tmp_path), net.feeds
    if engine == "mxnet":
        path, feeds = write_demo_pair(tmp_path)[0], {"data": normal(1, 3, 16, 16)}
    register("late", "support.late_engines", engine.upper())
    in_time, late = (
        Deployment(name, FileSource(path), None).flushed([feeds], 0, 1_000_000).counts[0]
        for name in (engine, "late")
    )
    assert (in_time.total, in_time.capped) == (0, False) and late.total > 0


def test_opencv_needs_no_recipe(tmp_path):
    require("opencv")
    net = underflowing()
    assert assert_fast(net.save(tmp_path), net.feeds, deploy="opencv", flushed=True).summary.flushed


def test_a_live_module_is_flushed_and_its_process_is_not(register):
    require("torch")
    import torch

    class Square(torch.nn.Module):
        def forward(self, x):
            return x * x

    module, x, threads = Square(), torch.full((4, 1 << 14), float(TINY)), torch.get_num_threads()
    with pytest.raises(AssertionError, match="projected slowdown"):
        assert_fast(module, x)
    assert assert_fast(module, x, flushed=True).summary.subnormal_ops == 0
    assert (get_flush(), torch.get_num_threads()) == (Flush.OFF, threads) and module(x).all()
    register("torch", "support.late_engines", "TORCH")
    with (
        flush_mode(Flush.ON),
        pytest.raises(AssertionError, match="did not take effect on every thread of torch"),
    ):
        assert_fast(module, x, flushed=True)
