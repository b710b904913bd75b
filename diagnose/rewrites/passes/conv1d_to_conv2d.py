"""lift-convolutions: writes 1-D convolutions as 2-D ones, which onnxruntime runs in a faster layout.

    Conv1d(x, W)  =  Squeeze(Conv2d(Unsqueeze(x), Unsqueeze(W))),  with a new axis of height 1

To add that axis is to "lift" a value or a step (an operator). The faster layout is the blocked one (NCHWc),
which stores the channels in blocks of one SIMD vector. The weights must be constants.

onnxruntime has no blocked ConvTranspose. So one with a stride of s becomes a Conv with s times the filters,
one set for each phase (output position modulo s), whose outputs are then interleaved and cropped. It must
have explicit pads, no groups and no dilation. Its kernel size must be a multiple of s, because padding the
weights with zeros would carry a NaN to outputs that never read it.

A blocked Conv computes a whole vector of filters even if the layer has only one, like a vocoder's last layer.
Where `_has_one_filter` allows, such a layer becomes a 1×1 Conv with a filter for each tap (kernel position).
Its outputs are shifted and summed.

Convolutions are lifted in regions, together with the elementwise steps between and after them. The values
inside a region keep the new axis, because every Squeeze converts a value out of the blocked layout.

Two other steps would leave that layout: a LeakyRelu that is not fused into a convolution, and an Add with one
operand that is not blocked. So the LeakyRelu's input, or that operand, goes through a depthwise 1×1 Conv with
weights of 1. The Conv's result is blocked, and onnxruntime fuses a LeakyRelu into it. If a constant scale and
shift come just before the LeakyRelu, they become that Conv's weights and bias.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np

from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.model import operators
from layerlag.diagnose.rewrites import safety
from layerlag.diagnose.rewrites.channelwise_operators import ELEMENTWISE
from layerlag.diagnose.rewrites.editor import Editor, Site
from layerlag.diagnose.rewrites.linear_layers import BIAS, WEIGHT
from layerlag.diagnose.rewrites.passes.fold_scales import Affine, chains
from layerlag.diagnose.rewrites.structure import Structure

_CONVOLUTIONS = ("Conv", "ConvTranspose")
_HEIGHT = 2  # the index of the new axis
_JOINS_REGION = ELEMENTWISE.keys() - {"Dropout"} | {"BatchNormalization", "Concat"}
_END = 2**63 - 1  # makes a Slice run to the end of its axis
# onnxruntime keeps the result of these operators blocked if all of their non-constant inputs are blocked.
_KEEPS_BLOCKED = {"Add", "BatchNormalization", "Concat", "HardSigmoid", "Relu", "Sigmoid", "Sum", "Tanh"}


def sites(model: Structure) -> list[Site]:
    leaders: dict[Step, Step] = {}  # a union-find forest, with one tree for each region

    def leader(step: Step) -> Step:
        while leaders[step] is not step:
            leaders[step] = leaders[leaders[step]]
            step = leaders[step]
        return step

    for step in model.plan.steps:
        earlier = [x for name in step.activations if (x := model.plan.producers.get(name)) in leaders and x]
        if _starts_region(model, step) or (earlier and _can_join(model, step)):
            leaders[step] = step
            for other in earlier:
                leaders[leader(other)] = step
    regions = defaultdict[Step, list[Step]](list)
    for step in leaders:
        regions[leader(step)].append(step)
    found = (
        Site(steps, partial(_lift, steps=steps), [step for step in steps if step.op_type in _CONVOLUTIONS])
        for steps in regions.values()
    )
    return [site for site in found if _may_gain(model, site)]


def _may_gain(model: Structure, site: Site) -> bool:
    """Whether the region has a convolution that is worth lifting.

    A lone one with one tap is a matrix product, which the blocked layout slows. It is lifted only if the
    region also has a Squeeze or Unsqueeze, which links it to 2-D layers.
    """
    taps = [model.shape(step.proto.input[WEIGHT])[-1] for step in site.focus]
    has_2d_neighbour = any(step.op_type in ("Squeeze", "Unsqueeze") for step in site.steps)
    return bool(taps) and (taps != [1] or has_2d_neighbour)


def add_height_attributes(editor: Editor, step: Step) -> None:
    """Gives a 1-D convolution the weight and the attributes of a 2-D one."""
    editor.transform(step, WEIGHT, partial(np.expand_dims, axis=_HEIGHT))
    editor.set_attribute(step, "kernel_shape", [1, editor.model.shape(step.proto.input[WEIGHT])[-1]])
    for name in ("dilations", "strides"):
        if values := step.attribute(name):
            editor.set_attribute(step, name, [1, *values])
    if pads := step.attribute("pads"):
        editor.set_attribute(step, "pads", [0, pads[0], 0, pads[1]])


def _starts_region(model: Structure, step: Step) -> bool:
    if step.op_type in operators.ACTIVATIONS:
        return any(_is_conv1d(model, x) for x in model.readers(step.writes[0])) and _can_join(model, step)
    return _is_conv1d(model, step) or _is_on_height_axis(model, step, "Squeeze")


def _is_conv1d(model: Structure, step: Step) -> bool:
    if step.op_type not in _CONVOLUTIONS or step not in model.linear_layers:
        return False
    kernel = model.shape(step.proto.input[WEIGHT])[2:]
    return len(kernel) == 1 and (step.op_type == "Conv" or _has_whole_phases(step, kernel[0]))


def _is_on_height_axis(model: Structure, step: Step, op_type: str) -> bool:
    """Whether the step is a Squeeze or Unsqueeze of the height alone, as other rewrites and exporters add."""
    if step.op_type != op_type:
        return False
    ranks = {len(model.fixed(name) or ()) for name in (step.proto.input[0], step.writes[0])}
    name = "".join(step.proto.input[1:])
    axes = model.constant(name).tolist() if name in step.constants else step.attribute("axes")
    return ranks == {3, 4} and axes in ([_HEIGHT], [-2])


def _can_join(model: Structure, step: Step) -> bool:
    """Whether the step can join a region: it computes the same when its operands have a height axis."""
    if step.op_type not in _JOINS_REGION or len(step.writes) != 1:
        return _is_on_height_axis(model, step, "Unsqueeze")
    if step.op_type == "Concat" and step.attribute("axis") not in (1, -2):
        return False
    # A step that reads a mean is part of a normalisation, which onnxruntime fuses only if it is left whole.
    if any(model.producer(name, "ReduceMean") for name in step.activations):
        return False
    ranks = {None if (lengths := model.fixed(name)) is None else len(lengths) for name in step.reads}
    return ranks <= {0, 1, 2, 3} and 3 in ranks and bool(step.attribute("spatial", 1))


def _lift(editor: Editor, steps: Sequence[Step]) -> None:
    model, lifted = editor.model, dict[str, str]()  # maps each value to its lifted version
    blocked: dict[str, str] = {}  # maps a value to a lifted version that is in the blocked layout
    for step in steps:
        source, result = step.proto.input[0], step.writes[0]
        if step.op_type == "Squeeze":
            lifted[result] = source
            if model.producer(source, "Conv"):
                blocked[result] = source
            continue
        if step.op_type == "Unsqueeze":
            editor.replace_with_value(step, lifted[source])
            continue
        for index, name in enumerate(step.proto.input[: 1 if step.op_type in _CONVOLUTIONS else None]):
            if not name or len(model.shape(name)) < 2:
                continue
            axis = len(model.shape(name)) - 1
            if name in step.constants:
                editor.transform(step, index, partial(np.expand_dims, axis=axis))
                continue
            if name not in lifted:
                lifted[name] = editor.add_before(step, "Unsqueeze", name, [axis])
            editor.set_input(step, index, lifted[name])
        if step.op_type == "Conv" and _has_one_filter(model, step):
            _as_sum_of_taps(editor, step)
        elif step.op_type == "Conv":
            add_height_attributes(editor, step)
        elif step.op_type == "ConvTranspose":
            _as_conv_and_shuffle(editor, step)
        elif step.op_type == "Concat":
            editor.set_attribute(step, "axis", 1)
        lifted[result] = editor.rename_output(step)
        editor.add_after(step, "Squeeze", lifted[result], [_HEIGHT], output=result)
        if _keep_blocked(editor, step, blocked):
            blocked[result] = lifted[result]


def _has_whole_phases(step: Step, kernel: int) -> bool:
    """Whether the ConvTranspose's padding, dilation and kernel size let it be written as a Conv."""
    (stride,), (dilation,) = step.attribute("strides", [1]), step.attribute("dilations", [1])
    is_explicit = step.attribute("auto_pad", "NOTSET") == "NOTSET" and not step.attribute("output_shape")
    return is_explicit and dilation == 1 and kernel % stride == 0 and min(_crops(step)) >= 0


