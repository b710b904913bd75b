"""ONNX Runtime as a replay engine: one thread, default optimisation."""

import time

import numpy as np
import onnxruntime

from layerlag.diagnose.engines.onnxruntime.sessions import (
    Session,
    as_feed,
    case_model,
    open_session,
    runtime_message,
)
from layerlag.diagnose.engines.protocol import CannotRun, LayerCase
from layerlag.diagnose.model.values import Feeds
from layerlag.kernels.fpmode import Flags, Flush, flags_raised_by, flush_mode


class SessionRunner:
    def __init__(self, session: Session, feeds: Feeds, flush: bool) -> None:
        self._session = session
        self._feeds = {spec.name: as_feed(feeds[spec.name]) for spec in session.get_inputs()}
        self._mode = Flush.ON if flush else Flush.OFF
        self._outputs: list[np.ndarray] = []

    def run(self) -> float:
        with flush_mode(self._mode):
            start = time.perf_counter()
            self._infer()
            return time.perf_counter() - start

    def outputs(self) -> list[np.ndarray]:
        return self._outputs

    def flags(self) -> Flags:
        with flush_mode(self._mode):
            return flags_raised_by(self._infer)

    def _infer(self) -> None:
        self._outputs = []  # or two sets are alive at once
        try:
            self._outputs = self._session.run(None, self._feeds)
        except Exception as error:
            raise CannotRun(runtime_message(error)) from None


class OnnxRuntime:
    def device(self) -> str:
        return f"CPU, onnxruntime {onnxruntime.__version__}"

    def on_gpu(self) -> bool:
        return False

    def prepare(self, case: LayerCase, flush: bool) -> SessionRunner:
        return SessionRunner(open_session(case_model(case)), case.feeds, flush)


ENGINE = OnnxRuntime()
