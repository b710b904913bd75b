"""A convolution's geometry and its float32 arrays in NCHW order, and the layouts that kernels read.

Packing an array into another layout only copies bits, so flush-to-zero never changes a value.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from layerlag.kernels import floatbits
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.fpmode import Flush, flush_mode

CACHE_LINE = 64


@dataclass(frozen=True, kw_only=True)
class ConvShape:
    """A convolution's geometry. Pairs are (y, x), and `pads` is (top, left, bottom, right), as in ONNX."""

    batch: int = 1
    channels: int
    filters: int
    size: tuple[int, int]
    kernel: tuple[int, int]
    stride: tuple[int, int] = (1, 1)
    pads: tuple[int, int, int, int] = (0, 0, 0, 0)
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1

    def __post_init__(self) -> None:
        counts = self.batch, self.channels, self.filters, self.groups
        if min(*counts, *self.size, *self.kernel, *self.stride, *self.dilation) < 1 or min(self.pads) < 0:
            raise LayerlagError(
                "A convolution's sizes, stride, dilation and groups must be at least 1, "
                "and its padding at least 0."
            )
        if self.channels % self.groups or self.filters % self.groups:
            raise LayerlagError(
                f"{self.groups} groups don't divide {self.channels} channels and {self.filters} filters. "
                "Choose a number of groups that divides both."
            )
        if min(self.out_size) < 1:
            raise LayerlagError(
                f"A {_pair(self.kernel)} kernel doesn't fit a {_pair(self.size)} input. "
                "Use a larger input or more padding."
            )

    @property
    def out_size(self) -> tuple[int, int]:
        return self._out_extent(0), self._out_extent(1)

    @property
    def input_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.channels, *self.size

    @property
    def weight_shape(self) -> tuple[int, int, int, int]:
        return self.filters, self.channels // self.groups, *self.kernel

    @property
    def output_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.filters, *self.out_size

    @property
    def depthwise(self) -> bool:
        """Whether each input channel has exactly one filter, which reads only that channel."""
        return self.groups == self.channels == self.filters

    @property
    def flops(self) -> int:
        """The multiplications and additions, including those with the padding."""
        return 2 * math.prod(self.output_shape) * math.prod(self.weight_shape[1:])

    def fields(self) -> tuple[int, ...]:
        """Return the values of the `Shape` struct of the C and GPU sources, in order."""
        return (
            *self.input_shape,
            self.filters,
            self.groups,
            *self.out_size,
            *self.kernel,
            *self.stride,
            *self.dilation,
            *self.pads[:2],
        )

    def __str__(self) -> str:
        words = [f"{self.channels}→{self.filters}", _pair(self.kernel)]
        if self.stride != (1, 1):
            words.append(f"/{_brief(self.stride)}")
        if self.dilation != (1, 1):
            words.append(f"d{_brief(self.dilation)}")
        if self.groups > 1:
            words.append("dw" if self.depthwise else f"g{self.groups}")
        return f"{' '.join(words)} on {f'{self.batch}×' if self.batch > 1 else ''}{_pair(self.size)}"

    def _out_extent(self, axis: int) -> int:
        window = (self.kernel[axis] - 1) * self.dilation[axis] + 1
        return (self.size[axis] + self.pads[axis] + self.pads[axis + 2] - window) // self.stride[axis] + 1


def _pair(values: tuple[int, int]) -> str:
    return f"{values[0]}×{values[1]}"


def _brief(values: tuple[int, int]) -> str:
    return str(values[0]) if values[0] == values[1] else _pair(values)


