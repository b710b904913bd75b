"""MXNet as an engine. It runs whole MXNet models, and single ONNX nodes translated into MXNet symbols.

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
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from importlib.util import find_spec
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from onnx import helper

from layerlag.diagnose.base.memory import unfragmented_heap
from layerlag.diagnose.engines.onnx_models import explicit_pads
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

Symbol = Any
# For each variable, a function that reads its value, so that only MXNet keeps a copy of the weights.
_Loaders = Mapping[str, Callable[[], np.ndarray]]


def _restore_np_bool() -> None:
    vars(np).setdefault("bool", bool)  # MXNet uses np.bool, which NumPy 1.24 removed


@cache
def _library() -> Any:
    if not find_spec("mxnet"):
        raise LayerlagError(f"MXNet is not installed. {_INSTALL}")
    _restore_np_bool()
    if current_worker() == "mxnet":  # MXNet would spend a second on this optional import, which we don't use
        sys.modules.setdefault("sklearn", None)  # type: ignore[arg-type]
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
            symbol, values = _to_symbol(mx.sym, case)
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


@dataclass(frozen=True)
class _MxnetNode:
    sym: Any  # the mxnet.symbol module
    operands: list[np.ndarray]
    options: dict[str, Any]
    opset: int
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    def variable(self, array: np.ndarray) -> Symbol:
        name = f"operand{len(self.arrays)}"
        self.arrays[name] = np.atleast_1d(array)
        return self.sym.var(name)

    def variables(self) -> list[Symbol]:
        return [self.variable(array) for array in self.operands]


def _to_symbol(sym: Any, case: LayerCase) -> tuple[Symbol, dict[str, np.ndarray]]:
    """The symbol, and the value of each of its variables. Raises CannotRun."""
    proto = case.node
    if proto.domain not in ("", "ai.onnx") or proto.op_type not in _BUILDERS or any(proto.output[1:]):
        raise CannotRun(f"layerlag has no MXNet form of this {proto.op_type}")
    operands = [array for index in range(len(proto.input)) if (array := case.operand(index)) is not None]
    if any(array.dtype != np.float32 for array in operands):
        raise CannotRun("layerlag runs only float32 layers in MXNet")
    options = {option.name: helper.get_attribute_value(option) for option in proto.attribute}
    node = _MxnetNode(sym, operands, options, case.opsets.get("", case.opsets.get("ai.onnx", 17)))
    return _BUILDERS[proto.op_type](node), node.arrays


def _window(node: _MxnetNode) -> dict[str, Any]:
    kernel = node.operands[1].shape[2:]
    return {
        "kernel": kernel,
        "stride": tuple(node.options.get("strides", [1] * len(kernel))),
        "dilate": tuple(node.options.get("dilations", [1] * len(kernel))),
        "num_group": node.options.get("group", 1),
        "no_bias": len(node.operands) < 3,
    }


def _conv(node: _MxnetNode) -> Symbol:
    (x, weight, *bias), window = node.operands, _window(node)
    pads = explicit_pads(node.options, x.shape[2:], window["kernel"], window["stride"], window["dilate"])
    before, after = pads[: x.ndim - 2], pads[x.ndim - 2 :]
    if before != after:  # MXNet pads both ends alike
        x, before = np.pad(x, [(0, 0), (0, 0), *zip(before, after, strict=True)]), [0] * len(before)
    operands = map(node.variable, (x, weight, *bias))
    return node.sym.Convolution(*operands, num_filter=len(weight), pad=tuple(before), **window)


def _conv_transpose(node: _MxnetNode) -> Symbol:
    window, rank = _window(node), node.operands[0].ndim - 2
    pads = node.options.get("pads", [0] * 2 * rank)
    is_automatic = "output_shape" in node.options or node.options.get("auto_pad", b"").startswith(b"SAME")
    if is_automatic or pads[:rank] != pads[rank:]:
        raise CannotRun("MXNet pads a transposed convolution only by a given amount at both ends")
    return node.sym.Deconvolution(
        *node.variables(),
        num_filter=node.operands[1].shape[1] * window["num_group"],
        pad=tuple(pads[:rank]),
        adj=tuple(node.options.get("output_padding", [0] * rank)),
        **window,
    )


def _dense(node: _MxnetNode, x: np.ndarray, weight: np.ndarray, bias: list[np.ndarray]) -> Symbol:
    operands = map(node.variable, (x, weight, *bias))
    return node.sym.FullyConnected(*operands, num_hidden=len(weight), no_bias=not bias, flatten=False)


def _gemm(node: _MxnetNode) -> Symbol:
    (a, b, *addend), options = node.operands, node.options
    x, weight = a.T if options.get("transA") else a, b if options.get("transB") else b.T
    alpha, beta = options.get("alpha", 1.0), options.get("beta", 1.0)
    if alpha == beta == 1 and all(array.shape == (len(weight),) for array in addend):
        return _dense(node, x, weight, addend)
    product = _dense(node, x, weight, []) * alpha
    return node.sym.broadcast_add(product, node.variable(addend[0]) * beta) if addend else product


def _matmul(node: _MxnetNode) -> Symbol:
    a, b = node.operands
    if min(a.ndim, b.ndim) < 2:
        raise CannotRun("layerlag has no MXNet form of a MatMul with a vector")
    if b.ndim == 2:
        return _dense(node, a, b.T, [])
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return node.sym.batch_dot(*(node.variable(np.broadcast_to(m, batch + m.shape[-2:])) for m in (a, b)))


def _prelu(node: _MxnetNode) -> Symbol:
    x, slope = node.operands
    padded = slope.reshape((1,) * (x.ndim - slope.ndim) + slope.shape)
    if x.ndim < 2 or padded.size != padded.shape[1]:
        raise CannotRun("MXNet's PReLU has one slope for each channel")
    return node.sym.LeakyReLU(node.variable(x), node.variable(padded.ravel()), act_type="prelu")


def _normalisation(name: str, node: _MxnetNode, **fixed: Any) -> Symbol:
    return getattr(node.sym, name)(*node.variables(), eps=node.options.get("epsilon", 1e-5), **fixed)


def _layer_norm(node: _MxnetNode) -> Symbol:
    if node.options.get("axis", -1) not in (-1, node.operands[0].ndim - 1) or len(node.operands) < 3:
        raise CannotRun("MXNet's LayerNorm spans one axis and has a bias")
    return _normalisation("LayerNorm", node)


def _softmax(name: str, node: _MxnetNode) -> Symbol:
    (x,), function = node.operands, getattr(node.sym, name)
    if node.opset >= 13:
        return function(node.variable(x), axis=node.options.get("axis", -1))
    # Before opset 13, a softmax covers all the axes from `axis` on.
    rows = x.reshape(*x.shape[: node.options.get("axis", 1)], -1)
    return function(node.variable(rows)).reshape(x.shape)


def _plain(name: str, **fixed: Any) -> Callable[[_MxnetNode], Symbol]:
    return lambda node: getattr(node.sym, name)(*node.variables(), **fixed)


_BUILDERS: dict[str, Callable[[_MxnetNode], Symbol]] = {
    "Add": _plain("broadcast_add"),
    "BatchNormalization": partial(_normalisation, "BatchNorm", fix_gamma=False),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Div": _plain("broadcast_div"),
    "Erf": _plain("erf"),
    "Exp": _plain("exp"),
    "Gemm": _gemm,
    "GlobalAveragePool": _plain("Pooling", pool_type="avg", global_pool=True),
    "InstanceNormalization": partial(_normalisation, "InstanceNorm"),
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda node: node.sym.LeakyReLU(*node.variables(), slope=node.options.get("alpha", 0.01)),
    "LogSoftmax": partial(_softmax, "log_softmax"),
    "MatMul": _matmul,
    "Mul": _plain("broadcast_mul"),
    "Pow": _plain("broadcast_power"),
    "PRelu": _prelu,
    "Reciprocal": _plain("reciprocal"),
    "Relu": _plain("Activation", act_type="relu"),
    "Sigmoid": _plain("Activation", act_type="sigmoid"),
    "Softmax": partial(_softmax, "softmax"),
    "Sqrt": _plain("sqrt"),
    "Sub": _plain("broadcast_sub"),
    "Tanh": _plain("Activation", act_type="tanh"),
}
