"""Translates the MXNet operators that reshape, slice, repeat, create, reduce or select values into ONNX.

A rule is a function that translates one operator. It adds the nodes to `layer`, whose first input is
`layer.x`.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise, zip_longest

import numpy as np
from onnx import TensorProto

from layerlag.diagnose.formats.lowering import formulas
from layerlag.diagnose.formats.lowering.layer import LayerBuilder, Unsupported, Value
from layerlag.diagnose.formats.mxnet.lowering.elementwise import Rule
from layerlag.diagnose.formats.mxnet.symbol import Attributes
from layerlag.diagnose.model.values import Shape


def reshape(layer: LayerBuilder, options: Attributes) -> Value:
    x, codes = layer.x, options.integers("shape", ())
    if not codes:  # MXNet before 0.7 has `target_shape` instead, in which 0 is the inferred length
        target = [length or -1 for length in options.integers("target_shape")]
        return layer.reshape(x, [x.shape[0], *target[1:]] if options.flag("keep_highest") else target)
    if options.flag("reverse"):
        return layer.reshape(x, list(_decode_shape(x.shape[::-1], codes[::-1]))[::-1])
    return layer.reshape(x, list(_decode_shape(x.shape, codes)))


def _decode_shape(source: Shape, codes: Sequence[int]) -> Iterator[int]:
    """Expand MXNet's reshape codes into lengths. `source` is the input's shape.

    A positive code is a length. 0 copies the next input length, -1 is left to be inferred, -2 copies all the
    remaining lengths, -3 multiplies the next two, and -4 splits the next one into the two codes that follow.
    """
    lengths, pending = list(source), list(codes)
    while pending:
        code = pending.pop(0)
        if code == -2:
            yield from lengths
            lengths = []
        elif code == -3:
            yield lengths.pop(0) * lengths.pop(0)
        elif code == -4:
            whole, first, second = lengths.pop(0), pending.pop(0), pending.pop(0)
            yield whole // second if first == -1 else first
            yield whole // first if second == -1 else second
        else:
            yield code or lengths[0]
            del lengths[:1]


def reshape_like(layer: LayerBuilder, options: Attributes) -> Value:
    replaced, copied = (
        slice(*(options.integer(key) if key in options else None for key in (f"{side}_begin", f"{side}_end")))
        for side in ("lhs", "rhs")
    )
    shape = list(layer.x.shape)
    shape[replaced] = layer.input(1).shape[copied]
    return layer.reshape(layer.x, shape)


def expand_dims(layer: LayerBuilder, options: Attributes) -> Value:
    return layer.emit("Unsqueeze", layer.x, [options.integer("axis")])


def squeeze(layer: LayerBuilder, options: Attributes) -> Value:
    x = layer.x
    axes = [x.axis(axis) for axis in options.integers("axis", ())]
    kept = [n for axis, n in enumerate(x.shape) if (axis not in axes if axes else n != 1)]
    return layer.reshape(x, kept or [1])


def transpose(layer: LayerBuilder, options: Attributes) -> Value:
    return formulas.permute(layer, layer.x, options.integers("axes", tuple(reversed(range(layer.x.rank)))))


def swap_axes(layer: LayerBuilder, options: Attributes) -> Value:
    return formulas.swap_axes(layer, layer.x, options.integer("dim1", 0), options.integer("dim2", 0))


def block_rearrangement(op_type: str) -> Rule:
    return lambda layer, options: layer.emit(op_type, layer.x, blocksize=options.integer("block_size"))


def concat(layer: LayerBuilder, options: Attributes) -> Value:
    return formulas.concatenate(layer, layer.inputs, options.integer("dim", options.integer("axis", 1)))


def stack(layer: LayerBuilder, options: Attributes) -> Value:
    axis = options.integer("axis", 0)
    return formulas.concatenate(layer, [layer.emit("Unsqueeze", x, [axis]) for x in layer.inputs], axis)


def split(layer: LayerBuilder, options: Attributes) -> list[Value]:
    x = layer.x
    axis = x.axis(options.integer("axis", 1))
    if count := options.integer("num_outputs", 0) or options.integer("sections", 0):
        lengths = formulas.equal_parts(x.shape[axis], count)
    else:
        lengths = [stop - start for start, stop in pairwise((*options.integers("indices"), x.shape[axis]))]
    parts = formulas.split(layer, x, axis, lengths)
    if options.flag("squeeze_axis"):
        return [layer.emit("Squeeze", part, [axis]) for part in parts]
    return parts


def slice_axes(layer: LayerBuilder, options: Attributes) -> Value:
    bounds = zip_longest(options.bounds("begin"), options.bounds("end"), options.bounds("step"))
    return formulas.take_slices(layer, layer.x, {axis: slice(*part) for axis, part in enumerate(bounds)})


def slice_axis(layer: LayerBuilder, options: Attributes) -> Value:
    part = slice(options.integer("begin", 0), options.integer("end", 0) or None)
    return formulas.take_slices(layer, layer.x, {options.integer("axis"): part})


def slice_like(layer: LayerBuilder, options: Attributes) -> Value:
    x, like = layer.x, layer.input(1)
    axes = [x.axis(axis) for axis in options.integers("axes", tuple(range(x.rank)))]
    return formulas.crop(layer, x, axes, [0] * len(axes), [like.shape[axis] for axis in axes])


def crop(layer: LayerBuilder, options: Attributes) -> Value:
    x = layer.x
    size = layer.input(1).shape[2:] if len(layer.operands) > 1 else options.integers("h_w")
    centred = [(whole - part) // 2 for whole, part in zip(x.shape[2:], size, strict=True)]
    offsets = centred if options.flag("center_crop") else options.integers("offset", (0, 0))
    return formulas.crop(layer, x, (2, 3), offsets, size)


def reverse(layer: LayerBuilder, options: Attributes) -> Value:
    if options.flag("use_sequence_length"):
        raise Unsupported(f"{layer.op} with use_sequence_length is not supported")
    backwards = dict.fromkeys(options.integers("axis", (0,)), slice(None, None, -1))
    return formulas.take_slices(layer, layer.x, backwards)


def pad(layer: LayerBuilder, options: Attributes) -> Value:
    widths, mode = options.integers("pad_width"), options.text("mode")
    if mode not in ("constant", "edge", "reflect"):
        raise ValueError(f"{mode} is not a mode of padding")
    fill = options.number("constant_value", 0.0)
    return layer.emit("Pad", layer.x, widths[::2] + widths[1::2], fill, mode=mode)


def tile(layer: LayerBuilder, options: Attributes) -> Value:
    repeats = options.integers("reps")
    x = layer.reshape(layer.x, (1,) * (len(repeats) - layer.x.rank) + layer.x.shape)
    return layer.emit("Tile", x, (1,) * (x.rank - len(repeats)) + repeats)


def repeat(layer: LayerBuilder, options: Attributes) -> Value:
    x = layer.x if "axis" in options else layer.reshape(layer.x, (-1,))
    axis = x.axis(options.integer("axis", 0))
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    expanded = (*before, options.integer("repeats"), *after)
    copies = layer.emit("Expand", layer.reshape(x, (*before, 1, *after)), expanded)
    return layer.reshape(copies, (*before[:-1], -1, *after))


def broadcast_to(layer: LayerBuilder, options: Attributes) -> Value:
    return layer.emit("Expand", layer.x, [length or 1 for length in options.integers("shape")])


def broadcast_axis(layer: LayerBuilder, options: Attributes) -> Value:
    return _expand_axes(layer, options.integers("axis", ()), options.integers("size", ()))


def broadcast_like(layer: LayerBuilder, options: Attributes) -> Value:
    like = layer.input(1)
    every = tuple(range(like.rank))
    lengths = [like.shape[axis] for axis in options.integers("rhs_axes", every)]
    return _expand_axes(layer, options.integers("lhs_axes", every), lengths)


def _expand_axes(layer: LayerBuilder, axes: Sequence[int], lengths: Sequence[int]) -> Value:
    shape = list(layer.x.shape)
    for axis, length in zip(axes, lengths, strict=True):
        shape[axis] = length
    return layer.emit("Expand", layer.x, shape)


def full(default: float | None) -> Rule:
    """Return the rule for an operator that makes a constant tensor.

    A length of 0 is a batch size that MXNet infers from later layers. It becomes 1 here, which broadcasts to
    the same values.
    """

    def rule(layer: LayerBuilder, options: Attributes) -> Value:
        shape = tuple(max(length, 1) for length in options.integers("shape"))
        return layer.full(shape, options.number("value", default))

    return rule


def arange(layer: LayerBuilder, options: Attributes) -> Value:
    if options.flag("infer_range"):
        raise Unsupported("_arange with infer_range is not supported")
    start, step, repeats = options.number("start", 0), options.number("step", 1), options.integer("repeat", 1)
    start, stop = (start, options.number("stop")) if "stop" in options else (0.0, start)
    count = math.ceil((stop - start) / step)
    return layer.lazy_constant(partial(_arange_values, start, step, count, repeats), (count * repeats,))


def arange_like(layer: LayerBuilder, options: Attributes) -> Value:
    x, repeats = layer.x, options.integer("repeat", 1)
    shape = (x.shape[options.integer("axis")],) if "axis" in options else x.shape
    if repeats != 1:
        raise Unsupported("arange_like with repeat is not supported")
    count = math.prod(shape)
    steps = partial(_arange_values, options.number("start", 0), options.number("step", 1), count, 1)
    return layer.reshape(layer.lazy_constant(steps, (count,)), shape)


def _arange_values(start: float, step: float, count: int, repeats: int) -> np.ndarray:
    return (start + step * np.arange(count)).astype(np.float32).repeat(repeats)


def reduction(op_type: str) -> Rule:
    def rule(layer: LayerBuilder, options: Attributes) -> Value:
        x, axes = layer.x, [layer.x.axis(axis) for axis in options.integers("axis", ())]
        if not axes or options.flag("exclude"):
            axes = [axis for axis in range(x.rank) if axis not in axes]
        y = formulas.reduce_axes(layer, op_type, x, axes, options.flag("keepdims")) if axes else x
        return layer.reshape(y, y.shape or (1,))

    return rule


def norm(layer: LayerBuilder, options: Attributes) -> Value:
    return reduction("ReduceL1" if options.integer("ord", 2) == 1 else "ReduceL2")(layer, options)


def arg_reduction(op_type: str) -> Rule:
    def rule(layer: LayerBuilder, options: Attributes) -> Value:
        x = layer.x if "axis" in options else layer.reshape(layer.x, (-1,))
        keep = int(options.flag("keepdims"))
        y = layer.to_float(layer.emit(op_type, x, axis=options.integer("axis", 0), keepdims=keep))
        return layer.reshape(y, y.shape or (1,))

    return rule


def take(layer: LayerBuilder, options: Attributes) -> Value:
    if options.text("mode", "clip") == "wrap":
        raise Unsupported("take with mode=wrap is not supported")
    return formulas.lookup(layer, layer.x, layer.input(1), layer.x.axis(options.integer("axis", 0)))


def top_k(layer: LayerBuilder, options: Attributes) -> list[Value]:
    x, wanted = layer.x, options.text("ret_typ", "indices")
    if wanted == "mask" or options.strings.get("axis") == "None":
        raise Unsupported("topk as a mask, or with no axis, is not supported")
    axis = x.axis(options.integer("axis", -1))
    count = max(options.integer("k", 1), 0) or x.shape[axis]
    largest = int(not options.flag("is_ascend"))
    values, indices = layer.emit_many("TopK", 2, x, [count], axis=axis, largest=largest)
    if wanted == "value":
        return [values]
    return [values, layer.to_float(indices)] if wanted == "both" else [layer.to_float(indices)]


def one_hot(layer: LayerBuilder, options: Attributes) -> Value:
    indices = layer.emit("Unsqueeze", layer.emit("Cast", layer.x, to=TensorProto.INT64), [-1])
    depth = options.integer("depth")
    classes = layer.lazy_constant(partial(np.arange, depth, dtype=np.int64), (depth,), np.dtype(np.int64))
    on, off = options.number("on_value", 1), options.number("off_value", 0)
    return layer.emit("Where", layer.emit("Equal", indices, classes), on, off)


def sequence_last(layer: LayerBuilder, options: Attributes) -> Value:
    if options.flag("use_sequence_length"):
        raise Unsupported("SequenceLast with use_sequence_length is not supported")
    axis = options.integer("axis", 0)
    return layer.emit("Squeeze", formulas.take_slices(layer, layer.x, {axis: slice(-1, None)}), [axis])


def sequence_mask(layer: LayerBuilder, options: Attributes) -> Value:
    x, axis = layer.x, options.integer("axis", 0)
    if not options.flag("use_sequence_length"):
        return x
    view = formulas.align_shape(x, axis, (x.shape[axis],))
    steps = layer.constant(np.arange(x.shape[axis], dtype=np.float32).reshape(view))
    lengths = layer.reshape(layer.emit("Floor", layer.input(1)), formulas.align_shape(x, 1 - axis, (-1,)))
    return layer.emit("Where", layer.emit("Less", steps, lengths), x, options.number("value", 0))


def box_decode(layer: LayerBuilder, options: Attributes) -> Value:
    """Turns offsets from anchor boxes into the corners of boxes, as SSD and Faster R-CNN do."""
    spreads = np.array([options.number(f"std{index}", 1.0) for index in range(4)], np.float32)
    shift, log_scale = formulas.split(layer, layer.emit("Mul", layer.x, spreads), 2, [2, 2])
    centre, size = formulas.split(layer, layer.input(1), 2, [2, 2])
    if options.text("format", "center") == "corner":
        size = layer.emit("Sub", size, centre)
        centre = layer.emit("Add", centre, layer.emit("Mul", size, 0.5))
    if (most := options.number("clip", -1.0)) > 0:
        log_scale = layer.emit("Min", log_scale, most)
    centre = layer.emit("Add", layer.emit("Mul", shift, size), centre)
    half = layer.emit("Mul", layer.emit("Mul", layer.emit("Exp", log_scale), size), 0.5)
    return formulas.concatenate(layer, [layer.emit(op, centre, half) for op in ("Sub", "Add")], 2)


_INVALID_SCORE = float(np.finfo(np.float32).min)


def box_nms(layer: LayerBuilder, options: Attributes) -> Value:
    """Non-maximum suppression. The output has the kept boxes, highest score first, and then rows of -1."""
    if options.text("in_format", "corner") != options.text("out_format", "corner"):
        raise Unsupported("box_nms that converts between box formats is not supported")
    x = layer.x
    count = math.prod(x.shape[:-2])
    rows = layer.reshape(x, (-1, x.shape[-1]))
    images = formulas.split(layer, rows, 0, formulas.equal_parts(rows.shape[0], count))
    kept = [_suppress(layer, options, image) for image in images]
    return layer.reshape(formulas.concatenate(layer, kept, 0), x.shape)


def _suppress(layer: LayerBuilder, options: Attributes, rows: Value) -> Value:
    total, width = rows.shape
    top = options.integer("topk", -1)
    top = min(top, total) if top > 0 else total
    scores, order = layer.emit_many("TopK", 2, _valid_scores(layer, options, rows), [top], axis=0)
    candidates = layer.emit("Gather", rows, order, axis=0)
    first = options.integer("coord_start", 2)
    boxes = layer.reshape(formulas.crop(layer, candidates, [1], [first], [4]), (1, top, 4))
    by_class = _scores_by_class(layer, options, candidates, layer.reshape(scores, (1, 1, top)))
    # NonMaxSuppression's max_output_boxes_per_class, iou_threshold and score_threshold.
    limits = [top], options.number("overlap_thresh", 0.5), _INVALID_SCORE
    centred = int(options.text("in_format", "corner") == "center")
    selected = layer.emit_unchecked(
        "NonMaxSuppression", (), boxes, by_class, *limits, center_point_box=centred
    )
    # The candidates are in order of score, so sorting the kept indices orders them by score. The list of
    # indices is padded to a fixed length with the index `top`. That sorts last, and selects a row of -1 that
    # is appended to the candidates.
    kept = layer.emit_unchecked("Gather", (), selected, np.array(2, np.int64), axis=1)
    filler = layer.lazy_constant(partial(np.full, total, top, np.int64), (total,), np.dtype(np.int64))
    padded = layer.emit_unchecked("Concat", (total,), kept, filler, axis=0)
    padded = replace(padded, element=TensorProto.INT64)
    indices, _ = layer.emit_many("TopK", 2, padded, [total], axis=0, largest=0)
    table = formulas.concatenate(layer, [candidates, layer.full((1, width), -1.0)], 0)
    return layer.emit("Gather", table, indices, axis=0)


def _valid_scores(layer: LayerBuilder, options: Attributes, rows: Value) -> Value:
    scores = _column(layer, rows, options.integer("score_index", 1))
    valid = layer.emit("Greater", scores, options.number("valid_thresh", 0.0))
    if (id_index := options.integer("id_index", -1)) >= 0:
        background = float(options.integer("background_id", -1))
        foreground = layer.emit("Not", layer.emit("Equal", _column(layer, rows, id_index), background))
        valid = layer.emit("And", valid, foreground)
    return layer.emit("Where", valid, scores, _INVALID_SCORE)


def _scores_by_class(layer: LayerBuilder, options: Attributes, candidates: Value, scores: Value) -> Value:
    """Return a row of scores for each class that occurs, with the boxes of other classes marked invalid.

    If suppression ignores classes, `scores` is returned unchanged.
    """
    id_index = options.integer("id_index", -1)
    if id_index < 0 or options.flag("force_suppress"):
        return scores
    ids = _column(layer, candidates, id_index)
    classes = layer.emit_unchecked("Unsqueeze", (), layer.emit_unchecked("Unique", (), ids), [1])
    in_class = layer.emit_unchecked("Equal", (), classes, ids)
    return layer.emit_unchecked("Where", (), in_class, scores, _INVALID_SCORE)


def _column(layer: LayerBuilder, rows: Value, index: int) -> Value:
    return layer.reshape(formulas.crop(layer, rows, [1], [index], [1]), (-1,))
