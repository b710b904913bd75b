"""MXNet as an engine. It runs whole MXNet models, and the single layers that mxnet_symbols.py translates.

This file runs in a worker process. On one thread, that process selects MXNet's NaiveEngine, so that MXNet
computes on the thread whose floating-point (FP) mode we set. MXNet's operator fusion sometimes gives wrong
outputs, so fused runs are checked against the unfused graph.
"""

import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, cached_property, partial
from importlib.util import find_spec
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from layerlag.diagnose.base.memory import unfragmented_heap
from layerlag.diagnose.engines.mxnet_symbols import Symbol, to_symbol
from layerlag.diagnose.engines.protocol import CannotRun, Engine, Instance, Job, LayerCase, Profile
from layerlag.diagnose.engines.runner import CpuRunner
from layerlag.diagnose.engines.worker import current_worker
from layerlag.diagnose.formats.mxnet.lowering.network import tensors_by_variable
from layerlag.diagnose.formats.mxnet.symbol import read_symbol, symbol_json
from layerlag.diagnose.model.graph import reshaped
from layerlag.diagnose.model.values import Feeds
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.floatbits import TINY
from layerlag.kernels.fpmode import Flush, flush_mode, get_flush

_INSTALL = 'In a clone of layerlag, run: pip install ".[mxnet]" (it needs x86-64, and Python 3.12 or older).'
_FUSION = "MXNET_SUBGRAPH_BACKEND"
# The most fused runs to check. Runs with equal outputs count as one.
_MOST_CHECKED_RUNS = 8
# For each variable, a function that reads its value, so that only MXNet keeps a copy of the weights.
_Loaders = Mapping[str, Callable[[], np.ndarray]]


def _restore_np_bool() -> None:
    vars(np).setdefault("bool", bool)  # MXNet uses np.bool, which NumPy 1.24 removed


@cache
def _library() -> Any:
    if not find_spec("mxnet"):
        raise LayerlagError(f"MXNet is not installed. {_INSTALL}")
    _restore_np_bool()
    if current_worker() == "mxnet":  # MXNet would spend two seconds on these optional imports
        for name in ("sklearn", "scipy", "cv2"):
            sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    try:
        import mxnet
    except (ImportError, AttributeError, OSError) as error:
        cause = _first_line(error)
        raise LayerlagError(f"MXNet is installed but does not load ({cause}). {_INSTALL}") from None
    return mxnet


class Monitor:
    """Measures each kernel of an executor, and credits a fused kernel to its first layer.

    MXNet's monitor callback can't be removed again, so the executor must be used for nothing else.
    """

    def __init__(self, executor: Any) -> None:
        self._mx, self._executor = _library(), executor
        nodes = json.loads(executor.get_optimized_symbol().tojson())["nodes"]
        self._layers = {node["name"]: _layers_of(node) for node in nodes if node["op"] != "null"}
        self._seconds: defaultdict[str, list[float]] = defaultdict(list)

    def rises(self, run: Callable[[], object], meter: Callable[[], float]) -> dict[str, float]:
        """How much `meter` grows during each layer of one run."""
        rises: defaultdict[str, float] = defaultdict(float)
        last = meter()

        def on_output(name: bytes, handle: int) -> None:
            nonlocal last
            rise, kernel = meter() - last, name.decode()
            while kernel and kernel not in self._layers:  # the name is the kernel's, followed by its output's
                kernel = kernel.rpartition("_")[0]
            if kernel:
                rises[self._layers[kernel][0]] += rise
            self._mx.nd.NDArray(self._mx.base.NDArrayHandle(handle))  # frees the handle when it is collected
            last = meter()

        self._executor.set_monitor_callback(on_output)
        run()
        return dict(rises)

    def time(self, run: Callable[[], object]) -> None:
        for layer, seconds in self.rises(run, time.perf_counter).items():
            self._seconds[layer].append(seconds)

    def profile(self) -> Profile:
        fused = {layer: first for first, *rest in self._layers.values() for layer in rest}
        return Profile({layer: median(runs) for layer, runs in self._seconds.items()}, fused)


