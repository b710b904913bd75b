"""Finds the ranks and lengths that hold for every input that a model declares, not only for one sample input.

A length is the size of one axis. ONNX's own inference is run one step (operator) at a time. This module fills
in what that leaves unknown, mostly where the graph computes a shape, and checks the results against the
sample. A number that depends on the input is represented by a symbol: a unique integer below `SYMBOL_LIMIT`.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import count

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.shape_inference import InferenceError, infer_node_outputs

from layerlag.diagnose.execution.plan import Plan
from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.model import operators
from layerlag.diagnose.model.values import InputSpec
from layerlag.diagnose.rewrites.sample_shapes import fingerprint, remembered_run

# Symbols count down from here, so that they still fit if the graph casts a shape to int32.
SYMBOL_LIMIT = -(1 << 30)
_LARGEST = 64  # the most elements in a tensor whose contents are tracked
_MOVES = operators.names("Cast Concat Gather Reshape Slice Squeeze Unsqueeze")
_ARITHMETIC = operators.names("Add Div Mul Sub")
# For each operator, the index of the input whose number of elements sets the rank of the output.
_RANK_INPUT = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1, "Squeeze": 1, "Unsqueeze": 1}
# The output of these operators has the same rank whatever the inputs are.
_FIXED_RANK = operators.names("Flatten Gemm NonZero Shape Size") | operators.RECURRENT
_Guess = list[int | None]
_Labelled = tuple[int | str, ...] | None  # a shape with a name for each varying length, or None if unknown
_inferred: dict[tuple, list[_Labelled]] = {}  # a cache for `_ask_onnx`


class SmallTensors:
    """The contents of small tensors, such as shapes, as far as they follow from shapes and constants.

    Equal symbols stand for equal numbers.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan, self._unused = plan, count(SYMBOL_LIMIT - 1, -1)
        self._values: dict[str, np.ndarray] = {}
        self._symbolic: set[str] = set()
        # The symbols that stand for the length of an axis, each with its value on the sample input.
        self.lengths: dict[int, int | None] = {}

    def new_length(self, in_sample: int | None) -> int:
        self.lengths[symbol := next(self._unused)] = in_sample
        return symbol

    def get(self, name: str) -> np.ndarray | None:
        """The contents, with any symbols. None if unknown, or if a constant looks like a symbol."""
        if name not in self._plan.constants:
            return self._values.get(name)
        value = self.known(name)
        return None if value is None or (value.dtype.kind == "i" and np.any(value <= SYMBOL_LIMIT)) else value

    def known(self, name: str) -> np.ndarray | None:
        """The tensor's contents if it is small and known to be the same for every input, or else None."""
        if name not in self._plan.constants:
            return None if name in self._symbolic else self._values.get(name)
        constants = self._plan.constants
        is_small = constants.spec(name).shape is not None and math.prod(constants.shape(name)) <= _LARGEST
        return constants.value(name) if is_small else None

    def record(self, name: str, value: np.ndarray, symbolic: bool) -> None:
        self._values[name] = value
        if symbolic and np.any(value < SYMBOL_LIMIT):
            self._symbolic.add(name)

    def follow(self, step: Step, dtype: np.dtype, shape: tuple[int, ...]) -> None:
        """Works out and records the contents of the step's only output, whose `shape` never varies."""
        name, is_integer = step.writes[0], dtype in (np.int32, np.int64)
        known = {read: self.known(read) for read in step.reads}
        is_random = step.op_type in operators.RANDOM or step.op_type == "Dropout"
        if not is_random and all(value is not None for value in known.values()):
            self.record(name, self._run(step, known), symbolic=False)
        elif is_integer:
            fresh = np.array([next(self._unused) for _ in range(math.prod(shape))], dtype).reshape(shape)
            self.record(name, self._with_symbols(step, known, fresh), symbolic=True)

    def _with_symbols(
        self, step: Step, known: Mapping[str, np.ndarray | None], fresh: np.ndarray
    ) -> np.ndarray:
        """The output of a step that reads symbols. Each unknown element takes a new symbol from `fresh`."""
        data = step.proto.input if step.op_type in {*_ARITHMETIC, "Concat"} else step.proto.input[:1]
        given = {**known, **{name: self.get(name) for name in data}}
        values = {name: v for name, v in given.items() if v is not None and v.dtype.kind == "i"}
        settings = step.proto.input[len(data) :]
        if len(values) < len(given) or any(known.get(name, 0) is None for name in settings):
            return fresh
        if step.op_type in _ARITHMETIC:
            varies = reduce(np.logical_or, (value < SYMBOL_LIMIT for value in values.values()))
            numbers = {name: np.where(v < SYMBOL_LIMIT, np.ones_like(v), v) for name, v in values.items()}
            result = self._run(step, numbers)
            return np.where(varies | (result <= SYMBOL_LIMIT), fresh, result)
        return self._run(step, values) if step.op_type in _MOVES else fresh

    def _run(self, step: Step, values: Mapping[str, np.ndarray | None]) -> np.ndarray:
        return remembered_run(self._plan, step, values, [True])[0]