def _crops(step: Step) -> tuple[int, int]:
    """How many outputs a ConvTranspose drops at its start and at its end."""
    start, end = step.attribute("pads", [0, 0])
    return start, end - step.attribute("output_padding", [0])[0]


def _as_conv_and_shuffle(editor: Editor, step: Step) -> None:
    inputs, filters, kernel = editor.model.shape(step.proto.input[WEIGHT])
    (stride,), (start, end) = step.attribute("strides", [1]), _crops(step)
    taps, add = kernel // stride, partial(editor.add_before, step)

    def by_phase(weight: np.ndarray) -> np.ndarray:
        reversed_taps = weight.reshape(inputs, filters, taps, stride)[:, :, ::-1]
        return reversed_taps.transpose(1, 3, 0, 2).reshape(filters * stride, inputs, 1, taps)

    editor.transform(step, WEIGHT, by_phase)
    if any(step.proto.input[BIAS:]):
        editor.transform(step, BIAS, lambda bias: bias.repeat(stride))
    phases = add("Conv", *editor.node(step).input, kernel_shape=[1, taps], pads=[0, taps - 1] * 2)
    shuffled = add("Transpose", add("Reshape", phases, [0, filters, stride, 0]), perm=[0, 1, 3, 2])
    # A single Reshape would need a -1 for the new length, which it can't work out for an empty batch.
    rows = add("Unsqueeze", add("Flatten", shuffled, axis=2), [1, 2])
    editor.replace(step, "Slice", add("Reshape", rows, [-1, filters, 1, 0]), [start], [-end or _END], [3])


