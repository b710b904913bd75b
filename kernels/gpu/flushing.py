"""Whether a device flushes subnormals. A driver is free to ignore what it was asked."""

from functools import cache

import numpy as np

from layerlag.kernels.conv.protocol import Unavailable
from layerlag.kernels.gpu.device import Device
from layerlag.kernels.gpu.sources import source

# As bits, which the host's FP mode can't touch: 2^-130 × 2^20 reads a subnormal and 2^-70 × 2^-70 makes one.
_LEFT = np.array([1 << 19, (127 - 70) << 23], np.uint32)
_RIGHT = np.array([(127 + 20) << 23, (127 - 70) << 23], np.uint32)


@cache
def flushes(device: Device, asked: bool) -> bool:
    """Whether both subnormal operands and subnormal results become zero."""
    products = np.ones(2, np.uint32)
    buffers = [device.upload(array) for array in (_LEFT, _RIGHT, products)]
    device.launch(device.compile(source("multiply"), "multiply", asked), 2, 1, [*buffers, 2])
    device.download(buffers[-1], products)
    return not products.any()


def checked_label(device: Device, flush: bool) -> str:
    """The device's label, once it is known to run in the mode asked for, or to have no other."""
    if flush and not flushes(device, True):
        raise Unavailable(f"{device.label} ignores the request to flush subnormals. Clamp them instead.")
    return f"{device.label}, which always flushes" if flushes(device, False) else device.label
