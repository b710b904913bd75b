"""Prepares the convolution kernels on an OpenCL or CUDA device, and tunes their launch sizes.

The launch sizes (a `Launch`) are the work-group size, and the tile of outputs that one work-item computes.
OpenCL's work-item, work-group and compute unit are CUDA's thread, block and multiprocessor.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import numpy as np

from layerlag.kernels import floatbits
from layerlag.kernels.conv import reference
from layerlag.kernels.conv.backends import AS_IS, Kernel, Settings
from layerlag.kernels.conv.operands import BackwardFilter, Convolution, ConvShape, filter_blocks
from layerlag.kernels.gpu.device import Buffer, Device, DeviceError, Run, verify_flush_mode
from layerlag.kernels.gpu.sources import source
from layerlag.kernels.gpu.tunings import (
    TILE_FILTERS,
    TILE_PIXELS,
    UNTUNED,
    WORK_GROUPS,
    Launch,
    Tuning,
    cached_tunings,
    nearest,
)

# How a filter's gradient is summed. "barrier" sums across the work-group in every iteration. "private" keeps
# a sum in each work-item, and adds those once at the end.
Reduction = Literal["barrier", "private"]

# The most values in one array. Indices are 32-bit ints, and need a margin because the number of work-items is
# rounded up to whole work-groups.
_MOST_VALUES = 2**31 - 2**16
# The range of default work-group sizes. A GPU runs 32 or more work-items together, so fewer leave lanes idle.
_LEAST_WORK_GROUP, _MOST_WORK_GROUP = 32, 128
_GROUPS_PER_UNIT = 2
# The work-group sizes of the gradient kernel. It has only one work-group for each weight, so on a GPU the
# groups must be large.
_GPU_SUM_GROUP, _CPU_SUM_GROUP = 256, 64
_TUNING_RUNS = 5
# A candidate wins only below this fraction of the best time so far, so that noise can't displace the default.
_MARGIN = 0.97


def prepare(
    device: Device, conv: Convolution, settings: Settings = AS_IS, launch: Launch | None = None
) -> Kernel:
    """Prepare a convolution. With no `launch`, use the one tuned for the nearest shape on this device."""
    shape = conv.shape
    if launch is None:
        tuning = nearest(cached_tunings(), device.label, shape)
        launch = tuning.launch if tuning else UNTUNED
    if shape.depthwise:
        name, operands = "depthwise", (conv.input, conv.weight, conv.bias)
        items = (
            shape.batch * shape.channels * math.ceil(shape.out_size[0] / launch.pixels) * shape.out_size[1]
        )
    else:
        name, operands = "direct", (conv.input, *filter_blocks(conv, launch.filters))
        blocks = shape.groups * math.ceil(shape.filters // shape.groups / launch.filters)
        items = shape.batch * blocks * math.ceil(math.prod(shape.out_size) / launch.pixels)
    label = verify_flush_mode(device, settings.flush)
    buffers = _upload(device, shape, operands, shape.output_shape, settings.threshold)
    text = _source_for(device, shape, name, FILTERS=launch.filters, PIXELS=launch.pixels)
    work_group = launch.work_group or _default_work_group(device, items)
    run = device.bind(device.compile(text, name, settings.flush), items, work_group, buffers)
    return _DeviceKernel(device, label, run, buffers[-1], shape.output_shape)


def prepare_backward_filter(
    device: Device, task: BackwardFilter, settings: Settings = AS_IS, reduction: Reduction = "private"
) -> Kernel:
    shape, name = task.shape, "backward_filter"
    work_group = _limit_work_group(device, _GPU_SUM_GROUP if device.is_gpu else _CPU_SUM_GROUP)
    label = verify_flush_mode(device, settings.flush)
    buffers = _upload(device, shape, (task.input, task.gradient), shape.weight_shape, settings.threshold)
    each_step = int(reduction == "barrier")
    text = _source_for(device, shape, name, WORK_GROUP=work_group, REDUCE_EACH_STEP=each_step)
    items = math.prod(shape.weight_shape) * work_group
    run = device.bind(device.compile(text, name, settings.flush), items, work_group, buffers)
    return _DeviceKernel(device, label, run, buffers[-1], shape.weight_shape)


def _source_for(device: Device, shape: ConvShape, kernel: str, **constants: int) -> str:
    """Return a kernel's source. For a GPU, the shape is a constant, so loops unroll and divisions are cheap.

    A CPU's driver takes about a second to compile, so for a CPU the kernel reads the shape at run time.
    """
    if not device.is_gpu:
        return source(kernel, **constants)
    fields = ", ".join(map(str, shape.fields()))
    steps = math.prod(shape.kernel) * max(shape.stride[0], shape.dilation[0])
    return source(kernel, **constants, FIXED_SHAPE=fields, WINDOW_STEPS=steps)


def _default_work_group(device: Device, items: int) -> int:
    """The largest default size that gives each compute unit two or more groups, or else the smallest."""
    size = _MOST_WORK_GROUP
    while size > _LEAST_WORK_GROUP and items < size * _GROUPS_PER_UNIT * device.compute_units:
        size //= 2
    return _limit_work_group(device, size)


def _limit_work_group(device: Device, work_group: int) -> int:
    """Limit a work-group size to the largest power of two that the device accepts."""
    return min(work_group, 1 << (device.max_work_group.bit_length() - 1))


def _upload_clamped(device: Device, array: np.ndarray, threshold: float | None) -> Buffer:
    """Upload a float32 array, and on the device zero each value whose magnitude is below `threshold`."""
    buffer = device.upload(np.ascontiguousarray(array))
    if threshold is not None:
        program = device.compile(source("clamp_below"), "clamp_below", False)
        bound = floatbits.bound_bits(threshold, array.dtype)
        device.bind(
            program, array.size, _limit_work_group(device, _MOST_WORK_GROUP), [buffer, array.size, bound]
        )()
    return buffer


@dataclass(frozen=True)
class _DeviceKernel:
    owner: Device
    device: str  # the owner's label
    launch: Run
    result: Buffer
    result_shape: tuple[int, ...]

    def run(self) -> float:
        return self.launch()

    def output(self) -> np.ndarray:
        result = np.empty(self.result_shape, np.float32)
        self.owner.download(self.result, result)
        return result

    def flags(self) -> None:
        self.run()


def _upload(
    device: Device,
    shape: ConvShape,
    operands: tuple[np.ndarray, ...],
    result_shape: tuple[int, ...],
    threshold: float | None,
) -> list[Buffer]:
    if max(math.prod(result_shape), *(operand.size for operand in operands)) > _MOST_VALUES:
        raise DeviceError(f"{shape} has too many values for the GPU kernels. Use a smaller batch.")
    return [
        device.upload(np.array(shape.fields(), np.int32)),
        *(_upload_clamped(device, operand, threshold) for operand in operands),
        # The result starts as NaN, so that a value that the kernel fails to write can't look right.
        device.upload(np.full(result_shape, np.nan, np.float32)),
    ]


def tune(device: Device, shape: ConvShape) -> Tuning:
    """Find the fastest launch sizes: start from the default, and vary one at a time until no change helps.

    Trying every combination would be too slow, because each tile size needs a compilation. A candidate is
    never chosen if the driver refuses it, or if its output differs from the float64 reference.
    """
    conv = Convolution.random(shape)
    expected = reference.convolve(conv)
    failures: dict[Launch, str] = {}

    @cache
    def seconds(launch: Launch) -> float:
        try:
            kernel = prepare(device, conv, launch=launch)
            kernel.run()
            if (error := reference.relative_error(kernel.output(), expected)) <= reference.TOLERANCE:
                return min(kernel.run() for _ in range(_TUNING_RUNS))
            failures[launch] = (
                f"The output has a relative error of {error:.2g}. Try another device or driver."
            )
        except DeviceError as refusal:
            failures[launch] = str(refusal)
        return math.inf

    best, previous = UNTUNED, None
    while best != previous:
        previous = best
        for size, values in _launch_choices(device, shape):
            candidate = min((replace(best, **{size: value}) for value in values), key=seconds)  # type: ignore[arg-type]
            if seconds(candidate) < _MARGIN * seconds(best):
                best = candidate
    if math.isinf(seconds(best)):
        raise DeviceError(f"No tile size for {shape} ran correctly on {device.label}. {failures[UNTUNED]}")
    return Tuning(device=device.label, shape=shape, launch=best, seconds=seconds(best))


def _launch_choices(device: Device, shape: ConvShape) -> Iterator[tuple[str, Sequence[int | None]]]:
    if not shape.depthwise:
        yield "filters", [size for size in TILE_FILTERS if size < 2 * max(shape.filters // shape.groups, 4)]
    yield "pixels", TILE_PIXELS
    yield "work_group", [size for size in WORK_GROUPS if (size or 0) <= device.max_work_group]
