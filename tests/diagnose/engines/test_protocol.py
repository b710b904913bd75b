"""A new engine that only implements the protocol works with every command."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

from layerlag.diagnose import LayerlagError, clean, diagnose
from layerlag.diagnose.engines import registry
from layerlag.diagnose.engines.protocol import Job, RunSettings
from layerlag.diagnose.engines.worker import stop_workers
from layerlag.diagnose.formats.source import FileSource
from layerlag.probes import count_subnormal_ops

from support import toy_engine
from support.networks import Net, decayed, normal
from support.penalty import skip_without_traps

TESTS = Path(__file__).parents[2]


@pytest.fixture
def toy(monkeypatch):
    skip_without_traps()
    monkeypatch.setitem(registry.ENGINES, "toy", registry.Entry("support.toy_engine"))
    monkeypatch.setenv("PYTHONPATH", str(TESTS), prepend=os.pathsep)
    stop_workers()
    yield
    stop_workers()


def two_faults():
    """onnxruntime suffers most from the first layer's dead columns, and the toy from the second's rows."""
    net = Net(normal(16, 32)).add("first", "MatMul", decayed(normal(32, 32), np.s_[:, 20]))
    return net.add("second", "MatMul", decayed(normal(32, 32), np.s_[:2]))


def count_in_the_toy(path, feeds):
    with toy_engine.ENGINE.load(Job(FileSource(path), feeds)) as chain, count_subnormal_ops() as counted:
        chain.infer(feeds)
    return counted.total


def test_the_count_the_causes_and_the_times_are_the_engines_own(toy, tmp_path):
    net = two_faults()
    path = net.save(tmp_path)
    report = diagnose(path, net.feeds, deploy="toy")
    assert report.summary.engine == "toy" and report.summary.seconds > 0
    assert report.summary.subnormal_ops == count_in_the_toy(path, net.feeds) > 0
    assert [(cause.tensor, cause.channels, cause.share) for cause in report.causes] == [
        ("second.w1", [0, 1], 1)
    ]
    assert diagnose(path, net.feeds).causes[0].tensor == "first.w1"


def test_it_names_its_own_recipe(toy, tmp_path):
    net = Net(decayed(normal(16, 32), ...)).add("only", "MatMul", normal(32, 32))
    report = diagnose(net.save(tmp_path), net.feeds, deploy="toy")
    assert (report.causes[0].kind, report.findings[0].severity) == ("input", "problem")
    assert report.findings[0].fix.endswith("toy.flush()")


def test_clean_cures_what_only_the_engine_stalls_on(toy, tmp_path, monkeypatch):
    monkeypatch.setitem(registry.ENGINES, "toy", registry.Entry("support.toy_engine", "NORMING"))
    net = Net(normal(16, 32)).add("only", "MatMul", decayed(normal(32, 32), np.s_[:2], 1e-10))
    path = net.save(tmp_path)
    assert not clean(path, tmp_path / "plain.onnx", net.feeds).changes
    report = clean(path, tmp_path / "toy.onnx", net.feeds, deploy="toy")
    assert [change.tensor for change in report.changes] == ["only.w1"]
    assert report.summary.subnormal_ops_before > report.summary.subnormal_ops_after == 0


def test_a_file_loaded_on_several_threads_says_so(tmp_path):
    """Otherwise it would be timed by the CPU time of the calling thread alone."""
    net = two_faults()
    with toy_engine.ENGINE.load_file(net.save(tmp_path), net.feeds, RunSettings(threads=2)) as instance:
        assert instance.threads == 2


def test_an_engine_for_single_layers_gives_no_verdict(tmp_path):
    with pytest.raises(LayerlagError, match="doesn't run in native: it runs only single layers"):
        diagnose(two_faults().save(tmp_path), deploy="native")


def test_nothing_outside_the_engines_compares_an_engines_name():
    source = TESTS.parent / "diagnose"
    files = [path for path in source.rglob("*.py") if "engines" not in path.relative_to(source).parts]
    compares = re.compile(r"engine\w* (==|!=|(not )?in) \(?\"")
    assert len(files) > 100 and [path.name for path in files if compares.search(path.read_text())] == []
