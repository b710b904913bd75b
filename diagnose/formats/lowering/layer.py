"""Builds the ONNX nodes of one MXNet or Caffe layer, and looks up the layer's parameters.

Each of its parameters is a stored tensor, or seeded random values if the model has no weights file.
"""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache, partial
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, shape_inference

from layerlag.diagnose.formats.names import Names
from layerlag.diagnose.model.checkpoint import Tensor
from layerlag.diagnose.model.graph import Constant, Node, reshaped
from layerlag.diagnose.model.values import Shape
from layerlag.kernels.text import encode

FLOAT32 = np.dtype(np.float32)


class Role(Enum):
    """What a parameter does in its layer.

    Each member's value is the range from which random weights are drawn if the model has no weights file.
    """

    # This range is divided by the square root of the number of inputs to each output.
    FILTER = (-1.4, 1.4)
    BIAS = (-0.2, 0.2)
    GAIN = (0.6, 0.9)
    VARIANCE = (0.8, 1.2)
    SLOPE = (0.1, 0.3)
    RECURRENT = (-0.03, 0.03)


@dataclass(frozen=True)
class Parameter:
    """A weight that a graph names, with the shape that the graph declares for it, if any."""

    name: str
    declared: Shape | None = None


class Weights:
    """Looks up parameters, and records missing and misshapen ones so that one error can name them all."""

    def __init__(self, tensors: Mapping[str, Tensor] | None) -> None:
        self._tensors = tensors
        self.missing: dict[str, None] = {}
        self.misshapen: dict[str, str] = {}  # maps a parameter's name to what is wrong with its shape
        # The size that the first misshapen parameter should have had, divided by its stored size.
        self.excess = 1.0

    def shape_of(self, parameter: Parameter) -> Shape | None:
        if self._tensors is not None:
            if parameter.name in self._tensors:
                return self._tensors[parameter.name].shape
            self.missing[parameter.name] = None
        return parameter.declared

    def bind(self, name: str, shape: Shape, role: Role, view: Shape) -> tuple[Constant, np.dtype]:
        """Return the parameter, reshaped to `view`, and its element type.

        The values are random if there is no weights file. They are also random if the parameter is missing
        from the file or is not stored with `shape`, and that fault is recorded.
        """
        if self._tensors is not None:
            tensor = self._tensors.get(name)
            if tensor is None:
                self.missing[name] = None
            elif not _same_but_for_padding(tensor.shape, shape):
                if not self.misshapen:
                    self.excess = math.prod(shape) / max(tensor.size, 1)
                self.misshapen[name] = f"{name} is {format_shape(tensor.shape)} and not {format_shape(shape)}"
            else:
                return Constant.of(tensor, view), tensor.dtype
        return Constant(partial(reshaped, partial(_seeded_values, name, shape, role), view)), FLOAT32

    def has(self, name: str) -> bool:
        return name in (self._tensors or ())

    def expect_absent(self, name: str) -> None:
        """Record a mismatch if this tensor is stored, since the layer's options say that it has none."""
        if self.has(name):
            self.misshapen[name] = f"{name} is stored, but its layer's options call for no such tensor"


def format_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "a scalar"


def _seeded_values(name: str, shape: Shape, role: Role) -> np.ndarray:
    """Return random values, seeded by the parameter's name.

    The ranges in `Role` keep activations near 1 at any depth: filters and gains stop them from growing, and
    biases stop them from vanishing.
    """
    random = np.random.default_rng(zlib.crc32(encode(name)))
    divisor = math.sqrt(max(math.prod(shape[1:]), 1)) if role is Role.FILTER else 1
    low, high = (bound / divisor for bound in role.value)
    return np.asarray(random.random(shape, np.float32) * np.float32(high - low) + np.float32(low))


def _same_but_for_padding(stored: Shape, wanted: Shape) -> bool:
    """Whether two shapes match, given that old Caffe files pad every shape to four axes with 1s.

    The 1s are in front, except that a vector may have them on either side.
    """
    if len(wanted) <= 1:
        return math.prod(stored) == math.prod(wanted) == max(stored, default=1)
    rank = max(len(stored), len(wanted))
    return (1,) * (rank - len(stored)) + stored == (1,) * (rank - len(wanted)) + wanted


