"""A whole model is timed as the user runs it. --threads changes nothing that is counted."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

from layerlag.diagnose import diagnose
from layerlag.diagnose.diagnosis import measuring
from layerlag.diagnose.diagnosis.comparison import compare_sources
from layerlag.diagnose.diagnosis.diagnosis import diagnose_source
from layerlag.diagnose.diagnosis.measuring import Measurements, _doubt_gains_if_threads_wait
from layerlag.diagnose.engines.onnxruntime import sessions
from layerlag.diagnose.engines.runner import CpuRunner
from layerlag.diagnose.execution.opened_model import OpenedModel
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.experiments.model_time import ModelTime
from layerlag.diagnose.formats.source import FileSource
from layerlag.diagnose.report.base import Finding
from layerlag.diagnose.subnormals.analysis import open_analysis

from support.cli import run_here
from support.explained import MACHINE, Net
from support.mxnet_files import CONV, NORM, WEIGHTS, write_symbol, write_weights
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


@pytest.mark.parametrize("threads", [1, 2])
def test_a_model_with_an_if_is_timed_as_the_user_runs_it(tmp_path, monkeypatch, threads):
    def branch(op):
        node = onnx.helper.make_node(op, ["x"], [op], op)
        return onnx.helper.make_graph([node], op, [], [onnx.helper.make_tensor_value_info(op, 1, None)])

    def open_session(model, options=None, *rest):
        session = really_open(model, options, *rest)
        if isinstance(model, Path) and model.name == "model.onnx":
            nodes = onnx.load(model, load_external_data=False).graph.node
            session.is_as_served = any(n.op_type == "If" for n in nodes) and options.enable_cpu_mem_arena
        return session

    net, really_open = Net(1, 8, 8, 8), sessions.open_session
    positive = net.add("Greater", net.add("ReduceMax", "x", keepdims=0), np.array(0, "f"))
    net.add("If", positive, then_branch=branch("Neg"), else_branch=branch("Abs"))
    source, options = FileSource(net.save(tmp_path / "net.onnx")), Options(threads=threads)
    monkeypatch.setattr(sessions, "open_session", open_session)
    monkeypatch.setattr(measuring, "seconds_of", lambda x, *_: 7.0 * x.threads**0.5 * x._session.is_as_served)
    report = diagnose_source(source, options, MACHINE)
    assert report.summary.seconds == 7 * threads**0.5 and report.summary.one_thread_seconds < 1
    assert [note for note in report.notes if "with its If nodes takes 7" in note]
    assert not [note for note in report.notes if "threads wait" in note]
    comparison = compare_sources(source, source, options, MACHINE)
    assert comparison.fast_summary.seconds == comparison.paired_seconds[1]
    assert comparison.fast_summary.seconds != comparison.fast_summary.one_thread_seconds


@pytest.mark.parametrize(
    ("options", "quota", "starts"),
    [({}, None, True), ({"threads": 2}, None, False), ({"thorough": True}, None, False), ({}, 1.0, False)],
)
def test_mxnet_loads_in_the_background_only_if_the_timings_leave_it_a_cpu(
    tmp_path, monkeypatch, options, quota, starts
):
    write_symbol(tmp_path / "net-symbol.json", [CONV, NORM])
    source = FileSource(write_weights(tmp_path / "net-0000.params", **WEIGHTS))
    settings, started = Options(shape="1,3,8,8", **options), []
    analysis = open_analysis(source, settings)
    case = analysis.count(analysis.opened.samples(settings), 8)
    monkeypatch.setattr(measuring, "is_installed", lambda _: True)
    monkeypatch.setattr(measuring, "start_in_background", started.append)
    with measuring.engines_starting(case, settings, replace(MACHINE, allowed_cpus=2, cpu_quota=quota)):
        assert started == ["mxnet"] * starts
