"""The input sizes and the threads that `optimize` times, where a price list stands in for the stopwatch."""

import math
import re
import time

import numpy as np
import pytest

from layerlag.diagnose import LayerlagError, optimize
from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.cli import output
from layerlag.diagnose.engines.protocol import RunSettings
from layerlag.diagnose.engines.registry import load_engine
from layerlag.diagnose.engines.runner import outputs_of
from layerlag.diagnose.experiments.check_inputs import resized
from layerlag.diagnose.inputs import Sample
from layerlag.diagnose.model.values import InputSpec
from layerlag.diagnose.optimizing.workloads import large_inputs, small_inputs
from layerlag.diagnose.render.terminal import render_text

from support.clock import fake_clock
from support.extras import require
from support.networks import Net, normal
from support.penalty import skip_without_traps
from support.priced import operators, price, saved, swap

RELU, NEG = swap("Relu", "Max", np.float32(0)), swap("Neg", "Mul", np.float32(-1))


@pytest.fixture
def path(tmp_path):
    return saved(Net(normal(2, 32)).add("relu", "Relu").add("neg", "Neg"), tmp_path, ["n", "length"])


def shapes(report):
    return [tuple(size.shapes["x"]) for size in report.sizes]


@pytest.mark.parametrize("bad", [(1, 8), (3, 40), (16, 128)])
def test_a_rewrite_that_loses_at_one_size_is_dropped(path, tmp_path, monkeypatch, bad):
    def cost(model, shape):
        ops = operators(model)
        return 4 + ("Neg" in ops) + ("Relu" in ops) + 2 * ("Max" in ops and shape == bad)

    price(monkeypatch, rewrites={"relu": RELU, "neg": NEG}, by_size=cost)
    report = optimize(path, tmp_path / "out.onnx", [normal(2, 32), normal(3, 40), normal(2, 32, seed=1)])
    assert operators(report.output) == ["Relu", "Mul"]
    assert [each.name for each in report.dropped] == ["relu"]
    assert report.dropped[0].reason.endswith("×".join(map(str, bad)))
    assert shapes(report) == [(2, 32), (3, 40), (1, 8), (16, 128)]
    assert [size.speedup for size in report.sizes] == pytest.approx([6 / 5] * 4)


def test_many_sizes_are_thinned_but_keep_both_ends(path, tmp_path, monkeypatch):
    price(monkeypatch, rewrites={"relu": RELU}, by_size=lambda model, _: 1 + ("Relu" in operators(model)))
    report = optimize(path, tmp_path / "out.onnx", [normal(1, n) for n in (20, *range(30, 9, -1))])
    assert len(report.sizes) == 8 + 2 and {(1, 10), (1, 30)} < set(shapes(report))
    assert any("21 sizes" in note for note in report.notes)


def test_the_headline_says_where_the_module_is_faster(tmp_path, monkeypatch):
    require("torch")
    import torch

    module = torch.nn.Conv1d(1, 1, 1)
    price(monkeypatch, rewrites={}, by_size=lambda model, shape: 10 if model else 20 if shape[0] == 1 else 8)
    report = optimize(module, tmp_path / "out.onnx", torch.ones(1, 1, 32))
    assert report.summary.speedup == 2 and report.summary.verdict.startswith("0.80× to 2.00× as fast")
    assert "The original is 1.25× faster at 16×1×128." in report.summary.verdict
    assert re.search(r"16×1×128 +800 µs +1.00 ms +0.80×", render_text(report, 100, False))


def test_an_export_that_is_slower_at_every_size_is_not_written(tmp_path, monkeypatch):
    require("torch")
    import torch

    price(monkeypatch, rewrites={}, by_size=lambda model, shape: 10 + shape[0] if model else 8)
    report = optimize(torch.nn.Linear(4, 4), tmp_path / "out.onnx", torch.ones(1, 4))
    assert report.output is None and [size.speedup for size in report.sizes] == pytest.approx(
        [8 / 11, 8 / 26]
    )


def test_an_onnx_model_whose_rewritten_file_is_slower_is_not_blamed_on_a_conversion(path, monkeypatch):
    price(monkeypatch, rewrites={"relu": RELU})
    fake_clock(
        monkeypatch,
        lambda model, _: (
            1e-3 * (3 if model.path.name == "out.onnx" else 1 + ("Relu" in operators(model.path)))
        ),
    )
    report = optimize(path, path.with_name("out.onnx"), normal(2, 32))
    assert report.sizes[0].speedup < 1 and report.summary.verdict.startswith("No rewrite")


