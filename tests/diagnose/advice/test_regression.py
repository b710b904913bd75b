"""The gate, on generated models whose work is known."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from layerlag.diagnose import LayerlagError, assert_fast, compare, diagnose, save_baseline
from layerlag.diagnose.commands.request import VerdictKeywords, request_for
from layerlag.diagnose.diagnosis.dispatch import diagnose_model

from support import saved_reports
from support.cli import layerlag_json, refusal, run_here
from support.nets import Net


def network(folder, steps, size=16, seed=0, channels=16, names=None, unknown=False):
    """A step is a convolution's width, or an operator. Layers are numbered, as an export numbers them."""
    net, x, width = Net(seed), "x", channels
    for step in steps:
        if isinstance(step, int):
            x, width = net.conv(x, width, step)[0], step
        elif step == "Transpose":
            x = net.op(step, x, perm=[0, 1, 3, 2])
        else:
            x = net.op(step, x)
    for index, node in enumerate(net.nodes):
        node.name = names[index] if names else f"{node.op_type}_{index}"
    case = net.case(x, {"x": net.normal(1, channels, size, size)})
    if unknown:
        case.model.graph.node[-1].op_type, case.model.graph.node[-1].domain = "Unknown", "vendor"
        case.model.opset_import.add(domain="vendor", version=1)
    return case.write(folder)[0]


SMALL = [16, "Relu", 16, "Relu", 16]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return network(tmp_path_factory.mktemp("small"), SMALL)


@pytest.fixture(scope="module")
def baseline(small):
    path = small.with_name("baseline.json")
    path.write_text(assert_fast(small).to_json())
    return path


def gated(model, baseline, **keywords):
    """The gate's finding, if any."""
    asked = request_for(None, {"baseline": baseline, **keywords}, VerdictKeywords, measure=False)
    report = diagnose_model(model, None, asked.options)
    return next((finding for finding in report.findings if finding.code == "regression"), None)


def test_the_command_fails_on_growth_and_names_the_layers_by_how_much_they_grew(tmp_path, baseline):
    wide = network(tmp_path, [64, "Relu", 64, "Relu", 16])
    finding = layerlag_json("diagnose", wide, "--baseline", baseline, code=1)["findings"][0]
    assert (finding["code"], finding["severity"], finding["kind"]) == ("regression", "problem", "runtime")
    assert finding["layers"][0] == "Conv_2"
    assert set(finding["layers"][1:3]) == {"Conv_0", "Conv_4"}
    flops = 2 * 16 * 16 * 9 * 16 * 16 / 1e6
    assert f"Conv_2 (Conv) went from {flops:.4g} MFLOP to {16 * flops:.4g} MFLOP" in finding["message"]


def test_the_limit_is_a_ratio_of_arithmetic(tmp_path, baseline):
    deeper = network(tmp_path, [*SMALL, "Relu", 16])
    assert gated(deeper, baseline, max_growth=1.32)
    assert not gated(deeper, baseline, max_growth=1.35)


def test_other_weights_and_names_are_no_growth(tmp_path, baseline):
    report = assert_fast(network(tmp_path, SMALL, seed=1, names="abcde"), baseline=baseline, max_growth=1)
    assert report.notes[0].startswith("No regression")


def test_a_layer_that_renumbers_the_rest_is_the_only_one_named(tmp_path):
    before = assert_fast(network(tmp_path / "a", [16, "Relu", 32, "Relu", 8]))
    finding = gated(network(tmp_path / "b", [16, "Relu", 32, "Relu", 32, "Tanh", 8]), before)
    assert finding.layers == ["Conv_4", "Tanh_5"]
    assert "Conv_4 (Conv) is new" in finding.message


def test_a_renamed_layer_that_grew_is_told_with_its_old_name(tmp_path, baseline):
    finding = gated(network(tmp_path, [16, "Relu", 16, "Relu", 48], names="abcde"), baseline)
    assert finding.layers == ["e"]
    assert "e (Conv, was Conv_4)" in finding.message


def test_memory_traffic_counts_without_any_arithmetic(tmp_path):
    before = assert_fast(network(tmp_path / "a", ["Relu", "Neg"]))
    assert gated(network(tmp_path / "b", ["Relu", "Transpose", "Neg"]), before).layers == ["Transpose_1"]


