"""The simulated count against the hardware's, in onnxruntime."""

import numpy as np
import onnx
import pytest
from onnx import helper

from layerlag.diagnose import assert_fast
from layerlag.diagnose.analysis.study import Subject, study
from layerlag.diagnose.analysis.walk import calls
from layerlag.diagnose.engines.ort_session import case_model
from layerlag.diagnose.graph import to_onnx
from layerlag.diagnose.options import Options
from layerlag.diagnose.source import FileSource
from layerlag.kernels.isa import host_lanes

from support.networks import Net, decayed, hardware_count, host_target, normal
from support.real_models import real_model


def counted(path, inputs, target=None):
    return assert_fast(path, inputs, max_slowdown=np.inf, target=target or host_target())


def assert_close(simulated, hardware, factor=1.5):
    assert hardware > 0
    assert hardware / factor <= simulated <= hardware * factor


PRODUCTS = {
    "dense": ("Conv", (1, 32, 7, 7), (32, 32, 3, 3), {"pads": [1] * 4}),
    "first layer": ("Conv", (2, 3, 15, 15), (24, 3, 3, 3), {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
    "padded channels": ("Conv", (1, 20, 8, 8), (12, 20, 3, 3), {"dilations": [2, 2], "pads": [2, 0, 1, 1]}),
    "odd channels": ("Conv", (1, 17, 9, 9), (9, 17, 3, 3), {}),
    "pointwise": ("Conv", (1, 272, 4, 4), (32, 272, 1, 1), {}),
    "grouped": ("Conv", (1, 32, 7, 7), (32, 16, 3, 3), {"group": 2}),
    "narrow groups": ("Conv", (1, 16, 10, 10), (16, 4, 3, 3), {"group": 4}),
    "depthwise": ("Conv", (1, 48, 12, 12), (48, 1, 3, 3), {"group": 48, "pads": [1] * 4}),
    "odd depthwise": ("Conv", (1, 10, 18, 18), (10, 1, 3, 3), {"group": 10}),
    "multiplier": ("Conv", (1, 8, 18, 18), (16, 1, 3, 3), {"group": 8}),
    "1-D": ("Conv", (1, 16, 66), (16, 16, 3), {}),
    "3-D": ("Conv", (1, 4, 6, 6, 6), (8, 4, 3, 3, 3), {}),
    "transposed": ("ConvTranspose", (1, 16, 8, 8), (16, 4, 2, 2), {"strides": [2, 2], "group": 2}),
    "Gemm": ("Gemm", (5, 300), (40, 300), {"transB": 1}),
    "one row": ("Gemm", (1, 600), (600, 64), {}),
    "MatMul": ("MatMul", (2, 6, 48), (48, 48), {}),
    "batched": ("MatMul", (3, 8, 32), (3, 32, 32), {}),
}


def with_fault(fault, x, w):
    if fault == "every fourth filter":
        return x, decayed(w, np.s_[::4])
    if fault == "input channels":
        return decayed(x, np.s_[:, :3]), w
    if fault == "products":
        return x * np.float32(1e-20), w * np.float32(1e-20)
    sparse = np.zeros_like(w)  # one subnormal product keeps the accumulator subnormal through the zeros
    sparse[:, 0] = decayed(w, ...)[:, 0]
    return x, sparse


@pytest.mark.parametrize("fault", ["every fourth filter", "input channels", "products", "accumulator"])
@pytest.mark.parametrize("layer", PRODUCTS)
def test_products(tmp_path, layer, fault):
    op, x_shape, w_shape, attributes = PRODUCTS[layer]
    x, w = with_fault(fault, normal(*x_shape), normal(*w_shape, seed=1))
    path = Net(x).add("layer", op, w, **attributes).save(tmp_path)
    report = counted(path, x)
    assert report.layers[0].basis == "simulated"
    assert_close(report.summary.subnormal_ops, hardware_count(path, {"x": x}))


SCALES = decayed(normal(16, 1, 1), np.s_[:5])
ELEMENTWISE = {
    "Mul": (SCALES,),
    "Div": (2.0,),
    "PRelu": (SCALES,),
    "LeakyRelu": (),
    "HardSigmoid": (),
    "HardSwish": (),
    "BatchNormalization": (SCALES.ravel(), *np.ones((3, 16), np.float32)),
}


@pytest.mark.parametrize("op", ELEMENTWISE)
def test_elementwise(tmp_path, op):
    x = decayed(normal(1, 16, 10, 10), np.s_[:, 12:])
    path = Net(x).add("layer", op, *ELEMENTWISE[op]).save(tmp_path)
    assert_close(counted(path, x).summary.subnormal_ops, hardware_count(path, {"x": x}))


def test_batchnorm_in_the_blocked_layout(tmp_path):
    gamma = decayed(np.ones(16, np.float32), np.s_[:4])
    net = (
        Net(normal(1, 16, 12, 12))
        .conv("conv")
        .add("relu", "Relu")
        .batchnorm("bn", gamma, np.ones_like(gamma))
    )
    path = net.save(tmp_path)
    assert_close(counted(path, net.feeds).summary.subnormal_ops, hardware_count(path, net.feeds))


def test_subnormals_that_only_folding_makes(tmp_path):
    gamma = decayed(np.ones(16, np.float32), [0], 1e-20)
    weights = decayed(normal(16, 16, 3, 3), [0], 1e-20)
    net = Net(normal(1, 16, 8, 8)).add("conv", "Conv", weights).batchnorm("bn", gamma, np.ones_like(gamma))
    path = net.save(tmp_path)
    report = counted(path, net.feeds)
    assert [layer.fused_into for layer in report.layers] == [None, "conv"]
    assert_close(report.layers[0].subnormal_ops, hardware_count(path, net.feeds))


@pytest.mark.parametrize("shape", [(8, 32), (2, 32, 32)])
def test_batchnorm_folds_into_a_matrix_product_of_two_axes_only(tmp_path, shape):
    gamma = decayed(np.ones(32, np.float32), [0, 9])
    net = Net(normal(*shape)).add("fc", "MatMul", normal(32, 32)).batchnorm("bn", gamma, np.ones_like(gamma))
    report = counted(net.save(tmp_path), net.feeds)
    assert report.layers[1].fused_into == ("fc" if len(shape) == 2 else None)
    assert_close(report.summary.subnormal_ops, hardware_count(net.proto(), net.feeds))


def test_weights_that_are_listed_as_inputs_are_not_folded(tmp_path):
    gamma = decayed(np.ones(16, np.float32), [0])
    net = Net(normal(1, 16, 8, 8)).conv("conv").batchnorm("bn", gamma, np.ones_like(gamma))
    model = net.proto()
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer
    )
    onnx.save(model, tmp_path / "listed.onnx")
    report = counted(tmp_path / "listed.onnx", net.feeds)
    assert_close(report.summary.subnormal_ops, hardware_count(model, net.feeds))
    assert any("as inputs too" in note for note in report.notes)


def test_a_subnormal_bias_is_an_addend_of_gemm(tmp_path):
    net = Net(normal(8, 32)).add("fc", "Gemm", normal(32, 32), decayed(normal(32), [0]))
    assert_close(
        counted(net.save(tmp_path), net.feeds).summary.subnormal_ops, hardware_count(net.proto(), net.feeds)
    )


def test_a_sampled_layer_is_close(tmp_path):
    x, w = normal(1, 128, 40, 40), normal(128, 128, 3, 3, seed=1)
    path = Net(x).add("conv", "Conv", decayed(w, np.s_[5, :4]), pads=[1] * 4).save(tmp_path)
    assert_close(counted(path, x).summary.subnormal_ops, hardware_count(path, {"x": x}), 1.05)


@pytest.mark.parametrize(("target", "vectors"), [("intel-avx2", 8), ("intel-avx512", 4)])
def test_the_targets_lanes_decide(tmp_path, target, vectors):
    x = normal(1, 16, 3, 3)
    path = Net(x).add("conv", "Conv", decayed(normal(64, 16, 3, 3), np.s_[::4])).save(tmp_path)
    assert counted(path, x, target).summary.subnormal_ops == vectors * 16 * 9


def loop_net():
    """Tiny state times tiny weights, on each of 30 trips: nothing that goes in or comes out is subnormal."""
    kinds = {"trip": onnx.TensorProto.INT64, "go": onnx.TensorProto.BOOL, "more": onnx.TensorProto.BOOL}
    values = [
        helper.make_tensor_value_info(
            name, kinds.get(name, onnx.TensorProto.FLOAT), () if name in kinds else None
        )
        for name in ("trip", "go", "state", "more", "next")
    ]
    nodes = [
        helper.make_node("Identity", ["go"], ["more"]),
        helper.make_node("MatMul", ["scaled", "w"], ["product"]),
        helper.make_node("Add", ["state", "product"], ["next"]),
    ]
    net = Net(normal(2, 32))
    net.weights |= {
        "trips": np.array(30),
        "small": normal(2, 32, scale=1e-21),
        "w": normal(32, 32, scale=1e-21),
    }
    net.add("scaled", "Mul", "small")
    return net.add(
        "layer", "Loop", "", "x", of="trips", body=helper.make_graph(nodes, "body", values[:3], values[3:])
    )


def fading_lstm():
    """Its state decays on silence, and only the last one is an output."""
    x = np.zeros((200, 1, 8), np.float32)
    x[0] = 1
    net = Net(x).add("layer", "LSTM", normal(1, 64, 8), normal(1, 64, 16, scale=0.01), hidden_size=16)
    net.nodes[0].output[:] = ["", "layer"]
    return net


def scan_net():
    rows = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in ("row", "product")]
    body = helper.make_graph(
        [helper.make_node("MatMul", ["row", "w"], ["product"])], "body", rows[:1], rows[1:]
    )
    net = Net(normal(20, 1, 64)).add("layer", "Scan", body=body, num_scan_inputs=1)
    net.weights["w"] = decayed(normal(64, 64), np.s_[:, :16])
    return net


