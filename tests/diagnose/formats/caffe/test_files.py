"""Caffe's two files: old and new, reformatted, cleaned, mismatched and damaged."""

import re
from contextlib import nullcontext, suppress

import numpy as np
import pytest
from google.protobuf import text_format
from google.protobuf.wrappers_pb2 import BoolValue
from hypothesis import given, settings
from hypothesis import strategies as st

from layerlag.diagnose.formats import caffe
from layerlag.diagnose.formats.caffe.lowering.rules import RULES
from layerlag.diagnose.formats.caffe.prototxt import CaffeMessage
from layerlag.diagnose.model.values import Skipped
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.floatbits import SMALLEST_NORMAL

from support.caffe_files import blob, layer, nested, number, old_blob, old_layer, run_in_opencv, shape_field
from support.lowered import assert_matches, lower, run
from support.real_models import real_model

RANDOM = np.random.default_rng(0)
X, FILTERS, BIAS, MATRIX = (
    RANDOM.standard_normal(n, np.float32) for n in [(1, 3, 4, 4), (2, 3, 3, 3), 2, (5, 8)]
)
FILTERS.view(np.uint32)[0, 0, 0, 0] = 5
HEADER = 'name: "net"\ninput: "data"\ninput_dim: 1\ninput_dim: 3\ninput_dim: 4\ninput_dim: 4\n'
BODY = """\
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"
  convolution_param { num_output: 2 kernel_size: 3 } }
layer { name: "relu" type: "ReLU" bottom: "conv" top: "conv" }
layer { name: "fc" type: "InnerProduct" bottom: "conv" top: "fc"
  inner_product_param { num_output: 5 bias_term: false } }
"""
NET = HEADER + BODY
OLD_NET = re.sub(
    r'type: "(\w+)"',
    lambda m: f"type: {m[1].replace('rP', 'r_P').upper()}",
    NET.replace("layer {", "layers {"),
)


def weights(encode=blob, conv=(FILTERS, BIAS)):
    return layer("conv", "Convolution", map(encode, conv)) + layer("fc", "InnerProduct", [encode(MATRIX)])


def unpacked_blob(array):
    return shape_field(array) + b"".join(b"\x2d" + value.tobytes() for value in array.ravel())


def split_blob_with_gradient(array):
    halves = array.tobytes()[:4], array.tobytes()[4:]
    return nested(5, halves[0]) + nested(6, bytes(array.nbytes)) + nested(5, halves[1]) + shape_field(array)


WEIGHTS = {
    "packed": weights(),
    "unpacked": weights(unpacked_blob),
    "split": weights(split_blob_with_gradient),
    "raw": weights(lambda array: shape_field(array) + number(10, 1) + nested(12, array.tobytes())),
    "four-axes": weights(old_blob),
    "old-layers": old_layer("conv", 4, map(old_blob, (FILTERS, BIAS)))
    + old_layer("fc", 14, [old_blob(MATRIX)]),
    "training-graph": layer("images", "Data", []) + weights() + layer("auxiliary", "PReLU", [blob(BIAS)]),
}


@pytest.fixture
def files(tmp_path):
    def write(text=NET, stored=WEIGHTS["packed"]):
        (tmp_path / "net.prototxt").write_bytes(text if isinstance(text, bytes) else text.encode())
        (tmp_path / "net.caffemodel").write_bytes(stored)
        return tmp_path / "net.prototxt", tmp_path / "net.caffemodel"

    return write


def expected_output():
    windows = np.lib.stride_tricks.sliding_window_view(X.astype(np.float64), (3, 3), axis=(2, 3))
    features = np.einsum("nchwij,ocij->nohw", windows, FILTERS) + BIAS[:, None, None]
    return [np.maximum(features, 0).reshape(1, -1) @ MATRIX.T]


@pytest.mark.parametrize("form", WEIGHTS)
def test_each_form_of_weights_runs_and_is_cleaned_in_place(files, tmp_path, form):
    prototxt, caffemodel = files(stored=WEIGHTS[form])
    assert caffe.recognises(caffemodel, WEIGHTS[form][:4096])
    assert_matches(run(lower(caffe, prototxt, caffemodel), X), expected_output())
    checkpoint, out = caffe.read(caffemodel), tmp_path / "cleaned"
    assert checkpoint.tensors["conv[0]"].role == "filters"
    caffe.write(checkpoint, {"conv[0]": SMALLEST_NORMAL}, out)
    assert [(a, b) for a, b in zip(WEIGHTS[form], out.read_bytes(), strict=True) if a != b] == [(5, 0)]
    assert_matches(run_in_opencv(prototxt, out, X, ["fc"]), expected_output())


