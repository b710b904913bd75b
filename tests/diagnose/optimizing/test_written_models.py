"""What a written file keeps of an ONNX original, checked with onnx and onnxruntime."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from layerlag.diagnose import optimize
from layerlag.diagnose.optimizing import pipeline

from support.extras import require
from support.networks import Net, hardware_count, normal, slope_net
from support.penalty import skip_without_traps
from support.priced import lengths, operators, price, run, saved, swap


def value(name, shape, kind=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, kind, shape)


def scaled_convolutions():
    net = Net(normal(1, 16, 12, 12)).conv("conv1").add("scale", "Mul", 0.5).add("shift", "Add", 0.1)
    return net.add("relu", "Relu").conv("conv2", seed=2)


def assert_same(original, written, feeds):
    onnx.checker.check_model(written, full_check=True)
    for expected, found in zip(run(original, feeds), run(written, feeds), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.fixture(autouse=True)
def fewer_nodes_are_faster(monkeypatch):
    price(monkeypatch)


def test_the_interface_and_metadata_survive(tmp_path):
    net = scaled_convolutions().add("gain", "Mul", "a")
    model = net.proto()
    del model.graph.input[:], model.graph.output[:]
    model.graph.input.extend([value("x", ["n", 16, "h", "w"]), value("unused", [2]), value("a", [1])])
    model.graph.output.extend(value(name, ["n", 16, "h", "w"]) for name in ("relu", "gain", "conv2"))
    model.graph.input[0].doc_string = model.graph.doc_string = model.doc_string = "résumé"
    model.producer_name, model.producer_version, model.domain, model.model_version = "maker", "2.1", "org", 7
    helper.set_model_props(model, {"labels": "cat,dog", "stride": "32"})
    onnx.save(model, path := tmp_path / "net.onnx")
    stored, others = path.read_bytes(), {"unused": normal(2), "a": normal(1)}
    report = optimize(path, tmp_path / "out.onnx", {**net.feeds, **others})
    assert (path.read_bytes(), report.companions) == (stored, [])
    assert_same(path, report.output, {"x": normal(4, 16, 7, 31, seed=5), **others})
    written = onnx.load(report.output)
    assert [node.name for node in written.graph.node] == ["conv1", "relu", "conv2", "gain"]
    for each in (model, written):
        del each.graph.node[:], each.graph.initializer[:]
    model.metadata_props.add(key="layerlag.engine", value="onnxruntime")
    assert written == model


@pytest.mark.parametrize("why", ["as the original", "too large"])
def test_weights_go_to_a_side_file(tmp_path, monkeypatch, why):
    path = saved(net := scaled_convolutions(), tmp_path)
    if why == "too large":
        monkeypatch.setattr(pipeline, "_LARGEST_IN_ONE_FILE", 10_000)
    else:
        onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin")
    (tmp_path / "new").mkdir()
    report = optimize(path, tmp_path / "new" / "out.onnx")
    assert report.companions == [f"{report.output}.data"]
    moved = (tmp_path / "new").rename(tmp_path / "moved")
    assert (moved / "out.onnx").stat().st_size < 4096
    assert_same(path, moved / "out.onnx", net.feeds)


def test_constant_nodes_bodies_functions_and_sequences(tmp_path):
    def constant(name, array):
        return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))

    def branch(op, seed):  # both use the same names
        nodes = [constant("k", normal(8, seed=seed)), helper.make_node(op, ["hidden", "k"], ["result"])]
        return helper.make_graph(nodes, op, [], [value("result", ["n", 8])])

    scalars = [value("i", [], TensorProto.INT64), value("go", [], TensorProto.BOOL)]
    again = helper.make_graph(
        [
            helper.make_node("Twice", ["now"], ["next"], domain="local"),
            helper.make_node("Not", ["go"], ["stop"]),
            helper.make_node("Not", ["stop"], ["more"]),
        ],
        "body",
        [*scalars, value("now", ["n", 8])],
        [value("more", [], TensorProto.BOOL), value("next", ["n", 8])],
    )
    nodes = [
        *(constant(name, array) for name, array in (("w", normal(8, 8)), ("s", normal(8) + 3))),
        constant("trips", np.array(3)),
        constant("last", np.array(-1)),
        helper.make_node("SequenceAt", ["xs", "last"], ["x"]),
        helper.make_node("Gemm", ["x", "w"], ["product"]),
        helper.make_node("Mul", ["product", "s"], ["scaled"]),
        helper.make_node("Sigmoid", ["scaled"], ["hidden"]),
        helper.make_node(
            "If", ["flag"], ["picked"], then_branch=branch("Add", 1), else_branch=branch("Mul", 2)
        ),
        helper.make_node("Loop", ["trips", "", "picked"], ["y"], body=again),
    ]
    inputs = [
        helper.make_tensor_sequence_value_info("xs", TensorProto.FLOAT, ["n", 8]),
        value("flag", [], TensorProto.BOOL),
    ]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
    twice = helper.make_function(
        "local", "Twice", ["a"], ["b"], [helper.make_node("Add", ["a", "a"], ["b"])], opsets[:1]
    )
    graph = helper.make_graph(nodes, "net", inputs, [value("y", ["n", 8])])
    onnx.save(
        helper.make_model(graph, opset_imports=opsets, functions=[twice], ir_version=8),
        path := tmp_path / "net.onnx",
    )
    report = optimize(
        path, tmp_path / "out.onnx", {"xs": [normal(1, 8), normal(1, 8, seed=1)], "flag": np.array(True)}
    )
    assert [each.name for each in onnx.load(report.output).graph.input] == ["xs", "flag"]
    for flag in (True, False):
        assert_same(
            path, report.output, {"xs": [normal(3, 8, seed=i) for i in range(3)], "flag": np.array(flag)}
        )


@pytest.mark.parametrize("ir_version", [3, 7])
def test_weights_that_were_listed_as_inputs(tmp_path, ir_version):
    model = onnx.load(path := saved(net := scaled_convolutions(), tmp_path))
    model.graph.input.extend(value(tensor.name, tensor.dims) for tensor in model.graph.initializer)
    model.ir_version, model.opset_import[0].version = ir_version, 8
    onnx.save(model, path)
    report = optimize(path, tmp_path / "out.onnx")
    assert [each.name for each in onnx.load(report.output).graph.input] == ["x"]
    assert_same(path, report.output, net.feeds)


def test_a_wrong_declared_output_is_opened_so_that_the_checker_passes(tmp_path):
    model = onnx.load(path := saved(net := scaled_convolutions(), tmp_path))
    model.graph.output[0].type.tensor_type.shape.dim[2].dim_value = 99
    onnx.save(model, path)
    report = optimize(path, tmp_path / "out.onnx")
    assert_same(path, report.output, net.feeds)
    assert 99 not in lengths(onnx.load(report.output).graph.output[0])


def test_a_subnormal_problem_is_written_with_its_gain_projected(tmp_path, monkeypatch):
    skip_without_traps()
    price(monkeypatch, lambda model: 1, rewrites={})
    path = saved(net := slope_net(), tmp_path)
    report = optimize(path, tmp_path / "out.onnx", net.feeds)
    assert [change.tensor for change in report.changes] == ["prelu.w1"]
    assert (
        hardware_count(onnx.load(path), net.feeds) > 0 == hardware_count(onnx.load(report.output), net.feeds)
    )
    assert report.before.projected_slowdown > 1.1 > report.after.projected_slowdown
    assert report.summary.speedup == 1
    assert "projected" in report.summary.verdict and "measured" not in report.summary.verdict


def test_a_folder_of_links_is_written_as_real_files_without_data_or_broken_links(tmp_path):
    blobs, folder = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), (folder / "onnx").mkdir(parents=True)
    path = saved(net := scaled_convolutions(), blobs)
    (blobs / "config").write_text('{"model_type": "resnet"}')
    (folder / "train.json").write_text('["private training data"]')
    for name, blob in {"onnx/model.onnx": path.name, "config.json": "config", "README.md": "absent"}.items():
        (folder / name).symlink_to(blobs / blob)
    before, report = path.read_bytes(), optimize(folder, tmp_path / "out")
    written = [file for file in (tmp_path / "out").rglob("*") if not file.is_dir()]
    assert sorted(file.name for file in written if not file.is_symlink()) == ["config.json", "model.onnx"]
    assert path.read_bytes() == before
    assert_same(path, tmp_path / "out/onnx/model.onnx", net.feeds)
    exec(report.usage, {})


def test_a_folder_whose_model_takes_a_sequence_is_written_without_lines_to_run_it(tmp_path):
    model = (net := scaled_convolutions()).proto()
    model.graph.input[0].CopyFrom(helper.make_tensor_sequence_value_info("xs", TensorProto.FLOAT, None))
    model.graph.initializer.append(numpy_helper.from_array(np.array(0), "first"))
    model.graph.node.insert(0, helper.make_node("SequenceAt", ["xs", "first"], ["x"]))
    (folder := tmp_path / "folder").mkdir()
    (folder / "config.json").write_text('{"model_type": "resnet"}')
    onnx.save(model, folder / "model.onnx")
    report = optimize(folder, tmp_path / "out", feeds := {"xs": [net.feeds["x"]]})
    assert report.usage is None
    assert_same(folder / "model.onnx", tmp_path / "out" / "model.onnx", feeds)


def test_subnormals_that_a_rewrite_makes_are_cleaned(tmp_path, monkeypatch):
    skip_without_traps()
    slopes = np.full((16, 1, 1), 1e-40, np.float32)
    price(
        monkeypatch, lambda model: 1 + operators(model).count("Relu"), {"leak": swap("Relu", "PRelu", slopes)}
    )
    net = Net(normal(1, 16, 12, 12)).conv("conv1").add("relu", "Relu").conv("conv2", seed=2)
    report = optimize(saved(net, tmp_path), tmp_path / "out.onnx", net.feeds)
    assert "PRelu" in operators(report.output)
    assert hardware_count(onnx.load(report.output), net.feeds) == 0 == report.after.subnormal_ops


def test_another_engine_proves_it(tmp_path):
    require("opencv")
    path = saved(scaled_convolutions(), tmp_path, ["n", 16, "h", "w"])
    report = optimize(path, tmp_path / "out.onnx", shape="1,16,12,12", deploy="opencv")
    assert (report.summary.engine, report.summary.baseline) == ("opencv", "the original in opencv")
    assert_same(path, report.output, {"x": normal(2, 16, 9, 14)})


@pytest.mark.parametrize("seed", [{}, {"seed": 7.0}])
def test_a_random_model_is_rewritten_and_stays_random(tmp_path, seed):
    net = scaled_convolutions().add("noise", "RandomNormalLike", **seed).add("sum", "Add", "conv2")
    report = optimize(path := saved(net, tmp_path), tmp_path / "out.onnx")
    assert sum("the same fixed values" in sentence for sentence in report.proven) == 1
    nodes = onnx.load(report.output).graph.node
    assert [node.op_type for node in nodes] == ["Conv", "Relu", "Conv", "RandomNormalLike", "Add"]
    assert {entry.name: entry.f for entry in nodes[3].attribute} == seed
    if seed:
        assert_same(path, report.output, net.feeds)


def test_the_subnormals_of_a_random_model_are_cleaned(tmp_path):
    net = slope_net()
    last = net.proto().graph.output[0].name
    path = saved(net.add("noise", "RandomNormalLike").add("sum", "Add", last), tmp_path)
    report = optimize(path, tmp_path / "out.onnx", net.feeds)
    assert [change.tensor for change in report.changes] == ["prelu.w1"]
    assert report.before.subnormal_ops > 0 == report.after.subnormal_ops
    assert [node.op_type for node in onnx.load(report.output).graph.node][-2:] == ["RandomNormalLike", "Add"]


def test_a_wrong_rewrite_of_a_random_model_is_not_written(tmp_path, monkeypatch):
    def save_wrongly(graph, *rest):
        pipeline_save(graph.cleaned(dict.fromkeys(graph.constants, 1.0)), *rest)

    pipeline_save = pipeline.save
    monkeypatch.setattr(pipeline, "save", save_wrongly)
    net = scaled_convolutions().add("noise", "RandomNormalLike").add("sum", "Add", "conv2")
    report = optimize(saved(net, tmp_path), tmp_path / "out.onnx")
    assert report.output is None
    assert any("moves an output" in each.reason for each in report.dropped)


def test_a_detector_that_finds_nothing_keeps_its_rewrites(tmp_path):
    """Its outputs are near 1e-4, where the engine's Sigmoid has steps of 6e-8."""
    net = Net(normal(1, 16, 12, 12)).add("relu", "Relu").add("scale", "Mul", 0.3).conv("conv")
    net.add("background", "Add", -9.0).add("y", "Sigmoid")
    report = optimize(path := saved(net, tmp_path, ["n", 16, "h", "w"]), tmp_path / "out.onnx", net.feeds)
    assert [each.name for each in report.rewrites] == ["fold-scales"] and not report.dropped
    feeds = {"x": normal(4, 16, 40, 40, seed=5)}
    (old,), (new,) = run(path, feeds), run(report.output, feeds)
    assert np.abs(new / old - 1).max() > 1e-4 and np.abs(new - old).max() < 3e-7
