"""`clean` leaves what matters on inputs that it never saw, and still cleans the rest."""

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from onnx import AttributeProto, helper, numpy_helper

from layerlag.diagnose import LayerlagError, assert_fast, clean, scan
from layerlag.diagnose.experiments.differences import difference

from support.cleaning_cases import CASES, closed_gate, harm, masked_logit, packed_bits
from support.cli import layerlag_json
from support.decayed_nets import (
    ORDINARY,
    TOKENS,
    deep_classifier,
    settling_loop,
    shared_by_branches,
    transformer,
)
from support.gated_graphs import HIDDEN, maze
from support.networks import Net, decayed, hardware_count, normal, session, stored
from support.setting_cases import SETTINGS, all_weights_listed, scaled_by_a_setting


def cleaned_without_harm(case, folder, **options):
    model, inputs = case.write(folder)
    report = clean(model, folder / "out.onnx", inputs, **options)
    for feeds in (case.inputs, case.unseen):
        before, after = (session(path).run(None, feeds) for path in (model, folder / "out.onnx"))
        unmasked = before[0] > -5e3  # where most are masked, the median is a mask
        assert max(harm(before, after), harm([before[0][unmasked]], [after[0][unmasked]])) < 1e-4
    return report


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("build", CASES)
def test_values_that_look_harmless_on_the_sample_are_left_and_named(tmp_path, build, seed):
    report = cleaned_without_harm(build(seed), tmp_path)
    assert report.withheld[0].tensor in report.findings[-1].message


@pytest.mark.parametrize(
    ("seed", "kinds"), [*enumerate([kind] for kind in HIDDEN), *((n, None) for n in range(100, 112))]
)
def test_generated_graphs_lose_their_dead_channels_and_nothing_else(tmp_path, seed, kinds):
    case, dead = maze(seed, kinds)
    report = cleaned_without_harm(case, tmp_path)
    assert dead <= {change.tensor for change in report.changes}


@pytest.mark.parametrize("setting", SETTINGS)
def test_what_another_input_size_or_option_scales_up_is_left(tmp_path, setting):
    case, faint, dead = scaled_by_a_setting(setting)
    report = cleaned_without_harm(case, tmp_path)
    assert [item.tensor for item in report.withheld] == [faint]
    assert [change.tensor for change in report.changes] == [dead]


@pytest.mark.parametrize("setting", ["option", "option as a condition", "option that closes at 1"])
def test_a_flag_is_seen_where_every_weight_is_listed_as_an_input(tmp_path, setting):
    case, faint, dead = scaled_by_a_setting(setting)
    report = cleaned_without_harm(all_weights_listed(case), tmp_path)
    assert [item.tensor for item in report.withheld] == [faint]
    assert [change.tensor for change in report.changes] == [dead]


@pytest.mark.parametrize("build", ORDINARY)
def test_weights_that_are_all_listed_as_inputs_are_cleaned(tmp_path, build):
    report = cleaned_without_harm(all_weights_listed(build(0, 1e-39)), tmp_path)
    assert report.changes and report.withheld == []


def test_the_length_of_a_fixed_axis_is_a_constant(tmp_path):
    case, faint, dead = scaled_by_a_setting("exponent from a length", open_axis=False)
    assert {change.tensor for change in cleaned_without_harm(case, tmp_path).changes} == {faint, dead}


@pytest.mark.parametrize(
    ("build", "mentioned"),
    [(deep_classifier, []), (settling_loop, ["loops"]), (shared_by_branches, ["branches"])],
)
def test_the_estimate_for_other_inputs_mentions_only_what_the_model_has(tmp_path, build, mentioned):
    estimate = cleaned_without_harm(build(0, 1e-39), tmp_path).proven[-1]
    assert [word for word in ("branches", "loops", "default") if word in estimate] == mentioned


def test_a_users_threshold_leaves_what_a_closed_gate_hides(tmp_path):
    assert cleaned_without_harm(closed_gate(0), tmp_path, threshold=1e-30).changes == []