def test_a_little_more_traffic_for_much_less_arithmetic_passes(tmp_path, baseline):
    after = assert_fast(network(tmp_path, [16, *["Transpose"] * 4]), baseline=baseline)
    before = json.loads(baseline.read_text())["layers"]
    assert sum(layer.bytes for layer in after.layers) > 1.2 * sum(layer["bytes"] for layer in before)


def test_another_lane_count_changes_nothing(tmp_path):
    net = Net(0)
    x = net.conv("x", 16, 16)[0]
    y = net.op("Relu", net.op("Add", net.conv(x, 16, 16, group=2)[0], x))
    model = net.case(y, {"x": net.normal(1, 16, 16, 16)}).write(tmp_path)[0]
    reports = {target: assert_fast(model, target=target) for target in ("intel-avx2", "intel-avx512")}
    assert len({sum(layer.bytes for layer in report.layers) for report in reports.values()}) == 2
    for ours, theirs in (reports, reversed(reports)):
        assert not gated(model, reports[theirs], target=ours, max_growth=1)


@pytest.mark.parametrize("command", ["diagnose", "compare"])
def test_a_report_of_the_first_release_serves(tmp_path, command):
    old = saved_reports.FOLDER / f"{command}.json"
    for width, grown in ((32, None), (64, {"first", "second", "relu1"})):
        names = ["first", "relu1", "second"]
        model = network(tmp_path, [width, "Relu", 8], size=8, channels=8, names=names)
        finding = gated(model, old, max_growth=1)
        assert (finding and set(finding.layers)) == grown


def test_of_several_inputs_the_one_with_the_baselines_shapes_is_compared(tmp_path):
    net = Net(0)
    case = net.case(net.op("Relu", "x"), {"x": net.normal(4, 8)})
    case.model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    model = case.write(tmp_path)[0]
    one, many = np.ones((1, 8), "f"), np.ones((64, 8), "f")
    report = assert_fast(model, [many, one], baseline=assert_fast(model, one), max_growth=1)
    assert report.inputs.shapes == {"x": [64, 8]}


def test_assert_fast_and_compare_are_gated(tmp_path, small, baseline):
    deeper = network(tmp_path, [*SMALL, 16])
    with pytest.raises(AssertionError, match=r"regression.* 1\.33×.*Conv_5 \(Conv\) is new"):
        assert_fast(deeper, baseline=str(baseline))
    assert compare(deeper, small, baseline=baseline).findings[0].layers == ["Conv_5"]


@pytest.mark.parametrize("size", [8, 32])
def test_other_input_shapes_are_neither_a_pass_nor_an_alarm(tmp_path, baseline, size):
    with pytest.raises(LayerlagError, match=f"can't be compared.*x 1×16×16×16.*x 1×16×{size}×{size}"):
        assert_fast(network(tmp_path, SMALL, size), baseline=baseline, allow_partial=True)


def test_another_engine_is_refused(tmp_path, small, baseline):
    report = json.loads(baseline.read_text())
    report["summary"]["engine"] = "openvino"
    with pytest.raises(LayerlagError, match=r"can't be compared.*--deploy openvino"):
        diagnose(small, baseline=saved_reports.write(report, tmp_path))


def test_a_generation_is_not_compared_with_one_call(tmp_path, small, baseline):
    report = json.loads(baseline.read_text())
    report["steps"] = [{"step": step, "subnormal_ops": 0} for step in range(4)]
    with pytest.raises(LayerlagError, match=r"3 generated steps, and this run 0. Use --generate 3"):
        assert_fast(small, baseline=saved_reports.write(report, tmp_path))


def test_skipped_layers_must_be_the_same_on_both_sides(tmp_path, small, baseline):
    broken = network(tmp_path / "a", [*SMALL, 16], unknown=True)
    partial = assert_fast(broken, allow_partial=True)
    with pytest.raises(LayerlagError, match="only this run skipped Conv_5"):
        gated(broken, baseline)
    with pytest.raises(LayerlagError, match="only the baseline skipped Conv_5"):
        gated(small, partial)
    with pytest.raises(LayerlagError, match="could not check"):
        assert_fast(broken, baseline=partial)
    wider = network(tmp_path / "b", [64, *SMALL[1:], 16], unknown=True)
    assert "in the layers that ran" in gated(wider, partial).message


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("missing.json", "missing.json does not exist. Save the first one"),
        (saved_reports.FOLDER / "scan.json", "a report of `scan`"),
        (saved_reports.FOLDER, "Is a directory"),
        (__file__, "not a layerlag report"),
        ({"layers": []}, "is a dict"),
    ],
)
def test_a_bad_baseline_is_refused_before_the_model_is_opened(given, words):
    for run in (diagnose, assert_fast, lambda model, **keywords: compare(model, model, **keywords)):
        with pytest.raises(LayerlagError, match=words):
            run("no-such-model.onnx", baseline=given)