@dataclass(frozen=True, eq=False)
class Convolution:
    shape: ConvShape
    input: np.ndarray
    weight: np.ndarray
    bias: np.ndarray

    def __post_init__(self) -> None:
        _check("input", self.input, self.shape.input_shape)
        _check("weight", self.weight, self.shape.weight_shape)
        _check("bias", self.bias, (self.shape.filters,))

    @classmethod
    def of(
        cls,
        input: np.ndarray,
        weight: np.ndarray,
        bias: np.ndarray | None = None,
        *,
        stride: Sequence[int] = (1, 1),
        pads: Sequence[int] = (0, 0, 0, 0),
        dilation: Sequence[int] = (1, 1),
        groups: int = 1,
    ) -> Self:
        """Build a convolution from its arrays, which give its shape and are converted to float32."""
        if input.ndim != 4 or weight.ndim != 4:
            raise LayerlagError(
                f"A convolution needs an input and a weight of four dimensions, not {input.shape} and "
                f"{weight.shape}."
            )
        shape = ConvShape(
            batch=input.shape[0],
            channels=input.shape[1],
            filters=weight.shape[0],
            size=(input.shape[2], input.shape[3]),
            kernel=(weight.shape[2], weight.shape[3]),
            stride=(stride[0], stride[1]),
            pads=(pads[0], pads[1], pads[2], pads[3]),
            dilation=(dilation[0], dilation[1]),
            groups=groups,
        )
        bias = np.zeros(shape.filters) if bias is None else bias
        with flush_mode(Flush.OFF):
            return cls(shape, *(np.ascontiguousarray(array, np.float32) for array in (input, weight, bias)))

    @classmethod
    def random(cls, shape: ConvShape, seed: int = 0) -> Self:
        return cls(shape, *_random_normal(seed, shape.input_shape, shape.weight_shape, (shape.filters,)))

    def clamp(self, threshold: float | None) -> Self:
        if threshold is None:
            return self
        arrays = (floatbits.clamp(array, threshold) for array in (self.input, self.weight, self.bias))
        return type(self)(self.shape, *arrays)


@dataclass(frozen=True, eq=False)
class BackwardFilter:
    """The operands from which a depthwise filter's gradient is computed.

    They are the layer's `input`, and the `gradient` of the loss with respect to the layer's output.
    """

    shape: ConvShape
    input: np.ndarray
    gradient: np.ndarray

    def __post_init__(self) -> None:
        if not self.shape.depthwise:
            raise LayerlagError(f"Backward-filter needs a depthwise layer, and {self.shape} is not one.")
        _check("input", self.input, self.shape.input_shape)
        _check("gradient", self.gradient, self.shape.output_shape)

    @classmethod
    def random(cls, shape: ConvShape, seed: int = 0) -> Self:
        return cls(shape, *_random_normal(seed, shape.input_shape, shape.output_shape))

    def clamp(self, threshold: float | None) -> Self:
        if threshold is None:
            return self
        input, gradient = (floatbits.clamp(array, threshold) for array in (self.input, self.gradient))
        return replace(self, input=input, gradient=gradient)


def _check(name: str, array: np.ndarray, shape: tuple[int, ...]) -> None:
    if array.shape != shape or array.dtype != np.float32:
        raise LayerlagError(
            f"The convolution's {name} is {array.dtype} {array.shape}, and its shape calls for "
            f"float32 {shape}. Check the arrays and the number of groups."
        )


def _random_normal(seed: int, *shapes: tuple[int, ...]) -> list[np.ndarray]:
    generator = np.random.default_rng(seed)
    return [generator.standard_normal(shape, np.float32) for shape in shapes]


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def aligned_zeros(*shape: int) -> np.ndarray:
    """Return float32 zeros that start on a cache line, because a load that spans two lines is slower."""
    size = math.prod(shape)
    spare = np.zeros(size + CACHE_LINE // 4, np.float32)
    start = -spare.ctypes.data % CACHE_LINE // 4
    return spare[start : start + size].reshape(shape)


def channels_last(array: np.ndarray, multiple: int = 1) -> np.ndarray:
    """Convert NCHW to NHWC, and pad the channels with zeros up to a multiple of `multiple`."""
    batch, channels, height, width = array.shape
    packed = aligned_zeros(batch, height, width, round_up(channels, multiple))
    packed[..., :channels] = array.transpose(0, 2, 3, 1)
    return packed


def channels_first(array: np.ndarray, channels: int) -> np.ndarray:
    """Convert NHWC back to NCHW, keeping the first `channels` channels."""
    return array[..., :channels].transpose(0, 3, 1, 2).copy()


def filter_blocks(conv: Convolution, block: int) -> tuple[np.ndarray, np.ndarray]:
    """Pack the filters in blocks of `block`.

    Returns the weight as [group][block][y][x][channel][filter], and the bias as [group][block][filter].
    """
    bias = conv.bias.reshape(-1, 1, 1, 1)
    return _pack_blocks(conv.weight, conv.shape.groups, block), _pack_blocks(bias, conv.shape.groups, block)


def _pack_blocks(weight: np.ndarray, groups: int, block: int) -> np.ndarray:
    filters, window = len(weight) // groups, weight.shape[1:]
    padded = np.zeros((groups, round_up(filters, block), *window), np.float32)
    padded[:, :filters] = weight.reshape(groups, filters, *window)
    blocks = padded.reshape(groups, -1, block, *window).transpose(0, 1, 4, 5, 3, 2)
    packed = aligned_zeros(*blocks.shape)
    packed[...] = blocks
    return packed
