"""Runs ncnn models on the CPU, whole or layer by layer, with ncnn's default options.

Those options interleave (pack) channels for SIMD, and may store weights as float16. ncnn calls a tensor a
blob. An extractor is one run of the network, and computes each blob when that blob is asked for.
"""

import math
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from layerlag.diagnose.base.libraries import import_optional
from layerlag.diagnose.engines.native_files import (
    CapturedRun,
    EngineOverhead,
    NativeFileEngine,
    NativeFileInstance,
    layer_work,
    recipe_with,
)
from layerlag.diagnose.engines.protocol import CannotRun, Job
from layerlag.diagnose.formats.ncnn.layouts import LAYOUTS
from layerlag.diagnose.formats.reader import has_byte_order_mark, read_text
from layerlag.diagnose.model.network import NativeLayer, WorkingLayer
from layerlag.diagnose.model.values import Feeds, SizeMismatch, TooMuchWork
from layerlag.kernels.text import decode

# The forms in which an extractor can return a blob: plain float32, or packed as the next layer receives it.
_PLAIN, _PACKED = 0, 1


def _library() -> Any:
    return import_optional("ncnn", "ncnn", "ncnn")


@contextmanager
def _ncnn_message_in_errors() -> Iterator[None]:
    """Adds ncnn's stderr output to a CannotRun error, since ncnn's functions return only a status code."""
    with tempfile.TemporaryFile() as log:
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield
        except CannotRun as error:
            log.seek(0)
            if said := decode(log.read(1000)).strip().splitlines():
                raise CannotRun(f'{error} (ncnn says "{"; ".join(said[:2])}")') from error.__cause__
            raise
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


class _NcnnModel(NativeFileInstance):
    overhead = EngineOverhead(per_value=0.6)
    notes = (
        "ncnn ran from its Python package, which doesn't flush subnormals. Other builds of ncnn may. "
        "To count your own program, use `layerlag run -- COMMAND`.",
    )

    def __init__(self, job: Job, files: Sequence[Path]) -> None:
        super().__init__(job)
        if custom := next((x for x in self.native_graph.operations if x.op not in LAYOUTS), None):
            raise CannotRun(
                f"{custom.name} has the layer type {custom.op[:80]}, which is not one of ncnn's own. "
                "`layerlag scan` checks its weights, and `layerlag run -- COMMAND` counts in a program that "
                "has the layer"
            )
        self._ncnn = _library()
        self._net = self._ncnn.Net()
        self._net.opt.num_threads = job.threads
        values = str(files[1]) if files[1:] else self._ncnn.DataReaderFromEmpty()
        with _ncnn_message_in_errors():
            if has_byte_order_mark(files[0]):  # ncnn would fail on the mark, which `read_text` drops
                status = self._net.load_param_mem(read_text(files[0]))
            else:
                status = self._net.load_param(str(files[0]))
            if status or self._net.load_model(values):
                raise CannotRun("it can't load the model")

    def check_size(self, feeds: Feeds, most_products: float) -> None:
        with _ncnn_message_in_errors():
            self.capture_run(feeds, most_products)

    def infer(self, feeds: Feeds) -> Sequence[Any]:
        with self._extractor(self._blobs(feeds)) as extractor:
            return [_array(_extract(extractor, name, _PLAIN)) for name in self.native_graph.outputs]

    def measure_layers(self, feeds: Feeds, meter: Callable[[], float]) -> Mapping[str, float]:
        growth = {}
        with self._extractor(self._blobs(feeds)) as extractor:
            for layer in (layer.operation for layer in self.layers if layer.operation.writes):
                start = meter()
                _extract(extractor, layer.writes[0], _PACKED)
                growth[layer.name] = meter() - start
        return growth

    def capture_run(self, feeds: Feeds, most_products: float = math.inf) -> CapturedRun:
        blobs, products = self._blobs(feeds), 0
        values = {name: _array(blob) for name, blob in blobs.items()}
        with self._extractor(blobs) as extractor:
            extractor.set_light_mode(False)  # keeps the intermediate blobs
            for layer in self.layers:
                fed = {name for feeder in layer.feeders for name in feeder.writes} & {*layer.operation.reads}
                _check_fit(layer, values | {name: _array(_extract(extractor, name, _PLAIN)) for name in fed})
                for name in layer.operation.writes:
                    blobs[name] = _extract(extractor, name, _PACKED).clone()
                    values[name] = _array(_extract(extractor, name, _PLAIN))
                if layer.operation.op == "Reshape" and layer.operation.reads[0] in values:
                    _check_reshape(layer.operation, values, values[layer.operation.writes[0]].size)
                products += layer_work(layer, values, 1, self.overhead).flops // 2
                if products > most_products:
                    raise TooMuchWork
        return CapturedRun(values, lambda layer: partial(self._run_alone, blobs, layer))

    def _run_alone(self, blobs: Mapping[str, Any], layer: WorkingLayer) -> None:
        with self._extractor({name: blobs[name] for name in layer.activations}) as extractor:
            _extract(extractor, layer.operation.writes[0], _PACKED)

    def _blobs(self, feeds: Feeds) -> dict[str, Any]:
        arrays = {name: x[0] if x.ndim > 1 and len(x) == 1 else x for name, x in feeds.items()}
        if invalid := [name for name, x in arrays.items() if not (0 < x.ndim <= 4 and x.size)]:
            raise CannotRun(
                f"it takes one item of 1 to 4 axes, and {invalid[0]} has the shape {feeds[invalid[0]].shape}"
            )
        # clone() gives each channel the memory alignment that ncnn's kernels expect.
        return {name: self._ncnn.Mat(np.ascontiguousarray(x)).clone() for name, x in arrays.items()}

    @contextmanager
    def _extractor(self, blobs: Mapping[str, Any]) -> Iterator[Any]:
        with self._net.create_extractor() as extractor:
            for name, blob in blobs.items():
                extractor.input(name, blob)
            yield extractor