def test_a_module_with_slow_subnormals_is_written_with_its_rewrites_on_a_tie(tmp_path, monkeypatch):
    skip_without_traps()
    require("torch")
    import torch

    module = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU())
    module[0].weight.data[:32] = 1e-40
    tidy = swap("Relu", "Max", np.float32(0), only_removes_work=True)
    price(monkeypatch, lambda _: 1, {"relu": tidy}, module=1)
    report = optimize(module, tmp_path / "out.onnx", torch.ones(8, 64))
    assert report.changes and "Max" in operators(report.output)


def test_models_are_compared_on_the_threads_that_were_asked_for(path, tmp_path, monkeypatch):
    def seconds(model, feeds):
        threads = model.instance(feeds)._session.get_session_options().intra_op_num_threads
        is_rewritten = "Max" in operators(model.path)
        return 1e-3 * (1 + (is_rewritten != (threads == 3)))

    price(monkeypatch, rewrites={"relu": RELU})
    fake_clock(monkeypatch, seconds)
    assert optimize(path, tmp_path / "out.onnx", normal(2, 32)).output is None
    report = optimize(path, tmp_path / "out.onnx", normal(2, 32), threads=3)
    assert {(size.threads, size.speedup) for size in report.sizes} == {(3, 2)}
    with pytest.raises(LayerlagError, match="--threads 0"):
        optimize(path, tmp_path / "other.onnx", threads=0)


def test_opencv_runs_each_loaded_model_on_its_own_threads(path):
    require("opencv")
    import cv2

    feeds, load = {"x": normal(2, 32)}, load_engine("opencv").load_file
    with load(path, feeds, RunSettings(2)) as two, load(path, feeds, RunSettings(1)) as one:
        for instance, threads in ((two, 2), (one, 1)):
            outputs_of(instance, feeds)
            assert cv2.getNumThreads() == threads


@pytest.mark.parametrize(
    ("declared", "given", "growth", "small", "large"),
    [
        ((None, None), (1, 12), 1000, (1, 8), (16, 128)),
        ((None, None), (1, 12), 9, (1, 8), (2, 48)),
        ((None, None), (32, 512), 2, (1, 128), (32, 1024)),
        ((None, 3, None, None), (1, 3, 224, 224), 16, (1, 3, 96, 96), (4, 3, 448, 448)),
        ((None, 3, 32, 32), (1, 3, 32, 32), 5, None, (4, 3, 32, 32)),
        ((1, 3, 32, 32), (1, 3, 32, 32), 5, None, None),
    ],
)
def test_the_small_and_the_large_input(declared, given, growth, small, large):
    specs, sample = [InputSpec("x", np.dtype("f"), declared)], Sample("", {"x": normal(*given)})
    found = [next(each, None) for each in (small_inputs(specs, sample), large_inputs(specs, sample, growth))]
    assert [each and each.feeds["x"].shape for each in found] == [small, large]
    assert not large or math.prod(large) <= growth * math.prod(given)


def test_an_empty_cache_is_not_doubled_as_if_it_were_the_batch():
    sample = Sample("", {"past": normal(1, 0, 4)})
    assert not [*large_inputs([InputSpec("past", np.dtype("f"), (1, None, 4))], sample, 2)]


def test_an_input_of_lengths_follows_its_sequence():
    sample = Sample("", {"input": np.ones((1, 30), np.int64), "input_lengths": np.array([30])})
    assert resized(sample, {("input", 1): 7}).feeds["input_lengths"].tolist() == [7]


def test_progress_is_printed_as_plain_lines_into_a_pipe(monkeypatch, capsys):
    monkeypatch.setattr(output, "_SECONDS_BETWEEN_LINES", 0.01)
    with output.progress_lines():
        announce("Reading \x1b[2Jmodel")
        while "model" not in (printed := capsys.readouterr()).err:
            time.sleep(0.01)
    assert re.search(r"\[\d+ s\] Reading \\x1b\[2Jmodel", printed.err) and not printed.out
