"""Fixed draws repeat on every run, and have the shape, type and distribution of the operator's own."""

import numpy as np
import onnx
import pytest
from onnx import parser

from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.execution.opened_model import OpenedModel
from layerlag.diagnose.execution.plan import make_plan
from layerlag.diagnose.experiments.loaded_model import ModelFiles
from layerlag.diagnose.formats.onnx.saving import read_header, save
from layerlag.diagnose.formats.source import FileSource
from layerlag.diagnose.rewrites.registry import rewrite

from support.priced import run

TRAINING = "r = Constant<value = float {0.25}>() t = Constant<value = bool {1}>()"
BRANCH = "g () => (float[n,m] z) { z = RandomNormalLike(x) }"
# Each case has an opset, the type of x, the type of y, and the nodes.
CASES = {
    "normal": (13, "float", "float", "y = RandomNormal<shape = [90, 80], mean = 3.0, scale = 2.0>()"),
    "uniform": (15, "float", "float", "y = RandomUniform<shape = [90, 80], low = -3.0, high = 2.0>()"),
    "seeded": (17, "float", "double", "y = RandomNormalLike<seed = 3.0, dtype = 11>(x)"),
    "opset 9": (9, "float", "float", "y = RandomNormalLike(x)"),
    "double": (11, "double", "double", "z = Neg(x) y = RandomUniformLike(z)"),
    "independent": (13, "float", "float", "a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, b)"),
    "bernoulli": (15, "float", "float", "y = Bernoulli(x)"),
    "multinomial": (13, "float", "int32", "z = Log(x) y = Multinomial<sample_size = 50>(z)"),
    "dropout": (13, "float", "float", f"{TRAINING} y = Dropout(x, r, t)"),
    "mask": (17, "float", "bool", f"{TRAINING} z, y = Dropout(x, r, t)"),
    "if": (15, "float", "float", f"{TRAINING} y = If<then_branch = {BRANCH}, else_branch = {BRANCH}>(t)"),
    "loop": (
        13,
        "float",
        "float",
        f"""{TRAINING} n = Constant<value = int64 {{900}}>()
        y = Loop<body = g (int64 i, bool c) => (bool d, float[8] z) {{
            d = Identity(c) z = RandomUniform<shape = [8]>() }}>(n, t)""",
    ),
    "function": (15, "float", "float", "a = local.Noise(x) b = local.Noise(x) y = Sub(a, b)"),
    "function of another opset": (16, "float", "float", "y = local.Noise(x)"),
}
FUNCTION = '<domain: "local", opset_import: ["": 15]> Noise (p) => (q) { q = RandomNormalLike(p) }'


def opened(tmp_path, opset, x, y, nodes):
    text = f"""<ir_version: 8, opset_import: ["": {opset}, "local": 1]>
        model ({x}[n,m] x) => ({y}[a,b] y) {{ {nodes} }} {FUNCTION * ("Noise" in nodes)}"""
    onnx.save(parser.parse_model(text), path := tmp_path / "model.onnx")
    files = ModelFiles("onnxruntime", tmp_path).with_interface(read_header(path))
    return path, OpenedModel(FileSource(path)).network.lower({}), files


@pytest.mark.parametrize("case", CASES)
def test_the_draws_repeat_and_resemble_the_operators_own(tmp_path, case):
    path, graph, files = opened(tmp_path, *CASES[case])
    feeds = {"x": np.tile(np.linspace(0.01, 0.9, 80) ** 2, (90, 1)).astype(graph.inputs[0].dtype)}
    save(graph, files.interface, written := tmp_path / "written.onnx")
    with files.load(graph) as model, files.load(graph, path=written) as copy:
        first, *others = (each.outputs(feeds)[0] for each in (model, model, copy))
    for other in others:
        np.testing.assert_array_equal(first, other)
    (real,) = run(path, feeds)
    assert (first.shape, first.dtype) == (real.shape, real.dtype)
    assert first.mean() == pytest.approx(real.mean(), abs=0.15 * real.std())
    assert first.std(axis=0).mean() == pytest.approx(real.std(axis=0).mean(), rel=0.15)


@pytest.mark.parametrize("case", ["opset 9", "dropout", "seeded"])
def test_an_empty_input_can_be_checked(tmp_path, case):
    _, graph, files = opened(tmp_path, *CASES[case])
    with files.load(graph) as model:
        assert model.outputs({"x": np.ones((2, 0), np.float32)})[0].shape == (2, 0)


def test_draws_like_a_constant_have_its_type(tmp_path):
    nodes = "c = Constant<value = double[1,2] {1, 2}>() y = RandomNormalLike(c)"
    _, graph, files = opened(tmp_path, 13, "float", "double", nodes)
    with files.load(graph) as model:
        assert model.outputs({"x": np.ones((1, 1), np.float32)})[0].dtype == np.float64


def test_a_dropout_for_inference_is_not_random(tmp_path):
    nodes = f"{TRAINING.replace('{1}', '{0}')} y = Dropout(x, r, t)"
    assert not opened(tmp_path, 13, "float", "float", nodes)[1].random_nodes


def test_the_random_operator_still_runs(tmp_path):
    import onnxruntime

    _, graph, files = opened(tmp_path, *CASES["normal"])
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "run.onnx"), 3
    onnxruntime.InferenceSession(files.write(graph), options)
    assert "RandomNormal" in [node.op_type for node in onnx.load(tmp_path / "run.onnx").graph.node]


def test_no_rewrite_may_drop_a_random_operator(tmp_path):
    nodes = "r = RandomNormal<shape = [3, 4]>() s = Shape(r) y = Expand(x, s)"
    graph = opened(tmp_path, 13, "float", "float", nodes)[1]
    with pytest.raises(CannotRun, match="random operator"):
        rewrite("fold-shapes", graph, {"x": np.ones((1, 1), np.float32)}, 8)


def test_a_random_loop_on_constants_is_not_a_constant(tmp_path):
    graph = opened(tmp_path, *CASES["loop"])[1]
    assert [step.op_type for step in make_plan(graph).steps] == ["Loop"]
