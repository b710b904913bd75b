"""Finds every tensor of an ONNX file: in initializers, attributes, subgraphs and functions.

Each TensorProto, in any of its encodings, becomes a tensor whose values are read on demand.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce
from io import BufferedRandom
from itertools import chain
from pathlib import Path
from typing import Literal

import ml_dtypes
import numpy as np

from layerlag.diagnose.formats import protobuf, validation
from layerlag.diagnose.formats.extents import stored_tensor, streamed_tensor
from layerlag.diagnose.formats.names import Names
from layerlag.diagnose.formats.protobuf import Field, Message
from layerlag.diagnose.formats.reader import Reader, read_head
from layerlag.diagnose.formats.validation import check_limit, checked_shape, damaged, truncated
from layerlag.diagnose.model.checkpoint import Extent, Role, Tensor
from layerlag.kernels import floatbits

# Field numbers, from onnx.proto.
_NAME, _SPARSE_VALUES = 8, 1
_DIMS, _TYPE, _STRINGS, _RAW, _EXTERNAL_DATA, _LOCATION = 1, 2, 6, 9, 13, 14
_FIXED_DATA = {4: 4, 10: 8}  # float_data and double_data, with their widths
_VARINT_DATA = (5, 7, 11)
_SPARSE_INDICES, _SPARSE_DIMS = 2, 3

_DTYPES = {
    1: "<f4", 2: "u1", 3: "i1", 4: "<u2", 5: "<i2", 6: "<i4", 7: "<i8", 8: "O", 9: "?", 10: "<f2", 11: "<f8",
    12: "<u4", 13: "<u8", 14: "<c8", 15: "<c16", 16: "bfloat16", 17: "float8_e4m3fn", 18: "float8_e4m3fnuz",
    19: "float8_e5m2", 20: "float8_e5m2fnuz", 21: "uint4", 22: "int4", 23: "float4_e2m1fn",
    24: "float8_e8m0fnu", 25: "uint2", 26: "int2", 27: "float6_e2m3fn", 28: "float6_e3m2fn",
}  # fmt: skip
_PACKED_BITS = {21: 4, 22: 4, 23: 4, 25: 2, 26: 2, 27: 6, 28: 6}
_BYTE = np.dtype("u1")


@dataclass(frozen=True)
class External:
    """The external data file that holds a tensor's values."""

    path: Path
    # The "location" entry of the tensor's `external_data`, in the model's own file.
    entry: Field


