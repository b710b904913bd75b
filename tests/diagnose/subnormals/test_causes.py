"""Stalls are traced to the stored tensor, input or operator that causes them."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from layerlag.diagnose import assert_fast
from layerlag.diagnose.execution.opened_model import OpenedModel
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.execution.steps import Executor
from layerlag.diagnose.formats.source import FileSource
from layerlag.diagnose.subnormals.analysis import choose_analysis
from layerlag.diagnose.subnormals.causes import trace_causes
from layerlag.diagnose.subnormals.counted_model import simulate_run
from layerlag.kernels.floatbits import clamp

from support.networks import Net, decayed, hardware_count, host_target, normal, slope_net
from support.real_models import real_model


def causes_of(net, folder):
    return assert_fast(net.save(folder), net.feeds, np.inf, target=host_target()).causes


def test_the_slope_is_blamed_and_not_the_slow_layers_weights(tmp_path):
    (cause,) = causes_of(slope_net(), tmp_path)
    assert (cause.tensor, cause.kind, cause.channels) == ("prelu.w1", "weight", [2, 3, 11])
    assert (cause.share, cause.removed_alone) == (1, 1)
    assert cause.layers == ["conv2", "prelu"]
    assert cause.path == ["prelu", "conv2"]


def test_shares_are_what_the_hardware_sees_removed(tmp_path):
    net = slope_net().add("conv3", "Conv", decayed(normal(16, 16, 1, 1), [4]))
    shares = {cause.tensor: cause.share for cause in causes_of(net, tmp_path)}
    before, removed = hardware_count(net.proto(), net.feeds), {}
    for name in ("prelu.w1", "conv3.w1"):
        stored = net.weights[name]
        net.weights[name] = np.where(np.abs(stored) < 1e-30, np.float32(0), stored)
        removed[name] = 1 - hardware_count(net.proto(), net.feeds) / before
        net.weights[name] = stored
    assert shares == pytest.approx(removed, abs=0.02)
    assert list(shares.values()) == sorted(shares.values(), reverse=True)


def test_the_tensor_with_the_most_subnormals_need_not_be_a_cause(tmp_path):
    net = slope_net().add("shift", "Relu").add("bias", "Add", decayed(normal(16, 12, 12), ...))
    assert [cause.tensor for cause in causes_of(net, tmp_path)] == ["prelu.w1"]


def test_two_tensors_that_feed_one_dead_channel_are_both_named(tmp_path):
    gamma, beta = (decayed(normal(16, seed=seed), [1, 9]) for seed in (1, 2))
    net = Net(normal(1, 16, 12, 12)).batchnorm("bn", gamma, beta).conv("conv")
    first, second = causes_of(net, tmp_path)
    assert {first.tensor, second.tensor} == {"bn.w1", "bn.w2"}
    assert first.channels == second.channels == [1, 9]
    assert (first.together_with, second.together_with) == ([second.tensor], [first.tensor])
    assert first.removed_alone < 0.2
    assert first.share + second.share == pytest.approx(1)


def test_either_factor_of_a_tiny_product_removes_it_all(tmp_path):
    net = (
        Net(normal(4, 16))
        .add("a", "MatMul", normal(16, 16, scale=1e-21))
        .add("b", "MatMul", normal(16, 16, scale=1e-21))
    )
    assert {cause.tensor: cause.share for cause in causes_of(net, tmp_path)} == {"a.w1": 1, "b.w1": 1}


def test_an_input_is_blamed_for_its_own_subnormals(tmp_path):
    (cause,) = causes_of(Net(decayed(normal(1, 16, 8, 8), np.s_[:, 5])).conv("conv"), tmp_path)
    assert (cause.tensor, cause.kind, cause.channels, cause.share) == ("x", "input", [5], 1)


def test_an_operator_is_blamed_for_what_it_makes_from_ordinary_values(tmp_path):
    net = Net(np.full((32, 64), -95, np.float32)).add("exp", "Exp").add("fc", "MatMul", normal(64, 64))
    report = assert_fast(net.save(tmp_path), net.feeds, np.inf)
    (cause,) = report.causes
    assert (cause.tensor, cause.kind, cause.path) == ("exp", "operator", ["exp", "fc"])
    assert "set_denormal_as_zero" in report.findings[0].fix
    assert report.next_command is None


def test_weights_inside_the_branch_that_is_taken(tmp_path):
    def branch(name, weights):
        node = helper.make_node("MatMul", ["x", name], ["y"], name=f"{name}_product")
        output = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
        return helper.make_graph([node], name, [], [output], [numpy_helper.from_array(weights, name)])

    net = (
        Net(np.ones((8, 32), np.float32)).add("sum", "ReduceSum", keepdims=0).add("positive", "Greater", 0.0)
    )
    weights = normal(32, 32)
    net.add(
        "if",
        "If",
        then_branch=branch("slow", decayed(weights, np.s_[:, 3])),
        else_branch=branch("fast", weights),
    )
    report = assert_fast(net.save(tmp_path), [-net.feeds["x"], net.feeds["x"]], np.inf)
    assert [ops > 0 for ops in report.inputs.subnormal_ops] == [False, True]
    assert [(cause.tensor, cause.layers) for cause in report.causes] == [("slow", ["slow_product"])]


def test_many_guilty_tensors_cost_a_few_runs(tmp_path, monkeypatch):
    net, blocks = Net(normal(1, 16, 6, 6)), 60
    for block in range(blocks):
        slopes = decayed(np.full((16, 1, 1), 0.25, np.float32), [block % 16])
        net.add(f"prelu{block}", "PRelu", slopes).conv(f"conv{block}", seed=block)
    opened = OpenedModel(FileSource(net.save(tmp_path)))
    run = choose_analysis(opened).count(opened.samples(Options(inputs=net.feeds)), 8).run
    runs, execute = [], Executor.run
    monkeypatch.setattr(Executor, "run", lambda *arguments: runs.append(1) or execute(*arguments))
    causes = trace_causes(run, opened.model.checkpoint, 8)
    assert len(causes) == sum(reading.step.op_type == "PRelu" for reading in run.affected) > blocks * 0.9
    assert len(runs) < 6 * len(net.nodes)


def test_the_ocr_models_causes_are_what_the_hardware_sees_removed():
    folder = real_model("onnx-ppocr-v4-rec")
    causes = assert_fast(folder, folder / "inputs.npz", np.inf, target=host_target()).causes[:2]
    path, feeds = next(folder.glob("*.onnx")), dict(np.load(folder / "inputs.npz"))
    before = hardware_count(path, feeds)
    assert {cause.tensor for cause in causes} == {"conv2d_180.w_0", "conv2d_117.w_0"}
    for cause in causes:
        model = onnx.load(path)
        (tensor,) = (node.attribute[0].t for node in model.graph.node if node.output[0] == cause.tensor)
        tensor.CopyFrom(numpy_helper.from_array(clamp(numpy_helper.to_array(tensor), 1e-8)))
        assert 1 - hardware_count(model, feeds) / before == pytest.approx(cause.removed_alone, abs=0.03)


@pytest.mark.parametrize("op", ["Relu", "RandomNormalLike"])
def test_outputs_are_kept_for_later_runs_unless_the_model_is_random(op, tmp_path):
    net = Net(normal(1, 16, 4, 4)).add("first", op).conv("conv")
    plan = OpenedModel(FileSource(net.save(tmp_path))).plan(net.feeds)
    assert len(simulate_run(plan, net.feeds, 8).results) == (op == "Relu")