def _has_one_filter(model: Structure, step: Step) -> bool:
    filters, inputs, taps = model.shape(step.proto.input[WEIGHT])
    is_plain = step.attribute("strides", [1]) == [1] and step.attribute("auto_pad", "NOTSET") == "NOTSET"
    is_float32 = model.dtype(step.writes[0]) == np.float32  # in float16, each tap's sum would round visibly
    applies = filters == 1 < taps and inputs >= model.lanes and is_plain and is_float32
    return applies and safety.has_nonempty_planes(model, step.proto.input[0])


def _as_sum_of_taps(editor: Editor, step: Step) -> None:
    taps, add = editor.model.shape(step.proto.input[WEIGHT])[-1], partial(editor.add_before, step)
    (gap,), (before, after) = step.attribute("dilations", [1]), step.attribute("pads", [0, 0])
    editor.transform(step, WEIGHT, lambda weight: weight.T[..., None])
    by_tap = add("Conv", *editor.node(step).input[:BIAS], kernel_shape=[1, 1])
    padded = add("Pad", by_tap, [0, 0, 0, before, 0, 0, 0, after])
    terms = [
        add("Slice", padded, [tap, tap * gap], [tap + 1, (tap + 1 - taps) * gap or _END], [1, 3])
        for tap in range(taps)
    ]
    editor.replace(step, "Sum", *terms)
    for bias in filter(None, step.proto.input[BIAS:]):
        editor.replace(step, "Add", add("Sum", *terms), bias)


def _keep_blocked(editor: Editor, step: Step, blocked: dict[str, str]) -> bool:
    """Adds the depthwise convolutions that a lifted step needs. Returns whether its result is blocked."""
    model, result, inputs = editor.model, step.writes[0], step.proto.input
    channels = (model.fixed(result) or (0, 0))[1]
    if not channels or channels % model.lanes or model.dtype(result) != np.float32:
        return False
    if step.op_type in _CONVOLUTIONS:
        return step.op_type == "Conv"

    def depthwise(value: str, chain: Affine | None = None) -> str:
        scale = np.resize(chain.scale if chain else 1, (channels, 1, 1, 1)).astype(np.float32)
        bias = [np.resize(chain.shift, channels).astype(np.float32)] if chain else []
        return editor.add_before(step, "Conv", value, scale, *bias, group=channels, kernel_shape=[1, 1])

    def can_convolve(name: str) -> bool:
        lengths = model.fixed(name) or ()
        return len(lengths) == 3 and lengths[1] == channels and safety.has_nonempty_planes(model, name)

    if step.op_type == "LeakyRelu":
        chain = model.once(_channel_scales).get(inputs[0])
        source = chain.source if chain else inputs[0]
        if model.producer(source, "Conv") and model.only_reader(source) and model.only_reader(inputs[0]):
            return True  # onnxruntime fuses the scale, the shift and the LeakyRelu into that Conv
        is_convolved = any(reader.op_type in _CONVOLUTIONS for reader in model.readers(result))
        if is_wanted := is_convolved and source in blocked and can_convolve(source):
            editor.set_input(step, 0, depthwise(blocked[source], chain))
        return is_wanted
    is_mixed = step.op_type == "Add" and not (step.constants or blocked.keys().isdisjoint(inputs))
    for index, name in enumerate(inputs) if is_mixed and all(map(can_convolve, inputs)) else ():
        if name not in blocked:
            blocked[name] = depthwise(editor.node(step).input[index])
        editor.set_input(step, index, blocked[name])
    return step.op_type in _KEEPS_BLOCKED and blocked.keys() >= set(step.activations)


def _channel_scales(model: Structure) -> dict[str, Affine]:
    """Each run of steps that scales and shifts a 3-D value per channel, by the name of its result."""
    return {chain.result: chain for chain in model.once(chains) if chain.is_along(-2)}
