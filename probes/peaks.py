"""The two roofs of one core: arithmetic and memory."""

import statistics
import time

import numpy as np

from layerlag.kernels.microbench import peak_fma, read_memory

_FMA_ROUNDS = 150_000
_FMA_SAMPLES = 40
# More than one core's share of any cache.
_BUFFER_BYTES = 128 << 20
_SLICES = 32


def peak_gflops() -> float:
    best = 0.0
    for _ in range(_FMA_SAMPLES):
        start = time.perf_counter()
        flops = peak_fma(_FMA_ROUNDS)
        best = max(best, flops / (time.perf_counter() - start))
    return round(best / 1e9, 1)


def peak_gb_per_second() -> float:
    """The rate of reading main memory."""
    # Zeros would all map to one cached page.
    slices = np.ones((_SLICES, _BUFFER_BYTES // _SLICES // 4), np.uint32)
    rates = []
    for words in (*slices, *slices):
        start = time.perf_counter()
        read_memory(words)
        rates.append(words.nbytes / (time.perf_counter() - start))
    # The quickest slices may have been cached, and the slowest interrupted.
    return round(statistics.quantiles(rates, n=4)[-1] / 1e9, 1)
