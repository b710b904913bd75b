"""The `im2col` back end: it unfolds an image's windows into a matrix, and multiplies that with BLAS."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial, reduce
from itertools import pairwise
from operator import or_

import numpy as np
from threadpoolctl import ThreadpoolController

import layerlag.kernels._native as native
from layerlag.kernels.conv.backends import AS_IS, Kernel, Settings
from layerlag.kernels.conv.native import cpu_label
from layerlag.kernels.conv.operands import Convolution
from layerlag.kernels.fpmode import OPERAND_FLAG_NEEDS_FLUSH, Flags, Flush, flush_mode, get_flags, set_flags


def prepare(conv: Convolution, settings: Settings = AS_IS) -> Kernel:
    return _Im2col(conv.clamp(settings.threshold), settings)


class _Im2col:
    """Splits the output's rows among its own threads, each of which calls single-threaded BLAS.

    BLAS's own threads can't be used, since they keep the flush-to-zero mode that they started with.
    """

    def __init__(self, conv: Convolution, settings: Settings) -> None:
        rows = conv.shape.out_size[0]
        threads = min(settings.threads, rows)
        edges = [rows * part // threads for part in range(threads + 1)]
        self._bands = [_Band(conv, start, stop) for start, stop in pairwise(edges)]
        self._pool = ThreadPoolExecutor(threads) if threads > 1 else None
        self._flush = settings.flush
        self.device = cpu_label("BLAS", threads)

    def run(self) -> float:
        return self._compute(self._flush)[0]

    def output(self) -> np.ndarray:
        return np.concatenate([band.result for band in self._bands], axis=2)

    def flags(self) -> Flags:
        flags = Flags.NONE
        if OPERAND_FLAG_NEEDS_FLUSH and not self._flush:
            flags = self._compute(flush=True)[1] & Flags.OPERAND
        return flags | self._compute(self._flush)[1]

    def _compute(self, flush: bool) -> tuple[float, Flags]:
        work = partial(_Band.compute, mode=Flush.ON if flush else Flush.OFF)
        with _thread_pools().limit(limits=1, user_api="blas"):
            start = time.perf_counter()
            flags = list(self._pool.map(work, self._bands) if self._pool else map(work, self._bands))
            return time.perf_counter() - start, reduce(or_, flags)


class _Band:
    """The rows of the output that one thread computes."""

    def __init__(self, conv: Convolution, start: int, stop: int) -> None:
        shape = conv.shape
        self._rows = start, stop
        self._fields = np.array(shape.fields(), np.int64)
        self._weight = np.array(conv.weight, order="C").reshape(
            shape.groups, shape.filters // shape.groups, -1
        )
        self._bias = conv.bias.reshape(shape.groups, -1, 1)
        # With a 1×1 kernel, stride 1 and no padding, the input already is the matrix. Frameworks skip the
        # unfolding there too.
        self._unfolds = not (shape.kernel == shape.stride == (1, 1) and not any(shape.pads))
        self._input = np.ascontiguousarray(conv.input if self._unfolds else conv.input[:, :, start:stop])
        pixels = (stop - start) * shape.out_size[1]
        self._columns = np.empty((shape.groups, self._weight.shape[2], pixels), np.float32)
        self.result = np.zeros((shape.batch, shape.filters, stop - start, shape.out_size[1]), np.float32)

    def compute(self, mode: Flush) -> Flags:
        # NumPy clears the underflow flag after each operation, so underflows are taken from its callback.
        underflows: list[str] = []
        reporting = np.errstate(all="ignore", under="call", call=lambda kind, _flag: underflows.append(kind))
        previous = get_flags()
        with reporting, flush_mode(mode):
            set_flags(Flags.NONE)
            for image, result in zip(self._input, self.result, strict=True):
                self._convolve(image, result.reshape(*self._weight.shape[:2], -1))
            flags = get_flags()
        set_flags(previous)
        return flags | (Flags.UNDERFLOW if underflows else Flags.NONE)

    def _convolve(self, image: np.ndarray, result: np.ndarray) -> None:
        if self._unfolds:
            native.im2col(self._fields, image, self._columns, *self._rows)
        columns = self._columns if self._unfolds else image.reshape(self._columns.shape)
        np.matmul(self._weight, columns, out=result)
        result += self._bias


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
