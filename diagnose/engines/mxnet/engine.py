"""Real MXNet as an engine, for single layers and for whole MXNet models.

Its worker selects the naive engine and one thread, so it computes on the thread whose FP mode we set.
"""

import os
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np

from layerlag.diagnose.engines.mxnet.operators import to_symbol
from layerlag.diagnose.engines.protocol import CannotRun, LayerCase
from layerlag.diagnose.formats.mxnet.lowering.network import tensors_by_variable
from layerlag.diagnose.formats.mxnet.symbol import read_symbol, symbol_json
from layerlag.diagnose.model.network import Model
from layerlag.diagnose.model.values import Feeds
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.fpmode import Flags, Flush, flags_raised_by, flush_mode

_INSTALL = 'In layerlag\'s folder, run: pip install ".[mxnet]" (it needs x86-64, and Python 3.12 or older).'
_FUSION = "MXNET_SUBGRAPH_BACKEND"


@cache
def _load() -> Any:
    if not find_spec("mxnet"):
        raise LayerlagError(f"MXNet is not installed. {_INSTALL}")
    vars(np).setdefault("bool", bool)  # MXNet reads this alias, which NumPy 1.24 removed
    try:
        import mxnet
    except (ImportError, AttributeError, OSError) as error:
        raise LayerlagError(
            f"MXNet is installed but does not load ({_first_line(error)}). {_INSTALL}"
        ) from None
    return mxnet


@dataclass(frozen=True)
class _Bound:
    """A symbol bound to its arrays. It holds no FP mode, so runners in different modes can share one."""

    executor: Any

    def forward(self) -> None:
        for output in self.executor.forward(is_train=False):
            output.wait_to_read()

    def results(self) -> list[np.ndarray]:
        self.forward()
        return [output.asnumpy() for output in self.executor.outputs]


class _MxnetRunner:
    def __init__(self, bound: _Bound, flush: bool) -> None:
        self._bound = bound
        self._mode = Flush.ON if flush else Flush.OFF

    def run(self) -> float:
        with flush_mode(self._mode):
            start = time.perf_counter()
            self._bound.forward()
            return time.perf_counter() - start

    def outputs(self) -> list[np.ndarray]:
        with flush_mode(self._mode):
            return self._bound.results()

    def flags(self) -> Flags:
        with flush_mode(self._mode):
            return flags_raised_by(self._bound.forward)


class Mxnet:
    def __init__(self) -> None:
        # A large model is bound once for all the modes that are being timed side by side.
        self._in_use: weakref.WeakKeyDictionary[_MxnetRunner, tuple[Model, Feeds, _Bound]]
        self._in_use = weakref.WeakKeyDictionary()

    def device(self) -> str:
        return f"CPU, MXNet {_load().__version__}"

    def on_gpu(self) -> bool:
        return False

    def prepare(self, case: LayerCase, flush: bool) -> _MxnetRunner:
        mx = _load()
        with _refusals():
            symbol, values = to_symbol(mx.sym, case)
            arrays = {name: mx.nd.array(array) for name, array in values.items()}
            return _MxnetRunner(_bind(symbol, arrays, fused=False), flush)

    def prepare_model(self, model: Model, feeds: Feeds, flush: bool) -> _MxnetRunner:
        shared = [bound for known, fed, bound in self._in_use.values() if known is model and fed is feeds]
        with _refusals():
            bound = shared[0] if shared else _bind_model(model, feeds)
        runner = _MxnetRunner(bound, flush)
        self._in_use[runner] = model, feeds, bound
        return runner


def _bind_model(model: Model, feeds: Feeds) -> _Bound:
    """Fused, as MXNet runs it by default, unless that fails or changes the outputs, as it does for some."""
    mx, network = _load(), model.network
    if network is None or network.seeded_weights or model.checkpoint.format not in ("mxnet", "npz"):
        raise CannotRun("MXNet runs only MXNet models that have weights")
    symbol = mx.sym.load_json(symbol_json(network.path))
    stored = tensors_by_variable(read_symbol(network.path), model.checkpoint.tensors)
    arrays = {name: mx.nd.array(array) for name, array in feeds.items()}
    arrays |= {name: mx.nd.array(t.load(), dtype=t.dtype) for name, t in stored.items() if name not in feeds}
    # Lowering has checked the weights, so what is left is labels, initial states and fixed gammas.
    shapes, _, _ = symbol.infer_shape(**{name: array.shape for name, array in feeds.items()})
    if shapes is None:
        raise CannotRun("MXNet can't infer the shapes of all its inputs")
    for name, shape in zip(symbol.list_arguments(), shapes, strict=True):
        if name not in arrays or arrays[name].shape != shape:
            arrays[name] = arrays[name].reshape(shape) if name in arrays else mx.nd.zeros(shape)
    expected = _bind(symbol, arrays, fused=False).results()
    with suppress(mx.MXNetError):
        fused = _bind(symbol, arrays, fused=True)
        if all(map(_agree, fused.results(), expected)):
            return fused
    return _bind(symbol, arrays, fused=False)


def _bind(symbol: Any, arrays: Mapping[str, Any], fused: bool) -> _Bound:
    """Also runs it once, which is when MXNet folds weights and picks kernels."""
    os.environ[_FUSION] = "MKLDNN" if fused else "NONE"
    arguments = {name: arrays[name] for name in symbol.list_arguments()}
    statistics = {name: arrays[name] for name in symbol.list_auxiliary_states()}
    bound = _Bound(symbol.bind(_load().cpu(), arguments, grad_req="null", aux_states=statistics))
    bound.forward()
    return bound


def _agree(actual: np.ndarray, expected: np.ndarray) -> bool:
    tolerance = 1e-3 * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return actual.shape == expected.shape and np.allclose(actual, expected, 0, tolerance, equal_nan=True)


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, TypeError, KeyError) as error:  # MXNetError is a RuntimeError
        raise CannotRun(f"MXNet refused it: {_first_line(error)}") from None


def _first_line(error: Exception) -> str:
    """MXNet puts its own stack trace before the message."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return next((line for line in lines if line.startswith("MXNetError")), lines[0])[:200]


ENGINE = Mxnet()
