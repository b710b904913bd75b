"""Times onnxruntime's convolution kernel by itself, as a fair baseline for layerlag's own kernels.

A model of one Conv spends much of its time on work that a whole network does only once: converting to and
from the blocked layout (NCHWc), and the call from Python. So onnxruntime first optimises the layer as by
default, and then only the resulting Conv node is timed, several times over in each call.
"""

import time
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from layerlag.diagnose.base.staging import scratch_folder
from layerlag.diagnose.engines.onnx_models import describe_value, make_model
from layerlag.diagnose.engines.onnxruntime.sessions import (
    Session,
    open_session,
    session_options,
    stop_spinning_after_runs,
)
from layerlag.kernels.conv.operands import Convolution, aligned_zeros


class OnnxruntimeConv:
    def __init__(self, conv: Convolution, threads: int, repeats: int) -> None:
        self._threads = threads
        self._model = _optimise_layer(conv)
        nodes = list(self._model.graph.node)
        position = next(index for index, node in enumerate(nodes) if node.op_type.endswith("Conv"))
        self._rest = nodes[position:]
        converted = self._apply(nodes[:position], conv.input) if position else conv.input
        self._input = aligned_zeros(*converted.shape)  # aligned, as onnxruntime's own buffers are
        self._input[...] = converted
        self._feeds = {nodes[position].input[0]: self._input}
        self._timed = self._open(_repeat_node(nodes[position], repeats), self._input)

    def run(self) -> float:
        """Run once, and return the seconds that all the repeats took together."""
        start = time.perf_counter()
        self._timed.run(None, self._feeds)
        return time.perf_counter() - start

    def output(self) -> np.ndarray:
        return self._apply(self._rest, self._input)

    def _apply(self, nodes: Sequence[onnx.NodeProto], input: np.ndarray) -> np.ndarray:
        return self._open(nodes, input).run(None, {nodes[0].input[0]: input})[0]

    def _open(self, nodes: Sequence[onnx.NodeProto], input: np.ndarray) -> Session:
        inputs = [describe_value(nodes[0].input[0], input, with_shape=True)]
        opsets = {opset.domain: opset.version for opset in self._model.opset_import}
        options = session_options(optimise=False, threads=self._threads)
        stop_spinning_after_runs(options)
        return open_session(make_model(nodes, inputs, self._model.graph.initializer, opsets), options)


def _optimise_layer(conv: Convolution) -> onnx.ModelProto:
    shape = conv.shape
    node = helper.make_node(
        "Conv",
        ["input", "weight", "bias"],
        ["output"],
        kernel_shape=shape.kernel,
        strides=shape.stride,
        pads=shape.pads,
        dilations=shape.dilation,
        group=shape.groups,
    )
    inputs = [describe_value("input", conv.input, with_shape=True)]
    constants = [numpy_helper.from_array(conv.weight, "weight"), numpy_helper.from_array(conv.bias, "bias")]
    with scratch_folder() as folder:
        options = session_options()
        options.optimized_model_filepath = str(folder / "layer.onnx")
        open_session(make_model([node], inputs, constants, {"": 17}), options)
        return onnx.load(options.optimized_model_filepath)


def _repeat_node(node: onnx.NodeProto, repeats: int) -> list[onnx.NodeProto]:
    """Return copies of `node`. The graph outputs only a shape, so that all the copies reuse one buffer."""
    copies = [onnx.NodeProto.FromString(node.SerializeToString()) for _ in range(repeats)]
    for index, copy in enumerate(copies):
        copy.name = copy.output[0] = f"copy{index}"
    return [*copies, helper.make_node("Shape", [copies[-1].output[0]], ["shape"])]
