"""The tensors of every subgraph, and where the file holds the values and the scales of each."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from layerlag.diagnose.formats.limits import damaged, unknown_type
from layerlag.diagnose.formats.names import Names
from layerlag.diagnose.formats.sharing import Claim
from layerlag.diagnose.formats.tflite.flatbuffer import FlatTable
from layerlag.kernels.errors import LayerlagError

# By code. None is text, a handle, or several values to a byte.
_DTYPES = (
    "<f4", "<f2", "<i4", "u1", "<i8", None, "?", "<i2", "<c8", "i1", "<f8", "<c16", "<u8", None, None, "<u4",
    "<u2", None, ml_dtypes.bfloat16, None, None, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2,
)  # fmt: skip
_SHAPE, _TYPE, _BUFFER, _NAME, _QUANTISATION, _SPARSITY, _SIGNATURE, _EXTERNAL = 0, 1, 2, 3, 4, 6, 7, 10
_DATA, _OFFSET, _SIZE = 0, 1, 2
_SCALE, _DETAILS_TYPE, _DETAILS = 2, 4, 5
# The details whose first field numbers a tensor of scales.
_BLOCKWISE = (2, 3)


class Declared(NamedTuple):
    name: str
    dtype: np.dtype | None
    table: FlatTable

    @property
    def open_shape(self) -> tuple[int | None, ...]:
        lengths = self.table.integers(_SIGNATURE) or self.table.integers(_SHAPE)
        return tuple(None if length < 0 else length for length in lengths)


def declared(path: Path, tables: Sequence[FlatTable], names: Names) -> list[Declared]:
    tensors = []
    for index, table in enumerate(tables):
        name, code = names.fresh(table.text(_NAME) or f"tensor{index}"), table.number(_TYPE, "B")
        if code >= len(_DTYPES):
            raise unknown_type(path, name, f"element type {code}")
        tensors.append(Declared(name, np.dtype(kind) if (kind := _DTYPES[code]) else None, table))
    return tensors


def buffer_span(buffer: FlatTable) -> tuple[int, int]:
    """A model over 2 GB keeps its values past the flatbuffer. An offset of 1 only reserves the field."""
    offset = buffer.number(_OFFSET, "Q")
    return (offset, buffer.number(_SIZE, "Q")) if offset > 1 else buffer.span(_DATA)


def claims(
    path: Path, tensors: Sequence[Declared], buffers: Sequence[tuple[int, int]], names: Names
) -> Iterator[Claim]:
    """Of one subgraph."""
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
            yield Claim(name, dtype, shape, *buffers[buffer], "scale" if index in scales else "weight")
        start, count = quantisation.span(_SCALE, 4) if quantisation else (0, 0)
        if count:
            yield Claim(names.fresh(f"{name}.scale"), np.dtype("<f4"), [count], start, 4 * count, "scale")
