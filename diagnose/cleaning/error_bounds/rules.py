"""Chooses how to find the `Bounds` of each operator's outputs: by a formula, or by probing (running it).

`Bounds` give the range of a value's magnitude on any input, and its errors: how far it can move when each
stored tensor's tiny weights are zeroed. The sample is the one input that the graph is run on. Input shapes
and inputs with a default look constant on the sample, but a caller can change them, for example to make a
zero factor nonzero. So they are not treated as constants.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from layerlag.diagnose.cleaning.error_bounds import formulas, probing
from layerlag.diagnose.cleaning.error_bounds.bounds import (
    LARGEST_COUNT,
    ONE,
    ZERO,
    Bounds,
    Origin,
    either,
    exact,
    fit_to,
    from_sample,
    is_float,
    is_number,
    magnitudes,
    unbounded,
)
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.execution.steps import Executor, NodeFailed, Value
from layerlag.diagnose.model import operators
from layerlag.diagnose.model.graph import Graph, attribute, standard_op, values_read
from layerlag.diagnose.model.values import InputSpec

_KEEP_MAGNITUDE = operators.names("Abs Cast CastLike Dropout Identity Neg")
_POOLS = operators.names("AveragePool GlobalAveragePool GlobalMaxPool MaxPool")
# The integer inputs of these operators are masks and positions, and never select weights.
_ATTENTION = re.compile("Attention|RotaryEmbedding")
# A relative error above this is assumed to change the result of a step function, such as Floor, on some
# input.
_STEP_ERROR = 2.0**-22
_POINTWISE = operators.COMPARISONS | operators.names(
    "Ceil Celu Clip Elu Erf Exp Floor Gelu HardSigmoid HardSwish LeakyRelu Log Max Min Mish Pow Reciprocal"
    " Relu Round Selu Shrink Sigmoid Sign Softplus Softsign Sqrt Swish Tanh ThresholdedRelu"
)
# The operators that usually read an on/off setting.
_FLAG_READERS = operators.names("And Cast Expand If Mul Not Or Sub Where")
_SELECTIONS = operators.names("Gather Slice Split")
# These give a result of at least 1 when every operand is at least 1.
_KEEP_POSITIVE = operators.names("Add Concat Flatten Identity Mul ReduceProd Reshape Squeeze Unsqueeze")


def output_bounds(
    node: onnx.NodeProto, operands: Mapping[str, Bounds], outputs: Sequence[Value], executor: Executor
) -> list[Bounds]:
    """The bounds of each of a node's outputs. `outputs` are their values on the sample."""
    origin = max((x.origin for x in operands.values()), default=Origin.CONSTANT)
    if standard_op(node) in operators.RANDOM:
        return [from_sample(outputs[0])]
    has_errors = any(x.errors for x in operands.values())
    if not has_errors and origin == Origin.CONSTANT:
        return [exact(value) for value in outputs]
    if standard_op(node) == "Pow" and not operands[node.input[1]].is_constant:
        # A small change of the exponent changes the power by any factor.
        return [replace(unbounded(outputs[0], operands.values()), high=np.asarray(np.inf))]
    if not has_errors and origin == Origin.SHAPE:
        if sizes := _size_arithmetic(node, operands, outputs, executor):
            return sizes
    elif not has_errors and standard_op(node) == "Range":
        return [_any_count(outputs[0], ZERO, origin)]
    if not any(is_float(x.value) and x.value.size for x in operands.values()) or not (
        has_errors or any(is_float(value) and value.size for value in outputs)
    ):
        return [_from_integers(node, operands, value, origin) for value in outputs]
    try:
        results = _by_rule(node, operands, outputs, executor)
    except (CannotRun, NodeFailed):
        results = []
    # An operator may have further outputs, such as indices, that its rule says nothing of.
    results += [unbounded(value, operands.values()) for value in outputs[len(results) :]]
    return [
        _with_origin(fit_to(result, value), node, operands)
        for result, value in zip(results, outputs, strict=True)
    ]


def _from_integers(
    node: onnx.NodeProto, operands: Mapping[str, Bounds], value: Value, origin: Origin
) -> Bounds:
    """Bounds for a node that reads no floats, or that writes none and has no error in its operands."""
    if origin == Origin.SHAPE and not is_float(value):
        return _any_count(value, ZERO, origin)
    if standard_op(node) not in ("Cast", "CastLike"):
        return unbounded(value, operands.values())
    source = operands[node.input[0]]
    if source.value.dtype == np.bool_:
        return Bounds(value, ONE, ZERO, source.errors, Origin.SWITCH)
    # The integers may be pixels or a mask, so take the bounds from the sample, as for a model input.
    seen = from_sample(value)
    return replace(seen, high=np.maximum(seen.high, source.high.max(initial=0)))


