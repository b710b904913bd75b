"""The shapes that rewrites see are those of a real run, although most steps are not run."""

import numpy as np
import onnx
import pytest

from layerlag.diagnose.execution.steps import Executor
from layerlag.diagnose.formats.source import file_source
from layerlag.diagnose.model.graph import to_onnx
from layerlag.diagnose.rewrites.registry import rewrite
from layerlag.diagnose.rewrites.structure import structure_of, tidied

from support.rewritten import OpenNet, run


def graph_of(net, folder, *outputs):
    onnx.save(net.model(*outputs), path := folder / "net.onnx")
    return file_source(path, None).open().network.lower({})


def test_shapes_that_depend_on_contents_are_those_of_a_real_run(tmp_path):
    net = OpenNet("n", 8, "h", "w")
    x = net.relu(net.conv("x", 8, 8))
    places = net.add("Transpose", net.add("NonZero", x))
    count = net.add("Cast", net.add("ReduceMax", x, keepdims=0), to=onnx.TensorProto.INT64)
    ramp = net.add("Div", net.add("Range", 0, count, 1), count)
    halves = net.add("ConcatFromSequence", net.add("SplitToSequence", net.add("Neg", x)), axis=1)
    graph = graph_of(net, tmp_path, places, ramp, halves)
    for scale in (1, -3):
        feeds = {"x": scale * np.linspace(-4, 9, 288, dtype=np.float32).reshape(1, 8, 6, 6)}
        model, real = structure_of(graph, feeds, 8), run(net.model(places, ramp, halves), feeds)
        assert [model.shape(name) for name in (places, ramp, halves)] == [value.shape for value in real]


def test_equal_layers_run_once_for_all_candidates(tmp_path, monkeypatch):
    net, x, ran, real_run = OpenNet("n", 8, "h", "w"), "x", [], Executor.run
    for _ in range(20):
        x = net.relu(net.conv(x, 8, 8))
    monkeypatch.setattr(Executor, "run", lambda *given: ran.append(given[1].op_type) or real_run(*given))
    graph, feeds = graph_of(net, tmp_path), net.feeds({"n": 1, "h": 13, "w": 17})
    assert [structure_of(graph, feeds, 8).shape(x) for _ in range(2)] == [(1, 8, 13, 17)] * 2
    assert ran == ["Conv", "Relu"]


@pytest.mark.parametrize(
    ("op", "settings", "first", "sizes"),
    [
        ("Einsum", {"equation": "ij,ij->ij"}, "n", [{"n": 1, "m": 1, "w": 3}, {"n": 1, "m": 2, "w": 3}]),
        ("Einsum", {"equation": "ij,ij->ij"}, 1, [{"m": 1, "w": 3}, {"m": 2, "w": 3}]),
        # onnxruntime ignores the shape of an empty operand, such as a decoder's cache on its first call.
        ("Concat", {"axis": 1}, "n", [{"n": 1, "m": 2, "w": 0}]),
        ("Concat", {"axis": 1}, "n", [{"n": 2, "m": 2, "w": 3}, {"n": 1, "m": 2, "w": 0}]),
        ("Concat", {"axis": -1}, 1, [{"m": 1, "w": 3}, {"m": 2, "w": 0}]),
        # onnxruntime broadcasts the input to the slope, which ONNX doesn't allow.
        ("PRelu", {}, "n", [{"n": 2, "m": 2, "w": 3}, {"n": 1, "m": 2, "w": 3}]),
        ("PRelu", {}, 1, [{"m": 1, "w": 3}, {"m": 2, "w": 3}]),
    ],
)
def test_a_length_is_not_taken_from_the_first_operand_alone(tmp_path, op, settings, first, sizes):
    net = OpenNet(first, "w")
    net.inputs["other"] = ("m", 3)
    values = "x", net.add(op, "x", "other", **settings)
    rows = [net.add("Gather", net.add("Shape", value), 0) for value in values]
    graph = rewrite("share-duplicates", graph_of(net, tmp_path, *rows), net.feeds(sizes[0]), 8)
    assert run(to_onnx(graph), net.feeds(sizes[-1])) == [1, 2]


@pytest.mark.parametrize("allowzero", [0, 1])
def test_a_length_in_a_computed_target_may_be_0_and_then_copies_the_inputs(tmp_path, allowzero):
    net = OpenNet("n", "w")
    net.inputs["other"] = ("m",)
    wanted = net.add("Shape", "other")
    reshaped = net.add("Reshape", "x", net.add("Concat", wanted, [-1], axis=0), allowzero=allowzero)
    lengths = [net.add("Gather", shape, 0) for shape in (wanted, net.add("Shape", reshaped))]
    sample = net.feeds({"n": 2, "w": 6, "m": 3})
    graph = rewrite("share-duplicates", graph_of(net, tmp_path, *lengths), sample, 8)
    if allowzero:
        assert "Reshape" not in [node.op_type for node in tidied(graph).nodes]
    else:
        assert run(to_onnx(graph), net.feeds({"n": 2, "w": 6, "m": 0})) == [0, 2]
