"""The little that the kernels need of OpenCL or CUDA."""

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import numpy as np

from layerlag.kernels.errors import LayerlagError

# Handles that only their device understands. A buffer is freed with its last reference.
Buffer = Any
Program = Any


class DeviceError(LayerlagError):
    """A driver refused to compile, allocate or launch."""


class Device(Hashable, Protocol):
    label: str  # starts with "CPU" or "GPU"
    is_gpu: bool
    compute_units: int
    max_work_group: int

    def upload(self, array: np.ndarray) -> Buffer:
        """A copy of a C-contiguous array."""

    def download(self, buffer: Buffer, into: np.ndarray) -> None: ...

    def compile(self, source: str, kernel: str, flush: bool) -> Program:
        """Compiles each program once."""

    def launch(
        self, program: Program, items: int, work_group: int | None, arguments: Sequence[Buffer | int]
    ) -> float:
        """Run at least `items` work-items, wait, and return the seconds between the device's own events.

        With no `work_group`, the driver chooses its size.
        """


class Driver(Protocol):
    def device_labels(self) -> list[str]: ...

    def open_device(self) -> Device: ...
