"""Two rewrites that compute in float32 what a CPU often runs more slowly in a narrower type.

- dequantize: a dynamically quantised Conv or MatMul becomes a float one, which reads the unquantised input.
  Its weight is (integers - zero point) · scale, and those three must be constants.
- widen-half: float16 steps (operators) run in float32. The model's inputs and outputs keep their types.

Both change the rounding of the outputs.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from onnx import TensorProto

from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.model.graph import Constant
from layerlag.diagnose.rewrites.editor import Editor, Site, attributes
from layerlag.diagnose.rewrites.structure import Structure

_FLOAT_FORM = {"ConvInteger": "Conv", "MatMulInteger": "MatMul"}
# An operator with one of these attributes states its output type, so it is left in float16.
_TYPE_ATTRIBUTES = {"dtype", "output_datatype", "output_dtype", "value"}


def dequantize_sites(model: Structure) -> list[Site]:
    return [*_unfused_sites(model), *_fused_sites(model)]


def _unfused_sites(model: Structure) -> Iterator[Site]:
    """Matches DynamicQuantizeLinear, an integer product, a Cast, and a Mul by the product of both scales."""
    for step in model.steps(*_FLOAT_FORM):
        data, weight, data_zero, weight_zero = _inputs(step, 4)
        source, cast = model.producer(data, "DynamicQuantizeLinear"), model.only_reader(step.writes[0])
        if not (source and cast and cast.op_type == "Cast" and data_zero == source.proto.output[2]):
            continue
        last = model.only_reader(cast.writes[0])
        if not last or last.op_type != "Mul" or model.dtype(last.writes[0]) != np.float32:
            continue
        scales = next(filter(None, (model.producer(name, "Mul") for name in last.activations)), None)
        if not scales or scales.activations != [source.proto.output[1]] or not scales.constants:
            continue
        (scale,) = scales.constants
        if floats := _float_weight(model, step, weight, scale, weight_zero):
            edit = partial(_replace_unfused, step=step, x=source.proto.input[0], weight=floats, last=last)
            yield Site([source, scales, step, cast, last], edit)


def _fused_sites(model: Structure) -> Iterator[Site]:
    """Matches the fused operators that onnxruntime's optimiser saves."""
    for step in model.steps("com.microsoft.DynamicQuantizeMatMul", "com.microsoft.MatMulIntegerToFloat"):
        steps = [step]
        if step.proto.op_type == "DynamicQuantizeMatMul":
            x, weight, scale, zero, bias = _inputs(step, 5)
        else:
            data, weight, data_scale, scale, data_zero, zero, bias = _inputs(step, 7)
            source = model.producer(data, "DynamicQuantizeLinear")
            if not source or list(source.proto.output) != [data, data_scale, data_zero]:
                continue
            x, steps = source.proto.input[0], [source, step]
        floats = _float_weight(model, step, weight, scale, zero)
        if floats and model.dtype(step.writes[0]) == np.float32:
            yield Site(steps, partial(_replace_fused, step=step, x=x, weight=floats, bias=bias))


def _inputs(step: Step, count: int) -> list[str]:
    return [*step.proto.input, *[""] * count][:count]


def _float_weight(model: Structure, step: Step, weight: str, scale: str, zero: str) -> Constant | None:
    """The weight as floats. None unless it is constant, with a scale and zero point per tensor or filter."""
    if not all(name in model.plan.constants for name in (weight, scale, zero) if name):
        return None
    rank, convolves = len(model.shape(weight)), step.op_type == "ConvInteger"
    by_filter = (model.shape(weight)[0], *[1] * (rank - 2)) if convolves else model.shape(weight)[-1:]
    if model.shape(scale) not in ((), (1,), by_filter, *[(1, *by_filter)] * convolves) or rank < 2:
        return None
    if zero and len(model.shape(zero)) > 1:
        return None

    def load() -> np.ndarray:
        shape = (-1, *[1] * (rank - 1)) if convolves else (-1,)
        offset = model.constant(zero).reshape(shape) if zero else 0
        return (model.constant(weight).astype(np.float32) - offset) * model.constant(scale).reshape(shape)

    return Constant(load)


def _replace_unfused(editor: Editor, step: Step, x: str, weight: Constant, last: Step) -> None:
    editor.replace(step, _FLOAT_FORM[step.op_type], x, weight, **attributes(step.proto))
    editor.replace_with_value(last, editor.rename_output(step))


def _replace_fused(editor: Editor, step: Step, x: str, weight: Constant, bias: str) -> None:
    product = editor.add_before(step, "MatMul", x, weight)
    editor.replace(step, *(("Add", product, bias) if bias else ("Identity", product)))


def float16_sites(model: Structure) -> list[Site]:
    steps = [step for step in model.plan.steps if _can_widen(model, step)]
    computes = any(step.op_type not in ("Cast", "Identity") for step in steps)
    return [Site(steps, partial(_widen, steps=steps))] if computes else []


def _can_widen(model: Structure, step: Step) -> bool:
    types = [model.dtype(name) for name in (*step.reads, *step.writes)]
    if np.dtype(np.float16) not in types or np.dtype(object) in types or step.node.has_subgraph:
        return False
    if step.op_type == "Clip" and len([name for name in step.proto.input if name]) < 3:
        return False  # an omitted bound defaults to the type's largest number, which would change
    names_type = any(entry.name in _TYPE_ATTRIBUTES for entry in step.proto.attribute)
    standard = step.proto.domain in ("", "ai.onnx") and step.op_type != "BitCast"
    return standard and not names_type


def _widen(editor: Editor, steps: Sequence[Step]) -> None:
    """Runs the steps in float32, and casts each output back to float16. The editor drops unread casts."""
    model = editor.model
    wide: dict[str, str] = {}
    for step in steps:
        for index, name in enumerate(step.proto.input):
            if not name or model.dtype(name) != np.float16:
                continue
            if name in step.constants and name not in wide:
                wide[name] = editor.store(Constant(partial(_as_float32, model, name)))
            elif name not in wide:
                wide[name] = editor.add_before(step, "Cast", name, to=TensorProto.FLOAT)
            editor.set_input(step, index, wide[name])
        if step.op_type == "Cast" and step.attribute("to") == TensorProto.FLOAT16:
            editor.set_attribute(step, "to", TensorProto.FLOAT)
        for index, name in enumerate(step.proto.output):
            if name and model.dtype(name) == np.float16:
                wide[name] = editor.rename_output(step, index)
                editor.add_after(step, "Cast", wide[name], output=name, to=TensorProto.FLOAT16)


def _as_float32(model: Structure, name: str) -> np.ndarray:
    return model.constant(name).astype(np.float32)
