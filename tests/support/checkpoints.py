"""Small decayed checkpoints in every format, written by each format's own library where there is one."""

import json

import ml_dtypes
import numpy as np
import onnx
import safetensors.numpy
from onnx import helper, numpy_helper

from layerlag.diagnose.formats.mxnet import params

from support import caffe_files, mxnet_files

NORMAL = 2.0**-126


def decayed(shape=(4, 3, 3, 3), dtype=np.float32, subnormals=3):
    """Ordinary values, after some subnormals of alternating sign."""
    values = np.random.default_rng(0).uniform(0.5, 1.5, shape)
    values.flat[:subnormals] = float(ml_dtypes.finfo(dtype).tiny) / 4 * (-1.0) ** np.arange(subnormals)
    return values.astype(dtype)


def flushed(array):
    small = np.abs(array.astype(np.float64)) < float(ml_dtypes.finfo(array.dtype.type).tiny)
    return np.where(small, np.copysign(0, array.astype(np.float64)), array.astype(np.float64)).astype(
        array.dtype
    )


def numpy_counts(array):
    """What a scan should report, by plain comparisons in float64."""
    array = np.asarray(array)
    is_float = array.dtype.kind == "f" or array.dtype == ml_dtypes.bfloat16
    normal = float(ml_dtypes.finfo(array.dtype.type).tiny) if is_float else 0
    values = np.abs(array.astype(np.float64))
    return {
        "subnormal": int(((values > 0) & (values < normal)).sum()),
        "tiny": int(((values >= normal) & (values > 0) & (values < 2.0**-63)).sum()),
        "zero": int((values == 0).sum()),
        "nonfinite": int((~np.isfinite(values)).sum()),
    }


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


def changed_bytes(first, second):
    before, after = (np.frombuffer(path.read_bytes(), np.uint8) for path in (first, second))
    assert before.size == after.size
    return int((before != after).sum())


def value(name, shape=None, kind=onnx.TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, kind, shape)


def onnx_model(nodes, initializers=(), inputs=None, outputs=("y",), opsets=(("", 17),), **options):
    inputs = [value("x", [1, 3, 8, 8])] if inputs is None else inputs
    graph = helper.make_graph(nodes, "net", inputs, [value(name) for name in outputs], initializers)
    imports = [helper.make_opsetid(*opset) for opset in opsets]
    return helper.make_model(graph, opset_imports=imports, ir_version=8, **options)


def conv_model(weight=None):
    weight = numpy_helper.from_array(decayed() if weight is None else weight, "conv_weight")
    return onnx_model([helper.make_node("Conv", ["x", "conv_weight"], ["y"], "conv")], [weight])


def save_onnx(path, model=None, **options):
    onnx.save(model or conv_model(), path, format="protobuf", **options)
    return path


def save_external(path, location="weights.bin"):
    return save_onnx(path, save_as_external_data=True, location=location, size_threshold=0)


def save_mxnet(path, symbol=None, weight=None):
    """With `symbol`, the name of the graph to write beside it."""
    params.save(path, {"arg:conv_weight": decayed() if weight is None else weight})
    if symbol:
        mxnet_files.write_symbol(path.with_name(symbol), [mxnet_files.CONV])
    return path


def save_caffe(folder):
    convolution = "convolution_param { num_output: 4 kernel_size: 3 bias_term: false }"
    return caffe_files.write_net(folder, (1, 3, 8, 8), [("Convolution", "data", convolution, [decayed()])])[1]


def save_safetensors(path, tensors=None, **options):
    safetensors.numpy.save_file({"conv_weight": decayed()} if tensors is None else tensors, path, **options)
    return path


def save_shards(folder):
    names = {"conv_weight": "model-00001-of-00002.safetensors", "bias": "model-00002-of-00002.safetensors"}
    save_safetensors(folder / names["conv_weight"])
    save_safetensors(folder / names["bias"], {"bias": decayed((4,), subnormals=0)})
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 448}, "weight_map": names}))
    return index


def save_numpy(path, save):
    with path.open("wb") as file:
        save(file, decayed()) if save is np.save else save(file, conv_weight=decayed())
    return path


# Each writes a checkpoint whose first tensor is `decayed()` into a folder, and returns its path.
WRITERS = {
    "onnx": lambda folder: save_onnx(folder / "net.onnx"),
    "onnx-external": lambda folder: save_external(folder / "net.onnx"),
    "mxnet": lambda folder: save_mxnet(folder / "net-0000.params", "net-symbol.json"),
    "caffe": save_caffe,
    "safetensors": lambda folder: save_safetensors(folder / "net.safetensors"),
    "safetensors-shards": save_shards,
    "npy": lambda folder: save_numpy(folder / "net.npy", np.save),
    "npz": lambda folder: save_numpy(folder / "net.npz", np.savez),
    "npz-compressed": lambda folder: save_numpy(folder / "net.npz", np.savez_compressed),
}
