"""Two rewrites that change how filters are divided among convolutions without groups.

    Concat(Conv(x, W₁), Conv(x, W₂))  =  Conv(x, Concat(W₁, W₂))

- merge-siblings: convolutions with few filters, such as a detector's heads, become one convolution followed
  by slices. They need the same input, kernel size, stride, dilation and padding. Run separately, each would
  leave SIMD lanes unused.
- split-filters: a convolution and any activation after it, whose output is only sliced along the channels,
  become one convolution for each slice. Slice and Split would make onnxruntime convert the value out of its
  fast blocked (NCHWc) layout. Each slice needs at least two vectors of channels.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.model.graph import Constant
from layerlag.diagnose.rewrites.editor import Editor, Site, attributes
from layerlag.diagnose.rewrites.linear_layers import WEIGHT, receptive_field
from layerlag.diagnose.rewrites.passes.fuse_activations import activations
from layerlag.diagnose.rewrites.structure import Structure


def sibling_sites(model: Structure) -> list[Site]:
    alike = defaultdict[tuple, list[Step]](list)
    for step in model.ungrouped_convolutions:
        if not _is_wide(model, (shape := model.shape(step.proto.input[WEIGHT]))[0]):
            alike[step.proto.input[0], receptive_field(step, shape)].append(step)
    return [Site(steps, partial(_fuse, steps=steps)) for steps in alike.values() if len(steps) > 1]


def _fuse(editor: Editor, steps: Sequence[Step]) -> None:
    model, first = editor.model, steps[0]
    weight = Constant(lambda: np.concatenate([model.constant(step.proto.input[WEIGHT]) for step in steps]))
    bias = np.concatenate([model.bias(step) for step in steps]).astype(model.dtype(first.writes[0]))
    merged = editor.add_before(first, "Conv", first.proto.input[0], weight, bias, **attributes(first.proto))
    start = 0
    for step in steps:
        end = start + model.shape(step.writes[0])[1]
        editor.replace_with_value(step, editor.add_before(step, "Slice", merged, [start], [end], [1]))
        start = end


def split_sites(model: Structure) -> list[Site]:
    if not model.steps("Slice", "Split"):
        return []
    after = {formula.root: formula.steps for formula, _ in model.once(activations)}
    found = []
    for step in model.ungrouped_convolutions:
        steps = [step, *after.get(step.writes[0], ())]
        value, slices = steps[-1].writes[0], model.readers(steps[-1].writes[0])
        is_private = all(model.is_read_only_by(inner.writes[0], {*steps, *slices}) for inner in steps)
        if is_private and slices and all(_slices_channels(model, slicer, value) for slicer in slices):
            parts = {name: channels for slicer in slices for name, channels in _parts(model, slicer).items()}
            widths = [len(channels) for channels in parts.values()]
            if sum(widths) <= model.shape(value)[1] and all(_is_wide(model, width) for width in widths):
                found.append(Site([*steps, *slices], partial(_split, steps=steps, parts=parts), slices))
    return found


def _is_wide(model: Structure, filters: int) -> bool:
    """Whether a convolution with this many filters keeps the vector units busy."""
    return filters >= 2 * model.lanes


def _slices_channels(model: Structure, step: Step, value: str) -> bool:
    is_only_input = step.activations == [value] == step.proto.input[:1]
    return is_only_input and step.op_type != "Concat" and model.sliced_axes(step) == [1]


def _parts(model: Structure, slicer: Step) -> dict[str, np.ndarray]:
    """The indices of the channels that go into each output of a Slice or Split."""
    shape = model.shape(value := slicer.activations[0])
    numbers = np.arange(shape[1], dtype=np.float32).reshape(1, -1, *[1] * (len(shape) - 2))
    values = {name: model.constant(name) for name in slicer.constants} | {value: numbers}
    outputs = model.plan.executor.run(slicer.proto, values).outputs
    return {name: part.ravel().astype(np.int64) for name, part in outputs.items()}


def _split(editor: Editor, steps: Sequence[Step], parts: Mapping[str, np.ndarray]) -> None:
    model = editor.model

    def filters_of(name: str, channels: np.ndarray) -> Constant:
        return Constant(lambda: model.constant(name)[channels])

    for name, channels in parts.items():
        slicer = model.plan.producers[name]
        editor.rename_output(slicer, list(slicer.proto.output).index(name))
        names = {old: editor.store(filters_of(old, channels)) for old in steps[0].constants}
        for step in steps:
            inputs = (names.get(old, old) for old in step.proto.input)
            output = name if step is steps[-1] else ""
            names[step.writes[0]] = editor.add_after(
                slicer, step.op_type, *inputs, output=output, **attributes(step.proto)
            )