@pytest.mark.parametrize(("gain", "changed"), [(1e37, 0), (1, 1)])
def test_a_gate_inside_a_function_is_seen(tmp_path, gain, changed):
    case = closed_gate(0)
    graph = case.model.graph
    graph.initializer[-1].CopyFrom(numpy_helper.from_array(np.float32(gain), graph.initializer[-1].name))
    inner = graph.node[2:]
    made = [node.output[0] for node in inner]
    read = sorted({name for node in inner for name in node.input} - {*made})
    function = helper.make_function("local", "Gated", read, made[-1:], inner, case.model.opset_import)
    function.attribute.append("over")
    function.node[1].attribute[0].CopyFrom(AttributeProto(name="axes", ref_attr_name="over", type="INTS"))
    case.model.functions.append(function)
    case.model.opset_import.add(domain="local", version=1)
    del graph.node[2:], graph.value_info[:]
    graph.node.append(helper.make_node("Gated", read, made[-1:], domain="local", over=[1]))
    assert len(cleaned_without_harm(case, tmp_path).changes) == changed


def test_a_slowdown_that_is_left_fails_the_command(tmp_path):
    model, inputs = closed_gate(0).write(tmp_path)
    report = layerlag_json("clean", model, "-o", tmp_path / "out.onnx", "--input", inputs, code=1)
    assert (tmp_path / "out.onnx").read_bytes() == model.read_bytes()
    assert "set_denormal_as_zero" in report["findings"][0]["fix"] and report["proven"] == []


def test_other_tensors_make_up_for_one_that_is_left(tmp_path):
    case = masked_logit(0)
    cleaned_without_harm(case, tmp_path)
    assert hardware_count(case.model, case.unseen) > hardware_count(tmp_path / "out.onnx", case.unseen) == 0


@pytest.mark.parametrize("share", [0.01, 0.5, 0.95])
@pytest.mark.parametrize("filler", [-1e9, -1e4, -np.inf, 0, 3e38])
@pytest.mark.parametrize("scale", [1, 1e-6])
def test_nothing_in_an_output_hides_the_change_of_its_other_elements(share, filler, scale):
    before = normal(1000, scale=scale)
    before[: int(1000 * share)] = filler
    after = before.copy()
    after[-1] *= np.float32(1.01)
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(before)
        assert difference([before], [after]).relative >= max(harm([before[finite]], [after[finite]]), 1e-3)


def test_float64_underflow_is_cured(tmp_path):
    first, second = (normal(32, 32, seed=seed).astype(np.float64) for seed in (1, 2))
    first[:, :8] *= 1e-160
    second[:8, :8] *= 1e-155
    second[8:, :8], second[20, 20] = 0, 1e-100
    net = Net(normal(8, 32).astype(np.float64)).add("a", "MatMul", first).add("b", "MatMul", second)
    report = clean(net.save(tmp_path), tmp_path / "out.onnx")
    assert hardware_count(net.proto(), net.feeds) > hardware_count(tmp_path / "out.onnx", net.feeds) == 0
    assert report.summary.subnormal_ops_after == 0 and stored(tmp_path / "out.onnx")["b.w1"][20, 20] == 1e-100


@pytest.mark.parametrize(("factor", "stalls"), [(1e-23, True), (1e-30, False)])
def test_a_product_that_just_underflows_is_cleaned_and_a_deep_one_is_not(tmp_path, factor, stalls):
    faint = np.full(32, factor, np.float32)
    net = Net(abs(normal(8, 32)) + 1).add("a", "Mul", faint).add("b", "Mul", faint).add("c", "Add", "x")
    net.add("fc", "MatMul", decayed(normal(32, 32), np.s_[:, 0]))
    report = clean(net.save(tmp_path), tmp_path / "out.onnx", net.feeds)
    assert any(change.tensor == "b.w1" for change in report.changes) == stalls
    assert hardware_count(tmp_path / "out.onnx", net.feeds) == 0


