"""Runs .tflite models in LiteRT (formerly TensorFlow Lite), whole or one layer at a time.

There are two configurations: LiteRT's default, which uses the XNNPACK delegate, and one with only LiteRT's
built-in kernels. To flush subnormals is to replace them with zero.
"""

import copy
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from layerlag.diagnose.base.libraries import import_optional
from layerlag.diagnose.engines.native_files import (
    CapturedRun,
    EngineOverhead,
    NativeFileEngine,
    NativeFileInstance,
    recipe_with,
)
from layerlag.diagnose.engines.protocol import CannotRun, Job
from layerlag.diagnose.formats.tflite import CALLS, in_onnx_order
from layerlag.diagnose.model.network import NativeLayer, WorkingLayer
from layerlag.diagnose.model.values import Feeds

_FIELDS = ("inputs", "outputs", "intermediates")  # an operator's lists of tensor indices
# The tensor types RESOURCE and VARIANT. Such a tensor is a handle, and reading it as an array crashes LiteRT.
_HANDLE_TYPES = (13, 14)
# These operators only set up, look up or copy a model's variables and tables, and do no arithmetic.
_STATE_OPERATORS = ("CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE", "HASHTABLE")
_MISSING_OPERATOR = re.compile(r"(?:unresolved custom op|Select TensorFlow op).*?Node number \d+ \((\S+)\)")
_LARGEST_FLATBUFFER = 2_000_000_000
_NOTES = {  # keyed by whether XNNPACK is used
    True: "litert is LiteRT's default, in which XNNPACK flushes subnormals. It leaves some operators to the "
    "built-in kernels, which don't.",
    False: "litert-builtin is LiteRT without XNNPACK, and flushes nothing.",
}


class LayerExtractor:
    """Extracts one layer of a .tflite file as a model of its own, since LiteRT can't stop between layers."""

    def __init__(self, path: Path) -> None:
        self._schema = import_optional("ai_edge_litert.schema_py_generated", "LiteRT", "litert")
        self._content = np.memmap(path, np.uint8, "r")
        self._model = self._schema.ModelT.InitFromPackedBuf(self._content.data, 0)
        self._graph = self._model.subgraphs[0]

    def output_indices(self, operation: NativeLayer) -> dict[str, int]:
        """Maps the name of each of the layer's outputs to its tensor index. Handles are left out."""
        indices = _as_list(self._graph.operators[operation.index].outputs)
        pairs = zip(operation.writes, indices, strict=True)
        return {name: index for name, index in pairs if name and not self._is_handle(index)}

    def _is_handle(self, index: int) -> bool:
        return self._graph.tensors[index].type in _HANDLE_TYPES

    def extract(
        self, layer: WorkingLayer, values: Mapping[str, np.ndarray]
    ) -> tuple[bytes, list[np.ndarray]]:
        """The bytes of a model that holds only this layer, and the arrays to feed it."""
        operation, graph, model = layer.operation, self._schema.SubGraphT(), copy.copy(self._model)
        graph.operators = [copy.copy(self._graph.operators[i.index]) for i in (*layer.feeders, operation)]
        own = graph.operators[-1]
        read = zip(in_onnx_order(operation.op, _as_list(own.inputs)), operation.reads, strict=True)
        given = {index: values[name] for index, name in read if name in values}
        made = {i: values[name] for name, i in self.output_indices(operation).items() if name in values}
        used = [i for item in graph.operators for field in _FIELDS for i in _as_list(getattr(item, field))]
        places = {index: at for at, index in enumerate(dict.fromkeys(i for i in used if i >= 0))}
        if any(map(self._is_handle, places)):
            raise CannotRun(f"{operation.name} works on the model's state")
        graph.tensors = [copy.copy(self._graph.tensors[index]) for index in places]
        for index, value in (given | made).items():
            tensor = graph.tensors[places[index]]
            tensor.shape, tensor.shapeSignature = value.shape, None
        for item in graph.operators:
            for field in _FIELDS:
                setattr(item, field, [places.get(index, -1) for index in _as_list(getattr(item, field))])
        graph.inputs = [places[index] for index in given]
        graph.outputs = own.outputs
        model.subgraphs = [graph, *(self._model.subgraphs[1:] if operation.op in CALLS else ())]
        model.signatureDefs = model.metadata = model.metadataBuffer = None
        model.buffers = self._buffers(model.subgraphs)
        builder = import_optional("flatbuffers", "LiteRT", "litert").Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        return bytes(builder.Output()), [*given.values()]

    def _buffers(self, graphs: Sequence[Any]) -> list[Any]:
        used = {tensor.buffer for graph in graphs for tensor in graph.tensors or ()}
        buffers = [self._schema.BufferT() for _ in range(max(used, default=0) + 1)]
        for index in used:
            own = self._model.buffers[index]
            is_external = own.offset > 1  # a large model keeps its data after the flatbuffer
            buffers[index].data = self._content[own.offset :][: own.size] if is_external else own.data
        if sum(len(buffer.data) for buffer in buffers if buffer.data is not None) > _LARGEST_FLATBUFFER:
            raise CannotRun("its weights don't fit in one flatbuffer")
        return buffers


