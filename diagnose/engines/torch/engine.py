"""Eager PyTorch as a replay engine, on one thread."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from layerlag.diagnose.engines.protocol import CannotRun, LayerCase
from layerlag.diagnose.torch_module import require_torch
from layerlag.kernels.fpmode import Flags, Flush, flags_raised_by, flush_mode
from layerlag.probes.arrays import as_array


class _TorchRunner:
    def __init__(self, compute: Callable[[], Any], flush: bool) -> None:
        self._compute = compute
        self._mode = Flush.ON if flush else Flush.OFF
        self.run()

    def run(self) -> float:
        with flush_mode(self._mode):
            start = time.perf_counter()
            self._output = self._compute()
            return time.perf_counter() - start

    def outputs(self) -> list[np.ndarray]:
        return [as_array(self._output)]

    def flags(self) -> Flags:
        with flush_mode(self._mode):
            return flags_raised_by(self._compute)


class Torch:
    def device(self) -> str:
        require_torch()
        import torch

        return f"CPU, torch {torch.__version__}"

    def on_gpu(self) -> bool:
        return False

    def prepare(self, case: LayerCase, flush: bool) -> _TorchRunner:
        require_torch()
        from layerlag.diagnose.engines.torch.operators import bind

        try:
            return _TorchRunner(bind(case), flush)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise CannotRun(str(error).strip().partition("\n")[0]) from None


ENGINE = Torch()