def _with_origin(result: Bounds, node: onnx.NodeProto, operands: Mapping[str, Bounds]) -> Bounds:
    """Sets what the result depends on, and allows for a sum of masks that cancels to zero."""
    op, origin = standard_op(node), max(x.origin for x in operands.values())
    if not is_float(result.value):
        return replace(result, origin=Origin.SWITCH)
    if origin > Origin.CONSTANT and op in formulas.PICKS:
        return replace(result, origin=Origin.SIGNAL)
    if origin == Origin.CONSTANT:
        return exact(result.value, result.errors)
    if op in _POINTWISE or op in operators.PRODUCTS or origin == Origin.SIGNAL:
        # An elementwise function of a SIGNAL gets the origin SWITCH if probing found that it saturates.
        return replace(result, origin=min(origin, result.origin) if op in _POINTWISE else Origin.SIGNAL)
    if op not in ("Add", "Sub", "Sum"):
        return replace(result, origin=origin)
    # A sum such as 1 - gate may cancel to zero. If the gate is a mask, all elements may do so at once. If it
    # comes from a saturating function such as Sigmoid, only some do.
    only_some_cancel = all(x.low.any() for x in operands.values() if not x.is_constant)
    return replace(result, low=result.low if only_some_cancel else ZERO, origin=origin, may_be_zero=True)


def _by_rule(
    node: onnx.NodeProto, operands: Mapping[str, Bounds], outputs: Sequence[Value], executor: Executor
) -> list[Bounds]:
    """The bounds of the node's first outputs, or an empty list if there is no way to bound them."""
    op, given = standard_op(node), [operands[name] for name in node.input if name]
    if not all(isinstance(value, np.ndarray) for value in (*outputs, *(x.value for x in given))):
        return []
    if not all(value.size for value in outputs) or not (given[0].value.size or op == "Concat"):
        return []
    if is_float(outputs[0]) and (result := _by_formula(node, given)):
        return [result]
    if op in ("Resize", "Upsample") and is_float(outputs[0]):
        lengths = enumerate(zip(given[0].value.shape, outputs[0].shape, strict=True))
        return [given[0].across(axis for axis, (old, new) in lengths if old != new)]
    if op in formulas.MONOTONE and is_float(given[0].value):
        return formulas.monotone(node, operands, outputs, executor)
    varying = [name for name, x in operands.items() if x.errors or not x.is_constant or x.value.size > 1]
    is_pointwise = op in _POINTWISE or (op == "Cast" and outputs[0].dtype == np.bool_)
    if is_pointwise and len(varying) == 1 and is_float(operands[varying[0]].value):
        result = probing.pointwise(node, operands, varying[0], executor)
        # Bounds have no signs, so probing assumes that Exp may get a large positive operand. That is wrong in
        # a softmax, so limit the result to 1, or to its largest value on the sample if that is higher.
        cap = np.fmax(outputs[0].max(), 1) if op == "Exp" and not _exceeds_sample(given[0]) else np.inf
        return _allow_for_step_functions([replace(result, high=np.minimum(result.high, cap))], given)
    if op in ("Clip", "Max", "Min"):
        return [either(given)]
    if op in operators.RECURRENT:
        return probing.recurrent(node, operands, executor)
    # An integer input may select which weights are read, and probing varies only the floats.
    if not _ATTENTION.search(op) and any(not is_float(x.value) and x.origin > Origin.SHAPE for x in given):
        return []
    return _allow_for_step_functions(probing.probe(node, operands, executor), given)


def _exceeds_sample(x: Bounds) -> bool:
    """Whether `x` is not a SIGNAL, and its upper bound is over twice its largest magnitude on the sample."""
    return x.origin != Origin.SIGNAL and x.high.max() > 2 * np.abs(x.value).max()


def _allow_for_step_functions(results: list[Bounds], given: Sequence[Bounds]) -> list[Bounds]:
    """Makes an error infinite if it is large in an operand but probing saw no effect on the result.

    The operator may then be a step function, such as ArgMax or Floor, and on another input the error could
    push an operand across a step.
    """
    seen = {tensor for result in results for tensor, error in result.errors.items() if error.any()}
    missed = {
        tensor: np.asarray(np.inf)
        for x in given
        for tensor, error in x.errors.items()
        if tensor not in seen and (error > _STEP_ERROR * np.maximum(x.high, 1)).any()
    }
    return [replace(result, errors={**result.errors, **missed}) for result in results]


