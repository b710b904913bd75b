"""The `native` and `sparse` back ends, which pack arrays for the C kernels in csrc/conv/."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

import layerlag.kernels._native as native
from layerlag.kernels.conv.backends import AS_IS, Kernel, Settings
from layerlag.kernels.conv.operands import (
    CACHE_LINE,
    BackwardFilter,
    Convolution,
    ConvShape,
    aligned_zeros,
    channels_first,
    channels_last,
    filter_blocks,
    round_up,
)
from layerlag.kernels.floatbits import magnitude_bits
from layerlag.kernels.fpmode import OPERAND_FLAG_NEEDS_FLUSH, Flags, Flush
from layerlag.kernels.isa import available_isas

_FLOATS_PER_LINE = CACHE_LINE // 4


class Blocking(NamedTuple):
    """The block sizes in which the kernels of the instruction set `isa` need their arrays packed."""

    isa: int
    lanes: int  # the floats in one SIMD vector
    filters: int  # the filters in one block of packed weights
    depth: int  # a packed image's channels are split into planes of this many


def active_blocking() -> Blocking:
    return Blocking(*native.conv_blocking())


def prepare(conv: Convolution, settings: Settings = AS_IS) -> Kernel:
    conv, blocking = conv.clamp(settings.threshold), active_blocking()
    shape = conv.shape
    # Either kernel can run a layer with one channel in each group. The depthwise kernel fills its vectors
    # with channels, and the direct one with a group's filters. Choose the one that leaves fewer lanes unused.
    multiplier = shape.filters // shape.groups
    across_channels = round_up(shape.channels, blocking.lanes) * multiplier
    across_filters = round_up(multiplier, blocking.lanes) * shape.channels
    if shape.groups == shape.channels and across_channels <= across_filters:
        return _prepare_depthwise(conv, settings, blocking)
    return _prepare_direct(conv, settings, blocking)


def prepare_backward_filter(task: BackwardFilter, settings: Settings = AS_IS) -> Kernel:
    task, blocking = task.clamp(settings.threshold), active_blocking()
    shape, channels = _round_channels_up(task.shape, blocking.lanes), task.shape.channels
    return CompiledKernel(
        name="backward_filter",
        isa=blocking.isa,
        settings=settings,
        shape=shape,
        input=channels_last(task.input, blocking.lanes),
        weight=channels_last(task.gradient, blocking.lanes),
        result=aligned_zeros(1, *shape.kernel, shape.channels),
        unpack=lambda result: channels_first(result, channels).reshape(channels, 1, *shape.kernel),
    )


def _prepare_direct(conv: Convolution, settings: Settings, blocking: Blocking) -> Kernel:
    shape, depth = conv.shape, blocking.depth
    channels, filters = shape.weight_shape[1], shape.filters // shape.groups
    blocks, bias = filter_blocks(conv, blocking.filters)
    planes = np.split(blocks, range(depth, channels, depth), axis=4)
    weight = aligned_zeros(*blocks.shape[:2], blocks[0, 0].size)
    np.concatenate([plane.reshape(*blocks.shape[:2], -1) for plane in planes], axis=2, out=weight)
    out_depth = min(round_up(filters, blocking.lanes), depth)

    def unpack(result: np.ndarray) -> np.ndarray:
        grouped = np.moveaxis(result, -1, 2).reshape(len(result), -1, *shape.out_size)
        return grouped[:, :filters].copy().reshape(shape.output_shape)

    return CompiledKernel(
        name="direct",
        isa=blocking.isa,
        settings=settings,
        shape=shape,
        input=_pack_planes(conv.input.reshape(-1, channels, *shape.size), min(channels, depth)),
        weight=weight,
        bias=bias,
        result=aligned_zeros(
            shape.batch * shape.groups, -(-filters // out_depth), *shape.out_size, out_depth
        ),
        unpack=unpack,
    )


def _prepare_depthwise(conv: Convolution, settings: Settings, blocking: Blocking) -> Kernel:
    shape, depth = conv.shape, blocking.depth
    multiplier, planes = shape.filters // shape.channels, -(-shape.channels // depth)

    def unpack(result: np.ndarray) -> np.ndarray:
        filters = np.moveaxis(result, -1, 2).reshape(shape.batch, -1, *shape.out_size)
        return filters[:, : shape.filters].copy()

    return CompiledKernel(
        name="depthwise",
        isa=blocking.isa,
        settings=settings,
        shape=shape,
        input=_pack_planes(conv.input, depth),
        weight=_pack_planes(conv.weight.reshape(1, shape.channels, -1), depth),
        bias=_pack_planes(conv.bias.reshape(1, shape.channels, -1), depth),
        result=aligned_zeros(shape.batch, planes, multiplier, *shape.out_size, depth),
        unpack=unpack,
    )


def _pack_planes(array: np.ndarray, depth: int) -> np.ndarray:
    """Convert [image][channel][...] to [image][plane][...][depth], and pad the last plane with zeros."""
    starts = range(0, array.shape[1], depth)
    packed = aligned_zeros(len(array), len(starts), *array.shape[2:], depth)
    for plane, start in enumerate(starts):
        channels = np.moveaxis(array[:, start : start + depth], 1, -1)
        packed[:, plane, ..., : channels.shape[-1]] = channels
    return packed


def _round_channels_up(shape: ConvShape, lanes: int) -> ConvShape:
    channels = round_up(shape.channels, lanes)
    return replace(shape, channels=channels, filters=channels, groups=channels)


def cpu_label(how: str, threads: int) -> str:
    return f"CPU ({how}, {threads} thread{'s' * (threads > 1)})"


@dataclass(frozen=True, kw_only=True, eq=False)
class CompiledKernel:
    """A C kernel with its packed arrays, whose layout is described in `csrc/conv/<name>.h`."""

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


def prepare_sparse(conv: Convolution, settings: Settings = AS_IS) -> Kernel:
    """The `sparse` back end, whose work is proportional to the number of nonzero weights.

    Each input channel is padded, and split into one plane for each phase of the stride (row % stride,
    column % stride). Each weight then multiplies a contiguous range of one plane, so the kernel needs only
    that range's offset. The cost is a few extra outputs at the end of each row, which are discarded.
    """
    conv, blocking = conv.clamp(settings.threshold), active_blocking()
    shape = conv.shape
    pitch, rows = _plane_size(shape)[1], shape.out_size[0]
    planes = _split_phases(conv)
    weight, index = _compress(conv, planes.shape[-1])
    flat_outputs = round_up(rows * pitch, blocking.lanes)

    def unpack(result: np.ndarray) -> np.ndarray:
        wide = result[..., : rows * pitch].reshape(shape.batch, shape.filters, rows, pitch)
        return wide[..., : shape.out_size[1]].copy()

    channel = planes[0, 0].size
    # Describe the layer to the C kernel with each input and output channel flattened to one row.
    flat = ConvShape(
        batch=shape.batch,
        channels=shape.channels,
        filters=shape.filters,
        size=(1, channel),
        kernel=(1, channel - flat_outputs + 1),
    )
    return CompiledKernel(
        name="sparse",
        isa=blocking.isa,
        settings=settings,
        shape=flat,
        input=planes,
        weight=weight,
        bias=np.array(conv.bias),
        index=index,
        result=aligned_zeros(shape.batch, shape.filters, flat_outputs),
        unpack=unpack,
    )


def _plane_size(shape: ConvShape) -> tuple[int, int]:
    height, width = (
        shape.out_size[axis] + (shape.kernel[axis] - 1) * shape.dilation[axis] // shape.stride[axis]
        for axis in (0, 1)
    )
    return height, width


def _split_phases(conv: Convolution) -> np.ndarray:
    """Return the padded input as [batch][channel][row % stride][column % stride][flattened pixels]."""
    shape = conv.shape
    (height, width), (stride_y, stride_x) = _plane_size(shape), shape.stride
    padded = np.zeros((shape.batch, shape.channels, height * stride_y, width * stride_x), np.float32)
    inside = padded[:, :, shape.pads[0] :, shape.pads[1] :][:, :, : shape.size[0], : shape.size[1]]
    inside[...] = conv.input[:, :, : inside.shape[2], : inside.shape[3]]
    phases = padded.reshape(shape.batch, shape.channels, height, stride_y, width, stride_x)

    # Pad each plane, because the last weight's range runs past the plane's end. Give each plane an odd number
    # of cache lines, so that the planes start in different cache sets.
    overrun = width - shape.out_size[1] + _FLOATS_PER_LINE
    lines = round_up(height * width + overrun, _FLOATS_PER_LINE) // _FLOATS_PER_LINE | 1
    planes = aligned_zeros(shape.batch, shape.channels, stride_y, stride_x, lines * _FLOATS_PER_LINE)
    planes[..., : height * width] = phases.transpose(0, 1, 3, 5, 2, 4).reshape(*planes.shape[:4], -1)
    return planes


def _compress(conv: Convolution, plane: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the nonzero weights, and an index: where each filter's weights start, then their input offsets.

    `plane` is the number of floats in one plane of the input.
    """
    shape = conv.shape
    nonzero = np.nonzero(magnitude_bits(conv.weight))
    filters, channels, ys, xs = nonzero
    channels = channels + filters // (shape.filters // shape.groups) * shape.weight_shape[1]
    rows, phase_y = np.divmod(ys * shape.dilation[0], shape.stride[0])
    columns, phase_x = np.divmod(xs * shape.dilation[1], shape.stride[1])
    planes = (channels * shape.stride[0] + phase_y) * shape.stride[1] + phase_x
    offsets = planes * plane + rows * _plane_size(shape)[1] + columns
    starts = np.searchsorted(filters, np.arange(shape.filters + 1))
    return conv.weight[nonzero], np.concatenate([starts, offsets]).astype(np.int64)
