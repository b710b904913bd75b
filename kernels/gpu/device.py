"""The interface to an OpenCL or CUDA device, and measurements of its flush-to-zero mode and peak FLOP/s.

A device "flushes" if it treats subnormal floats as zero. That is an option of each compilation (`flush`).
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, Protocol

import numpy as np

from layerlag.kernels.conv.backends import Unavailable
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.gpu.sources import source

# Opaque handles, valid only on the device that made them. A buffer is freed when it is garbage-collected.
Buffer = Any
Program = Any
# Runs a kernel, waits for it, and returns the seconds of one launch on the device's own clock.
Run = Callable[[], float]


class DeviceError(LayerlagError):
    """A driver refused to compile, allocate or launch."""


class Device(Hashable, Protocol):
    label: str  # starts with "CPU" or "GPU"
    is_gpu: bool
    compute_units: int
    max_work_group: int

    def upload(self, array: np.ndarray) -> Buffer:
        """Copy a C-contiguous array to the device."""

    def download(self, buffer: Buffer, into: np.ndarray) -> None: ...

    def compile(self, source: str, kernel: str, flush: bool) -> Program:
        """Compile a kernel, or return the program from an earlier call with the same `source` and `flush`."""

    def bind(self, program: Program, items: int, work_group: int, arguments: Sequence[Buffer | int]) -> Run:
        """Prepare a launch of at least `items` work-items.

        To time a kernel, a device may launch it several times, so every launch must give the same output.
        """


# The factors of two test products. They are written as bits, so the host's flush-to-zero can't zero them.
# 2^-130 × 2^20 has a subnormal operand, and 2^-70 × 2^-70 has a subnormal result.
_LEFT = np.array([1 << 19, (127 - 70) << 23], np.uint32)
_RIGHT = np.array([(127 + 20) << 23, (127 - 70) << 23], np.uint32)


@cache
def _flushes(device: Device, flush: bool) -> bool:
    """Whether a kernel that is compiled with `flush` zeroes both subnormal operands and subnormal results."""
    products = np.ones(2, np.uint32)
    buffers = [device.upload(array) for array in (_LEFT, _RIGHT, products)]
    device.bind(device.compile(source("multiply"), "multiply", flush), 2, 1, [*buffers, 2])()
    device.download(buffers[-1], products)
    return not products.any()


def verify_flush_mode(device: Device, flush: bool) -> str:
    """Test the device's flush mode, since a driver may ignore the request, and return the device's label.

    Raises Unavailable if `flush` is set and the device doesn't flush. If the device flushes even when it is
    not asked to, the label says so.
    """
    if flush and not _flushes(device, True):
        raise Unavailable(f"{device.label} can't turn on flush-to-zero. Choose another device.")
    return f"{device.label}, which always flushes" if _flushes(device, False) else device.label


_CHAINS = 96  # independent sequences of multiply-adds in each work-item
_WORK_GROUP = 64
_GROUPS_PER_UNIT = 32
_LONG_ENOUGH = 0.005  # seconds; long enough that a launch's overhead doesn't matter
_MOST_STEPS = 1 << 20


@cache
def peak_gflops(device: Device) -> float:
    """Measure the whole device's peak rate of float32 multiply-adds."""
    work_group = min(_WORK_GROUP, device.max_work_group)
    items = device.compute_units * _GROUPS_PER_UNIT * work_group
    program = device.compile(source("peak", CHAINS=_CHAINS), "peak", False)
    # Each chain computes x × 0.5 + 0.5, which converges to 1 and so never becomes subnormal.
    seeds = device.upload(np.array([*range(_CHAINS), 0.5, 0.5], np.float32))
    output = device.upload(np.zeros(items * _CHAINS, np.float32))

    def seconds(steps: int, runs: int) -> float:
        run = device.bind(program, items, work_group, [seeds, output, steps])
        return min(run() for _ in range(runs))

    steps = 256
    while seconds(steps, 2) < _LONG_ENOUGH and steps < _MOST_STEPS:
        steps *= 2
    return 2 * items * _CHAINS * steps / seconds(steps, 10) / 1e9
