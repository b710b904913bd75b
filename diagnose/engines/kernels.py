"""Wraps layerlag's own CPU and GPU convolution kernels as engines (runtimes) that run one 1-D or 2-D Conv."""

from dataclasses import dataclass

import numpy as np

from layerlag.diagnose.engines.onnx_models import as_convolution
from layerlag.diagnose.engines.protocol import CannotRun, Engine, LayerCase, Runner
from layerlag.kernels import gpu
from layerlag.kernels.conv import backends
from layerlag.kernels.conv.backends import Kernel, Settings, Unavailable
from layerlag.kernels.conv.native import cpu_label
from layerlag.kernels.fpmode import Flags
from layerlag.kernels.gpu.device import verify_flush_mode
from layerlag.kernels.isa import active_isa


@dataclass(frozen=True)
class KernelEngine(Engine):
    backend: str

    def device(self) -> str:
        if self.backend in gpu.DRIVERS:
            return verify_flush_mode(gpu.open_device(self.backend), flush=False)
        return cpu_label("BLAS" if self.backend == "im2col" else active_isa(), threads=1)

    def prepare(self, case: LayerCase, flush: bool) -> Runner:
        self.device()  # a missing GPU or driver must raise LayerlagError here, and not CannotRun below
        conv = as_convolution(case)
        try:
            kernel = backends.prepare(self.backend, conv, Settings(flush=flush))
        except Unavailable as error:
            raise CannotRun(str(error)) from error
        return _KernelRunner(kernel, one_dimensional=getattr(case.operand(0), "ndim", 0) == 3)


NATIVE = KernelEngine("native")
IM2COL = KernelEngine("im2col")
OPENCL = KernelEngine("opencl")
CUDA = KernelEngine("cuda")


@dataclass(frozen=True)
class _KernelRunner:
    kernel: Kernel
    one_dimensional: bool

    def run(self) -> float:
        return self.kernel.run()

    def outputs(self) -> list[np.ndarray]:
        output = self.kernel.output()
        return [output[:, :, 0] if self.one_dimensional else output]

    def flags(self) -> Flags | None:
        return self.kernel.flags()