ESTIMATED = {
    "Scan": scan_net,
    "Loop": loop_net,
    "fading LSTM": fading_lstm,
    "tiny gates": lambda: Net(normal(10, 1, 32)).add(
        "layer", "GRU", normal(1, 48, 32, scale=1e-21), normal(1, 48, 16, scale=1e-21), hidden_size=16
    ),
    "old Softmax": lambda: Net(
        np.float32([0, *[-87.6] * 15]).reshape(1, 16, 1, 1).repeat(8, 2), opset=11
    ).add("layer", "Softmax"),
    "squares": lambda: Net(normal(16, 64, scale=1e-21)).add("layer", "LayerNormalization", normal(64)),
    "Sigmoid": lambda: Net(normal(8, 64, scale=1e-20)).add("layer", "Sigmoid"),
    "Softmax": lambda: Net(np.tile(np.float32([0, *[-87.6] * 63]), (32, 1))).add("layer", "Softmax"),
    "LSTM": lambda: Net(decayed(normal(10, 1, 32), ...)).add(
        "layer", "LSTM", normal(1, 64, 32), normal(1, 64, 16), normal(1, 128), hidden_size=16
    ),
    "float64": lambda: Net(np.full((8, 64), 1e-310)).add("layer", "MatMul", np.ones((64, 64))),
}


@pytest.mark.parametrize("op", ESTIMATED)
def test_estimates_are_labelled_and_of_the_right_order(tmp_path, op):
    net = ESTIMATED[op]()
    layer = counted(net.save(tmp_path), net.feeds).layers[-1]
    assert layer.basis == "estimated"
    assert_close(layer.subnormal_ops, hardware_count(net.proto(), net.feeds), 5)


@pytest.mark.parametrize("name", ["onnx-ppocr-v4-rec", "mx-mobileface-v2", "mx-mobileface-v3"])
def test_real_models_in_total_and_layer_by_layer(name):
    folder = real_model(name)
    subject = Subject(FileSource(folder))
    survey = study(subject, subject.samples(Options(inputs=folder / "inputs.npz")), host_lanes()).survey
    total = hardware_count(to_onnx(survey.plan.graph), survey.feeds)
    assert_close(survey.subnormal_ops, total)
    large = {reading.step: reading.count.ops for reading in survey.readings if reading.count.ops > total / 20}
    assert sum(large.values()) > total * 0.8
    for call in calls(survey.plan, survey.feeds, ""):
        if call.step in large:
            case = survey.plan.case(call)
            assert_close(large[call.step], hardware_count(case_model(case), case.feeds))
