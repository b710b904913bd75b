"""TensorFlow Lite models: their layers, inputs and stored tensors. Reading them needs no library.

TFLite operators have no names, so a layer is named after its first output. The converter joins the names of
fused layers with ";", and only the first of them is used.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import ml_dtypes
import numpy as np

from layerlag.diagnose.formats import validation
from layerlag.diagnose.formats.extents import TensorSpan, tensors_from_spans, write_patched
from layerlag.diagnose.formats.lookups import with_native_lookups
from layerlag.diagnose.formats.names import Names
from layerlag.diagnose.formats.reader import Reader
from layerlag.diagnose.formats.validation import check_limit, damaged, truncated, unknown_type
from layerlag.diagnose.model.checkpoint import Checkpoint
from layerlag.diagnose.model.network import (
    Model,
    NativeGraph,
    NativeLayer,
    Network,
    onnx_equivalents,
    with_bodies,
)
from layerlag.diagnose.model.values import InputSpec, Skipped
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.text import decode

T = TypeVar("T")

# The built-in operators, in the order of their codes.
OPERATOR_NAMES = """
ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE EMBEDDING_LOOKUP FLOOR
FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION LOGISTIC
LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1 RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH
SVDF TANH CONCAT_EMBEDDINGS SKIP_GRAM CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN
GATHER BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM
STRIDED_SLICE BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM
CAST PRELU MAXIMUM ARG_MAX MINIMUM LESS NEG PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN
TRANSPOSE_CONV SPARSE_TO_DENSE TILE EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW ARG_MIN
FAKE_QUANT REDUCE_PROD REDUCE_MAX PACK LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK REDUCE_MIN FLOOR_DIV
REDUCE_ANY SQUARE ZEROS_LIKE FILL FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR LEAKY_RELU SQUARED_DIFFERENCE
MIRROR_PAD ABS SPLIT_V UNIQUE CEIL REVERSE_V2 ADD_N GATHER_ND COS WHERE RANK ELU REVERSE_SEQUENCE MATRIX_DIAG
QUANTIZE MATRIX_SET_DIAG ROUND HARD_SWISH IF WHILE NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND
SELECT_V2 DENSIFY SEGMENT_SUM BATCH_MATMUL PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO
RFFT2D CONV_3D IMAG REAL COMPLEX_ABS HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL
CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL BUCKETIZE
RANDOM_UNIFORM MULTINOMIAL GELU DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX
UNSORTED_SEGMENT_SUM ATAN2 UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR RIGHT_SHIFT STABLEHLO_LOGISTIC
STABLEHLO_ADD STABLEHLO_DIVIDE STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM STABLEHLO_RESHAPE STABLEHLO_CLAMP
STABLEHLO_CONCATENATE STABLEHLO_BROADCAST_IN_DIM STABLEHLO_CONVOLUTION STABLEHLO_SLICE STABLEHLO_CUSTOM_CALL
STABLEHLO_REDUCE STABLEHLO_ABS STABLEHLO_AND STABLEHLO_COSINE STABLEHLO_EXPONENTIAL STABLEHLO_FLOOR
STABLEHLO_LOG STABLEHLO_MINIMUM STABLEHLO_NEGATE STABLEHLO_OR STABLEHLO_POWER STABLEHLO_REMAINDER
STABLEHLO_RSQRT STABLEHLO_SELECT STABLEHLO_SUBTRACT STABLEHLO_TANH STABLEHLO_SCATTER STABLEHLO_COMPARE
STABLEHLO_CONVERT STABLEHLO_DYNAMIC_SLICE STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_PAD STABLEHLO_IOTA
STABLEHLO_DOT_GENERAL STABLEHLO_REDUCE_WINDOW STABLEHLO_SORT STABLEHLO_WHILE STABLEHLO_GATHER
STABLEHLO_TRANSPOSE DILATE STABLEHLO_RNG_BIT_GENERATOR REDUCE_WINDOW STABLEHLO_COMPOSITE STABLEHLO_SHIFT_LEFT
STABLEHLO_CBRT STABLEHLO_CASE
""".split()  # noqa: SIM905

ONNX_OPS = onnx_equivalents(
    {
        "Conv": "CONV_2D DEPTHWISE_CONV_2D CONV_3D",
        "ConvTranspose": "TRANSPOSE_CONV CONV_3D_TRANSPOSE Convolution2DTransposeBias",
        "MatMul": "FULLY_CONNECTED BATCH_MATMUL",
        "RNN": "LSTM RNN SVDF UNIDIRECTIONAL_SEQUENCE_RNN UNIDIRECTIONAL_SEQUENCE_LSTM"
        " BIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_LSTM",
        "Cast": "CAST DEQUANTIZE DENSIFY",
        "Reshape": "RESHAPE SQUEEZE EXPAND_DIMS",
        "Concat": "CONCATENATION PACK TRANSPOSE TILE BROADCAST_TO FILL PAD PADV2",
        "Gather": "GATHER GATHER_ND EMBEDDING_LOOKUP SLICE STRIDED_SLICE",
        "Where": "SELECT SELECT_V2",
        "Add": "ADD ADD_N SUB STABLEHLO_ADD STABLEHLO_SUBTRACT",
        "Mul": "MUL PRELU SQUARE STABLEHLO_MULTIPLY",
        "Div": "DIV FLOOR_DIV FLOOR_MOD STABLEHLO_DIVIDE",
        "Reciprocal": "RSQRT STABLEHLO_RSQRT",
        "LpNormalization": "L2_NORMALIZATION",
        "Sqrt": "SQRT",
        "Log": "LOG STABLEHLO_LOG",
        "Pow": "POW STABLEHLO_POWER",
        "Max": "MAXIMUM STABLEHLO_MAXIMUM",
        "Min": "MINIMUM STABLEHLO_MINIMUM STABLEHLO_CLAMP",
        "Less": "LESS LESS_EQUAL GREATER GREATER_EQUAL EQUAL NOT_EQUAL SIGN STABLEHLO_COMPARE",
        "BitCast": "BITCAST",
    }
)

# For each operator that runs subgraphs: the number of the operator's field that holds its options table, and
# the numbers of the fields in that table that hold subgraph indices.
CALLS = {
    "IF": (4, (0, 1)),
    "WHILE": (4, (0, 1)),
    "CALL_ONCE": (4, (0,)),
    "STABLEHLO_WHILE": (12, (0, 1)),
    "STABLEHLO_COMPOSITE": (12, (1,)),
}


def in_onnx_order(op: str, operands: Sequence[T]) -> tuple[T, ...]:
    """Put the operands in ONNX's order, which differs only for a transposed convolution.

    TFLite has (output shape, weights, input, ...), and the result is (input, weights, output shape, ...).
    """
    if op in ("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE"):
        return (*operands[2::-1], *operands[3:])
    return tuple(operands)


# At most 16 times the file's size, plus 1 MiB, may be read. Many tables can point to the same child, so
# without a limit a small crafted file could take for ever to read.
_READS_PER_BYTE, _FREE_READS = 16, 1 << 20


class FlatFile(Reader):
    """Reads a FlatBuffers file with bounds checks."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._left = _READS_PER_BYTE * self.size + _FREE_READS

    def check(self, offset: int, length: int) -> None:
        if offset < 0:
            raise damaged(self.path, "a table starts before the file does")
        if offset + length > self.size:
            raise truncated(self.path, "a table or its values", offset + length, self.size)

    def read(self, offset: int, length: int) -> bytes:
        self.check(offset, length)
        self._left -= length
        if self._left < 0:
            raise damaged(self.path, "its tables refer to the same bytes again and again")
        return self.at(offset, length)

    def numbers(self, offset: int, code: str, count: int = 1) -> tuple[Any, ...]:
        data = self.read(offset, count * struct.calcsize(f"<{code}"))
        return struct.unpack(f"<{count}{code}", data)

    def follow(self, offset: int) -> int:
        return offset + self.numbers(offset, "I")[0]