def test_double_blobs_and_the_oldest_layers_read(files):
    double = nested(8, BIAS.astype("<f8").tobytes()) + shape_field(BIAS)
    oldest = nested(2, nested(1, nested(1, b"conv") + nested(2, b"conv") + nested(50, old_blob(FILTERS))))
    tensors = caffe.read(files(stored=oldest + layer("conv", "Bias", [double]))[1]).tensors
    assert tensors["conv[0]"].load().tobytes() == FILTERS.tobytes()
    assert tensors["conv#2[0]"].load().tobytes() == BIAS.astype("<f8").tobytes()


TRAINING = """\
layer { name: "train" type: "Data" top: "data" top: "label" include { phase: TRAIN } }
layer { name: "test" type: "Data" top: "data" top: "label" include { phase: TEST }
  transform_param { crop_size: 4 } }
"""
TEXTS = {
    "old": OLD_NET,
    "bom-crlf": NET.replace("\n", "\r\n").encode("utf-8-sig"),
    "latin-1-comment": f"# réseau de Müller\n{NET}".encode("latin-1"),
    "one-line": " ".join(NET.split()),
    "punctuated": NET.replace('"', "'").replace(" {", ": <").replace("}", ">;").replace(": 2", ": 2,"),
    "comments": "# licence {\n" * 500 + NET.replace("\n", ' # layer { "\n'),
    "escapes": NET.replace('"conv"', '"\\143o" "\\x6ev"'),
    "input-shape": 'input: "data" input_shape { dim: [1, 3, 4, 4] }' + BODY,
    "input-layer": 'layer { type: "Input" top: "data" input_param { shape { dim: [1, 3, 4, 4] } } }' + BODY,
    "data-layer": TRAINING + BODY + 'layer { type: "Accuracy" bottom: "fc" bottom: "label" top: "score" }',
    "other-stage": NET + 'layer { type: "TanH" bottom: "fc" top: "fc" include { stage: "other" } }',
    "excluded": NET + 'layer { type: "TanH" bottom: "fc" top: "fc" exclude { phase: TEST } }',
    "fork-fields": NET.replace("kernel_size: 3", "kernel_size: 3 engine: DEPTHWISE quantize { bits: 8 }"),
}


@pytest.mark.parametrize("form", TEXTS)
def test_each_form_of_prototxt_gives_the_same_outputs(files, form):
    prototxt, caffemodel = files(TEXTS[form])
    assert caffe.recognises_graph(prototxt, prototxt.read_bytes()[:4096])
    assert caffe.graph_tensors(prototxt) == {"conv[0]": "filters", "conv[1]": "weight", "fc[0]": "weight"}
    [spec] = caffe.read_model(prototxt, caffe.read(caffemodel)).network.inputs
    assert (spec.shape, spec.usual_shape) == ((None, 3, None, None), X.shape)
    assert_matches(run(lower(caffe, prototxt, caffemodel), X), expected_output())


@pytest.mark.parametrize(
    "text",
    ['net: "train.prototxt"\nbase_lr: 0.01', "name: ci\non: push", "# Title\n\nA layer { of text }", ""],
)
def test_other_text_is_neither_graph_nor_weights(files, text):
    prototxt, _ = files(text)
    assert not caffe.recognises_graph(prototxt, text.encode())
    assert not caffe.recognises(prototxt, text.encode())


