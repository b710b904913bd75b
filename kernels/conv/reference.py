"""The convolutions in float64 NumPy, which every kernel's error is measured against."""

from collections.abc import Iterator

import numpy as np

from layerlag.kernels.conv.operands import BackwardFilter, Convolution, ConvShape
from layerlag.kernels.fpmode import Flush, flush_mode

TOLERANCE = 1e-4  # a kernel whose relative_error() is larger than this is wrong


@flush_mode(Flush.OFF)
def convolve(conv: Convolution) -> np.ndarray:
    shape = conv.shape
    weight = conv.weight.astype(np.float64).reshape(shape.groups, -1, *shape.weight_shape[1:])
    total = np.zeros(shape.output_shape) + conv.bias.reshape(-1, 1, 1)
    for y, x, window in taps(shape, conv.input.astype(np.float64)):
        grouped = window.reshape(shape.batch, shape.groups, shape.weight_shape[1], -1)
        total += (np.ascontiguousarray(weight[..., y, x]) @ grouped).reshape(total.shape)
    return total


@flush_mode(Flush.OFF)
def backward_filter(task: BackwardFilter) -> np.ndarray:
    total = np.zeros(task.shape.weight_shape)
    for y, x, window in taps(task.shape, task.input.astype(np.float64)):
        total[:, 0, y, x] = (window * task.gradient).sum(axis=(0, 2, 3))
    return total


@flush_mode(Flush.OFF)
def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the largest difference divided by the largest expected magnitude, or infinity for a NaN."""
    error = float(np.abs(actual - expected).max())
    scale = float(np.abs(expected).max()) or 1.0
    return np.inf if np.isnan(error) else error / scale


def taps(shape: ConvShape, input: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield each position (y, x) of the kernel, with the input values that it multiplies at each output."""
    top, left, bottom, right = shape.pads
    padded = np.pad(input, ((0, 0), (0, 0), (top, bottom), (left, right)))
    for y, x in np.ndindex(shape.kernel):
        window = padded[
            :, :, y * shape.dilation[0] :: shape.stride[0], x * shape.dilation[1] :: shape.stride[1]
        ]
        yield y, x, window[:, :, : shape.out_size[0], : shape.out_size[1]]
