"""layerlag's kernels as engines, against ONNX's reference evaluator."""

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from layerlag.diagnose.engines import kernels
from layerlag.diagnose.engines.protocol import CannotRun, LayerCase
from layerlag.diagnose.engines.registry import gpu_engines

from support.cli import layerlag_json
from support.convolutions import device_of


def case(input, weight, op="Conv", dtype=np.float32, **attributes):
    generator = np.random.default_rng(0)
    x, w, b = (generator.standard_normal(shape).astype(dtype) for shape in (input, weight, weight[:1]))
    return LayerCase(
        "layer", helper.make_node(op, ["x", "w", "b"], ["y"], **attributes), {"w": w, "b": b}, {"x": x}
    )


@pytest.mark.parametrize("name", ["native", "im2col", "opencl", "cuda"])
@pytest.mark.parametrize(
    "layer",
    [
        case((2, 4, 9, 8), (6, 2, 3, 2), group=2, strides=[2, 1], pads=[0, 1, 2, 3], dilations=[1, 2]),
        case((1, 3, 8, 7), (4, 3, 3, 3), auto_pad="VALID"),
        case((1, 3, 8, 7), (4, 3, 2, 4), auto_pad="SAME_UPPER"),
        case((1, 3, 8, 7), (4, 3, 2, 4), auto_pad="SAME_LOWER"),
        case((1, 4, 21), (4, 1, 5), group=4, strides=[2], pads=[3, 1]),
    ],
    ids=["grouped", "valid", "same-upper", "same-lower", "one-dimensional"],
)
def test_a_conv_node_gives_the_standard_output(name, layer):
    if name in ("opencl", "cuda"):
        device_of(name)
    runner = getattr(kernels, name.upper()).prepare(layer, flush=False)
    runner.run()
    (expected,) = ReferenceEvaluator(layer.node).run(None, {**layer.constants, **layer.feeds})
    assert runner.outputs()[0].shape == expected.shape
    np.testing.assert_allclose(runner.outputs()[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (case((1, 2, 5, 5), (2, 2, 3, 3), "ConvTranspose"), "not ConvTranspose"),
        (case((1, 2, 5, 5, 5), (2, 2, 3, 3, 3)), "3 dimensions"),
        (case((1, 2, 5, 5), (2, 2, 3, 3), dtype=np.float16), "float16"),
    ],
)
def test_other_layers_are_declined_with_the_reason(layer, reason):
    with pytest.raises(CannotRun, match=reason):
        kernels.NATIVE.prepare(layer, flush=False)


def test_only_a_real_gpu_counts_as_one():
    device_of("opencl")
    assert ("opencl" in gpu_engines()[0]) == kernels.OPENCL.device().startswith("GPU")


def test_replay_shows_all_three_modes_on_the_cpu_and_on_opencl(tmp_path):
    device_of("opencl")
    np.save(tmp_path / "w.npy", np.full((4, 4, 3, 3), 1e-20, np.float32))
    np.save(tmp_path / "x.npy", np.full((1, 4, 8, 8), 1e-20, np.float32))
    arguments = ["--weight", "w.npy", "--activation", "x.npy", "--engine", "native", "--engine", "opencl"]
    report = layerlag_json("replay", *arguments, cwd=tmp_path, code=1)
    replays = {(replay["engine"], replay["mode"]): replay for replay in report["replays"]}
    assert set(replays) == {(e, mode) for e in ("native", "opencl") for mode in ("as-is", "ftz", "clamp")}
    assert replays["native", "as-is"]["subnormal_seen"] is True
    assert replays["native", "clamp"]["subnormal_seen"] is False
    assert replays["opencl", "as-is"]["subnormal_seen"] is None
    assert replays["native", "ftz"]["max_error"] == 1