def _layers_of(node: dict[str, Any]) -> list[str]:
    parts = [part for graph in node.get("subgraphs", []) for part in graph["nodes"] if part["op"] != "null"]
    return [part["name"] for part in (parts if node["op"].startswith("_sg_") else [node])]


class _Run(NamedTuple):
    feeds: Feeds
    flush: Flush
    outputs: Sequence[np.ndarray]


class _BoundSymbol(Instance):
    """A symbol bound to its arrays. The constructor runs it once, so MXNet picks its kernels then."""

    is_warm = True

    def __init__(self, symbol: Any, values: _Loaders, fused: bool, timed: bool = False) -> None:
        from unittest.mock import patch

        self._mx, self._symbol, self._values = _library(), symbol, values
        self._fused, self._timed = fused, timed
        self._latest: _Run | None = None
        self._distinct: dict[int, _Run] = {}  # the runs to check at the end, keyed by a hash of their outputs
        with _refusals(), patch.dict(os.environ, {_FUSION: "MKLDNN" if fused else "NONE"}):
            # MXNet changes the layout of weights in place, so two executors must not share them.
            arguments, statistics = (
                {name: self._mx.nd.array(value := values[name](), dtype=value.dtype) for name in names}
                for names in (symbol.list_arguments(), symbol.list_auxiliary_states())
            )
            self._executor = symbol.bind(self._mx.cpu(), arguments, grad_req="null", aux_states=statistics)
        self.infer({})

    def infer(self, feeds: Feeds) -> Sequence[Any]:
        with _refusals():
            known = {name: value for name, value in feeds.items() if name in self._executor.arg_dict}
            outputs = [output.asnumpy() for output in self._executor.forward(is_train=False, **known)]
        self._latest = _Run(known, get_flush(), outputs) if self._fused and known else None
        return outputs

    def reset(self) -> None:
        """Saves the latest run for `unload_and_check`. Unlike `infer`, this method is never timed."""
        if (run := self._latest) and len(self._distinct) < _MOST_CHECKED_RUNS:
            self._distinct.setdefault(hash(tuple(output.tobytes() for output in run.outputs)), run)
        self._latest = None

    def unload_and_check(self) -> None:
        """Raises CannotRun if a fused run that `reset` saved has other outputs than the unfused graph."""
        copies = [self, *([self._monitored[0]] if "_monitored" in vars(self) else [])]
        for copy in copies:
            copy.reset()
            copy._executor = None
        vars(self).pop("_monitored", None)
        if runs := {key: run for copy in copies for key, run in copy._distinct.items()}:
            unfused = _BoundSymbol(self._symbol, self._values, fused=False)
            for run in runs.values():
                with flush_mode(run.flush):
                    expected = unfused.infer(run.feeds)
                if not all(map(_agree, run.outputs, expected)):
                    raise CannotRun("its outputs differ from those of the unfused graph")

    def observe(self, feeds: Feeds) -> None:
        if self._timed:
            copy, monitor = self._monitored
            copy.reset()
            monitor.time(partial(copy.infer, feeds))

    def profile(self) -> Profile | None:
        return self._monitored[1].profile() if self._timed else None

    def measure_layers(self, feeds: Feeds, meter: Callable[[], float]) -> Mapping[str, float]:
        copy, monitor = self._monitored
        copy.reset()
        return monitor.rises(partial(copy.infer, feeds), meter)

    @cached_property
    def _monitored(self) -> tuple["_BoundSymbol", Monitor]:
        copy = _BoundSymbol(self._symbol, self._values, self._fused)
        return copy, Monitor(copy._executor)


