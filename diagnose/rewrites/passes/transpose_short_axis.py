"""turn-short-axes: swaps the last two axes around steps (operators) that slice a short last axis.

    f(x)  =  Transpose(g(Transpose(x))),  where g is f with the last two axes swapped

A detector's box decoding is the usual case. Along the last axis, onnxruntime copies two or four numbers at a
time. With the axes swapped, it copies whole rows. A region of Slice, Split, Concat and elementwise steps
qualifies if it slices or joins the last axis at least twice. On the sample input, its values must have at
most 8 columns and at least 256 rows.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.rewrites.channelwise_operators import ELEMENTWISE
from layerlag.diagnose.rewrites.editor import Editor, Site
from layerlag.diagnose.rewrites.structure import SLICE_AXES, Structure

_WIDEST, _FEWEST_ROWS = 8, 256


def sites(model: Structure) -> list[Site]:
    regions: dict[Step, list[Step]] = {}
    for step in model.steps("Concat", "Slice", "Split", *ELEMENTWISE):
        producers = (model.plan.producers.get(name) for name in step.activations)
        joined = {
            member: None for producer in producers if producer in regions for member in regions[producer]
        }
        if (joined or _slices_last_axis(model, step)) and _can_transpose(model, step):
            members = [*sorted(joined, key=model.order.__getitem__), step]
            regions |= dict.fromkeys(members, members)
    distinct = (members for step, members in regions.items() if step is members[0])
    worthwhile = (steps for steps in distinct if sum(_slices_last_axis(model, step) for step in steps) > 1)
    return [Site(steps, partial(_transpose, steps=steps)) for steps in worthwhile]


def _slices_last_axis(model: Structure, step: Step) -> bool:
    return len(model.shape(step.writes[0])) - 1 in (model.sliced_axes(step) or ())


def _data(step: Step) -> Sequence[str]:
    """The step's data inputs, without settings such as bounds and axes."""
    return step.proto.input[:1] if step.op_type in ("Clip", "Dropout", "Slice", "Split") else step.proto.input


def _can_transpose(model: Structure, step: Step) -> bool:
    values = [*(name for name in _data(step) if name not in step.constants), *step.writes]
    rank = len(model.shape(step.writes[0]))
    if rank < 2 or any(len(model.fixed(name) or ()) != rank for name in values):
        return False
    is_short = all(
        model.shape(name)[-1] <= _WIDEST and model.shape(name)[-2] >= _FEWEST_ROWS for name in values
    )
    return is_short and model.sliced_axes(step) is not None and set(step.activations) <= set(_data(step))


def _transpose(editor: Editor, steps: Sequence[Step]) -> None:
    """Runs the steps with the last two axes swapped, and adds a Transpose to swap each output back."""
    model = editor.model
    rank = len(model.shape(steps[0].writes[0]))
    swapped = [*range(rank - 2), rank - 1, rank - 2]
    transposed: dict[str, str] = {}
    for step in steps:
        for index, name in enumerate(_data(step)):
            if name not in step.constants:
                if name not in transposed:
                    transposed[name] = editor.add_before(step, "Transpose", name, perm=swapped)
                editor.set_input(step, index, transposed[name])
            elif model.shape(name):
                editor.transform(step, index, lambda value: np.atleast_2d(value).swapaxes(-1, -2))
        axes = [swapped[axis] for axis in model.sliced_axes(step) or ()]
        if step.op_type == "Slice" and model.opset >= 10:
            editor.set_input(step, SLICE_AXES, np.array(axes, model.dtype(step.proto.input[SLICE_AXES])))
        elif axes:
            editor.set_attribute(step, *(("axes", axes) if step.op_type == "Slice" else ("axis", axes[0])))
        for index, name in enumerate(step.writes):
            transposed[name] = editor.rename_output(step, index)
            # This Reshape changes nothing, but stops onnxruntime from cancelling the two transposes.
            same = editor.add_after(step, "Reshape", transposed[name], np.zeros(rank, np.int64))
            editor.add_after(step, "Transpose", same, output=name, perm=swapped)
