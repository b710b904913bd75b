"""`clean` on TFLite, OpenVINO IR and ncnn."""

import numpy as np
import pytest

from layerlag.diagnose import LayerlagError, clean, scan

from support.checkpoints import decayed
from support.deployed_files import CHAINS, EXTRAS, Tflite, faulty, image_for, loaded, ncnn_chain
from support.extras import require
from support.penalty import skip_without_traps


def left_in(path):
    return {item.name: item.subnormal for item in scan(path).files[0].tensors if item.subnormal}


def chain_of(folder, *layers):
    """Each layer is an operator and its stored second operand, if it has one."""
    require("litert")
    net = Tflite()
    value = net.input("x", (8,))
    for at, (op, *values) in enumerate(layers):
        stored = [net.stored(f"w{at}", np.asarray(item, np.float32)) for item in values]
        value = net.layer(op, [value, *stored], f"layer{at}")
    return net.save(folder / "net.tflite")


@pytest.mark.parametrize("name", CHAINS)
def test_tiny_causes_and_stored_subnormals_go_and_the_outputs_stay(name, tmp_path):
    skip_without_traps()
    require(EXTRAS[name])
    path = CHAINS[name](tmp_path, faulty())
    report = clean(path, out := path.with_stem("clean"), image_for(name))
    assert report.summary.subnormal_ops_before > 0 == report.summary.subnormal_ops_after
    assert {change.tensor: change.values for change in report.changes} == {
        "conv1.weight": 2 * 16 * 9,
        "conv2.weight": 16 * 8 * 9,
    }
    assert not left_in(out) and report.companions == [str(out.with_suffix(".bin"))] * (name != "tflite")
    before, after = (loaded(file, xnnpack=False)(image_for("ncnn")) for file in (path, out))
    np.testing.assert_allclose(after, before, rtol=1e-6, atol=1e-30)


def test_without_an_input_shape_it_is_cleaned_unchecked_and_says_why(tmp_path):
    require("ncnn")
    path = ncnn_chain(tmp_path, [decayed((4, 3, 3, 3)), decayed((4, 5, 3, 3))], side=0)  # no size fits
    report = clean(path, tmp_path / "clean.bin")
    assert report.summary.max_output_change is None and "not checked" in report.summary.verdict
    assert any("--shape" in note for note in report.notes) and not left_in(tmp_path / "clean.param")


@pytest.mark.parametrize("name", [*CHAINS, "ncnn with no input shape"])
def test_a_model_that_its_engine_refuses_is_an_error(name, tmp_path):
    require(EXTRAS[name.split()[0]])
    if name == "tflite":
        path = chain_of(tmp_path, ("MUL", decayed((8,))), ("CUSTOM",))
    else:
        path = CHAINS[name.split()[0]](tmp_path, [decayed()], side=8 * (name in CHAINS))
        text = path.read_text().replace('version="opset1"', 'version="opset999"')
        path.write_text(text.replace(" 6=108", " 6=108 99=1"))  # ncnn has 32 options a layer
    before = sorted(tmp_path.iterdir())
    with pytest.raises(LayerlagError, match="doesn't run in"):
        clean(path, path.with_stem("clean"))
    assert sorted(tmp_path.iterdir()) == before
    assert clean(path, path.with_stem("clean"), allow_partial=True).summary.max_output_change is None


@pytest.mark.parametrize("last", ["ABS", "CUSTOM"], ids=["run", "not run"])
def test_a_bound_keeps_its_subnormals(last, tmp_path):
    path = chain_of(tmp_path, ("MUL", decayed((8,))), ("MAXIMUM", decayed((8,), subnormals=2)), (last,))
    report = clean(path, tmp_path / "clean.tflite", allow_partial=last == "CUSTOM")
    assert left_in(tmp_path / "clean.tflite") == {"w1": 2}
    assert [item.tensor for item in report.withheld] == ["w1"]
    assert (report.summary.max_output_change is None) == (last == "CUSTOM")


def test_a_weight_that_is_scaled_up_behind_a_closed_gate_is_withheld(tmp_path):
    huge = np.full(8, 1e30)
    layers = ("ABS",), ("SUB", huge / 1e20), ("RELU",), ("MUL", decayed((8,))), ("MUL", huge), ("MUL", huge)
    report = clean(chain_of(tmp_path, *layers), tmp_path / "clean.tflite")
    assert not report.changes and "amplify the change" in report.withheld[0].reason


def test_a_mask_is_no_gain(tmp_path):
    path = chain_of(tmp_path, ("MUL", decayed((8,))), ("ADD", [1] * 7 + [-3e38]))
    assert [change.tensor for change in clean(path, tmp_path / "clean.tflite").changes] == ["w0"]


def test_a_threshold_that_moves_an_output_writes_nothing(tmp_path):
    path = chain_of(tmp_path, ("MUL", [1e-3] * 4 + [1] * 4))
    with pytest.raises(LayerlagError, match="nothing was written"):
        clean(path, tmp_path / "clean.tflite", threshold=1e-2)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(("last", "left"), [("RELU", {}), ("SIGN", {"table": 16})])
def test_unread_rows_keep_their_subnormals_if_the_model_tells_them_from_zero(last, left, tmp_path):
    require("litert")
    net, table = Tflite(), np.ones((40, 8), np.float32)
    table[-2:] = 1e-40
    net.graph.inputs.append(ids := net.tensor("ids", (4,), "int32"))
    net.layer(last, [net.layer("GATHER", [net.stored("table", table), ids], "rows")], "y")
    clean(net.save(tmp_path / "net.tflite"), out := tmp_path / "out.tflite", np.arange(4, dtype=np.int32))
    assert left_in(out) == left


def test_an_operator_that_litert_lacks_is_named_with_what_still_works(tmp_path):
    require("litert")
    net = Tflite()
    net.layer("CUSTOM", [net.input("x", (1, 8))], "y")
    net.model.operatorCodes[0].customCode = "Landmarks2Matrix"
    with pytest.raises(LayerlagError, match=r"needs the operator Landmarks2Matrix, .* `layerlag scan`"):
        clean(net.save(tmp_path / "net.tflite"), tmp_path / "clean.tflite")