class ShapeInference:
    """`of[name]` is a non-constant value's shape, with symbols. A value of uncertain rank is absent."""

    def __init__(self, plan: Plan, sampled: Mapping[str, InputSpec], opset: int) -> None:
        self._plan, self._sampled, self._opset = plan, sampled, opset
        self.tensors = SmallTensors(plan)
        self.of: dict[str, tuple[int, ...]] = {}
        self._nonzero: set[int] = set()  # lengths that can't be 0, as an earlier step would have failed
        for spec in plan.graph.inputs:
            self._record(spec.name, None if spec.shape is None else list(spec.shape))
        for step in plan.steps:
            # Skip operators outside ONNX's standard domain, and those with subgraphs. A subgraph's declared
            # shapes are often just those of the input that the model was exported with.
            if step.op_type == step.proto.op_type and not step.node.has_subgraph:
                self._follow(step)

    def _follow(self, step: Step) -> None:
        inferred, x = self._onnx_inference(step), "".join(step.proto.input[:1])
        for name in step.writes:
            seen, guess = self._sampled[name].shape if name in self._sampled else None, inferred.get(name)
            if seen is not None and guess is None and self._keeps_rank(step):
                guess = [None] * len(seen)
            if seen is not None and guess is not None and len(guess) == len(seen):
                for axis, length in self._stated_lengths(step, seen).items():
                    guess[axis] = guess[axis] if length is None else length
                for axis in self._disputed_axes(step, len(seen)):
                    guess[axis] = None
            self._record(name, guess)
        if step.op_type == "Conv":
            self._nonzero.update(self.of.get(step.writes[0], ())[2:])
        if step.op_type == "Shape" and x in self.of:
            lengths = self.of[x][step.attribute("start") : step.attribute("end")]
            self.tensors.record(step.writes[0], np.array(lengths, np.int64), symbolic=True)
        elif len(step.writes) == 1 and self._is_fixed(name := step.writes[0]) and self._is_small(name):
            self.tensors.follow(step, self._sampled[name].dtype, self.of[name])

    def _record(self, name: str, guess: _Guess | None) -> None:
        """Stores an inferred shape. A length that is unknown, or wrong for the sample, gets a new symbol."""
        seen = self._sampled[name].shape if name in self._sampled else None
        if guess is not None and seen is not None and len(guess) == len(seen):
            self.of[name] = tuple(
                length
                if length is not None and self.tensors.lengths.get(length, length) == sample
                else self.tensors.new_length(sample)
                for length, sample in zip(guess, seen, strict=True)
            )

    def _lengths(self, name: str) -> tuple[int, ...] | None:
        return self._plan.constants.shape(name) if name in self._plan.constants else self.of.get(name)

    def _is_fixed(self, name: str) -> bool:
        return (lengths := self._lengths(name)) is not None and min(lengths, default=0) >= 0

    def _is_small(self, name: str) -> bool:
        return math.prod(self.of[name]) <= _LARGEST

    def _onnx_inference(self, step: Step) -> dict[str, _Guess]:
        """The output shapes that ONNX infers, cached by operator, input types and known contents."""
        try:
            specs = {
                x: self._plan.constants.spec(x) if x in step.constants else self._sampled[x]
                for x in step.reads
            }
        except KeyError:
            return {}  # the step reads a sequence, not a tensor
        shapes = {name: self._lengths(name) for name in step.reads}
        known = {name: value for name in step.reads if (value := self.tensors.known(name)) is not None}
        # Symbols are labelled 0, 1, ... within this step, so that similar steps share one cache entry.
        symbols = dict.fromkeys(n for shape in shapes.values() for n in shape or () if n < 0)
        labels = {symbol: str(index) for index, symbol in enumerate(symbols)}
        types: dict[str, tuple[np.dtype, _Labelled]] = {
            name: (specs[name].dtype, None if shape is None else tuple(labels.get(n, n) for n in shape))
            for name, shape in shapes.items()
        }
        inputs = (name and (types[name], fingerprint(known.get(name))) for name in step.proto.input)
        if (key := (self._opset, step.node.operator, *inputs)) not in _inferred:
            _inferred[key] = _ask_onnx(step, self._opset, types, known)
        lengths: dict[int | str, int | None] = {label: symbol for symbol, label in labels.items()}
        if step.op_type == "Einsum" and not all(map(self._is_fixed, step.reads)):
            # Einsum broadcasts, but ONNX copies each length from the first operand that has the axis. So a
            # length that may be 1 is accepted only if all operands have it.
            shared = set.intersection(*(set(shape or ()) for shape in shapes.values()))
            lengths = {label: n if n in shared else None for label, n in [*lengths.items(), (1, 1)]}
        return {
            name: [lengths.get(n, None if isinstance(n, str) else n) for n in shape]
            for name, shape in zip(step.writes, _inferred[key], strict=True)
            if shape is not None
        }

    def _disputed_axes(self, step: Step, rank: int) -> list[int]:
        """The output axes whose length the operands may disagree on, so that ONNX's inference can't be used.

        ONNX takes such a length from one operand. But onnxruntime ignores the shape of an operand of Concat
        that is empty, and broadcasts the input of PRelu to its slope.
        """
        if step.op_type not in ("Concat", "PRelu"):
            return []
        shapes = [self._lengths(name) for name in step.proto.input]
        known = [(1,) * (rank - len(shape)) + shape for shape in shapes if shape is not None]
        if len(known) < len(shapes):
            return [*range(rank)]
        if step.op_type == "PRelu":
            pairs = enumerate(zip(*known, strict=True))
            return [axis for axis, (x, slope) in pairs if x <= 1 and slope not in (1, x)]
        joined = step.attribute("axis") % rank
        if all(shape[joined] > 0 for shape in known):
            return []
        return [axis for axis in range(rank) if axis != joined and len({shape[axis] for shape in known}) > 1]

    def _keeps_rank(self, step: Step) -> bool:
        """Whether the step's output has the same rank for every input."""
        op, inputs = step.op_type, [name for name in step.proto.input if name]
        if op in _FIXED_RANK or (op in ("Conv", "ConvTranspose") and inputs[1] in step.constants):
            return True
        if op == "GatherND" or (op == "Squeeze" and len(inputs) + len(step.proto.attribute) == 1):
            return False
        setting = inputs[1 if op.startswith("Reduce") else _RANK_INPUT.get(op, len(inputs)) :][:1]
        return all(map(self._is_fixed, setting)) and (
            op == "Reshape" or self.of.keys() >= set(step.activations)
        )

    def _stated_lengths(self, step: Step, seen: Sequence[int | None]) -> Mapping[int, int | None]:
        """The output lengths, by axis, that follow from a weight, a computed shape or a list of axes."""
        op, inputs = step.op_type, [*step.proto.input, "", "", ""]
        has_weight = op in operators.PRODUCTS and inputs[1] in step.constants
        if has_weight and len(self._lengths(inputs[1]) or ()) > 1:
            return {(axis := -1 if op == "MatMul" else 1): seen[axis]}
        if op == "Slice" and (axes := self.tensors.known(inputs[3])) is not None:
            return {
                axis: n for axis, n in enumerate(self.of.get(inputs[0], ())) if axis not in axes % len(seen)
            }
        target = self.tensors.get(inputs[{"ConstantOfShape": 0, "Reshape": 1, "Resize": 3}.get(op, -1)])
        is_partial = step.attribute("axes") or step.attribute("keep_aspect_ratio_policy")
        if target is None or len(target) != len(seen) or is_partial:
            return {}
        lengths = target.tolist()
        if op == "Reshape":
            before = self._lengths(inputs[0])
            asked = lengths if step.attribute("allowzero") else self._with_copied_lengths(before, lengths)
            lengths = _reshape_lengths(before, asked)
        return dict(enumerate(lengths))

    def _with_copied_lengths(self, before: Sequence[int] | None, target: list[int]) -> _Guess:
        """In a Reshape's target, 0 copies the input's length. A symbol that may be such a 0 gives None."""
        kept = dict(enumerate(before or ()))
        after = [kept.get(axis) if length == 0 else length for axis, length in enumerate(target)]
        moved = {n for axis, n in enumerate(target) if n < SYMBOL_LIMIT and kept.get(axis) != n}
        # If the target only moves the input's symbols, the Reshape fails when a moved one is 0. The exception
        # is an input with a second empty axis, and the output then holds no values.
        if Counter(n for n in after if n is None or n < 0) == Counter({n for n in kept.values() if n < 0}):
            self._nonzero |= moved
        unsure = moved - self._nonzero
        return [None if asked in unsure else n for asked, n in zip(target, after, strict=True)]