def _extract(extractor: Any, name: str, form: int) -> Any:
    status, blob = extractor.extract(name, form)
    if status:
        raise CannotRun(f"it fails with the status {status} while computing {name}. Check the input's shape")
    return blob


def _array(blob: Any) -> np.ndarray:
    return np.zeros((1, 0), np.float32) if blob.empty() else np.array(blob)[None]


def _check_fit(layer: WorkingLayer, values: Mapping[str, np.ndarray]) -> None:
    """Raises CannotRun if a layer's inputs don't fit its weights or each other. `values` have a batch axis.

    ncnn makes no such check, and would read past the end of the input or the weights.
    """
    operation = layer.operation
    shapes = [values[name].shape[1:] for name in operation.reads if name in values]
    if len(set(map(len, shapes))) == 1 and not _can_combine(operation.op, shapes):
        gets = " and ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
        raise CannotRun(f"{operation.name} can't combine {gets}, so the input's shape doesn't fit")
    if operation.fixed_size and operation.reads[0] in values:
        _check_reshape(operation, values, operation.fixed_size)
    if len(operation.reads) < 2 or operation.reads[0] not in values or operation.reads[1] not in layer.stored:
        return
    value, weight = values[operation.reads[0]], layer.stored[operation.reads[1]].shape
    if operation.op == "InnerProduct" and len(weight) == 2:
        fits = weight[1] == value.size or (value.ndim == 3 and weight[1] == value.shape[-1])
    elif operation.op in ("Convolution", "Convolution1D", "Convolution3D") and len(weight) > 2:
        fits = weight[1] == value.shape[1]
    elif operation.op in ("RNN", "GRU", "LSTM", "MultiHeadAttention"):
        fits = weight[1] == value.shape[-1]
    elif operation.op == "Gemm" and len(weight) == 2 and layer.stored[operation.reads[1]].dtype.kind == "f":
        fits = bool(set(weight) & set(value.shape[1:]))  # either operand may be transposed
    else:
        return
    if not fits:
        message = (
            f"{operation.name} has weights of shape {list(weight)}, and gets {list(value.shape[1:])}. "
            "Give the --shape that the model was made for"
        )
        got = math.prod(value.shape) if operation.op == "InnerProduct" else value.shape[-1]
        excess = 1.0 if operation.op == "Gemm" else got / weight[1]
        is_convolution = operation.op.startswith("Convolution")
        raise CannotRun(message) from SizeMismatch(f"{message}.", excess, not is_convolution)


def _check_reshape(operation: NativeLayer, values: Mapping[str, np.ndarray], needed: int) -> None:
    """Raises CannotRun unless a Reshape gets `needed` values. ncnn would drop some, or read other memory."""
    if (value := values[operation.reads[0]]).size != needed:
        message = (
            f"{operation.name} reshapes to {needed:,} values, and gets {list(value.shape[1:])}. "
            "Give the --shape that the model was made for"
        )
        excess = value.size / operation.fixed_size if operation.fixed_size else 1.0
        raise CannotRun(message) from SizeMismatch(f"{message}.", excess)


def _can_combine(op: str, shapes: Sequence[Sequence[int]]) -> bool:
    """Whether a layer of this type can join activations of these shapes, which have the same rank."""
    differing = [lengths for lengths in map(set, zip(*shapes, strict=True)) if len(lengths) > 1]
    if op == "BinaryOp":
        return all(1 in lengths for lengths in differing)
    return len(differing) <= {"Concat": 1, "Eltwise": 0}.get(op, len(differing))


class Ncnn(NativeFileEngine):
    native_format = "ncnn"
    recipe = recipe_with(
        """ncnn's own option, flush_denormals, does nothing unless ncnn was compiled with SSE3.
# In C++, include <pmmintrin.h> and call these before loading the model, on each thread that uses it:
#   _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON);
#   _MM_SET_DENORMALS_ZERO_MODE(_MM_DENORMALS_ZERO_ON);""",
        'extractor.extract, "out0"',
    )
    instance = _NcnnModel

    def device(self) -> str:
        return f"CPU, ncnn {_library().__version__}"


ENGINE = Ncnn()