def test_unknown_layer_is_skipped_with_what_depends_on_it(files):
    graph = lower(caffe, *files(NET.replace('"ReLU"', '"Mystery"')))
    assert graph.skipped == [
        Skipped("relu", "the layer type Mystery is not supported", has_weights=False),
        Skipped("fc", "depends on relu, which is skipped", has_weights=True),
    ]
    assert run(graph, X)[0].shape == (1, 2, 2, 2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (NET.replace('name: "conv"', 'name: "renamed"'), r"lacks renamed\[0\], renamed\[1\]"),
        (NET.replace("num_output: 5", "num_output: 6"), r"fc\[0\] is 5x8 and not 6x8"),
        (NET.replace("kernel_size: 3", "kernel_size: 3 bias_term: false"), r"conv\[1\] is stored, but"),
        (NET.replace("kernel_size: 3", ""), r"conv \(Convolution\).*lacks the field kernel_size"),
        (NET.replace("num_output: 2", "num_output: two"), "num_output is not a number"),
        (NET.replace("kernel_size: 3", "kernel_size: 3 bias_term: yes"), "conv.*bias_term is 'yes'"),
        (NET.replace("kernel_size: 3", "kernel_size: 3 bias_term: 2"), "conv.*bias_term is '2'"),
        (NET.replace('type: "ReLU"', 'type: "MVN" mvn_param { across_channels: on }'), "relu.*is malformed"),
        (NET.replace('bottom: "data"', 'bottom: "image"'), "conv reads image"),
        (NET.replace('type: "ReLU"', ""), "relu has no type"),
        (NET.replace("input_dim: 3", "input_dim: 3.5"), "input_dim is not a whole number"),
        (NET.replace("num_output: 2", "num_output = 2"), "line 8 has '='"),
        (NET[:-5], "truncated"),
        (NET[: NET.index("Inner")], "truncated"),
        (NET + "}", "line 12 has '}'"),
        (HEADER, "no layers"),
        ("layer { " * 5000, "nested more than"),
        ('layers { layer { name: "conv" type: "conv" } }', "upgrade_net_proto_text"),
    ],
)
def test_damaged_or_mismatched_prototxt_names_the_cause(files, text, cause):
    with pytest.raises(LayerlagError, match=cause) as refusal:
        lower(caffe, *files(text))
    assert "net.prototxt" in str(refusal.value)


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (WEIGHTS["packed"][:-9], "truncated"),
        (layer("relu", "ReLU", []), "none of its layers has weights"),
        (layer("fc", "InnerProduct", [nested(5, bytes(8)) + shape_field(MATRIX)]), r"fc\[0\] has the shape"),
    ],
)
def test_damaged_weights_name_the_cause(files, stored, cause):
    with pytest.raises(LayerlagError, match=rf"net\.caffemodel.*{cause}"):
        caffe.read(files(stored=stored)[1])


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(
    st.sampled_from(sorted(WEIGHTS)), st.lists(st.tuples(st.integers(0, 40), st.integers(0, 255)), max_size=3)
)
def test_corrupt_weights_read_or_are_refused(tmp_path_factory, form, edits):
    content = bytearray(WEIGHTS[form])
    for offset, value in edits:
        content[offset] = value
    path = tmp_path_factory.getbasetemp() / "corrupt.caffemodel"
    path.write_bytes(content)
    with suppress(LayerlagError) if edits else nullcontext():
        assert all(tensor.load().shape == tensor.shape for tensor in caffe.read(path).tensors.values())


WORDS = NET.split()
REPLACEMENTS = [
    *sorted(set(WORDS)),
    *(f'"{kind}"' for kind in RULES),
    "",
    "0",
    "-1",
    "1e99",
    "nan",
    "[",
    "'",
    "\\",
]


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.dictionaries(st.integers(0, len(WORDS) - 1), st.sampled_from(REPLACEMENTS), max_size=2))
def test_corrupt_prototxt_lowers_or_is_refused(tmp_path_factory, edits):
    path = tmp_path_factory.getbasetemp() / "corrupt.prototxt"
    path.write_text(" ".join(edits.get(index, word) for index, word in enumerate(WORDS)))
    with suppress(LayerlagError) if edits else nullcontext():
        network = caffe.read_model(path, None).network
        assert network.lower({spec.name: spec.usual_shape or X.shape for spec in network.inputs}).nodes


@pytest.mark.parametrize("name", ["googlenet", "mobilenet-ssd", "mobilenet-v1", "resnet50", "squeezenet11"])
def test_real_graph_with_no_weights_runs_in_range(name):
    network = caffe.read_model(next(real_model(f"proto-{name}").glob("*.prototxt")), None).network
    data = RANDOM.standard_normal((1, *network.inputs[0].usual_shape[1:]), np.float32)
    graph = network.lower({"data": data.shape})
    assert network.seeded_weights and not any(skipped.has_weights for skipped in graph.skipped)
    for output in run(graph, data):
        assert 1e-4 < np.abs(output).max() < 100


@pytest.mark.parametrize("text", ["true", "True", "t", "1", "false", "False", "f", "0"])
def test_a_boolean_is_read_as_protobuf_reads_it(text):
    assert (
        CaffeMessage({"value": [text]}).flag("value")
        == text_format.Parse(f"value: {text}", BoolValue()).value
    )
