"""Translates the Caffe layers that reshape, repeat, select or create values into ONNX nodes.

In each function, `source` is the Caffe layer, and `layer` collects its ONNX nodes.
"""

import math
from functools import partial
from itertools import pairwise, zip_longest

import numpy as np

from layerlag.diagnose.formats.caffe.prototxt import CaffeMessage, NetLayer
from layerlag.diagnose.formats.lowering import formulas
from layerlag.diagnose.formats.lowering.layer import LayerBuilder, Unsupported, Value


def concat(layer: LayerBuilder, source: NetLayer) -> Value:
    options = source.options("concat")
    axis = options.integer("axis", options.integer("concat_dim", 1))
    return formulas.concatenate(layer, layer.inputs, axis)


def slice_blob(layer: LayerBuilder, source: NetLayer) -> list[Value]:
    x, options = layer.x, source.options("slice")
    axis = x.axis(options.integer("axis", options.integer("slice_dim", 1)))
    if points := options.integers("slice_point"):
        lengths = [stop - start for start, stop in pairwise((0, *points, x.shape[axis]))]
    else:
        lengths = formulas.equal_parts(x.shape[axis], len(source.tops))
    return formulas.split(layer, x, axis, lengths)


def flatten(layer: LayerBuilder, source: NetLayer) -> Value:
    x, options = layer.x, source.options("flatten")
    first, last = x.axis(options.integer("axis", 1)), x.axis(options.integer("end_axis", -1))
    return layer.reshape(x, (*x.shape[:first], -1, *x.shape[last + 1 :]))


def reshape(layer: LayerBuilder, source: NetLayer) -> Value:
    x, options = layer.x, source.options("reshape")
    axis, count = options.integer("axis", 0), options.integer("num_axes", -1)
    first = axis if axis >= 0 else x.rank + axis + 1
    middle = [n or x.shape[first + index] for index, n in enumerate(options.message("shape").integers("dim"))]
    return layer.reshape(x, (*x.shape[:first], *middle, *(() if count == -1 else x.shape[first + count :])))


def permute(layer: LayerBuilder, source: NetLayer) -> Value:
    leading = source.options("permute").integers("order")
    return formulas.permute(layer, layer.x, [*leading, *(n for n in range(layer.x.rank) if n not in leading)])


def shuffle_channel(layer: LayerBuilder, source: NetLayer) -> Value:
    x, groups = layer.x, source.options("shuffle_channel").integer("group", 1)
    grouped = layer.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    return layer.reshape(formulas.swap_axes(layer, grouped, 1, 2), x.shape)


def crop(layer: LayerBuilder, source: NetLayer) -> Value:
    x, options = layer.x, source.options("crop")
    axes = range(x.axis(options.integer("axis", 2)), x.rank)
    offsets = options.integers("offset") or (0,)
    offsets *= len(axes) if len(offsets) == 1 else 1
    return formulas.crop(layer, x, axes, offsets, layer.input(1).shape[axes.start :])


def tile(layer: LayerBuilder, source: NetLayer) -> Value:
    x, options = layer.x, source.options("tile")
    axis = x.axis(options.integer("axis", 1))
    return layer.emit("Tile", x, [options.integer("tiles") if n == axis else 1 for n in range(x.rank)])


def arg_max(layer: LayerBuilder, source: NetLayer) -> Value:
    x, options = layer.x, source.options("argmax")
    if "axis" not in options:
        raise Unsupported("ArgMax with no axis is not supported")
    axis = x.axis(options.integer("axis"))
    values, indices = layer.emit_many("TopK", 2, x, [options.integer("top_k", 1)], axis=axis)
    return values if options.flag("out_max_val") else layer.to_float(indices)


Pair = tuple[float, float]


def prior_box(layer: LayerBuilder, source: NetLayer) -> Value:
    """The default boxes of an SSD detector. They depend only on the inputs' sizes, so they are constant."""
    options = source.options("prior_box")
    (rows, columns), (height, width) = layer.x.shape[2:], layer.input(1).shape[2:]
    sides = ("w", width), ("h", height)
    image = [options.number(f"img_{axis}", options.number("img_size", n)) for axis, n in sides]
    step = [
        options.number(f"step_{axis}", options.number("step", 0)) or length / cells
        for axis, length, cells in zip("wh", image, (columns, rows), strict=True)
    ]
    sizes = [(w / image[0], h / image[1]) for w, h in _box_sizes(options)]
    variances = options.numbers("variance") or [0.1]
    if len(variances) not in (1, 4):
        raise ValueError("it needs one variance or four")
    cell, offset = (step[0] / image[0], step[1] / image[1]), options.number("offset", 0.5)
    make = partial(_priors, rows, columns, cell, offset, sizes, variances, options.flag("clip"))
    return layer.lazy_constant(make, (1, 2, rows * columns * len(sizes) * 4))


def _box_sizes(options: CaffeMessage) -> list[Pair]:
    ratios = [1.0]
    for ratio in options.numbers("aspect_ratio"):
        if all(abs(ratio - known) > 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if options.flag("flip", True) else [ratio]
    if "min_size" not in options:
        raise Unsupported("PriorBox with no min_size is not supported")
    sizes = []
    for least, most in zip_longest(options.numbers("min_size"), options.numbers("max_size"), fillvalue=0.0):
        sizes += [(least, least)] + [(math.sqrt(least * most),) * 2] * bool(most)
        sizes += [(least * math.sqrt(ratio), least / math.sqrt(ratio)) for ratio in ratios[1:]]
    return sizes


def _priors(
    rows: int, columns: int, cell: Pair, offset: float, sizes: list[Pair], variances: list[float], clip: bool
) -> np.ndarray:
    """Return the boxes' corners and their variances. Lengths are (x, y) pairs, as fractions of the image."""
    cells = np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), axis=-1)
    centres, halves = (cells[:, :, None] + offset) * cell, np.array(sizes) / 2
    corners = np.concatenate([centres - halves, centres + halves], axis=-1)
    planes = np.broadcast_arrays(corners.clip(0, 1) if clip else corners, np.array(variances))
    return np.stack(planes).reshape(1, 2, -1).astype(np.float32)
