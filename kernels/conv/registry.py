"""The convolution back ends, each imported only when it is used."""

from importlib import import_module

from layerlag.kernels.conv.operands import Convolution
from layerlag.kernels.conv.protocol import AS_IS, Backend, Kernel, Settings

# Each module's `prepare` is a Backend.
BACKENDS = {
    "native": "layerlag.kernels.conv.native",
    "sparse": "layerlag.kernels.conv.sparse",
    "im2col": "layerlag.kernels.conv.im2col",
    "opencl": "layerlag.kernels.gpu.opencl",
    "cuda": "layerlag.kernels.gpu.cuda",
}


def prepare(name: str, conv: Convolution, settings: Settings = AS_IS) -> Kernel:
    """Raises Unavailable, with the next step, where the back end can't run here."""
    backend: Backend = import_module(BACKENDS[name]).prepare
    return backend(conv, settings)