class Mxnet(Engine):
    has_fallback = True  # the fallback is to run the graph unfused
    recipe = """\
from layerlag.probes import flush_to_zero
# MXNet 1.x has no switch, and its threads keep the mode that they started with, so load it and
# run its first operation here. With MXNET_ENGINE_TYPE=NaiveEngine, run the model in the block too.
with flush_to_zero():
    import mxnet
    (mxnet.nd.ones(1) + 1).wait_to_read()"""

    @property
    def folds(self) -> bool:  # type: ignore[override]
        return os.environ.get(_FUSION) != "NONE"

    def device(self) -> str:
        return f"CPU, MXNet {_library().__version__}"

    @contextmanager
    def load(self, job: Job) -> Iterator[Instance]:
        """Fuses the graph, as MXNet does by default. Leaving the block raises CannotRun on wrong outputs."""
        with _refusals():
            symbol, values = _read_model(job)
        with unfragmented_heap(size := job.model.checkpoint.path.stat().st_size):
            bound = _BoundSymbol(symbol, values, self.folds and not job.fallback_reason, job.timed)
        if not self.folds:
            bound.notes = [f"MXNet ran the model unfused, as {_FUSION}=NONE asks."]
        elif job.fallback_reason:
            bound.notes = [
                f"MXNet ran the model unfused, because fusing it failed ({job.fallback_reason}). "
                f"To run it that way yourself, set {_FUSION}=NONE."
            ]
        else:
            bound.notes = [f"MXNet ran the model fused, as it does unless {_FUSION}=NONE is set."]
        yield bound
        with unfragmented_heap(size):
            bound.unload_and_check()

    def load_by_recipe(self, job: Job) -> AbstractContextManager[Instance]:
        _restore_np_bool()
        return super().load_by_recipe(job)

    def prepare(self, case: LayerCase, flush: bool) -> CpuRunner:
        mx = _library()
        with _refusals():
            symbol, values = to_symbol(mx.sym, case)
        loaders = {name: partial(np.asarray, value) for name, value in values.items()}
        return CpuRunner.of(_BoundSymbol(symbol, loaders, fused=False), {}, flush)


def _read_model(job: Job) -> tuple[Symbol, _Loaders]:
    mx, network, feeds = _library(), job.model.network, job.feeds
    if network is None or network.seeded_weights or network.engine != "mxnet":
        raise CannotRun("MXNet runs only MXNet models that have weights")
    symbol = mx.sym.load_json(symbol_json(network.path))
    stored = tensors_by_variable(read_symbol(network.path), job.model.checkpoint.tensors)
    values: dict[str, Callable[[], np.ndarray]] = {
        name: partial(reshaped, partial(job.tensor, tensor.name), tensor.shape or (1,))
        for name, tensor in stored.items()
    }
    values |= {name: partial(np.asarray, array, np.float32) for name, array in feeds.items()}
    shapes, _, _ = symbol.infer_shape(**{name: array.shape for name, array in feeds.items()})
    if shapes is None:
        raise CannotRun("MXNet can't infer the shapes of all its inputs")
    # An argument with no value gets zeros. All weights are present, so it can only be a label, an initial
    # state, or a BatchNorm gamma that fix_gamma ignores.
    for name, shape in zip(symbol.list_arguments(), shapes, strict=True):
        values[name] = (
            partial(reshaped, values[name], shape) if name in values else partial(np.zeros, shape, np.float32)
        )
    return symbol, values


def _agree(actual: np.ndarray, expected: np.ndarray) -> bool:
    tolerance = 1e-3 * np.abs(expected[np.isfinite(expected)]).max(initial=TINY)
    return actual.shape == expected.shape and np.allclose(actual, expected, 0, tolerance, equal_nan=True)


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, TypeError, KeyError) as error:  # MXNetError is a RuntimeError
        raise CannotRun(f"MXNet refused it: {_first_line(error)}") from None


def _first_line(error: Exception) -> str:
    """The error's message, without the stack trace that MXNet puts before it."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return next((line for line in lines if line.startswith("MXNetError")), lines[0])[:200]


ENGINE = Mxnet()
