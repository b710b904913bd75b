"""The interface of a convolution back end, on a CPU or a GPU, and the list of back ends."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Protocol

import numpy as np

from layerlag.kernels.conv.operands import Convolution
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.fpmode import Flags


class Unavailable(LayerlagError):
    """A back end's library, driver or device is missing, or it can't run in the mode asked for."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    flush: bool = False  # whether the kernel runs with flush-to-zero on
    threshold: float | None = None  # operands of smaller magnitude are zeroed before the kernel runs
    threads: int = 1  # used only by the CPU back ends

    def __post_init__(self) -> None:
        if self.threads < 1:
            raise LayerlagError(f"A kernel needs at least one thread, not {self.threads}.")


AS_IS = Settings()


class Kernel(Protocol):
    """A computation that is ready to run: `Settings.threshold` is applied, and operands are on the device."""

    @property
    def device(self) -> str:
        """A label that starts with "CPU" or "GPU"."""

    def run(self) -> float:
        """Compute once, and return the seconds that the computation alone took."""

    def output(self) -> np.ndarray:
        """A copy of the last run's result, in NCHW order."""

    def flags(self) -> Flags | None:
        """Run, and return the subnormal-operand and underflow flags of all threads. A GPU returns None."""


# Each value names a function that takes (conv, settings) and returns a Kernel. It is imported on first use.
BACKENDS = {
    "native": "layerlag.kernels.conv.native:prepare",
    "sparse": "layerlag.kernels.conv.native:prepare_sparse",
    "im2col": "layerlag.kernels.conv.im2col:prepare",
    "opencl": "layerlag.kernels.gpu.opencl:prepare",
    "cuda": "layerlag.kernels.gpu.cuda:prepare",
}


def prepare(name: str, conv: Convolution, settings: Settings = AS_IS) -> Kernel:
    """Prepare a convolution on the back end `name`, leaving the caller's arrays and FP mode unchanged.

    Raises Unavailable if that back end can't run here.
    """
    return resolve_name(BACKENDS[name])(conv, settings)
