"""Lowered Caffe nets against OpenCV, and against NumPy for the layers that OpenCV lacks or changes."""

import re

import numpy as np
import pytest

from layerlag.diagnose.formats import caffe
from layerlag.diagnose.formats.caffe.lowering.rules import RULES

from support.caffe_files import blob, layer, output_layers, run_in_opencv, write_net
from support.lowered import assert_matches, lower, optimised_operators, run
from support.real_models import real_model

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((2, 4, 9, 10), np.float32)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def one(kind, parameters="", *blobs):
    return [(kind, "data", parameters, blobs)]


def after(first, kind, bottoms, parameters="", *blobs):
    return [*first, (kind, bottoms, parameters, blobs)]


def convolution(kind, parameters, *blobs):
    return one(kind, f"convolution_param {{ {parameters} }}", *blobs)


def pooling(parameters):
    return one("Pooling", f"pooling_param {{ {parameters} }}")


def statistics(factor):
    return normal(4) * factor, (normal(4) ** 2 + 0.5) * factor, np.float32([factor])


TANH, ABS = one("TanH"), one("AbsVal")
GATE = pooling("pool: AVE global_pooling: true")
SMALLER = pooling("kernel_size: 4")
DEPTHWISE = normal(4, 1, 3, 3), normal(4)
IN_OPENCV = {
    "convolution": convolution("Convolution", "num_output: 6 kernel_size: 3", normal(6, 4, 3, 3), normal(6)),
    "convolution-by-axis": convolution(
        "Convolution",
        "num_output: 6 kernel_h: 3 kernel_w: 1 pad_h: 2 pad_w: 0 stride_h: 2 stride_w: 1"
        " group: 2 bias_term: false",
        normal(6, 2, 3, 1),
    ),
    "convolution-repeated": convolution(
        "Convolution", "num_output: 2 kernel_size: [3, 2] dilation: 2 pad: 1", normal(2, 4, 3, 2), normal(2)
    ),
    "deconvolution": convolution(
        "Deconvolution",
        "num_output: 6 kernel_size: 4 stride: 2 pad: 1 group: 2",
        normal(4, 3, 4, 4),
        normal(6),
    ),
    "inner-product": one("InnerProduct", "inner_product_param { num_output: 5 }", normal(5, 360), normal(5)),
    "inner-product-axis": one(
        "InnerProduct", "inner_product_param { num_output: 5 axis: 2 bias_term: false }", normal(5, 90)
    ),
    **{
        f"pool-{kind}-{index}": pooling(f"pool: {kind} {window}")
        for kind in ("MAX", "AVE")
        for index, window in enumerate(
            (
                "kernel_size: 3 stride: 2",
                "kernel_size: 3 stride: 2 pad: 1",
                "kernel_size: 2 stride: 2 pad: 1",
                "kernel_size: 4 stride: 3 pad: 1",
                "kernel_h: 2 kernel_w: 3 stride: 2 ceil_mode: false",
                "global_pooling: true",
            )
        )
    },
    "batch-norm": one("BatchNorm", "", *statistics(1)),
    "batch-norm-factor": one("BatchNorm", "batch_norm_param { eps: 0.01 }", *statistics(999.98)),
    "batch-norm-factor-zero": one("BatchNorm", "", *statistics(1)[:2], np.float32([0])),
    "batch-norm-affine": one(
        "BatchNorm", "batch_norm_param { scale_bias: true }", *statistics(1), *normal(2, 4)
    ),
    "scale": one("Scale", "scale_param { bias_term: true }", normal(4), normal(4)),
    "scale-by-bottom": after(after(GATE, "Flatten", "l0"), "Scale", "data l1", "scale_param { axis: 0 }"),
    "normalize": one("Normalize", "norm_param { across_spatial: false channel_shared: false }", normal(4)),
    "normalize-shared": one("Normalize", "norm_param { across_spatial: true }", normal(1)),
    "lrn": one("LRN", "lrn_param { local_size: 3 alpha: 0.5 beta: 0.6 }"),
    "mvn": one("MVN"),
    "mvn-mean": one("MVN", "mvn_param { normalize_variance: false across_channels: true }"),
    "softmax": one("Softmax"),
    "softmax-axis": one("Softmax", "softmax_param { axis: -1 }"),
    **{kind: one(kind) for kind in ("ReLU", "ELU", "Sigmoid", "TanH", "AbsVal", "BNLL", "Swish", "Dropout")},
    "relu6": after(one("Power", "power_param { scale: 5 }"), "ReLU6", "l0"),
    "leaky": one("ReLU", "relu_param { negative_slope: 0.1 }"),
    "prelu": one("PReLU", "", normal(4)),
    "prelu-shared": one("PReLU", "prelu_param { channel_shared: true }", normal(1)),
    "power": one("Power", "power_param { power: 2 scale: 0.5 shift: -1 }"),
    "exp": one("Exp", "exp_param { base: 2 scale: 0.5 shift: 1 }"),
    "sum": after(TANH, "Eltwise", "data l0 data", "eltwise_param { coeff: [1, -2, 0.5] }"),
    "product": after(TANH, "Eltwise", "data l0", "eltwise_param { operation: PROD }"),
    "maximum": after(TANH, "Eltwise", "data l0", "eltwise_param { operation: 2 }"),
    "concat": after(TANH, "Concat", "data l0", "concat_param { axis: 3 }"),
    "slice": after(one("Slice", 'top: "b" slice_param { slice_point: 1 }'), "Concat", "b l0"),
    "slice-evenly": after(one("Slice", 'top: "b" slice_param { axis: 3 }'), "Eltwise", "b l0"),
    "split": after(one("Split", 'top: "b"'), "Eltwise", "b l0"),
    "flatten": one("Flatten", "flatten_param { axis: 1 end_axis: 2 }"),
    "reshape": one("Reshape", "reshape_param { shape { dim: 0 dim: -1 dim: 5 } }"),
    "reshape-part": one("Reshape", "reshape_param { shape { dim: 2 dim: 2 } axis: 1 num_axes: 1 }"),
    "permute": one("Permute", "permute_param { order: [0, 2, 3, 1] }"),
    "crop": after(SMALLER, "Crop", "data l0", "crop_param { axis: 2 offset: 1 offset: 2 }"),
    "prior-box": after(
        after(
            SMALLER,
            "PriorBox",
            "l0 data",
            "prior_box_param { min_size: 3 max_size: 6 aspect_ratio: [2, 3] clip: true"
            " variance: [1, 2, 3, 4] }",
        ),
        "TanH",
        "l1",
    ),
}


