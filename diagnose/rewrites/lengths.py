"""The ranks and lengths that hold for every input that the model declares, and not only for the sample."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from layerlag.diagnose.execution.plan import Plan
from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.model import operators
from layerlag.diagnose.model.graph import subgraphs
from layerlag.diagnose.model.values import InputSpec

# A length that may differ from one input to the next has a name, which equal ones share, or is None.
Lengths = tuple[int | str | None, ...]

# Inference reads the values of shapes, scales and pads, and only the shapes of weights.
_LARGEST_READ = 64
_MOST_ROUNDS = 8
# The input whose length sets the rank of the output.
_RANK_INPUT = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1, "Squeeze": 1, "Unsqueeze": 1}
_ONE_RANK = operators.names("Flatten Gemm NonZero Shape Size") | operators.RECURRENT


def inferred_lengths(plan: Plan, sampled: Mapping[str, InputSpec]) -> dict[str, Lengths]:
    """Of each activation whose rank is certain.

    ONNX's inference loses the rank at many a Reshape, so it is told the sample's wherever that can't vary.
    """
    known = _inferred(plan, sampled, {})
    for _ in range(_MOST_ROUNDS):
        if not (hints := _hints(plan, sampled, known)):
            break
        known = _inferred(plan, sampled, known | hints)
    return known


def _hints(plan: Plan, sampled: Mapping[str, InputSpec], known: dict[str, Lengths]) -> dict[str, Lengths]:
    """What inference missed."""
    hints: dict[str, Lengths] = {}
    so_far = dict(known)
    for step in plan.steps:
        for name in step.writes if _keeps_rank(step, so_far) else ():
            if (shape := sampled[name].shape if name in sampled else None) is None:
                continue
            lengths = list(known.get(name, (None,) * len(shape)))
            for axis in _stated_axes(plan, step, so_far):
                lengths[axis] = shape[axis]
            if tuple(lengths) != known.get(name):
                hints[name] = so_far[name] = tuple(lengths)
    return hints


def _stated_axes(plan: Plan, step: Step, known: Mapping[str, Lengths]) -> Iterator[int]:
    """The output's axes whose lengths a constant sets: a weight's filters, or parts of a Reshape's target."""
    second = "".join(step.proto.input[1:2])
    if step.op_type in operators.PRODUCTS and second in step.constants:
        if len(plan.constants.shape(second)) > 1:
            yield -1 if step.op_type == "MatMul" else 1
    elif step.op_type == "Reshape" and (maker := plan.producers.get(second)) and maker.op_type == "Concat":
        axis = 0
        for name in maker.proto.input:
            if name in maker.constants:
                yield from axis + np.flatnonzero(plan.constants.value(name) > 0)
                axis += plan.constants.shape(name)[0]
            elif isinstance(length := known.get(name, [None])[0], int):
                axis += length
            else:
                return


def _keeps_rank(step: Step, known: Mapping[str, Lengths]) -> bool:
    op, inputs = step.op_type, [name for name in step.proto.input if name]
    if op in _ONE_RANK or (op in ("Conv", "ConvTranspose") and inputs[1] in step.constants):
        return True
    if (
        _is_opaque(step)
        or op == "GatherND"
        or (op == "Squeeze" and len(inputs) + len(step.proto.attribute) == 1)
    ):
        return False
    setting = inputs[1 if op.startswith("Reduce") else _RANK_INPUT.get(op, len(inputs)) :][:1]
    if any(name not in step.constants and not _is_fixed(known.get(name)) for name in setting):
        return False
    return op == "Reshape" or all(name in known for name in step.activations)


def numbers_of(lengths: Lengths | None) -> tuple[int | None, ...] | None:
    return None if lengths is None else tuple(n if isinstance(n, int) else None for n in lengths)


def _is_fixed(lengths: Lengths | None) -> bool:
    return lengths is not None and all(isinstance(length, int) for length in lengths)


def _is_opaque(step: Step) -> bool:
    """The shapes that a body declares are often those of the export's sample."""
    return step.op_type != step.proto.op_type or any(subgraphs(step.proto))


def _inferred(plan: Plan, sampled: Mapping[str, InputSpec], given: dict[str, Lengths]) -> dict[str, Lengths]:
    def described(spec: InputSpec, shape: Lengths | None) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(spec.name, helper.np_dtype_to_tensor_dtype(spec.dtype), shape)

    steps = [step for step in plan.steps if not _is_opaque(step)]
    graph = helper.make_graph([step.proto for step in steps], "lengths", [], [])
    for spec in plan.graph.inputs:
        named = [length or f"{spec.name}[{axis}]" for axis, length in enumerate(spec.shape or ())]
        graph.input.append(described(spec, None if spec.shape is None else tuple(named)))
    for name in dict.fromkeys(name for step in steps for name in step.constants):
        spec = plan.constants.spec(name)
        if spec.shape is not None and math.prod(plan.constants.shape(name)) <= _LARGEST_READ:
            graph.initializer.append(numpy_helper.from_array(plan.constants.value(name), name))
        else:
            graph.input.append(described(spec, spec.shape))
    for name in filter(sampled.__contains__, plan.producers):
        place = graph.input if _is_opaque(plan.producers[name]) else graph.value_info
        # The names that an earlier round made up mean nothing in this one.
        place.append(described(sampled[name], numbers_of(given.get(name))))
    opsets = [helper.make_opsetid(*opset) for opset in plan.graph.opsets.items()]
    graph = onnx.shape_inference.infer_shapes(
        helper.make_model(graph, opset_imports=opsets), data_prop=True
    ).graph
    found = {}
    for value in (*graph.input, *graph.value_info):
        tensor, seen = value.type.tensor_type, sampled[value.name].shape if value.name in sampled else None
        if seen is not None and tensor.HasField("shape") and len(tensor.shape.dim) == len(seen):
            pairs = zip(tensor.shape.dim, seen, strict=True)
            found[value.name] = tuple(
                length if axis.HasField("dim_value") and axis.dim_value == length else axis.dim_param or None
                for axis, length in pairs
            )
    return found
