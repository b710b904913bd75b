"""Graphs that onnxruntime runs, and that are awkward to take apart."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from layerlag.diagnose import assert_fast, clean, compare, diagnose

from support.networks import Net, decayed, hardware_count, host_target, normal


def sequence_model(folder):
    net = Net(normal(1, 32)).add("rows", "ConcatFromSequence", axis=0)
    model = net.add("fc", "MatMul", decayed(normal(32, 32), np.s_[:, 0])).proto()
    model.graph.input[0].CopyFrom(
        helper.make_tensor_sequence_value_info("x", TensorProto.FLOAT, ["rows", 32])
    )
    onnx.save(model, folder / "net.onnx")
    return folder / "net.onnx"


def test_a_sequence_is_given_as_a_list_or_element_by_element(tmp_path):
    path, rows = sequence_model(tmp_path), [normal(2, 32), normal(5, 32), normal(1, 32)]
    expected = hardware_count(path, {"x": rows})
    np.savez(tmp_path / "rows.npz", **{f"x[{index}]": value for index, value in enumerate(rows)})
    for given in ({"x": rows}, tmp_path / "rows.npz"):
        report = diagnose(path, given, target=host_target())
        assert (report.skipped, report.summary.subnormal_ops) == ([], expected)
        assert report.inputs.shapes == {"x[0]": [2, 32], "x[1]": [5, 32], "x[2]": [1, 32]}


def test_the_other_commands_take_a_sequence(tmp_path):
    path, out = sequence_model(tmp_path), tmp_path / "clean.onnx"
    assert clean(path, out).summary.subnormal_ops_after == 0
    assert compare(path, out).follows == "weights"


def test_a_scan_whose_body_takes_its_axes_from_outside(tmp_path):
    nodes = [
        helper.make_node("Unsqueeze", ["row", "axes"], ["matrix"]),
        helper.make_node("Add", ["state", "matrix"], ["next"]),
    ]
    values = [onnx.ValueInfoProto(name=name) for name in ("state", "row", "next")]
    net = Net(normal(5, 8))
    net.weights |= {"axes": np.array([0]), "start": normal(1, 8)}
    body = helper.make_graph(nodes, "body", values[:2], values[2:])
    report = diagnose(net.add("scan", "Scan", "x", of="start", body=body, num_scan_inputs=1).save(tmp_path))
    assert (report.skipped, report.layers[0].output_shape) == ([], [1, 8])


def test_a_layer_that_refuses_the_cleaned_value_still_gets_its_cause(tmp_path):
    net = Net(normal(1, 16, 4, 4)).add("resize", "Resize", "", np.float32([1, 1, 1e-40, 1]))
    net.add("scaled", "Mul", 1e-39, of="x").add("both", "Concat", "resize", axis=2).conv("conv")
    assert assert_fast(net.save(tmp_path), net.feeds, np.inf).causes[0].share > 0.5


@pytest.mark.parametrize("op", ["Dropout", "ScatterElements"])
def test_operators_that_multiply_only_with_an_option(tmp_path, op):
    x = decayed(normal(8, 16), ...)
    if op == "Dropout":
        net = Net(x).add("layer", op, 0.5, np.array(True))
    else:
        net = Net(x).add("layer", op, np.zeros((8, 16), np.int64), normal(8, 16) * 0 + 1, reduction="mul")
    assert assert_fast(net.save(tmp_path), x, np.inf).layers[0].subnormal_ops > 0
