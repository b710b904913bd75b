"""MXNet, Caffe and torch models as ONNX, with the lengths open that can be."""

import numpy as np
import onnx
import pytest

from layerlag.diagnose import LayerlagError, optimize

from support.caffe_files import run_in_opencv, write_net
from support.extras import require
from support.mxnet_files import CONV, NORM, WEIGHTS, write_symbol, write_weights
from support.networks import normal
from support.priced import lengths, price, run
from support.real_models import real_model

CONVOLUTION = "convolution_param { num_output: 16 kernel_size: 3 }"
STEM = [
    ("Convolution", "data", CONVOLUTION, [normal(16, 3, 3, 3), normal(16)]),
    ("Scale", "l0", "", [normal(16, seed=1)]),
    ("Pooling", "l1", "pooling_param { pool: MAX kernel_size: 3 stride: 2 }", []),
]


@pytest.fixture(autouse=True)
def fewer_nodes_are_faster(monkeypatch):
    price(monkeypatch)


def declared(report):
    onnx.checker.check_model(report.output, full_check=True)
    graph = onnx.load(report.output).graph
    return {value.name: lengths(value) for value in (*graph.input, *graph.output)}


def test_caffe_keeps_its_rounding_up_at_every_size(tmp_path):
    files = write_net(tmp_path, (1, 3, 11, 11), [*STEM, ("Flatten", "l2", "", [])])
    report = optimize(files[1], tmp_path / "out.onnx")
    assert declared(report)["data"] == ["batch", 3, "height", "width"]
    assert "plain conversion" in report.summary.baseline
    for shape in ((2, 3, 12, 17), (1, 3, 25, 10)):
        (expected,) = run_in_opencv(*files, data := normal(*shape, seed=3), ["l3"])
        np.testing.assert_allclose(run(report.output, {"data": data})[0], expected, rtol=1e-4, atol=1e-4)


def test_a_dense_layer_fixes_the_image_size_and_not_the_batch(tmp_path):
    dense = ("InnerProduct", "l2", "inner_product_param { num_output: 5 }", [normal(5, 256), normal(5)])
    files = write_net(tmp_path, (1, 3, 11, 11), [*STEM, dense])
    report = optimize(files[1], tmp_path / "out.onnx")
    assert [*declared(report).values()] == [["batch", 3, 11, 11], ["batch", 5]]
    assert any("only the image size" in note for note in report.notes)
    (expected,) = run_in_opencv(*files, data := normal(4, 3, 11, 11), ["l3"])
    np.testing.assert_allclose(run(report.output, {"data": data})[0], expected, rtol=1e-4, atol=1e-3)


def test_a_layer_that_is_converted_for_one_size_is_named(tmp_path):
    sizes = {"scale_height": "2", "scale_width": "2"}
    write_symbol(
        tmp_path / "net-symbol.json", [CONV, NORM, ("_contrib_BilinearResize2D", "grow", "bn", sizes)]
    )
    report = optimize(
        write_weights(tmp_path / "net-0000.params", **WEIGHTS), tmp_path / "out.onnx", shape="1,3,8,8"
    )
    assert declared(report)["data"][2:] == [8, 8]
    assert any("only the image size" in note and "grow" in note for note in report.notes)


@pytest.mark.parametrize("weights", [[normal(4)], []])
def test_a_model_that_would_lose_an_output_needs_allow_partial(tmp_path, weights):
    files = write_net(tmp_path, (1, 3, 11, 11), [*STEM, ("Mystery", "l2", "", weights)])
    with pytest.raises(LayerlagError, match=r"l3.*--allow-partial"):
        optimize(files[1], tmp_path / "out.onnx")
    report = optimize(files[1], tmp_path / "out.onnx", allow_partial=True)
    assert "lacks 1 layer" in report.notes[0]


def test_a_graph_with_no_weights_is_refused(tmp_path):
    prototxt, _ = write_net(tmp_path, (1, 3, 8, 8), [("Convolution", "data", CONVOLUTION, [])])
    (tmp_path / "net.caffemodel").unlink()
    with pytest.raises(LayerlagError, match="no weights"):
        optimize(prototxt, tmp_path / "out.onnx")


def test_a_module_is_exported_with_open_lengths_and_its_own_names(tmp_path):
    require("torch")
    from support.torch_models import bits, healthy, image

    module = healthy().eval()
    before = bits(module.state_dict())
    report = optimize(module, tmp_path / "out.onnx", image())
    assert declared(report) == {"image": ["batch", 3, "height", "width"], "logits": ["batch", 4]}
    assert (report.summary.baseline, bits(module.state_dict())) == ("the module in torch", before)
    other = image(23, seed=4).repeat(2, 1, 2, 1)
    expected = module(other)["logits"].detach().numpy()
    np.testing.assert_allclose(run(report.output, {"image": other.numpy()})[0], expected, atol=1e-5)


