"""Operations that MXNet and Caffe share, written as the ONNX nodes that onnxruntime runs and fuses best.

A function that takes `layer` adds its nodes to that layer. Convolution and pooling take channels-first
values, whose "image axes" are those after the batch and the channels.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from onnx import TensorProto

from layerlag.diagnose.formats.lowering.layer import LayerBuilder, Value, format_shape
from layerlag.diagnose.model.values import Shape


def align_shape(x: Value, axis: int, lengths: Shape) -> Shape:
    """Pad `lengths` with trailing 1s, so that it broadcasts against the axes of `x` from `axis` on."""
    return lengths + (1,) * (x.rank - axis - len(lengths))


def dense(
    layer: LayerBuilder, x: Value, weight: Value, bias: Value | None, axis: int, transposed: bool
) -> Value:
    """A dense layer over the axes of `x` from `axis` on. A `transposed` weight is outputs × inputs."""
    rows = layer.reshape(x, (-1, weight.shape[1 if transposed else 0]))
    product = layer.emit("Gemm", rows, weight, *([bias] if bias else []), transB=int(transposed))
    return layer.reshape(product, (*x.shape[:axis], product.shape[1]))


def chain(layer: LayerBuilder, op_type: str, values: Sequence[Value]) -> Value:
    """Combine `values` two at a time with `op_type`.

    A chain of Add is used instead of one Sum, because onnxruntime fuses Add into a convolution more often.
    """
    if not values:
        raise ValueError("it has no input")
    return reduce(lambda a, b: layer.emit(op_type, a, b), values)


def concatenate(layer: LayerBuilder, values: Sequence[Value], axis: int) -> Value:
    return layer.emit("Concat", *values, axis=values[0].axis(axis))


def swap_axes(layer: LayerBuilder, x: Value, first: int, second: int) -> Value:
    order = list(range(x.rank))
    order[first], order[second] = order[second], order[first]
    return permute(layer, x, order)


def permute(layer: LayerBuilder, x: Value, order: Sequence[int]) -> Value:
    axes = [x.axis(axis) for axis in order]
    if sorted(axes) != list(range(x.rank)):
        raise ValueError(f"{tuple(order)} is not an order of {x.rank} axes")
    return x if axes == sorted(axes) else layer.emit("Transpose", x, perm=axes)


def take_slices(layer: LayerBuilder, x: Value, slices: Mapping[int, slice]) -> Value:
    """Apply a Python slice to each of the given axes."""
    axes = [x.axis(axis) for axis in slices]
    spans = [range(x.shape[axis])[part] for axis, part in zip(axes, slices.values(), strict=True)]
    if all(span == range(x.shape[axis]) for axis, span in zip(axes, spans, strict=True)):
        return x
    # In a range, a stop of -1 is before the first element. In ONNX it would be the last element.
    stops = [span.stop if span.stop >= 0 else -x.size - 1 for span in spans]
    return layer.emit("Slice", x, [span.start for span in spans], stops, axes, [span.step for span in spans])


def crop(
    layer: LayerBuilder, x: Value, axes: Sequence[int], offsets: Sequence[int], lengths: Sequence[int]
) -> Value:
    parts = {axis: slice(at, at + n) for axis, at, n in zip(axes, offsets, lengths, strict=True)}
    if any(part.start < 0 or part.stop > x.shape[axis] for axis, part in parts.items()):
        raise ValueError("the crop is larger than its input")
    return take_slices(layer, x, parts)


def split(layer: LayerBuilder, x: Value, axis: int, lengths: Sequence[int]) -> list[Value]:
    return layer.emit_many("Split", len(lengths), x, list(lengths), axis=axis)


def equal_parts(length: int, count: int) -> list[int]:
    if not 0 < count <= min(length, 2**16) or length % count:
        raise ValueError(f"a length of {length} does not divide into {count} parts")
    return [length // count] * count


def reduce_axes(layer: LayerBuilder, op_type: str, x: Value, axes: Sequence[int], keep: bool = True) -> Value:
    if op_type == "ReduceSum":  # the only reduction whose axes are an input at this opset
        return layer.emit(op_type, x, list(axes), keepdims=int(keep))
    return layer.emit(op_type, x, axes=list(axes), keepdims=int(keep))


def l2_normalize(layer: LayerBuilder, x: Value, axes: Sequence[int], epsilon: float) -> Value:
    squares = reduce_axes(layer, "ReduceSumSquare", x, axes)
    return layer.emit("Div", x, layer.emit("Sqrt", layer.emit("Add", squares, epsilon)))


def upsample_nearest(layer: LayerBuilder, x: Value, factors: Sequence[int]) -> Value:
    """Nearest-neighbour upsampling of the image axes."""
    scales = np.array([1, 1, *factors], np.float32)
    rounding = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return layer.emit("Resize", x, None, scales, mode="nearest", **rounding)


def interpolate(layer: LayerBuilder, x: Value, size: Sequence[int], align_corners: bool) -> Value:
    mode = "align_corners" if align_corners else "half_pixel"
    shape = [*x.shape[:2], *size]
    return layer.emit("Resize", x, None, None, shape, mode="linear", coordinate_transformation_mode=mode)


def across_channel_norm(
    layer: LayerBuilder, x: Value, size: int, alpha: float, beta: float, bias: float
) -> Value:
    if size % 2 == 0 or x.rank != 4:
        raise ValueError("it needs an odd window and an input of 4 axes")
    return layer.emit("LRN", x, size=size, alpha=alpha, beta=beta, bias=bias)


def lookup(layer: LayerBuilder, table: Value, indices: Value, axis: int = 0) -> Value:
    """Gather from `table`. Both frameworks pass indices as floats.

    An index that is out of range is clipped, as in MXNet.
    """
    clipped = layer.emit("Clip", indices, 0.0, float(table.shape[axis] - 1))
    return layer.emit("Gather", table, layer.emit("Cast", clipped, to=TensorProto.INT64), axis=axis)


@dataclass(frozen=True)
class Window:
    """The sliding window of a convolution or pooling. Each field has one entry for each image axis."""

    kernel: Shape
    stride: Shape
    pad: Shape
    dilation: Shape
    # For a transposed convolution: the lengths that are added at the end of its output.
    output_padding: Shape = ()

    def __post_init__(self) -> None:
        if not len(self.kernel) == len(self.stride) == len(self.pad) == len(self.dilation) > 0:
            raise ValueError("its kernel, stride, padding and dilation differ in rank")
        if min(*self.kernel, *self.stride, *self.dilation) < 1 or min(self.pad) < 0:
            raise ValueError("its kernel, stride and dilation must be positive, and its padding not negative")

    @property
    def extent(self) -> Shape:
        """The length that the dilated kernel spans along each axis."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    def attributes(self) -> dict[str, Any]:
        """The window as the attributes of an ONNX convolution."""
        pads = self.pad * 2
        return {"kernel_shape": self.kernel, "strides": self.stride, "pads": pads, "dilations": self.dilation}

    def image_of(self, x: Value) -> Shape:
        """Return the lengths of the image axes of `x`, after checking that the window has as many axes."""
        rank = len(self.kernel) + 2
        if x.rank != rank:
            raise ValueError(f"it needs an input of {rank} axes and gets {format_shape(x.shape)}")
        return x.shape[2:]

    def positions(self, x: Value, round_up: bool = False) -> Shape:
        """Return the output size: the number of window positions along each axis."""
        axes = zip(self.image_of(x), self.pad, self.extent, self.stride, strict=True)
        counts = tuple((n + 2 * p - k + (s - 1 if round_up else 0)) // s + 1 for n, p, k, s in axes)
        if min(counts) < 1:
            window, image = format_shape(self.extent), format_shape(x.shape[2:])
            raise ValueError(f"its {window} window is larger than its {image} input")
        return counts


def channels_per_group(x: Value, window: Window, filters: int, groups: int) -> int:
    window.image_of(x)
    if groups < 1 or x.shape[1] % groups or filters % groups:
        raise ValueError(f"{x.shape[1]} channels and {filters} filters don't divide into {groups} groups")
    return x.shape[1] // groups


def convolve(
    layer: LayerBuilder, x: Value, weight: Value, bias: Value | None, window: Window, groups: int
) -> Value:
    window.positions(x)
    return layer.emit("Conv", x, weight, *([bias] if bias else []), group=groups, **window.attributes())


def deconvolve(
    layer: LayerBuilder, x: Value, weight: Value, bias: Value | None, window: Window, groups: int
) -> Value:
    padding = list(window.output_padding) if any(window.output_padding) else None
    operands = [x, weight, *([bias] if bias else [])]
    return layer.emit("ConvTranspose", *operands, output_padding=padding, group=groups, **window.attributes())


def max_pool(layer: LayerBuilder, x: Value, window: Window, positions: Shape) -> Value:
    before, after = window.pad, _padding_after(x, window, positions)
    if _is_padding_too_wide(window, before, after):
        x = _pad_image(layer, x, before, after, float(np.finfo(np.float32).min))
        before = after = (0,) * len(before)
    return layer.emit("MaxPool", x, kernel_shape=window.kernel, strides=window.stride, pads=before + after)


def average_pool(
    layer: LayerBuilder, x: Value, window: Window, positions: Shape, count_padding: bool
) -> Value:
    """Average pooling with an output of the size `positions`.

    If `count_padding` is set, the declared padding counts towards each average's divisor. The part of a last
    window that reaches beyond that padding never counts.
    """
    before, after = window.pad, _padding_after(x, window, positions)
    overhang = tuple(max(a - b, 0) for a, b in zip(after, before, strict=True))
    if count_padding and any(before) and (any(overhang) or _is_padding_too_wide(window, before, after)):
        x = _pad_image(layer, x, before, tuple(map(min, before, after)), 0.0)
        before, after = (0,) * len(before), overhang
    if _is_padding_too_wide(window, before, after):
        raise ValueError("one of its windows lies wholly outside the input")
    geometry = {"kernel_shape": window.kernel, "strides": window.stride, "pads": before + after}
    includes_padding = int(count_padding and not any(overhang))
    return layer.emit("AveragePool", x, count_include_pad=includes_padding, **geometry)


def sum_pool(layer: LayerBuilder, x: Value, window: Window, positions: Shape) -> Value:
    padded = _pad_image(layer, x, window.pad, _padding_after(x, window, positions), 0.0)
    mean = layer.emit("AveragePool", padded, kernel_shape=window.kernel, strides=window.stride)
    return layer.emit("Mul", mean, float(math.prod(window.kernel)))


def _pad_image(layer: LayerBuilder, x: Value, before: Shape, after: Shape, fill: float) -> Value:
    return layer.emit("Pad", x, (0, 0, *before, 0, 0, *after), fill)


def _padding_after(x: Value, window: Window, positions: Shape) -> Shape:
    """Return the end padding that gives `positions` windows.

    This is used instead of ONNX's ceil_mode, since runtimes differ in how they treat its last window.
    """
    axes = zip(window.image_of(x), window.pad, window.kernel, window.stride, positions, strict=True)
    needed = [((count - 1) * s + k - n - p, p, s) for n, p, k, s, count in axes]
    return tuple(p if end <= p < end + s else max(end, 0) for end, p, s in needed)


def _is_padding_too_wide(window: Window, before: Shape, after: Shape) -> bool:
    """Whether any padding is as wide as the kernel, which onnxruntime refuses."""
    return any(max(b, a) >= k for b, a, k in zip(before, after, window.kernel, strict=True))
