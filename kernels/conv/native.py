"""The `native` back end: direct, depthwise and backward-filter kernels in C, on NHWC arrays."""

from dataclasses import replace

import numpy as np

from layerlag.kernels.conv.compiled import CompiledKernel, active_blocking
from layerlag.kernels.conv.operands import BackwardFilter, Convolution
from layerlag.kernels.conv.packing import (
    aligned_zeros,
    channels_first,
    channels_last,
    filter_blocks,
    round_up,
)
from layerlag.kernels.conv.protocol import AS_IS, Kernel, Settings
from layerlag.kernels.conv.shape import ConvShape


def prepare(conv: Convolution, settings: Settings = AS_IS) -> Kernel:
    conv = conv.clamped(settings.threshold)
    return _depthwise(conv, settings) if conv.shape.depthwise else _direct(conv, settings)


def prepare_backward_filter(task: BackwardFilter, settings: Settings = AS_IS) -> Kernel:
    task, blocking = task.clamped(settings.threshold), active_blocking()
    shape, channels = _in_whole_vectors(task.shape, blocking.lanes), task.shape.channels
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


def _direct(conv: Convolution, settings: Settings) -> Kernel:
    shape, blocking = conv.shape, active_blocking()
    weight, bias = filter_blocks(conv, blocking.filters)
    return CompiledKernel(
        name="direct",
        isa=blocking.isa,
        settings=settings,
        shape=shape,
        input=channels_last(conv.input),
        weight=weight,
        bias=bias,
        result=aligned_zeros(shape.batch, *shape.out_size, shape.filters),
        unpack=lambda result: channels_first(result, shape.filters),
    )


def _depthwise(conv: Convolution, settings: Settings) -> Kernel:
    blocking = active_blocking()
    shape, channels = _in_whole_vectors(conv.shape, blocking.lanes), conv.shape.channels
    return CompiledKernel(
        name="depthwise",
        isa=blocking.isa,
        settings=settings,
        shape=shape,
        input=channels_last(conv.input, blocking.lanes),
        weight=channels_last(np.swapaxes(conv.weight, 0, 1), blocking.lanes),
        bias=channels_last(conv.bias.reshape(1, -1, 1, 1), blocking.lanes),
        result=aligned_zeros(shape.batch, *shape.out_size, shape.channels),
        unpack=lambda result: channels_first(result, channels),
    )


def _in_whole_vectors(shape: ConvShape, lanes: int) -> ConvShape:
    channels = round_up(shape.channels, lanes)
    return replace(shape, channels=channels, filters=channels, groups=channels)
