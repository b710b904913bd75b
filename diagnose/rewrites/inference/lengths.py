"""ONNX's inference, a step at a time, helped on wherever it gives up: at most computed shapes."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from layerlag.diagnose.execution.plan import Plan
from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.model import operators
from layerlag.diagnose.model.graph import subgraphs
from layerlag.diagnose.model.values import InputSpec
from layerlag.diagnose.rewrites.inference.contents import LARGEST, Contents

# The input whose length sets the rank of the output.
_RANK_INPUT = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1, "Squeeze": 1, "Unsqueeze": 1}
_ONE_RANK = operators.names("Flatten Gemm NonZero Shape Size") | operators.RECURRENT
_Guess = list[int | None]


class Lengths:
    """`of` has each activation whose rank is certain, with a code for each length that may vary."""

    def __init__(self, plan: Plan, sampled: Mapping[str, InputSpec], opset: int) -> None:
        self._plan, self._sampled, self._opset = plan, sampled, opset
        self.contents = Contents(plan)
        self.of: dict[str, tuple[int, ...]] = {}
        for spec in plan.graph.inputs:
            self._settle(spec.name, None if spec.shape is None else list(spec.shape))
        for step in plan.steps:
            # The shapes that a body declares are often those of the export's sample.
            if step.op_type == step.proto.op_type and not any(subgraphs(step.proto)):
                self._follow(step)

    def _follow(self, step: Step) -> None:
        inferred, x = self._inferred(step), "".join(step.proto.input[:1])
        for name in step.writes:
            seen, guess = self._sampled[name].shape if name in self._sampled else None, inferred.get(name)
            if seen is not None and guess is None and self._keeps_rank(step):
                guess = [None] * len(seen)
            if seen is not None and guess is not None and len(guess) == len(seen):
                for axis, length in self._stated(step, seen).items():
                    guess[axis] = guess[axis] if length is None else length
            self._settle(name, guess)
        if step.op_type == "Shape" and x in self.of:
            lengths = self.of[x][step.attribute("start") : step.attribute("end")]
            self.contents.note(step.writes[0], np.array(lengths, np.int64), coded=True)
        elif (
            len(step.writes) == 1
            and self._is_fixed(name := step.writes[0])
            and math.prod(self.of[name]) <= LARGEST
        ):
            self.contents.follow(step, self._sampled[name].dtype, self.of[name])

    def _settle(self, name: str, guess: _Guess | None) -> None:
        """Whatever the sample contradicts is dropped."""
        seen = self._sampled[name].shape if name in self._sampled else None
        if guess is not None and seen is not None and len(guess) == len(seen):
            self.of[name] = tuple(
                length
                if length is not None and (length == sample or length in self.contents.lengths)
                else self.contents.new_length()
                for length, sample in zip(guess, seen, strict=True)
            )

    def _lengths(self, name: str) -> tuple[int, ...] | None:
        return self._plan.constants.shape(name) if name in self._plan.constants else self.of.get(name)

    def _is_fixed(self, name: str) -> bool:
        return (lengths := self._lengths(name)) is not None and min(lengths, default=0) >= 0

    def _inferred(self, step: Step) -> dict[str, _Guess]:
        known = {name: self.contents.known(name) for name in step.reads}
        data = {
            name: numpy_helper.from_array(value, name) for name, value in known.items() if value is not None
        }
        try:
            types = {name: self._type(name) for name in step.reads}
            schema, imports = (
                onnx.defs.get_schema(step.op_type, self._opset),
                [helper.make_opsetid("", self._opset)],
            )
            outputs = onnx.shape_inference.infer_node_outputs(
                schema, step.proto, types, data, opset_imports=imports
            )
        except (
            KeyError,
            onnx.defs.SchemaError,
            onnx.shape_inference.InferenceError,
            onnx.checker.ValidationError,
        ):
            return {}  # a sequence, or an operator that only the engine knows
        codes = {str(length): length for name in step.activations for length in self.of.get(name, ())}
        return {
            name: [
                axis.dim_value if axis.HasField("dim_value") else codes.get(axis.dim_param)
                for axis in kind.tensor_type.shape.dim
            ]
            for name, kind in outputs.items()
            if kind.tensor_type.HasField("shape")
        }

    def _type(self, name: str) -> onnx.TypeProto:
        spec = self._plan.constants.spec(name) if name in self._plan.constants else self._sampled[name]
        lengths = self._lengths(name)
        shape = None if lengths is None else [length if length >= 0 else str(length) for length in lengths]
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(spec.dtype), shape)

    def _keeps_rank(self, step: Step) -> bool:
        op, inputs = step.op_type, [name for name in step.proto.input if name]
        if op in _ONE_RANK or (op in ("Conv", "ConvTranspose") and inputs[1] in step.constants):
            return True
        if op == "GatherND" or (op == "Squeeze" and len(inputs) + len(step.proto.attribute) == 1):
            return False
        setting = inputs[1 if op.startswith("Reduce") else _RANK_INPUT.get(op, len(inputs)) :][:1]
        return all(map(self._is_fixed, setting)) and (
            op == "Reshape" or self.of.keys() >= set(step.activations)
        )

    def _stated(self, step: Step, seen: Sequence[int | None]) -> Mapping[int, int | None]:
        """The lengths of the output that a weight, a computed shape or a list of axes sets."""
        op, inputs = step.op_type, [*step.proto.input, "", "", ""]
        if (
            op in operators.PRODUCTS
            and inputs[1] in step.constants
            and len(self._plan.constants.shape(inputs[1])) > 1
        ):
            return {(axis := -1 if op == "MatMul" else 1): seen[axis]}
        if op == "Slice" and (axes := self.contents.known(inputs[3])) is not None:
            return {
                axis: n for axis, n in enumerate(self.of.get(inputs[0], ())) if axis not in axes % len(seen)
            }
        target = self.contents.get(inputs[{"ConstantOfShape": 0, "Reshape": 1, "Resize": 3}.get(op, -1)])
        if (
            target is None
            or len(target) != len(seen)
            or step.attribute("axes")
            or step.attribute("keep_aspect_ratio_policy")
        ):
            return {}
        if op == "Reshape":
            return dict(
                enumerate(
                    _reshaped(self._lengths(inputs[0]), target.tolist(), step.attribute("allowzero", 0))
                )
            )
        return dict(enumerate(target.tolist()))


def _reshaped(before: Sequence[int] | None, target: list[int], allows_zero: bool) -> _Guess:
    kept = dict(enumerate(before or ()))
    after = [
        kept.get(axis) if length == 0 and not allows_zero else length for axis, length in enumerate(target)
    ]
    others = [length for length in after if length is not None and length != -1]
    if -1 not in after:
        return after
    rest = None
    if before is not None and len(others) == len(after) - 1 and 0 not in others:
        codes, other_codes = (Counter(n for n in lengths if n < 0) for lengths in (before, others))
        size, other_size = (math.prod(n for n in lengths if n >= 0) for lengths in (before, others))
        if codes == other_codes:
            rest = size // other_size
        elif codes > other_codes and (codes - other_codes).total() == 1 and size == other_size:
            (rest,) = codes - other_codes
    return [rest if length == -1 else length for length in after]