def packed_files():
    tensors = packed_bits(0)
    yield pytest.param(tensors, id="as bitsandbytes stores them")
    for dtype in (ml_dtypes.bfloat16, np.float32):
        yield pytest.param({"w": tensors["proj.weight"].reshape(-1).view(dtype)}, id=f"bare {dtype.__name__}")
    yield pytest.param({"w": normal(4096, scale=20).astype(np.int8).view(np.float32)}, id="bare int8")
    low_codes = np.arange(1, 65, dtype=np.uint32).view(np.float32)
    yield pytest.param({"w": low_codes, "w.absmax": np.ones(8, np.float32)}, id="by its companion alone")


@pytest.mark.parametrize("tensors", list(packed_files()))
def test_packed_bits_are_neither_cleaned_nor_suspected(tmp_path, tensors):
    path, out = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    safetensors.numpy.save_file({**tensors, "plain": decayed(normal(64), [3])}, path)
    assert [tensor.name for tensor in scan(path).files[0].tensors if tensor.suspect] == ["plain"]
    report = clean(path, out)
    assert [change.tensor for change in report.changes] == ["plain"] and "packed" in report.withheld[0].reason
    assert 0 < sum(a != b for a, b in zip(path.read_bytes(), out.read_bytes(), strict=True)) <= 4
    assert any("not checked" in line for line in report.proven)


def test_packed_bits_in_a_graph_are_left(tmp_path):
    bits = packed_bits(0)["proj.weight"].reshape(-1).view(np.float32)[:1024]
    net = Net(normal(8, 32)).add("fc", "MatMul", decayed(normal(32, 32), np.s_[:, 0]))
    net.add("unread", "Mul", bits.reshape(32, 1, 32)).add("y", "Relu", of="fc")
    report = clean(net.save(tmp_path), tmp_path / "out.onnx", threshold=1e-30)
    assert [change.tensor for change in report.changes] == ["fc.w1"]


@pytest.mark.parametrize(("factor", "changed"), [(1e-38, ["fc.w1"]), (1e-25, [])])
def test_an_output_of_mostly_zeros_may_lose_only_subnormal_noise(tmp_path, factor, changed):
    net = Net(normal(16, 32, scale=30)).add("fc", "MatMul", decayed(normal(32, 32), np.s_[:, :4], factor))
    net.add("y", "Relu").add("most", "Mul", np.float32(np.arange(32) < 12))
    try:
        report = clean(net.save(tmp_path), tmp_path / "out.onnx", net.feeds, threshold=factor * 100)
    except LayerlagError as error:
        assert not changed and "moves an output value by" in str(error)
    else:
        assert [change.tensor for change in report.changes] == changed != []


@pytest.mark.parametrize("factor", [1e-39, 1e-20])
@pytest.mark.parametrize("build", ORDINARY)
def test_ordinary_decay_is_cleaned_in_full(tmp_path, build, factor):
    case = build(0, factor)
    report = cleaned_without_harm(case, tmp_path)
    assert report.withheld == []
    # With AVX-512 a masked Softmax stalls whatever the weights are, so the healthy model is the reference.
    healthy = hardware_count(build(0, 1).model, case.unseen)
    cleaned = hardware_count(tmp_path / "out.onnx", case.unseen)
    assert hardware_count(case.model, case.unseen) > cleaned == healthy


@pytest.mark.parametrize(("target", "stalls_in_each_row"), [("intel-avx2", 0), ("intel-avx512", 1)])
def test_only_the_masked_softmax_stalls_in_a_cleaned_transformer(tmp_path, target, stalls_in_each_row):
    """With AVX-512, onnxruntime's exp underflows in the `scalef` instruction on a masked score."""
    case = transformer(0, 1e-39)
    cleaned_without_harm(case, tmp_path)
    report = assert_fast(tmp_path / "out.onnx", case.unseen, np.inf, target=target)
    softmaxes = sum(node.op_type == "Softmax" for node in case.model.graph.node)
    assert report.summary.subnormal_ops == stalls_in_each_row * softmaxes * TOKENS
    assert all(layer.op == "Softmax" for layer in report.layers if layer.subnormal_ops)
