"""--threads applies to the times of whole models, and to nothing that is counted."""

import psutil
import pytest

from layerlag.diagnose import diagnose
from layerlag.diagnose.diagnosis.measuring import Measurements, _doubt_gains_if_threads_wait
from layerlag.diagnose.engines.runner import CpuRunner
from layerlag.diagnose.execution.opened_model import OpenedModel
from layerlag.diagnose.experiments.model_time import ModelTime
from layerlag.diagnose.formats.source import FileSource
from layerlag.diagnose.report.base import Finding

from support.cli import run_here
from support.networks import slope_net


def test_only_whole_models_are_timed_on_the_threads(tmp_path):
    path = slope_net().save(tmp_path)
    one, three = (diagnose(path, threads=count) for count in (1, 3))
    assert (one.summary.threads, one.summary.seconds) == (1, one.summary.one_thread_seconds)
    assert three.summary.threads == 3
    assert three.summary.seconds == three.deployments[0].seconds != three.summary.one_thread_seconds
    assert three.breakdown.seconds == three.summary.one_thread_seconds
    assert (three.causes, three.summary.projected_slowdown) == (one.causes, one.summary.projected_slowdown)
    (saved := tmp_path / "report.json").write_text(three.to_json())
    screen = run_here(f"layerlag report {saved}")[1]
    assert "on 3 threads in onnxruntime" in screen and "on one thread" in screen


def threads_after_a_run(instance, feeds):
    CpuRunner.of(instance, feeds).run()
    return instance.threads, psutil.Process().num_threads()


def test_the_engine_starts_that_many_threads(tmp_path):
    opened = OpenedModel(FileSource((net := slope_net()).save(tmp_path)))
    before = psutil.Process().num_threads()
    with opened.deployed().on_threads(24, flushed=False) as engine:
        timed_as, running = engine.call(threads_after_a_run, net.feeds)
    assert timed_as == 24 and running - before >= 20  # unrelated threads may have ended meanwhile


@pytest.mark.parametrize(("threaded", "severity"), [(0.6, "advice"), (9.0, "note")])
def test_a_gain_on_threads_that_mostly_wait_is_no_advice(threaded, severity):
    gain = Finding(kind="layout", code="unfused-operators", severity="advice", message="Gains.", speedup=8.0)
    measured = Measurements({"onnxruntime": ModelTime(1.0, None)}, {"onnxruntime": threaded}, findings=[gain])
    _doubt_gains_if_threads_wait("onnxruntime", 4, measured)
    assert [each.severity for each in measured.findings] == [severity]
    assert bool(measured.notes) == (severity == "note")