class FlatTable:
    """A table in a FlatBuffers file. Fields are given by their number in the schema."""

    def __init__(self, file: FlatFile, start: int) -> None:
        self._file, self._start = file, start
        layout = start - file.numbers(start, "i")[0]
        self._places = file.numbers(layout, "H", file.numbers(layout, "H")[0] // 2)[2:]

    def number(self, field: int, code: str = "i") -> int:
        place = self._place(field)
        return self._file.numbers(place, code)[0] if place else 0

    def table(self, field: int) -> "FlatTable | None":
        place = self._place(field)
        return FlatTable(self._file, self._file.follow(place)) if place else None

    def span(self, field: int, width: int = 1) -> tuple[int, int]:
        """Where a vector's items of `width` bytes start, and how many there are."""
        if not (place := self._place(field)):
            return 0, 0
        start = self._file.follow(place)
        (count,) = self._file.numbers(start, "I")
        self._file.check(start + 4, count * width)
        return start + 4, count

    def integers(self, field: int) -> tuple[int, ...]:
        start, count = self.span(field, 4)
        return self._file.numbers(start, "i", count)

    def text(self, field: int) -> str:
        return decode(self._file.read(*self.span(field)))

    def tables(self, field: int) -> list["FlatTable"]:
        start, count = self.span(field, 4)
        return [FlatTable(self._file, self._file.follow(start + 4 * index)) for index in range(count)]

    def _place(self, field: int) -> int:
        offset = self._places[field] if field < len(self._places) else 0
        return offset and self._start + offset


# Field numbers in TFLite's schema.
_CODES, _SUBGRAPHS, _DESCRIPTION, _BUFFERS = 1, 2, 3, 4
_TENSORS, _INPUTS, _OUTPUTS, _OPERATORS, _GRAPH_NAME = range(5)
_OLD_CODE, _CUSTOM_CODE, _CODE = 0, 1, 3


write = write_patched


def recognises(path: Path, head: bytes) -> bool:
    return head[3:8] == b"\x00TFL3"


def read(path: Path) -> Checkpoint:
    return read_model(path, None).checkpoint


def read_model(graph: Path, checkpoint: Checkpoint | None) -> Model:
    with FlatFile(graph) as file:
        return _Subgraphs(graph, FlatTable(file, file.follow(0))).model()


class _Subgraphs:
    def __init__(self, path: Path, root: FlatTable) -> None:
        self._path, self._graphs = path, root.tables(_SUBGRAPHS)
        if not self._graphs:
            raise damaged(path, "it has no graph")
        # The description is often the last thing in the file, so checking its bounds detects a truncated
        # file.
        root.span(_DESCRIPTION)
        self._types = [_operator_name(code) for code in root.tables(_CODES)]
        names, buffers = Names(), [_buffer_span(buffer) for buffer in root.tables(_BUFFERS)]
        self._tensors = [_tensor_tables(path, graph.tables(_TENSORS), names) for graph in self._graphs]
        found = [span for tensors in self._tensors for span in _stored_spans(path, tensors, buffers, names)]
        self._stored, self._stored_names = tensors_from_spans(path, found)
        self._layers, self._seen = Names(), {0}

    def model(self) -> Model:
        operations, main = self._operations(0, 0), self._graphs[0]
        read = {name for item in with_bodies(operations) for name in item.reads}
        skipped = [
            self._describe_skipped(at, read) for at in range(len(self._graphs)) if at not in self._seen
        ]
        filters = {name for item in operations if item.op == "CONV_2D" for name in item.reads[1:2]}
        tensors = {
            name: replace(tensor, role="filters") if name in filters and tensor.role == "weight" else tensor
            for name, tensor in self._stored.items()
        }
        inputs = [
            InputSpec(tensor.name, np.dtype(tensor.dtype or object), tensor.declared_shape)
            for tensor in (self._at(self._tensors[0], at, "tensor") for at in main.integers(_INPUTS))
        ]
        outputs = {name: name for name in self._value_names(0, main.integers(_OUTPUTS))}
        network = Network.engine_only(
            self._path, inputs, "litert", NativeGraph(operations, outputs, -1, skipped)
        )
        return with_native_lookups(Model(Checkpoint(self._path, "tflite", tensors), network))

    def _operations(self, graph: int, depth: int) -> list[NativeLayer]:
        check_limit(self._path, "nested subgraphs", depth, validation.MAX_NESTING)
        check_limit(self._path, "layers", self._graphs[graph].span(_OPERATORS, 4)[1], validation.MAX_NODES)
        operations = []
        for place, table in enumerate(self._graphs[graph].tables(_OPERATORS)):
            op = self._at(self._types, table.number(0, "I"), "operator code")
            reads, writes = (self._value_names(graph, table.integers(field)) for field in (_INPUTS, _OUTPUTS))
            reads = in_onnx_order(op, reads)
            name = self._layers.fresh(next(filter(None, writes), op).partition(";")[0] or op)
            body = tuple(
                item for called in self._called_subgraphs(op, table) for item in self._body(called, depth + 1)
            )
            operations.append(NativeLayer(name, op, ONNX_OPS.get(op, ""), reads, writes, place, body))
        return operations

    def _called_subgraphs(self, op: str, table: FlatTable) -> list[int]:
        if op not in CALLS or not (options := table.table(CALLS[op][0])):
            return []
        indices = range(len(self._graphs))
        return [self._at(indices, options.number(field), "subgraph") for field in CALLS[op][1]]

    def _body(self, graph: int, depth: int) -> list[NativeLayer]:
        """A subgraph's layers. They are listed only under the first operator that calls it."""
        if graph in self._seen:
            return []
        self._seen.add(graph)
        return self._operations(graph, depth)

    def _describe_skipped(self, graph: int, read: set[str]) -> Skipped:
        own = [self._stored.get(self._stored_names.get(tensor.name, "")) for tensor in self._tensors[graph]]
        return Skipped(
            self._graphs[graph].text(_GRAPH_NAME) or f"subgraph {graph}",
            "only the first of the model's signatures is run",
            any(item and item.name not in read and item.size > 1 and item.dtype.kind == "f" for item in own),
        )

    def _value_names(self, graph: int, indices: Sequence[int]) -> tuple[str, ...]:
        names = ("" if at == -1 else self._at(self._tensors[graph], at, "tensor").name for at in indices)
        return tuple(self._stored_names.get(name, name) for name in names)

    def _at(self, items: Sequence[T], index: int, what: str) -> T:
        if not 0 <= index < len(items):
            raise damaged(self._path, f"it refers to {what} {index:,}, and has {len(items):,}")
        return items[index]


def _operator_name(code: FlatTable) -> str:
    number = max(code.number(_OLD_CODE, "B"), code.number(_CODE))
    builtin = OPERATOR_NAMES[number] if number < len(OPERATOR_NAMES) else f"OPERATOR_{number}"
    return code.text(_CUSTOM_CODE) or builtin


# The dtype for each of the schema's type codes. It is None for strings, for handles, and for types with
# several values in a byte.
_DTYPES = (
    "<f4", "<f2", "<i4", "u1", "<i8", None, "?", "<i2", "<c8", "i1", "<f8", "<c16", "<u8", None, None, "<u4",
    "<u2", None, ml_dtypes.bfloat16, None, None, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2,
)  # fmt: skip
_SHAPE, _TYPE, _BUFFER, _NAME, _QUANTISATION, _SPARSITY, _SIGNATURE, _EXTERNAL = 0, 1, 2, 3, 4, 6, 7, 10
_DATA, _OFFSET, _SIZE = 0, 1, 2
_SCALE, _DETAILS_TYPE, _DETAILS = 2, 4, 5
# The types of a tensor's QuantizationDetails whose first field is the index of another tensor, which holds
# the scales.
_BLOCKWISE = (2, 3)


class _TensorTable(NamedTuple):
    name: str
    dtype: np.dtype | None
    table: FlatTable

    @property
    def declared_shape(self) -> tuple[int | None, ...]:
        lengths = self.table.integers(_SIGNATURE) or self.table.integers(_SHAPE)
        return tuple(None if length < 0 else length for length in lengths)


def _tensor_tables(path: Path, tables: Sequence[FlatTable], names: Names) -> list[_TensorTable]:
    tensors = []
    for index, table in enumerate(tables):
        name, code = names.fresh(table.text(_NAME) or f"tensor{index}"), table.number(_TYPE, "B")
        if code >= len(_DTYPES):
            raise unknown_type(path, name, f"element type {code}")
        tensors.append(_TensorTable(name, np.dtype(kind) if (kind := _DTYPES[code]) else None, table))
    return tensors


def _buffer_span(buffer: FlatTable) -> tuple[int, int]:
    """A buffer's offset in the file, and its size.

    A model over 2 GB stores its values after the flatbuffer, and sets the buffer's `offset` field. An
    `offset` of 0 or 1 means that the field is unused, and that the values are in the `data` field.
    """
    offset = buffer.number(_OFFSET, "Q")
    return (offset, buffer.number(_SIZE, "Q")) if offset > 1 else buffer.span(_DATA)


def _stored_spans(
    path: Path, tensors: Sequence[_TensorTable], buffers: Sequence[tuple[int, int]], names: Names
) -> Iterator[TensorSpan]:
    """Where the values and the quantisation scales of one subgraph's tensors are stored."""
    quantised = [tensor.table.table(_QUANTISATION) for tensor in tensors]
    blockwise = [item for item in quantised if item and item.number(_DETAILS_TYPE, "B") in _BLOCKWISE]
    scales = {details.number(0) for item in blockwise if (details := item.table(_DETAILS))}
    for index, ((name, dtype, table), quantisation) in enumerate(zip(tensors, quantised, strict=True)):
        if table.number(_EXTERNAL, "I"):
            raise LayerlagError(
                f"{path} keeps {name} in another file, which layerlag does not read. "
                "Export the model with its weights inside it."
            )
        if (buffer := table.number(_BUFFER, "I")) >= max(len(buffers), 1):
            raise damaged(path, f"{name} is in buffer {buffer:,}, and there are {len(buffers):,}")
        if buffers and buffers[buffer][1]:
            shape = None if table.table(_SPARSITY) else table.integers(_SHAPE)
            yield TensorSpan(name, dtype, shape, *buffers[buffer], "scale" if index in scales else "weight")
        start, count = quantisation.span(_SCALE, 4) if quantisation else (0, 0)
        if count:
            scale_name = names.fresh(f"{name}.scale")
            yield TensorSpan(scale_name, np.dtype("<f4"), [count], start, 4 * count, "scale")
