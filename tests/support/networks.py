"""Small ONNX networks with a known fault, and onnxruntime as the reference for them."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from layerlag.kernels.isa import host_lanes
from layerlag.probes import count_subnormal_ops

from support.penalty import skip_without_traps

SUBNORMAL = 1e-40


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def decayed(values, where, factor=SUBNORMAL):
    """A copy whose entries at `where` are multiplied by `factor`."""
    result = values.astype(np.float64)
    result[where] *= factor
    return result.astype(np.float32)


class Net:
    """Builds a chain. Each node and its output are named alike; a weight is `layer.w1`, `layer.w2`, ..."""

    def __init__(self, x, opset=17):
        self.feeds = {"x": x}
        self.nodes, self.weights, self.last, self.opset = [], {}, "x", opset

    def add(self, name, op, *operands, of=None, **attributes):
        inputs = [of or self.last]
        for index, operand in enumerate(operands, 1):
            if not isinstance(operand, str):
                array = np.asarray(operand, np.float32) if isinstance(operand, float) else np.asarray(operand)
                self.weights[operand := f"{name}.w{index}"] = array
            inputs.append(operand)
        self.nodes.append(helper.make_node(op, inputs, [name], name=name, **attributes))
        self.last = name
        return self

    def conv(self, name, channels=16, seed=1, **options):
        return self.add(
            name, "Conv", normal(16, channels, 3, 3, seed=seed, scale=0.1), pads=[1] * 4, **options
        )

    def batchnorm(self, name, gamma, beta, **options):
        return self.add(name, "BatchNormalization", gamma, beta, gamma * 0, np.ones_like(gamma), **options)

    def proto(self):
        x = self.feeds["x"]
        graph = helper.make_graph(
            self.nodes,
            "net",
            [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
            [onnx.ValueInfoProto(name=self.last)],
            [numpy_helper.from_array(value, name) for name, value in self.weights.items()],
        )
        domains = {node.domain: 1 for node in self.nodes} | {"": self.opset}
        opsets = [helper.make_opsetid(*item) for item in domains.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9)

    def save(self, folder, name="net.onnx"):
        onnx.save(self.proto(), folder / name)
        return folder / name


def slope_net(factor=SUBNORMAL):
    """conv1 → PReLU → conv2, with the slopes of channels 2, 3 and 11 decayed."""
    slopes = decayed(np.full((16, 1, 1), 0.25, np.float32), [2, 3, 11], factor)
    return Net(normal(1, 16, 12, 12)).conv("conv1").add("prelu", "PRelu", slopes).conv("conv2", seed=2)


def session(model, optimise=True):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def hardware_count(model, feeds, optimise=True):
    skip_without_traps()
    loaded = session(model, optimise)
    loaded.run(None, feeds)
    with count_subnormal_ops(cap=None) as counted:
        loaded.run(None, feeds)
    return counted.total


def host_target():
    """The built-in target with this CPU's lane count."""
    return "intel-avx512" if host_lanes() == 16 else "intel-avx2"


def stored(path):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}