def quantised(model, path, form):
    from onnxruntime.quantization import QuantFormat, quantize_static

    samples = iter([{"x": Net(0).normal(1, 16, 16, 16)}])
    reader = SimpleNamespace(get_next=lambda: next(samples, None))
    quantize_static(model, path, reader, quant_format=QuantFormat[form])
    return path


@pytest.mark.parametrize("form", ["QOperator", "QDQ"])
def test_the_float32_form_of_an_int8_model_is_a_regression(tmp_path, small, form):
    int8 = quantised(small, tmp_path / "int8.onnx", form)
    save_baseline(report := assert_fast(int8), saved := tmp_path / "baseline.json")
    assert not gated(int8, saved, max_growth=1)
    assert "MFLOP in int8 to" in gated(small, saved).message
    untyped = replace(report, layers=[replace(layer, dtype=None) for layer in report.layers])
    assert not gated(int8, untyped, max_growth=1)
    assert bool(gated(small, untyped)) == (form == "QOperator")


def test_a_saved_baseline_changes_only_in_the_lines_of_the_layers_that_changed(tmp_path, small):
    path = tmp_path / "baseline.json"
    assert run_here(f"layerlag diagnose {small} --save-baseline {path}")[0] == 0
    before = path.read_text().splitlines()
    assert len(before) < 20
    wider = network(tmp_path, [*SMALL[:-1], 32], seed=1)
    assert gated(wider, path).layers == ["Conv_4"]
    save_baseline(assert_fast(wider), path)
    (changed,) = set(path.read_text().splitlines()) - set(before)
    assert json.loads(changed)[:5] == ["Conv_4", "Conv", "float32", [1, 32, 16, 16], 2 * 32 * 16 * 9 * 256]
    with pytest.raises(LayerlagError, match="never overwritten"):
        run_here(f"layerlag diagnose {small} --save-baseline {small}")


@pytest.mark.parametrize(
    ("edit", "words"), [({"layerlag_baseline": 2}, "has version 2"), ({"layers": [["a"]]}, "is damaged")]
)
def test_a_newer_or_damaged_baseline_file_is_refused(tmp_path, small, edit, words):
    save_baseline(assert_fast(small), path := tmp_path / "baseline.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | edit))
    with pytest.raises(LayerlagError, match=words):
        assert_fast(small, baseline=path)


def test_a_baseline_without_counts_and_a_limit_below_one_are_refused(tmp_path, small, baseline):
    empty = saved_reports.write({**saved_reports.saved("diagnose"), "layers": []}, tmp_path)
    with pytest.raises(LayerlagError, match="no valid count"):
        diagnose(small, baseline=empty)
    assert "1 or more" in refusal("diagnose", small, "--baseline", baseline, "--max-growth", "0.1")


def test_the_fixture_saves_baselines_and_then_holds_models_to_them(pytester, monkeypatch):
    monkeypatch.delenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", raising=False)
    pytester.makepyfile(
        test_a="def test_work(layerlag): layerlag.assert_fast('net.onnx', baseline='saved/net.json')"
    )
    network(pytester.path, SMALL)
    pytester.runpytest().stdout.fnmatch_lines(["*does not exist*--layerlag-save-baselines*"])
    pytester.runpytest("--layerlag-save-baselines").assert_outcomes(passed=1)
    network(pytester.path, [*SMALL, 16])
    pytester.runpytest().stdout.fnmatch_lines(["*has a regression*Conv_5*"])
    pytester.runpytest("-o", "layerlag_max_growth=1.5").assert_outcomes(passed=1)
    saved = pytester.path / "saved" / "net.json"
    saved.write_text("something else")
    pytester.runpytest("--layerlag-save-baselines").assert_outcomes(failed=1)
    assert saved.read_text() == "something else"