def _dense_tensor(message: Message, name: str) -> tuple[Tensor, External | None]:
    path, code = message.reader.path, message.integer(_TYPE)
    if code not in _DTYPES:
        raise validation.unknown_type(path, name, f"data type {code}")
    dtype = np.dtype(getattr(ml_dtypes, _DTYPES[code], _DTYPES[code]))
    shape = checked_shape(path, name, message.integers(_DIMS))
    if dtype.hasobject:
        return _strings(message, name, shape), None
    # Types of under 8 bits are packed into bytes, except for 6-bit values that are stored as varints.
    bits = _PACKED_BITS.get(code)
    if bits and not (8 % bits and any(field in message for field in _VARINT_DATA)):
        packed, external = _tensor_from_data_fields(message, name, _BYTE, (-(-math.prod(shape) * bits // 8),))
        stream = partial(_unpack, packed, bits, dtype, math.prod(shape))
        return streamed_tensor(name, dtype, shape, stream), external
    return _tensor_from_data_fields(message, name, dtype, shape)


def _sparse_tensor(message: Message, name: str) -> Tensor:
    path = message.reader.path
    values, outside = _dense_tensor(message.child(_SPARSE_VALUES), name)
    indices, also_outside = _dense_tensor(message.child(_SPARSE_INDICES), name)
    shape = checked_shape(path, name, message.integers(_SPARSE_DIMS))
    if outside or also_outside or values.size > math.prod(shape):
        raise damaged(path, f"the sparse tensor {name} has external data, or more values than places")

    def load() -> np.ndarray:
        size = math.prod(shape) * values.dtype.itemsize
        check_limit(path, f"bytes for {name}", size, validation.MAX_ACTIVATION_BYTES)
        array, places = np.zeros(shape, values.dtype), indices.load()
        try:
            array.reshape(-1 if places.ndim == 1 else shape)[tuple(np.atleast_2d(places.T))] = values.load()
        except (IndexError, ValueError):
            raise damaged(path, f"the indices of the sparse tensor {name} don't fit it") from None
        return array

    return dataclasses.replace(values, shape=shape, load=load, stream=values.chunks, part=None)


def _tensor_from_data_fields(
    message: Message, name: str, dtype: np.dtype, shape: tuple[int, ...]
) -> tuple[Tensor, External | None]:
    reader, external = message.reader, None
    if message.integer(_LOCATION) == 1:
        extent, external = _external(message, name, math.prod(shape), dtype.itemsize)
        extents = [extent]
    elif _RAW in message:
        extents = [protobuf.extent(reader, message.all(_RAW)[-1], dtype.itemsize)]
    elif fields := [field for number in _VARINT_DATA for field in message.all(number)]:
        return _from_varints(reader.path, name, dtype, shape, fields), None
    else:
        widths = [(field, width) for number, width in _FIXED_DATA.items() for field in message.all(number)]
        if any(width * (2 if dtype.kind == "c" else 1) != dtype.itemsize for _, width in widths):
            raise damaged(reader.path, f"{name} keeps its values in the field of another data type")
        extents = [protobuf.extent(reader, field, dtype.itemsize) for field, _ in widths]
    return stored_tensor(reader.path, name, dtype, shape, extents), external


def _external(message: Message, name: str, count: int, itemsize: int) -> tuple[Extent, External]:
    path = message.reader.path
    entries = {Message(message.reader, field).text(1): field for field in message.all(_EXTERNAL_DATA)}
    settings = {key: Message(message.reader, field).text(2) for key, field in entries.items()}
    offset, length = settings.get("offset") or "0", settings.get("length") or str(count * itemsize)
    are_numbers = all(text.isdecimal() and len(text) < 20 for text in (offset, length))
    if "location" not in settings or not are_numbers:
        raise damaged(path, f"the external data of {name} has no valid location, offset and length")
    data = validation.companion(path, settings["location"], "external data file")
    end, size = int(offset) + max(int(length), count * itemsize), data.stat().st_size
    if end > size:
        validation.check_not_placeholder(data, read_head(data, 256))
        raise truncated(data, name, end, size)
    if 0 < int(length) < count * itemsize:
        raise damaged(path, f"the external data of {name} is too short for its shape")
    return Extent(data, int(offset), count), External(data, entries["location"])


def _strings(message: Message, name: str, shape: tuple[int, ...]) -> Tensor:
    values = message.texts(_STRINGS)
    if len(values) != math.prod(shape):
        raise damaged(message.reader.path, f"{name} has the shape {list(shape)} but {len(values):,} strings")
    return Tensor(name, np.dtype(object), shape, lambda: np.array(values, object).reshape(shape))


def _unpack(packed: Tensor, bits: int, dtype: np.dtype, remaining: int) -> Iterator[np.ndarray]:
    """Unpack values of fewer than 8 bits. They are stored lowest bit first, and may cross chunks."""
    width = math.lcm(bits, 8) // 8
    word, rest = np.min_scalar_type(256**width - 1).type, np.empty(0, np.uint8)
    for chunk in chain(packed.chunks(), [np.zeros(width - 1, np.uint8)]):
        raw = np.concatenate([rest, chunk])
        groups, rest = np.split(raw, [raw.size - raw.size % width])
        words = reduce(np.bitwise_or, (groups[n::width].astype(word) << word(8 * n) for n in range(width)))
        columns = [(words >> word(shift)).astype(np.uint8) for shift in range(0, 8 * width, bits)]
        codes = np.stack(columns, axis=1).ravel()[:remaining]
        remaining -= codes.size
        yield (codes & np.uint8((1 << bits) - 1)).view(dtype)


def _from_varints(
    path: Path, name: str, dtype: np.dtype, shape: tuple[int, ...], fields: list[Field]
) -> Tensor:
    """A tensor stored as one varint for each value, as integers and 8- or 16-bit floats can be."""
    mismatch = damaged(path, f"the number of values in {name} does not match its shape {list(shape)}")
    if dtype.itemsize > 8 or math.prod(shape) > sum(field.end - field.offset for field in fields):
        raise mismatch

    def pieces() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        remaining = math.prod(shape)
        with Reader(path) as reader:
            for values, edges in (piece for field in fields for piece in protobuf.varints(reader, field)):
                if (remaining := remaining - values.size) < 0:
                    break
                yield values.astype(f"u{dtype.itemsize}").view(dtype), edges
        if remaining:
            raise mismatch

    def patch(file: BufferedRandom, threshold: float) -> None:
        for values, edges in pieces():
            zeros = floatbits.raw_bits(floatbits.clamp(values, threshold))
            for index in np.flatnonzero(floatbits.nonzero_below(values, threshold)):
                file.seek(edges[index])
                file.write(protobuf.encode_varint(int(zeros[index]), int(edges[index + 1] - edges[index])))

    tensor = streamed_tensor(name, dtype, shape, lambda: (values for values, _ in pieces()))
    return dataclasses.replace(tensor, patch=patch)


# Field numbers, from onnx.proto.
_MODEL_GRAPH, _MODEL_OPSET, _MODEL_FUNCTION, _FUNCTION_NODE = 7, 8, 25, 7
_GRAPH_NODE, _GRAPH_INITIALIZER, _GRAPH_SPARSE = 1, 5, 15
_NODE_INPUT, _NODE_OUTPUT, _NODE_OP, _NODE_ATTRIBUTE = 1, 2, 4, 5
_FLOAT, _TENSOR, _GRAPH, _FLOATS, _TENSORS, _GRAPHS, _SPARSE = 2, 5, 6, 7, 10, 11, 22

# The role of an operator's input, by its index. Any other input has the role "weight".
_ROLES: dict[str, dict[int, Role]] = {
    "BatchNormalization": {3: "statistic", 4: "statistic"},
    "Conv": {1: "filters"},
    "FusedConv": {1: "filters"},
}


@dataclass(frozen=True)
class TensorEntry:
    """A tensor, and where it is in the file."""

    tensor: Tensor
    # The protobuf fields that enclose the tensor, outermost first, and then the tensor's own field.
    trail: tuple[Field, ...]
    # The name by which the graph reads the tensor. It is empty for a tensor that is only a node's setting,
    # such as ConstantOfShape's `value`. Such a tensor is left out of the model's list of weights.
    value: str
    external: External | None = None
    # What the last field of `trail` is. "tensor" is a TensorProto, "initializer" is a sparse initializer, and
    # "attribute" is a Constant node's `sparse_value`, `value_float` or `value_floats`.
    form: Literal["tensor", "initializer", "attribute"] = "tensor"


def data_files(entries: list[TensorEntry]) -> list[Path]:
    return list(dict.fromkeys(entry.external.path for entry in entries if entry.external))


def read_entries(path: Path) -> list[TensorEntry]:
    """List all tensors. Numeric values are not read, only the file's structure."""
    with Reader(path) as reader:
        model = Message(reader)
        if _MODEL_GRAPH not in model or _MODEL_OPSET not in model:
            lacking = "graph" if _MODEL_GRAPH not in model else "list of operator sets"
            raise damaged(path, f"it has no {lacking}, so it is probably truncated")
        finder = _TensorFinder(reader)
        for graph in model.all(_MODEL_GRAPH):
            finder.graph((graph,), depth=0)
        for function in model.all(_MODEL_FUNCTION):
            for node in Message(reader, function).all(_FUNCTION_NODE):
                finder.node((function, node), depth=0)
    return [finder.with_role(entry) for entry in finder.entries]


@dataclass
class _TensorFinder:
    reader: Reader
    entries: list[TensorEntry] = dataclasses.field(default_factory=list)
    names: Names = dataclasses.field(default_factory=Names)
    uses: dict[str, set[Role]] = dataclasses.field(default_factory=lambda: defaultdict(set))
    nodes: int = 0

    def graph(self, trail: tuple[Field, ...], depth: int) -> None:
        check_limit(self.reader.path, "levels of nesting of subgraphs", depth, validation.MAX_NESTING)
        for item in protobuf.fields(self.reader, trail[-1]):
            if item.number == _GRAPH_NODE:
                self.node((*trail, item), depth)
            elif item.number == _GRAPH_INITIALIZER:
                self.dense((*trail, item), None)
            elif item.number == _GRAPH_SPARSE:
                self.sparse_initializer((*trail, item))

    def node(self, trail: tuple[Field, ...], depth: int) -> None:
        self.nodes += 1
        check_limit(self.reader.path, "nodes or more", self.nodes, validation.MAX_NODES)
        node = Message(self.reader, trail[-1])
        op = node.text(_NODE_OP)
        for position, name in enumerate(node.texts(_NODE_INPUT)):
            self.uses[name].add(_ROLES.get(op, {}).get(position, "weight"))
        value = node.text(_NODE_OUTPUT) if op == "Constant" else ""
        for item in node.all(_NODE_ATTRIBUTE):
            self.attribute((*trail, item), value, depth)

    def attribute(self, trail: tuple[Field, ...], value: str, depth: int) -> None:
        attribute = Message(self.reader, trail[-1])
        for item in attribute.all(_TENSOR) + attribute.all(_TENSORS):
            self.dense((*trail, item), value)
        for item in attribute.all(_GRAPH) + attribute.all(_GRAPHS):
            self.graph((*trail, item), depth + 1)
        if not value:
            return
        if _SPARSE in attribute:
            tensor = _sparse_tensor(attribute.child(_SPARSE), self.unique_name(value))
            self.entries.append(TensorEntry(tensor, trail, value, form="attribute"))
        elif floats := attribute.all(_FLOAT) + attribute.all(_FLOATS):
            # A Constant's `value_float` or `value_floats`.
            extents = [protobuf.extent(self.reader, field, 4) for field in floats]
            shape = [] if _FLOAT in attribute else [sum(extent.count for extent in extents)]
            tensor = stored_tensor(self.reader.path, self.unique_name(value), np.dtype("<f4"), shape, extents)
            self.entries.append(TensorEntry(tensor, trail, value, form="attribute"))

    def dense(self, trail: tuple[Field, ...], value: str | None) -> None:
        message = Message(self.reader, trail[-1])
        value = message.text(_NAME) if value is None else value
        tensor, external = _dense_tensor(message, self.unique_name(value))
        self.entries.append(TensorEntry(tensor, trail, value, external))

    def sparse_initializer(self, trail: tuple[Field, ...]) -> None:
        message = Message(self.reader, trail[-1])
        value = message.child(_SPARSE_VALUES).text(_NAME)
        tensor = _sparse_tensor(message, self.unique_name(value))
        self.entries.append(TensorEntry(tensor, trail, value, form="initializer"))

    def unique_name(self, value: str) -> str:
        """Makes `value` unique, since two subgraphs may use one name. Nameless tensors all share a name."""
        check_limit(self.reader.path, "tensors or more", len(self.entries) + 1, validation.MAX_TENSORS)
        return self.names.fresh(value) if value else "an attribute"

    def with_role(self, entry: TensorEntry) -> TensorEntry:
        uses = self.uses[entry.value]
        role: Role = next(iter(uses)) if len(uses) == 1 else "weight"
        return dataclasses.replace(entry, tensor=dataclasses.replace(entry.tensor, role=role))
