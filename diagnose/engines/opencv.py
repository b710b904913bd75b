"""Runs and profiles ONNX models on the CPU in OpenCV's dnn module."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from statistics import median
from typing import Any

import numpy as np
import onnx

from layerlag.diagnose.base.libraries import import_optional
from layerlag.diagnose.engines.onnx_models import Export
from layerlag.diagnose.engines.protocol import CannotRun, Engine, Instance, Job, Profile
from layerlag.diagnose.model.graph import Graph, Producers, attribute, to_onnx, values_read
from layerlag.diagnose.model.values import Feeds, Shape


def _library() -> Any:
    return import_optional("cv2", "OpenCV", "opencv")


class _Net(Instance):
    def __init__(self, job: Job) -> None:
        self._cv2, self._export = _library(), Export(job)
        self.threads = job.threads
        self.reset()
        graph = self._export.model.graph
        _add_kernel_shapes(graph)
        self._outputs = {value.name: _shape(value) for value in graph.output}
        # OpenCV requires a shape in each value_info, so remove them all. It also requires a type and a shape
        # on each output, so add any that is missing.
        del graph.value_info[:]
        for value in graph.output:
            value.type.tensor_type.elem_type = value.type.tensor_type.elem_type or onnx.TensorProto.FLOAT
            value.type.tensor_type.shape.SetInParent()
        self._constants = _constant_outputs(self._export.graph)
        self._ticks: defaultdict[str, list[float]] = defaultdict(list)
        with self._refusals():
            data = np.frombuffer(self._export.model.SerializeToString(), np.uint8)
            self._net = self._cv2.dnn.readNetFromONNX(data)

    def reset(self) -> None:
        """OpenCV has one thread count for the whole process, which another network may have changed."""
        if self._cv2.getNumThreads() != self.threads:
            self._cv2.setNumThreads(self.threads)

    def infer(self, feeds: Feeds) -> Sequence[Any]:
        with self._refusals():
            for spec in self._export.graph.inputs:
                self._net.setInput(feeds[spec.name], spec.name)
            computed = [name for name in self._outputs if name not in self._constants]
            values = self._constants | dict(zip(computed, self._net.forward(computed), strict=True))
        # OpenCV has no arrays of fewer than two dimensions, so restore the declared shapes.
        return [
            values[name].reshape(shape) if shape and values[name].size == math.prod(shape) else values[name]
            for name, shape in self._outputs.items()
        ]

    def observe(self, feeds: Feeds) -> None:
        self.infer(feeds)
        for name, ticks in zip(self._net.getLayerNames(), self._net.getPerfProfile()[1].flat, strict=False):
            self._ticks[name].append(float(ticks))

    def profile(self) -> Profile:
        rate = self._cv2.getTickFrequency()
        return self._export.profile(
            ([name], self._net.getLayer(name).type, median(ticks) / rate)
            for name, ticks in self._ticks.items()
        )

    @contextmanager
    def _refusals(self) -> Iterator[None]:
        try:
            yield
        except self._cv2.error as error:
            # Remove the source lines and function names with which OpenCV wraps its error messages.
            noise = r"OpenCV\(.*?\) \S+ error: \(.*?\) |in function '.*?'|(?m:^> )|onnx_node!"
            text = " ".join(re.sub(noise, "", str(error)).split())
            text = f"its own check `{text}` fails" if "Assertion failed" in str(error) else text
            raise CannotRun(self._export.restore_layer_names(text)[:300].rstrip(". ")) from None


class OpenCv(Engine):
    flushes = True
    recipe = """\
import cv2
# Nothing to turn on: on x86, Net.forward flushes by itself, on every thread that it uses."""

    def device(self) -> str:
        return f"CPU, OpenCV {_library().__version__}"

    def load(self, job: Job) -> AbstractContextManager[Instance]:
        return nullcontext(_Net(job))


def _constant_outputs(graph: Graph) -> dict[str, Any]:
    """Computes the outputs that depend on no input, such as prior boxes. OpenCV can't return those."""
    reached = {spec.name for spec in graph.inputs}
    for node in graph.nodes:
        if reached.intersection(values_read(node.proto)):
            reached.update(filter(None, node.proto.output))
    if not (names := [name for name in graph.outputs if name not in reached]):
        return {}
    from onnx.reference import ReferenceEvaluator

    part = replace(graph, nodes=Producers(graph.nodes).needed_for(names), inputs=[], outputs=names)
    return dict(zip(names, ReferenceEvaluator(to_onnx(part)).run(None, {}), strict=True))


def _add_kernel_shapes(graph: onnx.GraphProto) -> None:
    """Gives each convolution a `kernel_shape`, which is optional in ONNX and required by OpenCV."""
    shapes = {value.name: _shape(value) for value in (*graph.input, *graph.value_info)}
    shapes |= {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    for node in graph.node:
        is_missing = node.op_type in ("Conv", "ConvTranspose") and not attribute(node, "kernel_shape")
        if is_missing and (kernel := shapes.get(node.input[1], ())[2:]):
            node.attribute.append(onnx.helper.make_attribute("kernel_shape", kernel))


def _shape(value: onnx.ValueInfoProto) -> Shape:
    """The declared shape, with 0 for an unknown length."""
    return tuple(dimension.dim_value for dimension in value.type.tensor_type.shape.dim)


ENGINE = OpenCv()