def _ask_onnx(
    step: Step, opset: int, types: Mapping[str, tuple[np.dtype, _Labelled]], known: Mapping[str, np.ndarray]
) -> list[_Labelled]:
    """The shape of each of the step's outputs, by ONNX's own inference."""
    data = {name: numpy_helper.from_array(value, name) for name, value in known.items()}
    try:
        inputs = {
            name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), shape)
            for name, (dtype, shape) in types.items()
        }
        schema, imports = onnx.defs.get_schema(step.op_type, opset), [helper.make_opsetid("", opset)]
        outputs = infer_node_outputs(schema, step.proto, inputs, data, opset_imports=imports)
    except (KeyError, onnx.defs.SchemaError, InferenceError, onnx.checker.ValidationError):
        outputs = {}  # ONNX doesn't know the operator, or rejects its inputs
    tensors = [outputs.get(name, onnx.TypeProto()).tensor_type for name in step.writes]
    return [
        tuple(axis.dim_value if axis.HasField("dim_value") else axis.dim_param for axis in tensor.shape.dim)
        if tensor.HasField("shape")
        else None
        for tensor in tensors
    ]


def _reshape_lengths(before: Sequence[int] | None, after: _Guess) -> _Guess:
    """Works out the -1 among the lengths that a Reshape asks for. It becomes None if it can't be inferred."""
    others = [length for length in after if length is not None and length != -1]
    if -1 not in after:
        return after
    rest = None
    if before is not None and len(others) == len(after) - 1 and 0 not in others:
        symbols, other_symbols = (Counter(n for n in lengths if n < 0) for lengths in (before, others))
        size, other_size = (math.prod(n for n in lengths if n >= 0) for lengths in (before, others))
        if symbols == other_symbols:
            rest = size // other_size
        elif symbols > other_symbols and (symbols - other_symbols).total() == 1 and size == other_size:
            (rest,) = symbols - other_symbols
    return [rest if length == -1 else length for length in after]
