"""The note on what onnxruntime's own int8 quantiser would gain and lose."""

import re

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from layerlag.diagnose import optimize
from layerlag.diagnose.optimizing import int8
from layerlag.diagnose.render.terminal import render_text

from support.networks import normal
from support.priced import operators, price, run


@pytest.fixture(autouse=True)
def int8_is_twice_as_fast(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    price(monkeypatch, lambda model: 1 if "Quantize" in " ".join(operators(model)) else 2, rewrites={})


def saved(operator, shape, weight):
    """A model of one layer and a Reshape, with its input in x.npy."""
    x, y = (
        helper.make_tensor_value_info(name, 1, lengths)
        for name, lengths in zip("xy", [shape, [None] * len(shape)], strict=True)
    )
    nodes, weights = (
        [helper.make_node(operator, ["x", "w"], ["h"]), helper.make_node("Reshape", ["h", "same"], ["y"])],
        [
            numpy_helper.from_array(normal(*weight), "w"),
            numpy_helper.from_array(np.zeros(len(shape), np.int64), "same"),
        ],
    )
    graph = helper.make_graph(nodes, "net", [x], [y], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), "net.onnx")
    np.save("x.npy", normal(*shape, seed=1))
    return "net.onnx"


@pytest.mark.parametrize(
    ("layer", "form", "quantiser"),
    [
        (("MatMul", (4, 256), (256, 256)), "dynamic", "DynamicQuantizeLinear"),
        (("Conv", (1, 96, 6, 6), (96, 96, 3, 3)), "static", "QuantizeLinear"),
    ],
)
def test_the_printed_lines_make_a_model_with_the_reported_error(tmp_path, layer, form, quantiser):
    report = optimize(saved(*layer), "out.onnx", "x.npy")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["net.onnx", "x.npy"]
    (note,) = report.findings
    assert note.speedup == pytest.approx(2) and f"{form} int8 measured 2.00× faster" in note.message
    text = render_text(report, 40)
    code = note.fix.partition(":\n")[2]
    assert code in text
    exec(code, {})
    assert quantiser in operators("int8.onnx")
    old, new = (run(path, {"x": np.load("x.npy")})[0] for path in ("net.onnx", "int8.onnx"))
    error = float(re.search(r"error of ([\d.]+\d)", note.message)[1])
    assert error == pytest.approx(np.linalg.norm(new - old) / np.linalg.norm(old), rel=0.05)
    assert error < 0.05  # saturated sums would give several times this
    assert not optimize("int8.onnx", "again.onnx", "x.npy").findings


def test_a_quantiser_that_crashes_fails_nothing(monkeypatch):
    monkeypatch.setattr(int8, "_quantiser_lines", lambda *_: "raise ValueError('unsupported')")
    (note,) = optimize(saved("MatMul", (4, 256), (256, 256)), "out.onnx", "x.npy").findings
    assert "ValueError: unsupported" in note.message and note.speedup is None


def test_layers_inside_an_if_are_said_to_be_untried():
    model = onnx.load(saved("MatMul", (4, 8), (8, 8)))
    branch = helper.make_graph(model.graph.node, "branch", [], model.graph.output)
    model.graph.input.append(helper.make_tensor_value_info("flag", onnx.TensorProto.BOOL, []))
    del model.graph.node[1:]
    model.graph.node[0].CopyFrom(
        helper.make_node("If", ["flag"], ["z"], "choice", then_branch=branch, else_branch=branch)
    )
    model.graph.output[0].name = "z"
    onnx.save(model, "net.onnx")
    assert any("inside If" in note and "choice" in note for note in optimize("net.onnx", "out.onnx").notes)
