"""unsigned-activations: a statically quantised model passes uint8 between its layers, instead of int8.

    (q - zero) · scale  =  ((q + 128) - (zero + 128)) · scale

x86 has an instruction that multiplies uint8 by int8, but most x86 CPUs have none for two int8 factors.
Nodes that pass int8 values to each other are rewritten together. None of those values may be an input or an
output of the model. The weights of convolutions and matrix products keep their type.

The outputs are the same on a CPU with VNNI. On any other, the fast kernel's 16-bit sums can saturate, so this
counts as a change of precision.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.model import operators
from layerlag.diagnose.rewrites.editor import Editor, Site
from layerlag.diagnose.rewrites.structure import Structure

_PRODUCTS = operators.names("QGemm QLinearConv QLinearMatMul")
_WEIGHT, _WEIGHT_ZERO = 3, 5  # the indices of the weight and its zero point among those operators' inputs
# For each operator, the indices of the inputs that hold zero points or fill values. A node must give all of
# them, because an omitted one defaults to 0 and would not be shifted by 128.
_ZERO_POINTS = {
    **dict.fromkeys(("DequantizeLinear", "Pad", "QuantizeLinear"), (2,)),
    **dict.fromkeys(("QLinearAdd", "QLinearConv", "QLinearMatMul", "QLinearMul"), (2, 5, 7)),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool"), (2, 4)),
    **dict.fromkeys(("QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax"), (2, 4)),
    "QGemm": (2, 5, 8),
    "QLinearConcat": (1,),
}
# These only move or select values.
_MOVES = operators.names(
    "Concat DepthToSpace Flatten Gather MaxPool Reshape Shape Slice Split Squeeze Transpose Unsqueeze"
)


def sites(model: Structure) -> list[Site]:
    return [
        Site(steps, partial(_make_unsigned, steps=steps), products)
        for steps in _regions(model)
        if (products := [step for step in steps if _operator(step) in _PRODUCTS])
        and all(_can_change(model, step) for step in steps)
    ]


def _operator(step: Step) -> str:
    return step.op_type.removeprefix("com.microsoft.")


def _signed_values(model: Structure, step: Step) -> list[str]:
    return [name for name in (*step.activations, *step.writes) if model.dtype(name) == np.int8]


def _regions(model: Structure) -> Iterator[list[Step]]:
    seen: set[Step] = set()
    for first in model.plan.steps:
        if first in seen or not _signed_values(model, first):
            continue
        seen.add(first)
        region = [first]
        for step in region:
            for name in _signed_values(model, step):
                near = {*model.readers(name), model.plan.producers.get(name, step)} - seen
                seen |= near
                region += near
        yield sorted(region, key=model.order.__getitem__)


def _can_change(model: Structure, step: Step) -> bool:
    op, inputs, values = _operator(step), step.proto.input, _signed_values(model, step)
    if any(name in model.plan.graph.outputs or name not in model.plan.producers for name in values):
        return False
    if op in _MOVES or (op == "Resize" and step.attribute("mode", "nearest") == "nearest"):
        return step.attribute("coordinate_transformation_mode") != "tf_crop_and_resize"
    if op not in _ZERO_POINTS or step.attribute("output_dtype"):
        return False
    has_zero_points = all(index < len(inputs) and inputs[index] for index in _ZERO_POINTS[op])
    return has_zero_points and (op not in _PRODUCTS or inputs[0] in values)


def _make_unsigned(editor: Editor, steps: Sequence[Step]) -> None:
    model = editor.model
    for step in steps:
        inputs = step.proto.input
        has_weight = _operator(step) in _PRODUCTS and inputs[_WEIGHT] in step.constants
        for index, name in enumerate(inputs):
            is_weight = has_weight and index in (_WEIGHT, _WEIGHT_ZERO)
            if name in step.constants and model.dtype(name) == np.int8 and not is_weight:
                editor.set_input(step, index, np.array(model.constant(name).astype(np.int16) + 128, np.uint8))