def test_a_length_that_the_trace_takes_for_a_constant_stays_fixed(tmp_path):
    require("torch")
    from support.torch_models import Apply, image

    report = optimize(Apply(lambda x: x / int(x.shape[3])), tmp_path / "out.onnx", image())
    assert declared(report)["x"] == ["batch", "channels", "height", 16]
    assert any("Axis 3 of x is fixed at 16" in note for note in report.notes)


def test_a_module_that_is_faster_in_torch_is_not_written(tmp_path, monkeypatch):
    require("torch")
    from support.torch_models import healthy, image

    price(monkeypatch, module=1, rewrites={})
    report = optimize(healthy(), tmp_path / "out.onnx", image())
    assert report.output is None and "slower than the module in torch" in report.summary.verdict


def test_a_module_with_a_state_of_its_own_is_refused(tmp_path):
    require("torch")
    import torch

    class Smoother(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("level", torch.zeros(1, 4))

        def forward(self, x):
            self.level = 0.9 * self.level + x
            return self.level

    with pytest.raises(LayerlagError, match="keeps no state"):
        optimize(Smoother(), tmp_path / "out.onnx", torch.ones(1, 4))


def test_a_real_detector_is_not_written_without_its_detections(tmp_path):
    with pytest.raises(LayerlagError, match="--allow-partial"):
        optimize(real_model("caffe-yufacedetect-v1"), tmp_path / "out.onnx")
    assert not any(tmp_path.iterdir())


def test_attention_gives_zeros_for_a_query_whose_float_mask_hides_every_key(tmp_path):
    require("torch")
    import torch

    class Attention(torch.nn.Module):
        def forward(self, x, mask):
            return torch.nn.functional.scaled_dot_product_attention(x, x, x, mask)

    feeds = {"x": normal(1, 2, 3, 4), "mask": np.zeros((1, 1, 3, 3), "f")}
    report = optimize(Attention(), tmp_path / "out.onnx", feeds)
    feeds["mask"][..., 0, :] = feeds["mask"][..., 1, 0] = -np.inf
    expected = Attention()(*map(torch.from_numpy, feeds.values()))
    np.testing.assert_allclose(run(report.output, feeds)[0], expected, atol=1e-6, equal_nan=False)


def test_nearest_resizing_takes_the_rows_that_torch_takes_at_every_size(tmp_path):
    require("torch")
    import torch

    from support.torch_models import Apply

    def resized(x):
        smaller = torch.nn.functional.interpolate(x, ((x.shape[2] + 31) // 32, 3))
        return torch.nn.functional.interpolate(smaller, [2 * n for n in smaller.shape[2:]])

    report = optimize(Apply(resized), tmp_path / "out.onnx", torch.rand(1, 1, 64, 8))
    assert report.after.operators["Resize"] == 1
    for shape in (1, 1, 360, 78), (2, 1, 52, 90), (1, 1, 7, 2):  # Resize takes other rows at the first two
        x = normal(*shape)
        np.testing.assert_array_equal(run(report.output, {"x": x})[0], resized(torch.from_numpy(x)))


@pytest.mark.parametrize(
    ("options", "resizes"),
    [
        (lambda n: {"size": (2, 96)}, 0),  # a whole factor for the example's length only
        (lambda n: {"size": (2, 8 * n + n % 2)}, 0),
        (lambda n: {"size": (2 * (n // n), 2 * n - n % 2)}, 1),
        (lambda n: {"scale_factor": (1, 0.3)}, 0),
        (lambda n: {"scale_factor": (1, 0.7), "recompute_scale_factor": True}, 0),
        (lambda n: {"scale_factor": 3}, 1),
    ],
)
def test_resize_is_exported_only_where_it_agrees_with_torch_at_other_sizes_too(tmp_path, options, resizes):
    require("torch")
    import torch

    from support.torch_models import Apply

    def resized(x):
        return torch.nn.functional.interpolate(x, **options(x.shape[3]))

    report = optimize(Apply(resized), tmp_path / "out.onnx", torch.rand(1, 2, 1, 32))
    assert report.after.operators.get("Resize", 0) == resizes
    for length in 20, 39, 90, 123, 170:
        x = normal(1, 2, 1, length)
        np.testing.assert_array_equal(run(report.output, {"x": x})[0], resized(torch.from_numpy(x)))


def test_axes_are_fixed_where_the_engine_cannot_run_them_as_dynamic(tmp_path):
    require("torch")
    require("opencv")
    import torch

    module, x = torch.nn.Upsample((12, 12)), torch.rand(1, 2, 360, 8)  # Resize would take another row
    report = optimize(module, tmp_path / "out.onnx", x, deploy="opencv")
    assert any(note.startswith("Axis 2 of") and "opencv can't run" in note for note in report.notes)
    name = onnx.load(report.output).graph.input[0].name
    np.testing.assert_array_equal(run(report.output, {name: x.numpy()})[0], module(x))
