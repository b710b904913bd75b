"""An input size that a model's file leaves open, or gets wrong, is worked out."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from PIL import Image

from layerlag.diagnose import LayerlagError, diagnose, scan
from layerlag.diagnose.execution.opened_model import OpenedModel
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.formats.source import FileSource
from layerlag.diagnose.inputs import ImageOptions, load_samples, sizes
from layerlag.diagnose.model.values import InputSpec

from support import caffe_files
from support.checkpoints import onnx_model, save_onnx, value
from support.deployed_files import Tflite, save_ncnn, tagged
from support.extras import require
from support.mxnet_files import CONV, write_symbol, write_weights
from support.real_models import real_model


def samples(path, **options):
    return OpenedModel(FileSource(path)).samples(Options(**options))


def shapes(loaded):
    return [array.shape for array in loaded.samples[0].feeds.values()]


def ones(*shape):
    return np.ones(shape, np.float32)


# Each model is a 3×3 convolution with 4 filters, and then a dense layer that takes this many pixels.


def in_mxnet(folder, pixels):
    dense = "FullyConnected", "fc", "conv fc_weight", {"num_hidden": "2", "no_bias": "True"}
    write_symbol(folder / "net-symbol.json", [CONV, dense])
    return write_weights(folder / "net-0000.params", conv_weight=(4, 3, 3, 3), fc_weight=(2, 4 * pixels))


def in_caffe(folder, pixels):
    (folder / "net.prototxt").write_text("""
        input: "data" input_shape { dim: [1, 3, 227, 227] }
        layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"
                convolution_param { num_output: 4 kernel_size: 3 bias_term: false } }
        layer { name: "fc" type: "InnerProduct" bottom: "conv" top: "fc"
                inner_product_param { num_output: 2 bias_term: false } }
    """)
    conv = caffe_files.layer("conv", "Convolution", [caffe_files.blob(ones(4, 3, 3, 3))])
    dense = caffe_files.layer("fc", "InnerProduct", [caffe_files.blob(ones(2, 4 * pixels))])
    (folder / "net.caffemodel").write_bytes(conv + dense)
    return folder / "net.caffemodel"


def in_onnx(folder, pixels, channels=3):
    nodes = [
        helper.make_node("Neg", ["x"], ["negated"]),
        helper.make_node("Conv", ["negated", "filters"], ["conv"]),
        helper.make_node("Flatten", ["conv"], ["flat"]),
        helper.make_node("Gemm", ["flat", "dense"], ["y"], transB=1),
    ]
    weights = {"filters": ones(4, channels, 3, 3), "dense": ones(2, 4 * pixels)}
    stored = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    return save_onnx(folder / "net.onnx", onnx_model(nodes, stored, [value("x", ["n", "c", "h", "w"])]))


def in_ncnn(folder, pixels, declared=""):
    require("ncnn")
    lines = [f"Input in 0 1 x {declared}", "Convolution conv 1 1 x y 0=4 1=3 6=108"]
    lines += [f"InnerProduct fc 1 1 y z 0=2 2={8 * pixels}"]
    return save_ncnn(folder / "net.param", lines, [tagged(ones(108)), tagged(ones(8 * pixels))])


def in_ncnn_with_a_stale_size(folder, pixels):
    return in_ncnn(folder, pixels, "0=227 1=227 2=3")


@pytest.mark.parametrize("write", [in_mxnet, in_caffe, in_onnx, in_ncnn, in_ncnn_with_a_stale_size])
def test_the_weights_fix_a_size_that_is_no_usual_one(write, tmp_path):
    loaded = samples(write(tmp_path, 37 * 37))
    assert shapes(loaded) == [(1, 3, 39, 39)] and loaded.synthetic
    assert "--shape 1,3,39,39" in loaded.notes[0]
    assert ("227" in loaded.notes[0]) == (write in (in_caffe, in_ncnn_with_a_stale_size))


@pytest.mark.parametrize("size", [(112, 96), (64, 45)])
def test_a_size_need_not_be_square(size, tmp_path):
    pixels = (size[0] - 2) * (size[1] - 2)
    ((_, _, height, width),) = shapes(samples(in_mxnet(tmp_path, pixels)))
    assert (height - 2) * (width - 2) == pixels


def test_the_channels_are_found_too(tmp_path):
    assert shapes(samples(in_onnx(tmp_path, 26 * 26, channels=1))) == [(1, 1, 28, 28)]


def test_a_photo_is_resized_only_if_its_own_size_does_not_fit(tmp_path):
    Image.new("RGB", (50, 30), (9, 8, 7)).save(photo := tmp_path / "photo.png")
    loaded = samples(in_mxnet(tmp_path, 110 * 110), inputs=photo)
    np.testing.assert_array_equal(loaded.samples[0].feeds["data"][0, :, 111, 111], [9, 8, 7])
    assert "resized" in loaded.notes[0] and not loaded.synthetic
    assert shapes(samples(in_mxnet(tmp_path, 48 * 28), inputs=photo)) == [(1, 3, 30, 50)]


@pytest.mark.parametrize("options", [{"shape": "1,3,20,20"}, {"inputs": ones(1, 3, 20, 20)}])
def test_a_size_that_the_user_gave_is_kept(options, tmp_path):
    assert shapes(samples(in_mxnet(tmp_path, 110 * 110), **options)) == [(1, 3, 20, 20)]


def test_when_nothing_fits_the_error_says_what_was_tried(tmp_path):
    path = in_mxnet(tmp_path, 1)
    write_weights(path, conv_weight=(4, 3, 3, 3), fc_weight=(2, 7))
    with pytest.raises(LayerlagError, match=r"tried: 1x3x224x224, 1x3x112x112.*fc_weight is 2x7.*--shape"):
        samples(path)


def test_missing_weights_are_not_blamed_on_the_size(tmp_path):
    write_weights(path := in_mxnet(tmp_path, 1), conv_weight=(4, 3, 3, 3))
    with pytest.raises(LayerlagError, match=r"^\S+ does not match the graph.*lacks fc_weight"):
        samples(path)


def test_a_table_of_positions_fixes_the_number_of_tokens(tmp_path):
    nodes = [
        helper.make_node("Gather", ["words", "ids"], ["embedded"]),
        helper.make_node("Add", ["embedded", "positions"], ["y"]),
    ]
    stored = [numpy_helper.from_array(ones(n, 4), name) for name, n in (("words", 30), ("positions", 50))]
    inputs = [value(name, ["n", "tokens"], onnx.TensorProto.INT64) for name in ("mask", "ids")]
    assert (
        shapes(samples(save_onnx(tmp_path / "net.onnx", onnx_model(nodes, stored, inputs)))) == [(1, 50)] * 2
    )


def test_ncnn_does_not_join_activations_of_different_sizes(tmp_path):
    require("ncnn")
    lines = ["Input in 0 1 x 0=100 1=100 2=3", "Split split 1 2 x a b", "Pooling down 1 1 a c 1=64 2=64 5=1"]
    lines += ["Interp up 1 1 c d 0=1 1=64.0 2=64.0", "Concat join 2 1 b d y"]
    assert shapes(samples(save_ncnn(tmp_path / "net.param", lines, []))) == [(1, 3, 256, 256)]


def test_a_tflite_model_with_open_axes(tmp_path):
    require("litert")
    net = Tflite()
    net.layer("ABS", [net.input("image", (1, -1, -1, 3))], "out")
    assert shapes(samples(net.save(tmp_path / "net.tflite"))) == [(1, 224, 224, 3)]


@pytest.mark.parametrize(
    ("declared", "dtype", "layout", "expected"),
    [
        ((None, 3, None, None), "f", None, (1, 3, 224, 224)),
        ((None, None, None, 3), "u1", None, (1, 224, 224, 3)),
        ((None,) * 4, "f", "nhwc", (1, 224, 224, 3)),
        ((None, 3, 48, None), "f", None, (1, 3, 48, 224)),
        ((3, None, None), "f", None, (3, 224, 224)),
        ((None, 4, None, None), "f", None, (1, 4, 64, 64)),
        ((None, None), "i8", None, (1, 128)),
        ((None, None), "f", None, (1, 16000)),
        ((None, 1, None), "f", None, (1, 1, 16000)),
        ((None, None, 80), "f", None, (1, 128, 80)),
    ],
)
def test_where_any_size_runs_a_usual_one_is_taken(declared, dtype, layout, expected):
    specs = [InputSpec("x", np.dtype(dtype), declared)]
    loaded = load_samples(specs, image=ImageOptions(layout=layout), check=lambda feeds, limit: None)
    assert shapes(loaded) == [expected] and f"--shape {','.join(map(str, expected))}" in loaded.notes[0]


def test_a_decoders_cache_starts_empty():
    specs = [InputSpec(name, np.dtype("i8"), (None, None)) for name in ("input_ids", "attention_mask")]
    specs += [InputSpec("past_key_values.0.key", np.dtype("f"), (None, 2, None, 8))]
    assert shapes(load_samples(specs, check=lambda feeds, limit: None)) == [(1, 128), (1, 128), (1, 2, 0, 8)]


@pytest.mark.parametrize(
    ("name", "size"),
    [("mx-mobileface-v2", (112, 112)), ("mx-mobileface-v3", (112, 112)), ("onnx-ppocr-v4-rec", (48, 320))],
)
def test_a_real_model_gets_the_size_that_it_was_trained_at(name, size):
    assert shapes(samples(real_model(name))) == [(1, 3, *size)]


def test_a_list_of_unnamed_arrays_is_not_taken_for_the_weights_of_the_graph_beside_it():
    assert OpenedModel(FileSource(real_model("mx-legacy-tests"))).network.seeded_weights


# Each model looks up its input, which is float32, in a table of 5 rows.


def lookup_in_onnx(folder):
    nodes = [
        helper.make_node("Cast", ["x"], ["ids"], to=onnx.TensorProto.INT32),
        helper.make_node("Gather", ["table", "ids"], ["y"]),
    ]
    stored = [numpy_helper.from_array(ones(5, 40), "table")]
    return save_onnx(folder / "net.onnx", onnx_model(nodes, stored, [value("x", ["n", "length"])]))


def lookup_in_mxnet(folder):
    embedding = "Embedding", "embed", "data embed_weight", {"input_dim": "5", "output_dim": "40"}
    write_symbol(folder / "net-symbol.json", [embedding])
    return write_weights(folder / "net-0000.params", embed_weight=(5, 40))


def lookup_in_tflite(folder):
    net = Tflite()
    ids = net.layer("CAST", [net.input("x", (1, -1))], "ids", shape=(1, 1))
    net.graph.tensors[ids].type = net.schema.TensorType.INT32
    net.layer("GATHER", [net.stored("table", ones(5, 40)), ids], "y", "GatherOptions", shape=(1, 1, 40))
    return net.save(folder / "net.tflite")


@pytest.mark.parametrize("write", [lookup_in_onnx, lookup_in_mxnet, lookup_in_tflite])
def test_an_input_that_is_looked_up_gets_tokens_that_its_table_has(tmp_path, write):
    (tokens,) = samples(write(tmp_path)).samples[0].feeds.values()
    assert (tokens.shape, tokens.dtype, set(tokens.ravel())) == ((1, 128), np.float32, {1, 2, 3, 4})


def convolution_in_onnx(folder):
    nodes, stored = (
        [helper.make_node("Conv", ["x", "w"], ["y"])],
        numpy_helper.from_array(ones(4, 3, 3, 3), "w"),
    )
    return save_onnx(folder / "net.onnx", onnx_model(nodes, [stored], [value("x", [1, 3, "h", "w"])]))


def convolution_in_ncnn(folder):
    require("ncnn")
    lines = ["Input in 0 1 x", "Convolution conv 1 1 x y 0=4 1=3 6=108"]
    return save_ncnn(folder / "net.param", lines, [tagged(ones(108))])


def convolution_in_mxnet(folder):
    write_symbol(folder / "net-symbol.json", [CONV])
    return write_weights(folder / "net-0000.params", conv_weight=(4, 3, 3, 3))


@pytest.mark.parametrize("write", [convolution_in_onnx, convolution_in_ncnn, convolution_in_mxnet])
def test_an_assumed_size_shrinks_until_a_run_is_affordable(tmp_path, monkeypatch, write):
    monkeypatch.setattr(sizes, "_MOST_PRODUCTS", 108 * 100 * 100)
    loaded = samples(path := write(tmp_path))
    assert shapes(loaded) == [(1, 3, 64, 64)]
    assert "a run at 1,3,224,224 takes over" in loaded.notes[0]
    assert shapes(samples(path, shape="1,3,224,224")) == [(1, 3, 224, 224)]


def test_a_costly_model_keeps_the_only_size_that_it_runs_at(tmp_path, monkeypatch):
    monkeypatch.setattr(sizes, "_MOST_PRODUCTS", 108 * 100 * 100)
    assert shapes(samples(in_onnx(tmp_path, 222 * 222))) == [(1, 3, 224, 224)]


def strided_in_ncnn(folder, last, values=()):
    """A convolution with 4 filters and a stride of 32, and then the lines `last`, which read y."""
    require("ncnn")
    lines = ["Input in 0 1 x", "Convolution conv 1 1 x y 0=4 1=1 3=32 6=12", *last]
    return save_ncnn(folder / "net.param", lines, [tagged(ones(12)), *values])


@pytest.mark.parametrize("side", [160, 640, 1280])
def test_an_ncnn_reshape_fixes_the_size_although_ncnn_accepts_any(tmp_path, side):
    path = strided_in_ncnn(tmp_path, [f"Reshape flat 1 1 y z 0={(side // 32) ** 2} 1=4"])
    assert shapes(samples(path)) == [(1, 3, side, side)]
    with pytest.raises(LayerlagError, match="flat reshapes to"):
        diagnose(path, shape="1,3,224,224")


def test_an_ncnn_constant_fixes_the_size_of_what_it_is_added_to(tmp_path):
    last = ["MemoryData grid 0 1 g 0=20 1=20 2=4", "BinaryOp add 2 1 y g z 0=0"]
    assert shapes(samples(strided_in_ncnn(tmp_path, last, [ones(1600).tobytes()]))) == [(1, 3, 640, 640)]


def test_a_custom_ncnn_layer_with_no_weights_allows_a_scan_but_no_run(tmp_path):
    path = strided_in_ncnn(tmp_path, ["YoloV5Focus focus 1 1 y z"])
    assert [tensor.size for tensor in scan(path).files[0].tensors] == [12]
    with pytest.raises(LayerlagError, match=r"focus has the layer type YoloV5Focus, .* `layerlag scan`"):
        diagnose(path)
