"""Two rewrites that remove a Transpose.

- cancel-transposes: Transpose⁻¹(f(Transpose(x))) = f(x), where f is made of elementwise steps (operators),
  Softmax and MatMul over the channels, and nothing else reads the transposed values. A MatMul becomes a 1×1
  Conv. But Conv refuses a height or width of 0. Where that may occur, a MatMul of a 3-D value becomes Wᵀ·x
  instead, and one of a higher rank is not rewritten.
- shuffle-as-gather: a channel shuffle (Reshape, Transpose, Reshape) becomes one Gather along the channels.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.rewrites import safety
from layerlag.diagnose.rewrites.channelwise_operators import ELEMENTWISE
from layerlag.diagnose.rewrites.editor import Editor, Site
from layerlag.diagnose.rewrites.structure import Structure

LONGEST_STRETCH = 24  # the most steps in one rewritten region, with its transposes


def sites(model: Structure) -> list[Site]:
    found: list[Site] = []
    paired: set[Step] = set()
    for step in model.plan.steps:
        if step.op_type == "Transpose" and step not in paired and (region := _region(model, step)):
            found.append(Site(region, partial(_cancel, region=region)))
            paired.update(region)
    return found


def undoes(model: Structure, closing: Step, opening: Step) -> bool:
    return _permutation(model, closing) == list(np.argsort(_permutation(model, opening)))


def _region(model: Structure, opening: Step) -> list[Step]:
    """The steps from `opening` to the transposes that undo it. Empty if they can't be rewritten."""
    if not opening.attribute("perm") and model.fixed(opening.writes[0]) is None:
        return []
    permutation = _permutation(model, opening)
    region, transposed, waiting = [opening], set(opening.writes), set(model.readers(opening.writes[0]))
    while waiting and len(region) < LONGEST_STRETCH:
        waiting.remove(step := min(waiting, key=model.order.__getitem__))
        region.append(step)
        if step.op_type == "Transpose" and undoes(model, step, opening):
            continue
        if not transposed.issuperset(step.activations) or not _works_untransposed(model, step, permutation):
            return []
        transposed.update(step.writes)
        waiting.update(model.readers(step.writes[0]))
    closed = len(region) > 1 and not waiting and transposed.isdisjoint(model.plan.graph.outputs)
    needs_conv = len(permutation) > 3 and any(step.op_type == "MatMul" for step in region)
    return region if closed and (not needs_conv or _suits_conv(model, opening)) else []


def _suits_conv(model: Structure, opening: Step) -> bool:
    return safety.has_nonempty_planes(model, opening.proto.input[0])


def _works_untransposed(model: Structure, step: Step, permutation: Sequence[int]) -> bool:
    if len(step.writes) != 1 or len(model.shape(step.writes[0])) != len(permutation):
        return False
    if step.op_type == "MatMul":
        channels_last = len(permutation) > 2 and permutation[-1] == 1
        return channels_last and step in model.linear_layers and model.dtype(step.writes[0]) == np.float32
    if step.op_type in ("LogSoftmax", "Softmax"):
        # Before opset 13, these normalise over all axes from `axis` on.
        return model.opset >= 13
    return step.op_type in ELEMENTWISE


def _cancel(editor: Editor, region: Sequence[Step]) -> None:
    permutation = _permutation(editor.model, region[0])
    rank = len(permutation)

    def transpose_back(value: np.ndarray) -> np.ndarray:
        return value.reshape((1,) * (rank - value.ndim) + value.shape).transpose(np.argsort(permutation))

    for step in region:
        if step.op_type == "Transpose":
            editor.bypass(step)
        elif step.op_type == "MatMul" and not _suits_conv(editor.model, region[0]):
            editor.replace(step, "MatMul", *reversed(step.proto.input))
            editor.transform(step, 0, np.transpose)
        elif step.op_type == "MatMul":
            editor.replace(step, "Conv", *step.proto.input, kernel_shape=[1] * (rank - 2))
            editor.transform(step, 1, lambda weight: weight.T.reshape(*weight.shape[::-1], *[1] * (rank - 2)))
        elif step.op_type in ("LogSoftmax", "Softmax"):
            editor.set_attribute(step, "axis", permutation[step.attribute("axis", -1)])
        else:
            for index, name in enumerate(step.proto.input):
                if name in step.constants and math.prod(editor.model.shape(name)) > 1:
                    editor.transform(step, index, transpose_back)


def _permutation(model: Structure, transpose: Step) -> list[int]:
    return list(transpose.attribute("perm") or reversed(range(len(model.shape(transpose.writes[0])))))


def shuffle_sites(model: Structure) -> list[Site]:
    found = []
    for transpose in model.steps("Transpose"):
        first = model.producer(transpose.proto.input[0], "Reshape")
        last = model.only_reader(transpose.writes[0])
        is_reshaped = last and last.op_type == "Reshape" and last.proto.input[0] == transpose.writes[0]
        if first and last and is_reshaped and _is_shuffle(model, first, transpose, last):
            found.append(Site([first, transpose, last], partial(_shuffle_to_gather, first=first, last=last)))
    return found


def _is_shuffle(model: Structure, first: Step, transpose: Step, last: Step) -> bool:
    """Whether the steps split the channels into two axes, swap those and restore the shape, for any input."""
    whole, cut, restored = map(model.lengths.of.get, (first.proto.input[0], first.writes[0], last.writes[0]))
    if not (whole and cut and len(whole) > 2 and whole == restored):
        return False
    keeps_rest = (cut[0], *cut[3:]) == (whole[0], *whole[2:]) and min(cut[1:3]) > 0
    return keeps_rest and transpose.attribute("perm") == [0, 2, 1, *range(3, len(cut))]


def _shuffle_to_gather(editor: Editor, first: Step, last: Step) -> None:
    groups, width = editor.model.shape(first.writes[0])[1:3]
    order = np.arange(groups * width, dtype=np.int64).reshape(groups, width).T.ravel()
    editor.replace(last, "Gather", first.proto.input[0], order, axis=1)