def _as_list(indices: Any) -> list[int]:
    return [] if indices is None else [int(index) for index in indices]


def _library() -> Any:
    import_optional("ai_edge_litert", "LiteRT", "litert")
    return import_optional("ai_edge_litert.interpreter", "LiteRT", "litert")


class _Interpreter:
    def __init__(self, xnnpack: bool, threads: int, **model: Any) -> None:
        kinds = _library().OpResolverType
        resolver = kinds.AUTO if xnnpack else kinds.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        with _refusals(), warnings.catch_warnings(action="ignore"):
            self.native = _library().Interpreter(
                num_threads=threads, experimental_op_resolver_type=resolver, **model
            )
            self._inputs = [item["index"] for item in self.native.get_input_details()]
        self._shapes: list[tuple[int, ...]] | None = None

    def feed(self, arrays: Sequence[np.ndarray]) -> None:
        if (shapes := [array.shape for array in arrays]) != self._shapes:
            self._shapes = None
            for item, shape in zip(self.native.get_input_details(), shapes, strict=True):
                if tuple(item["shape"]) != shape:
                    self.native.resize_tensor_input(item["index"], shape)
            self.native.allocate_tensors()
            self._shapes = shapes
        for index, array in zip(self._inputs, arrays, strict=True):
            self.native.set_tensor(index, array)

    def run(self, arrays: Sequence[np.ndarray]) -> None:
        with _refusals():
            self.feed(arrays)
            self.native.invoke()

    def reset(self) -> None:
        if self._shapes is not None:
            self.native.reset_all_variables()


class _LiteRtModel(NativeFileInstance):
    def __init__(self, xnnpack: bool, job: Job, files: Sequence[Path]) -> None:
        super().__init__(job)
        self.notes = [_NOTES[xnnpack]]
        self.overhead = EngineOverhead(0.45) if xnnpack else EngineOverhead(1.0, per_product=0.22)
        self._path, self._new = files[0], partial(_Interpreter, xnnpack, job.threads)
        self._whole = self._new(model_path=str(self._path))
        self._outputs = [item["index"] for item in self._whole.native.get_output_details()]

    def infer(self, feeds: Feeds) -> Sequence[Any]:
        self._whole.run([feeds[spec.name] for spec in self.inputs])
        with _refusals():
            return [self._whole.native.get_tensor(index) for index in self._outputs]

    def reset(self) -> None:
        self._whole.reset()

    def capture_run(self, feeds: Feeds) -> CapturedRun:
        kept = self._new(model_path=str(self._path), experimental_preserve_all_tensors=True)
        kept.run([feeds[spec.name] for spec in self.inputs])
        values = dict(feeds)
        for layer in self.layers:
            for name, index in self._extractor.output_indices(layer.operation).items():
                with suppress(ValueError):  # the tensor is empty
                    values[name] = kept.native.get_tensor(index)
        return CapturedRun(values, partial(self._prepare_layer, values))

    @cached_property
    def _extractor(self) -> LayerExtractor:
        return LayerExtractor(self._path)

    def _prepare_layer(self, values: Mapping[str, np.ndarray], layer: WorkingLayer) -> Callable[[], object]:
        if layer.operation.op.startswith(_STATE_OPERATORS):
            return lambda: None
        content, arrays = self._extractor.extract(layer, values)
        interpreter = self._new(model_content=content)
        with _refusals():
            interpreter.feed(arrays)

        def run() -> None:
            interpreter.reset()
            with _refusals():
                interpreter.native.invoke()

        return run


class LiteRt(NativeFileEngine):
    native_format = "tflite"
    recipe = recipe_with("Only XNNPACK, the default delegate, flushes by itself.", "interpreter.invoke")

    def __init__(self, xnnpack: bool, alternative: str) -> None:
        self.instance, self.alternative = partial(_LiteRtModel, xnnpack), alternative
        self.flushes = xnnpack

    def device(self) -> str:
        _library()
        return f"CPU, LiteRT {import_optional('ai_edge_litert', 'LiteRT', 'litert').__version__}"


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        said = " ".join(str(error).split())
        if missing := _MISSING_OPERATOR.search(said):
            raise CannotRun(
                f"it needs the operator {missing[1]}, which LiteRT doesn't include. `layerlag scan` checks "
                "its weights, and `layerlag run -- COMMAND` counts in a program that has the operator"
            ) from None
        raise CannotRun(said[:300].rstrip(". ")) from None


ENGINE, BUILTIN = LiteRt(True, "litert-builtin"), LiteRt(False, "litert")
