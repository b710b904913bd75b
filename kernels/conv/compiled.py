"""Runs one of the C kernels on packed arrays."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

import layerlag.kernels._native as native
from layerlag.kernels.conv.protocol import Settings
from layerlag.kernels.conv.shape import ConvShape
from layerlag.kernels.fpmode import OPERAND_FLAG_NEEDS_FLUSH, Flags, Flush
from layerlag.kernels.isa import available_isas


class Blocking(NamedTuple):
    """What packing depends on. A kernel keeps to the instruction set that it was packed for."""

    isa: int
    lanes: int
    filters: int  # in a block of weights


def active_blocking() -> Blocking:
    return Blocking(*native.conv_blocking())


def cpu_label(how: str, threads: int) -> str:
    return f"CPU ({how}, {threads} thread{'s' * (threads > 1)})"


@dataclass(frozen=True, kw_only=True, eq=False)
class CompiledKernel:
    """The arrays are laid out as the header `csrc/conv/<name>.h` says."""

    name: str
    isa: int
    settings: Settings
    shape: ConvShape
    input: np.ndarray
    weight: np.ndarray
    bias: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    index: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    result: np.ndarray
    unpack: Callable[[np.ndarray], np.ndarray]

    @property
    def device(self) -> str:
        return cpu_label(available_isas()[self.isa], self.settings.threads)

    def run(self) -> float:
        return self._call(self.settings.flush)[0]

    def output(self) -> np.ndarray:
        return self.unpack(self.result)

    def flags(self) -> Flags:
        flags = Flags.NONE
        if OPERAND_FLAG_NEEDS_FLUSH and not self.settings.flush:
            flags = self._call(flush=True)[1] & Flags.OPERAND
        return flags | self._call(self.settings.flush)[1]

    def _call(self, flush: bool) -> tuple[float, Flags]:
        shape = np.array(self.shape.fields(), np.int64)
        arrays = shape, self.input, self.weight, self.bias, self.index, self.result
        mode = Flush.ON if flush else Flush.OFF
        seconds, flags = native.convolve(self.name, self.isa, mode, self.settings.threads, *arrays)
        return seconds, Flags(flags)