def softmax(x):
    return np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)


def windows_of(x, size):
    padded = np.pad(x, [(0, 0), (0, 0), (size // 2,) * 2, (size // 2,) * 2])
    return np.lib.stride_tricks.sliding_window_view(padded, (size, size), axis=(2, 3))


def depthwise(x):
    return np.einsum("nchwij,cij->nchw", windows_of(x, 3), DEPTHWISE[0][:, 0]) + DEPTHWISE[1][:, None, None]


def doubled_between_corners(x):
    for axis in (2, 3):
        places = np.arange(2 * x.shape[axis] - 1)
        x = (x.take(places // 2, axis) + x.take((places + 1) // 2, axis)) / 2
    return x


MATRIX, TABLE, PLANE = normal(360, 5), normal(6, 3), normal(9, 10)
OVER_BATCH = {"axis": (0, 2, 3), "keepdims": True}
IN_NUMPY = {
    **{
        kind: (convolution(kind, "num_output: 4 kernel_size: 3 pad: 1", *DEPTHWISE), depthwise)
        for kind in ("ConvolutionDepthwise", "DepthwiseConvolution")
    },
    "inner-product-transposed": (
        one("InnerProduct", "inner_product_param { num_output: 5 transpose: true bias_term: false }", MATRIX),
        lambda x: x.reshape(2, -1) @ MATRIX,
    ),
    "embed": (
        after(ABS, "Embed", "l0", "embed_param { input_dim: 6 num_output: 3 }", TABLE, TABLE[0]),
        lambda x: TABLE[np.abs(x).astype(int)] + TABLE[0],
    ),
    "pool-floor": (
        pooling("kernel_size: 2 stride: 2 round_mode: FLOOR"),
        lambda x: x[:, :, :8].reshape(2, 4, 4, 2, 5, 2).max(axis=(3, 5)),
    ),
    "axpy": (
        after(after(GATE, "TanH", "data"), "Axpy", "l0 data l1"),
        lambda x: x.mean(axis=(2, 3), keepdims=True) * x + np.tanh(x),
    ),
    "upsample": (one("Upsample", "upsample_param { scale: 3 }"), lambda x: x.repeat(3, 2).repeat(3, 3)),
    "interp": (one("Interp", "interp_param { zoom_factor: 2 }"), doubled_between_corners),
    "batch-statistics": (
        one("BatchNorm", "batch_norm_param { use_global_stats: false }", *statistics(1)),
        lambda x: (x - x.mean(**OVER_BATCH)) / np.sqrt(x.var(**OVER_BATCH) + 1e-5),
    ),
    "bias": (one("Bias", "bias_param { axis: 2 num_axes: -1 }", PLANE), lambda x: x + PLANE),
    "lrn-within": (
        one("LRN", "lrn_param { local_size: 3 alpha: 0.5 norm_region: WITHIN_CHANNEL }"),
        lambda x: x * (1 + 0.5 * windows_of(x * x, 3).mean(axis=(4, 5))) ** -0.75,
    ),
    "clip": (one("Clip", "clip_param { min: -0.5 max: 1.0f }"), lambda x: x.clip(-0.5, 1)),
    "threshold": (one("Threshold", "threshold_param { threshold: 0.5 }"), lambda x: 1.0 * (x > 0.5)),
    "log": (after(ABS, "Log", "l0", "log_param { base: 10 shift: 1 }"), lambda x: np.log10(np.abs(x) + 1)),
    "scaled-dropout": (
        one("Dropout", "dropout_param { dropout_ratio: 0.25 scale_train: false }"),
        lambda x: 0.75 * x,
    ),
    "reduction": (
        one("Reduction", "reduction_param { operation: SUMSQ axis: 2 coeff: 2 }"),
        lambda x: 2 * (x * x).sum(axis=(2, 3)),
    ),
    "shuffle": (one("ShuffleChannel", "shuffle_channel_param { group: 2 }"), lambda x: x[:, [0, 2, 1, 3]]),
    "tile": (one("Tile", "tile_param { tiles: 3 }"), lambda x: np.tile(x, (1, 3, 1, 1))),
    "argmax": (one("ArgMax", "argmax_param { axis: 1 }"), lambda x: x.argmax(axis=1, keepdims=True)),
    "softmax-loss": ([("SoftmaxWithLoss", "data data", "", ())], softmax),
    "sigmoid-loss": ([("SigmoidCrossEntropyLoss", "data data", "", ())], lambda x: 1 / (1 + np.exp(-x))),
}


@pytest.mark.parametrize("name", IN_OPENCV)
def test_layer_matches_opencv(tmp_path, name):
    files = write_net(tmp_path, X.shape, IN_OPENCV[name])
    graph = lower(caffe, *files)
    assert not graph.skipped
    assert_matches(run(graph, X), run_in_opencv(*files, X, output_layers(graph)))


@pytest.mark.parametrize("name", IN_NUMPY)
def test_layer_matches_numpy(tmp_path, name):
    layers, formula = IN_NUMPY[name]
    assert_matches(
        run(lower(caffe, *write_net(tmp_path, X.shape, layers)), X), [formula(X.astype(np.float64))]
    )


def test_every_layer_type_has_a_case():
    nets = [*IN_OPENCV.values(), *(layers for layers, _ in IN_NUMPY.values())]
    assert {kind for layers in nets for kind, *_ in layers} == set(RULES)


def test_batch_norm_and_scale_fold_into_the_convolution_and_keep_their_names(tmp_path):
    layers = convolution("Convolution", "num_output: 4 kernel_size: 1 bias_term: false", normal(4, 4, 1, 1))
    layers = after(layers, "BatchNorm", "l0", "", *statistics(999.98))
    layers = after(
        after(layers, "Scale", "l1", "scale_param { bias_term: true }", *normal(2, 4)), "ReLU", "l2"
    )
    graph = lower(caffe, *write_net(tmp_path, X.shape, layers))
    assert optimised_operators(graph) == {"FusedConv": 1}
    assert {node.layer: node.op for node in graph.nodes} == {
        f"l{n}": kind for n, (kind, *_) in enumerate(layers)
    }
    stored = {constant.tensor for constant in graph.constants.values()} - {None}
    assert stored == {"l0[0]", "l1[0]", "l1[1]", "l1[2]", "l2[0]", "l2[1]"}


@pytest.mark.parametrize(
    "name",
    ["deeplandmark-1f", "lenet", "mnv2-yolov3-nano", "mtcnn-det2", "ultraface-rfb320", "yufacedetect-v1"],
)
def test_real_model_matches_opencv(tmp_path, name):
    folder = real_model(f"caffe-{name}")
    prototxt, caffemodel = next(folder.glob("*.prototxt")), next(folder.glob("*.caffemodel"))
    graph = lower(caffe, prototxt, caffemodel)
    assert [skipped.layer for skipped in graph.skipped] == (["detection_out"] if "yuface" in name else [])
    if "yolo" in name:
        prototxt, caffemodel = with_upsample_as_deconvolution(tmp_path, prototxt, caffemodel)
    data = np.random.default_rng(0).random(graph.inputs[0].shape, np.float32)
    assert_matches(run(graph, data), run_in_opencv(prototxt, caffemodel, data, output_layers(graph)))


def with_upsample_as_deconvolution(folder, prototxt, caffemodel, name="layer72-upsample", channels=288):
    """OpenCV has no Upsample, but a depthwise deconvolution by ones is the same."""
    options = f"num_output: {channels} group: {channels} kernel_size: 2 stride: 2 bias_term: false"
    text = re.sub(r"upsample_param\s*\{[^}]*\}", f"convolution_param {{ {options} }}", prototxt.read_text())
    ones = layer(name, "Deconvolution", [blob(np.ones((channels, 1, 2, 2)))])
    (folder / "graph").write_text(text.replace('"Upsample"', '"Deconvolution"'))
    (folder / "weights").write_bytes(ones + caffemodel.read_bytes())
    return folder / "graph", folder / "weights"