OPSET = 17
# A limit on a tensor's elements, since a damaged graph file can ask for any number. Real ones have far fewer.
_MAX_ELEMENTS = 2**33
_schema = cache(onnx.defs.get_schema)


class Unsupported(Exception):
    """A valid layer that can't be translated into ONNX. The message is the reason that the report gives."""


@dataclass(frozen=True)
class Value:
    """A tensor in the graph being built. `element` is its ONNX element type."""

    name: str
    shape: Shape
    element: int = TensorProto.FLOAT

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def axis(self, index: int) -> int:
        """Check an axis index that may be negative, and return it counted from the front."""
        if not -self.rank <= index < self.rank:
            raise ValueError(f"its input has no axis {index}")
        return index % self.rank


# An input of `LayerBuilder.emit`. A number becomes a float32 scalar, a sequence becomes an int64 vector, and
# None omits an optional input.
Argument = Value | float | Sequence[int] | np.ndarray | None


class LayerBuilder:
    """Collects the ONNX nodes and constants of one layer.

    The values that pass between layers are float32 and have static shapes. For a malformed layer, the methods
    raise ValueError with a message such as "it has no input", which the caller puts after the layer's name.
    """

    def __init__(
        self, name: str, op: str, operands: Sequence[Value | Parameter], weights: Weights, names: Names
    ) -> None:
        self.name = name
        self.op = op
        self.operands = operands
        self.weights = weights
        self.nodes: list[Node] = []
        self.constants: dict[str, Constant] = {}
        self._names = names
        self._vectors: dict[str, TensorProto] = {}
        self._inputs: dict[int, Value] = {}

    @property
    def x(self) -> Value:
        return self.input(0)

    @property
    def inputs(self) -> list[Value]:
        return [self.input(index) for index in range(len(self.operands))]

    def input(self, index: int) -> Value:
        """Return operand number `index`, whatever its shape. A parameter keeps its stored shape."""
        operand = self._operand(index)
        if isinstance(operand, Value):
            return operand
        if index not in self._inputs:
            shape = self.weights.shape_of(operand)
            if shape is None:
                raise Unsupported(f"the graph does not give the shape of {operand.name}")
            self._inputs[index] = self.bind(operand, shape, Role.FILTER if len(shape) == 2 else Role.GAIN)
        return self._inputs[index]

    def weight(self, index: int, shape: Shape, role: Role, view: Shape | None = None) -> Value:
        """Return an operand as `view`, or else as `shape`. A computed one needs only the size of `shape`."""
        operand = self._operand(index)
        if isinstance(operand, Parameter):
            return self.bind(operand, shape, role, view)
        if operand.size != math.prod(shape):
            raise ValueError(f"{operand.name} is {format_shape(operand.shape)} and not {format_shape(shape)}")
        return self.reshape(operand, shape if view is None else view)

    def bind(self, parameter: Parameter, shape: Shape, role: Role, view: Shape | None = None) -> Value:
        """Add a parameter as a float32 value. It must have `shape`, and is reshaped to `view`."""
        view = shape if view is None else view
        constant, dtype = self.weights.bind(parameter.name, shape, role, view)
        stored = self._add(parameter.name, constant, view, dtype)
        return stored if dtype == FLOAT32 else self.to_float(stored)

    def constant(self, values: np.ndarray) -> Value:
        value = self.lazy_constant(partial(np.asarray, values), values.shape, values.dtype)
        if values.ndim <= 1:  # shapes, axes and scales, which shape inference reads
            self._vectors[value.name] = numpy_helper.from_array(values, value.name)
        return value

    def lazy_constant(self, make: Callable[[], np.ndarray], shape: Shape, dtype: np.dtype = FLOAT32) -> Value:
        """Add a constant whose values `make` computes when they are first needed."""
        return self._add(f"{self.name}/constant", Constant(make), shape, dtype)

    def full(self, shape: Shape, fill: float) -> Value:
        return self.lazy_constant(partial(np.full, shape, fill, FLOAT32), shape)

    def emit(self, op_type: str, *arguments: Argument, **attributes: Any) -> Value:
        """Add a node with one output. Attributes that are None are left out."""
        return self.emit_many(op_type, 1, *arguments, **attributes)[0]

    def emit_many(self, op_type: str, count: int, *arguments: Argument, **attributes: Any) -> list[Value]:
        inputs = [self._value_of(argument) for argument in arguments]
        node = self._append(op_type, count, inputs, attributes)
        types = {v.name: helper.make_tensor_type_proto(v.element, v.shape) for v in inputs if v}
        vectors = {name: self._vectors[name] for name in types if name in self._vectors}
        try:
            inferred = shape_inference.infer_node_outputs(_schema(op_type, OPSET), node, types, vectors)
        except (shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            shapes = " and ".join(format_shape(value.shape) for value in inputs if value)
            raise ValueError(f"{op_type} is not defined on {shapes}") from error
        tensors = [inferred[name].tensor_type for name in node.output]
        return [
            Value(name, _check_size(tuple(dim.dim_value for dim in tensor.shape.dim)), tensor.elem_type)
            for name, tensor in zip(node.output, tensors, strict=True)
        ]

    def emit_unchecked(self, op_type: str, shape: Shape, *arguments: Argument, **attributes: Any) -> Value:
        """Add a node without shape inference, because its input or output has a data-dependent length.

        The result is given `shape`, which is not checked.
        """
        inputs = [self._value_of(argument) for argument in arguments]
        return Value(self._append(op_type, 1, inputs, attributes).output[0], shape)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        """Reshape `x`. One length in `shape` may be -1, and is then inferred."""
        known = math.prod(length for length in shape if length != -1)
        resolved = tuple(x.size // max(known, 1) if length == -1 else length for length in shape)
        if math.prod(resolved) != x.size or min(resolved, default=1) < 1 or list(shape).count(-1) > 1:
            raise ValueError(f"{format_shape(x.shape)} can't be reshaped to {format_shape(shape)}")
        return x if resolved == x.shape else self.emit("Reshape", x, resolved)

    def to_float(self, x: Value) -> Value:
        return self.emit("Cast", x, to=TensorProto.FLOAT)

    def _operand(self, index: int) -> Value | Parameter:
        if index >= len(self.operands):
            raise ValueError(f"it has {len(self.operands)} inputs and needs {index + 1}")
        return self.operands[index]

    def _value_of(self, argument: Argument) -> Value | None:
        if argument is None or isinstance(argument, Value):
            return argument
        if isinstance(argument, np.ndarray):
            return self.constant(argument)
        with np.errstate(over="ignore"):
            return self.constant(np.array(argument, np.int64 if isinstance(argument, Sequence) else FLOAT32))

    def _add(self, name: str, constant: Constant, shape: Shape, dtype: np.dtype) -> Value:
        value = Value(self._names.fresh(name), _check_size(shape), helper.np_dtype_to_tensor_dtype(dtype))
        self.constants[value.name] = constant
        return value

    def _append(
        self, op_type: str, count: int, inputs: Sequence[Value | None], attributes: dict[str, Any]
    ) -> onnx.NodeProto:
        outputs = [self._names.fresh(f"{self.name}_output") for _ in range(count)]
        name = f"{self.name}/{op_type}#{len(self.nodes)}" if self.nodes else self.name
        node = helper.make_node(op_type, [v.name if v else "" for v in inputs], outputs, name, **attributes)
        self.nodes.append(Node(self.name, self.op, node))
        return node


def _check_size(shape: Shape) -> Shape:
    if min(shape, default=1) < 1:
        lengths = [max(length, 0) for length in shape]
        raise ValueError(f"it would make an empty tensor of {format_shape(lengths)}")
    if math.prod(shape) > _MAX_ELEMENTS:
        raise ValueError(f"it would make a tensor of {format_shape(shape)}, over the limit of 2^33 values")
    return shape
