"""Two rewrites that give convolutions the shapes that onnxruntime has vector kernels for.

point-as-matmul applies to a ConvTranspose whose input always has a height and width of 1, as in the first
layer of an image generator. The layer must have no groups, padding or dilation:

    ConvTranspose(x, W)  =  Reshape(MatMul(Flatten(x), Flatten(W)))

regroup-filters aims at the kernel for depthwise 2-D convolutions. It makes each of these changes to a grouped
convolution if that change applies, so the result is not always depthwise or 2-D:

- repeat: a depthwise layer with several filters per channel gets a copy of the channel for each filter.
- split: a float32 layer with k input channels per group, where 1 < k < the SIMD width, becomes the sum of k
  depthwise layers, unless a later step is sensitive to rounding. The j-th layer reads channel j of each
  group. (One convolution with block-diagonal weights would carry a NaN from one group into the others.)
- lift: a 1-D layer becomes a 2-D layer of height 1.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.model.graph import Constant
from layerlag.diagnose.rewrites import safety
from layerlag.diagnose.rewrites.editor import Editor, Site, attributes
from layerlag.diagnose.rewrites.linear_layers import BIAS, WEIGHT
from layerlag.diagnose.rewrites.passes.conv1d_to_conv2d import add_height_attributes
from layerlag.diagnose.rewrites.structure import Structure


def point_sites(model: Structure) -> list[Site]:
    def applies(step: Step) -> bool:
        lengths = model.fixed(step.proto.input[0])
        padding = [*step.attribute("pads", []), *step.attribute("output_padding", [])]
        return (
            step in model.linear_layers
            and set((lengths or ())[2:]) == {1}
            and {step.attribute("group", 1), *step.attribute("dilations", [])} == {1}
            and not (any(padding) or step.attribute("output_shape"))
            and step.attribute("auto_pad", "NOTSET") in ("NOTSET", "VALID")
        )

    return [
        Site([step], partial(_as_matmul, step=step)) for step in filter(applies, model.steps("ConvTranspose"))
    ]


def _as_matmul(editor: Editor, step: Step) -> None:
    _, filters, *kernel = editor.model.shape(step.proto.input[WEIGHT])
    editor.transform(step, WEIGHT, lambda weight: weight.reshape(len(weight), -1))
    x, weight = editor.node(step).input[:BIAS]
    result = editor.add_before(step, "MatMul", editor.add_before(step, "Flatten", x), weight)
    if any(step.proto.input[BIAS:]):
        result = editor.add_before(step, "Add", result, editor.model.bias(step).repeat(math.prod(kernel)))
    editor.replace(step, "Reshape", result, [-1, filters, *kernel])


def regroup_sites(model: Structure) -> list[Site]:
    return [
        Site([step], partial(_regroup, step=step)) for step in model.linear_layers if changes(model, step)
    ]


def changes(model: Structure, step: Step) -> list[str]:
    """The changes that the layer needs, out of "repeat", "split" and "lift"."""
    groups = model.linear_layers[step].groups
    filters, inputs, *kernel = model.shape(step.proto.input[WEIGHT])
    output = step.writes[0]
    # Splitting rounds each partial sum, which is visible in float16.
    can_split = model.dtype(output) == np.float32 and not safety.needs_exact_rounding(model, output)
    needs = {
        "repeat": inputs == 1 and filters > groups,
        "split": 1 < inputs < model.lanes and can_split,
        "lift": len(kernel) == 1,
    }
    return [change for change, needed in needs.items() if needed and groups > 1]


def _input_weights(load: Callable[[], np.ndarray], index: int) -> np.ndarray:
    return load().take([index], axis=1)


def _regroup(editor: Editor, step: Step) -> None:
    model, needed = editor.model, changes(editor.model, step)
    filters, inputs, *_ = model.shape(step.proto.input[WEIGHT])
    group_of_filter = np.arange(filters, dtype=np.int64) // (filters // model.linear_layers[step].groups)
    if "lift" in needed:
        editor.add_on_input(step, "Unsqueeze", [2])
        add_height_attributes(editor, step)
        editor.add_after(step, "Squeeze", editor.rename_output(step), [2], output=step.writes[0])
    x, load = editor.node(step).input[0], editor.loader(step, WEIGHT)
    if "repeat" in needed or "split" in needed:
        editor.set_attribute(step, "group", filters)
        total, settings = "", attributes(editor.node(step))
        for index in range(inputs):
            channels = editor.add_before(step, "Gather", x, group_of_filter * inputs + index, axis=1)
            weight = Constant(partial(_input_weights, load, index))
            bias = [] if total else step.proto.input[BIAS:]
            term = editor.add_before(step, "Conv", channels, weight, *bias, **settings)
            total = editor.add_before(step, "Add", term, total) if total else term
        editor.replace_with_value(step, total)
