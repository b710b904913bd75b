"""expand-resize: writes a cubic or linear Resize of the last two axes with vectorised operators.

- Enlarging by a whole factor f: a depthwise convolution computes the f² output pixels that lie between the
  same input pixels, and DepthToSpace arranges them. The height and width may vary, but not be 0. The number
  of channels must be fixed. A linear Resize needs an even f and half-pixel coordinates.
- Other cubic Resizes of a fixed size, up to `_LONGEST_AXIS`: along each axis, a Gather picks each output's
  input pixels, and a MatMul weights them.

The input must be 4-D and float32. The weights are found by running the Resize in onnxruntime on impulses
(images with a single 1), so no interpolation formula is repeated here. An output reads only the pixels that
Resize reads for it, so a NaN spreads no further than before.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.rewrites import safety
from layerlag.diagnose.rewrites.editor import Editor, Site
from layerlag.diagnose.rewrites.structure import Structure

_SCALES, _SIZES = 2, 3  # indices of Resize's inputs
# How many input pixels an output reads on each side of its position.
_REACH = {"cubic": 2, "linear": 1}
# The largest height or width for the Gather form. Finding its weights takes memory for the length squared.
_LONGEST_AXIS = 1024
# In these coordinate modes, enlarging by a whole factor uses the same weights at every pixel.
_PERIODIC = ("asymmetric", "half_pixel", "pytorch_half_pixel")


def sites(model: Structure) -> list[Site]:
    edits = ((step, _edit(model, step)) for step in model.steps("Resize"))
    return [Site([step], partial(edit, step=step)) for step, edit in edits if edit]


def _coordinates(step: Step) -> str:
    return step.attribute("coordinate_transformation_mode", "half_pixel")


def _edit(model: Structure, step: Step) -> Callable[..., None] | None:
    x, y, mode = step.proto.input[0], step.writes[0], step.attribute("mode", "nearest")
    before, after = model.fixed(x) or (), model.fixed(y) or ()
    if mode not in _REACH or model.opset < 11 or len(before) != 4 or model.dtype(x) != np.float32:
        return None
    if step.attribute("axes") or step.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    if _coordinates(step).startswith("tf_") or not (factors := _factors(model, step)):
        return None
    if safety.needs_exact_rounding(model, y):
        return None
    is_whole = factors[0] == factors[1] > 1 and factors[0] % 1 == 0
    has_special_edges = step.attribute("exclude_outside") or step.attribute("antialias")
    # An output that lies exactly on an input pixel gives the next pixel a weight of 0. At the last pixel,
    # the convolution would then compute 0 × infinity where the linear Resize doesn't.
    if mode == "linear" and (factors[0] % 2 or _coordinates(step) == "asymmetric"):
        return None
    is_nonempty = safety.has_nonempty_planes(model, x) or safety.has_nonempty_planes(model, y)
    if is_whole and _coordinates(step) in _PERIODIC and not has_special_edges and before[1] and is_nonempty:
        return partial(_as_convolution, factor=int(factors[0]))
    is_fixed = all(length and length <= _LONGEST_AXIS for length in before[2:]) and all(after[2:])
    return _as_weighted_rows if is_fixed and mode == "cubic" else None


def _factors(model: Structure, step: Step) -> list[float]:
    """The scale factors of the height and the width. Empty if they may vary, or another axis is resized."""
    x, sizes = step.proto.input[0], "".join(step.proto.input[_SIZES:])
    before, after = model.lengths.of[x], model.lengths.of.get(step.writes[0], ())
    if not set(step.activations) <= {x, sizes}:
        return []
    if not sizes:
        scales = model.constant(step.proto.input[_SCALES]).tolist()
        return scales[2:] if scales[:2] == [1, 1] else []
    is_fixed = before[:2] == after[:2] and min(*before[2:], *after[2:]) > 0
    return [new / old for new, old in zip(after[2:], before[2:], strict=True)] if is_fixed else []


def _resize(model: Structure, step: Step, planes: np.ndarray, lengths: tuple[int, int]) -> np.ndarray:
    """Runs the Resize on some 2-D planes. `lengths` is their new size, if it takes sizes and not scales."""
    values = {name: model.constant(name) for name in step.constants} | {step.proto.input[0]: planes[None]}
    if any(step.proto.input[_SIZES:]):
        values[step.proto.input[_SIZES]] = np.array([1, len(planes), *lengths], np.int64)
    return model.plan.executor.run(step.proto, values).outputs[step.writes[0]][0]


def _as_weighted_rows(editor: Editor, step: Step) -> None:
    model, x, write = editor.model, step.proto.input[0], partial(editor.add_before, step)
    (height, width), (rows, columns) = model.shape(x)[2:], model.shape(step.writes[0])[2:]
    # Each plane holds one impulse along the axis that is measured, and is constant along the other.
    impulses = np.eye(width, dtype=np.float32)[:, None, :].repeat(_short_length(height, rows), axis=1)
    across = _resize(model, step, impulses, (1, columns))[:, 0, :]
    impulses = np.eye(height, dtype=np.float32)[:, :, None].repeat(_short_length(width, columns), axis=2)
    down = _resize(model, step, impulses, (rows, 1))[:, :, 0]
    # Gather is fast only for whole rows, so the width is resized with the last two axes swapped.
    for response in (across, down):
        indices, weights = _taps(response.T)
        gathered = write("Gather", write("Transpose", x, perm=[0, 1, 3, 2]), indices, axis=2)
        x = write("Squeeze", write("MatMul", weights[:, None], gathered), [3])
    editor.replace_with_value(step, x)


def _short_length(before: int, after: int) -> int:
    """A short length for the axis that is not being measured, which is resized from `before` to `after`.

    The scale must still change that length, because onnxruntime just copies a plane that keeps its shape.
    """
    return before if before == after else min(before, -(-before // min(after, abs(after - before))) + 1)


def _taps(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns and values of each row's nonzero weights, with equally many for every row.

    A row with too few repeats some columns and divides their weights among the copies. Filling the row with
    zero weights would not do, because 0 × infinity is NaN.
    """
    most = np.count_nonzero(matrix, axis=1).max()
    indices = np.array([np.resize(np.flatnonzero(row), most) for row in matrix], np.int64)
    repeats = (indices[:, :, None] == indices[:, None]).sum(axis=2)
    return indices, (np.take_along_axis(matrix, indices, axis=1) / repeats).astype(np.float32)


def _as_convolution(editor: Editor, step: Step, factor: int) -> None:
    model, x, write = editor.model, step.proto.input[0], partial(editor.add_before, step)
    channels, reach = model.shape(x)[1], _REACH[step.attribute("mode")]
    # `leading` output pixels lie before the centre of the first input pixel.
    taps, leading = 2 * reach, 0 if _coordinates(step) == "asymmetric" else factor // 2
    impulses = np.eye(taps * taps, dtype=np.float32).reshape(-1, taps, taps)
    centre = slice((reach - 1) * factor + leading, reach * factor + leading)
    response = _resize(model, step, impulses, (taps * factor, taps * factor))[:, centre, centre]
    filters = np.tile(response.reshape(taps * taps, -1).T.reshape(-1, 1, taps, taps), (channels, 1, 1, 1))
    padded = write("Pad", x, [0, 0, *[reach - (not leading)] * 2, 0, 0, reach, reach], mode="edge")
    phases = write("Conv", padded, filters, group=channels, kernel_shape=[taps, taps])
    y = write("DepthToSpace", phases, blocksize=factor, mode="CRD")
    if leading:
        y = write("Slice", y, [factor - leading] * 2, [-leading] * 2, [2, 3])
    editor.replace_with_value(step, y)