def _by_formula(node: onnx.NodeProto, given: Sequence[Bounds]) -> Bounds | None:
    x = given[0]
    match standard_op(node):
        case op if op in _KEEP_MAGNITUDE:
            return x
        case "Add" | "Sub" | "Sum" | "Mean":
            return formulas.add(given)
        case "Mul":
            return formulas.multiply(*given)
        case "Div":
            return formulas.divide(*given)
        case "PRelu":
            return formulas.prelu(*given)
        case "BatchNormalization" if not attribute(node, "training_mode"):
            return formulas.batchnorm(node, given)
        case "MatMul":
            return formulas.matmul(*given)
        case "Gemm":
            return formulas.gemm(node, given)
        case "Conv" | "ConvTranspose":
            return formulas.convolution(node, given)
        case "Where":
            return formulas.where(*given)
        case "Concat":
            return formulas.concatenate(node, given)
        case "Transpose":
            return formulas.transpose(node, x)
        case op if op in _POOLS:
            return x.across(range(2, x.value.ndim))
    return None


def settable_constants(graph: Graph) -> set[str]:
    """The constants that a caller is expected to replace, because they are inputs with a default.

    Some exporters list every weight as an input. In such a file, only the tensors that look like on/off
    settings count: those that are all zeros or a single 1, and that one of _FLAG_READERS reads.
    """
    if graph.optional_inputs:
        return set(graph.overridable)  # this also names the pieces of a large input that was split
    switching = {
        name
        for node in graph.nodes
        if standard_op(node.proto) in _FLAG_READERS
        for name in graph.overridable.intersection(values_read(node.proto))
    }
    return {name for name in switching if _is_flag(graph.constants[name].load())}


def _is_flag(value: np.ndarray) -> bool:
    return is_number(value) and (not magnitudes(value).any() or (value.size == 1 and value.item() == 1))


def shape_bounds(node: onnx.NodeProto, declared: InputSpec | None, value: np.ndarray) -> Bounds:
    """Bounds for a Shape or Size node. `declared` is the operand's shape, with None for a dynamic axis."""
    is_dynamic = np.array(True)
    if declared and declared.shape is not None:
        lengths = declared.shape[attribute(node, "start") : attribute(node, "end")]
        is_dynamic = np.array([length is None for length in lengths], bool)
    if not is_dynamic.any():
        return exact(value)
    if node.op_type == "Size" or is_dynamic.shape != value.shape:
        is_dynamic = np.array(True)
    high = np.where(is_dynamic, np.maximum(value, LARGEST_COUNT), value)
    return Bounds(value, high, np.where(is_dynamic, ONE, value), origin=Origin.SHAPE)


def _size_arithmetic(
    node: onnx.NodeProto, operands: Mapping[str, Bounds], outputs: Sequence[Value], executor: Executor
) -> list[Bounds] | None:
    """Bounds for a node that reads only constants and shapes, or None if it does float arithmetic."""
    op, first = standard_op(node), operands.get(node.input[0])
    if first and op in ("Cast", "CastLike") and is_number(outputs[0]) and outputs[0].dtype != np.bool_:
        return [replace(first, value=outputs[0])]
    if op == "ConstantOfShape":
        return [exact(outputs[0], origin=Origin.SHAPE)]
    indices_are_fixed = all(x.is_constant for x in operands.values() if x is not first)
    if first and op in _SELECTIONS and indices_are_fixed and first.value.ndim == 1:
        return _selected_sizes(node, operands, outputs, executor)
    counts = op in ("CumSum", "Range", "ReduceSum")
    if not counts and any(is_float(x.value) and x.value.size for x in operands.values()):
        return None
    positive = op in _KEEP_POSITIVE and all((x.least >= 1).all() for x in operands.values())
    return [_any_count(value, ONE if positive else ZERO, Origin.SHAPE) for value in outputs]


def _any_count(value: Value, low: np.ndarray, origin: Origin) -> Bounds:
    """Bounds for a value that can be any count or position, or either truth value."""
    is_flag = getattr(value, "dtype", None) == np.bool_
    high = ONE if is_flag else np.asarray(magnitudes(value).max(initial=LARGEST_COUNT), np.float64)
    return Bounds(value, high, low, origin=origin)


def _selected_sizes(
    node: onnx.NodeProto, operands: Mapping[str, Bounds], outputs: Sequence[Value], executor: Executor
) -> list[Bounds]:
    """Bounds for lengths that are picked out of a shape. They are constant if the picked axes are fixed."""
    shape, feeds = operands[node.input[0]], {name: x.value for name, x in operands.items()}
    highs, lows = (
        executor.run(node, {**feeds, node.input[0]: np.array(shape.broadcast(bound), np.float64)}).outputs
        for bound in (shape.high, shape.least)
    )
    return [
        exact(value) if np.array_equal(high, low) else Bounds(value, high, low, origin=Origin.SHAPE)
        for value, high, low in zip(outputs, highs.values(), lows.values(), strict=True)
    ]
