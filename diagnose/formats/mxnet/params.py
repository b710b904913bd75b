"""Reads MXNet's .params file of weights, in every version of the format, and writes MXNet 1's version."""

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from layerlag.diagnose.formats import validation
from layerlag.diagnose.formats.extents import stored_tensor, stream_extents
from layerlag.diagnose.formats.names import without_mxnet_prefix
from layerlag.diagnose.formats.reader import Reader
from layerlag.diagnose.formats.validation import check_limit, checked_shape, damaged
from layerlag.diagnose.model.checkpoint import Checkpoint, Extent, Role, Tensor
from layerlag.kernels.floatbits import BFLOAT16
from layerlag.kernels.text import decode

_FILE_MAGIC = struct.pack("<Q", 0x112)
_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DENSE, _ROW_SPARSE, _CSR = 0, 1, 2
_NUMPY_TYPES = ("<f4", "<f8", "<f2", "u1", "<i4", "i1", "<i8", "?", "<i2", "<u2", "<u4", "<u8")
_DTYPES = (*map(np.dtype, _NUMPY_TYPES), BFLOAT16)
_LONGEST_NAME = 1 << 16


@dataclass(frozen=True)
class _Array:
    dtype: np.dtype
    shape: tuple[int, ...]
    extent: Extent

    def tensor(self, name: str) -> Tensor:
        statistic = name.endswith(("moving_mean", "moving_var", "running_mean", "running_var"))
        role: Role | None = "statistic" if statistic else None
        return stored_tensor(self.extent.path, name, self.dtype, self.shape, [self.extent], role=role)


@dataclass(frozen=True)
class _SparseArray:
    shape: tuple[int, ...]
    values: _Array
    # A row-sparse tensor has one array here, with the indices of its stored rows. A CSR tensor has two: the
    # start of each row, and the column indices.
    indices: Sequence[_Array]

    def tensor(self, name: str) -> Tensor:
        dtype, extents = self.values.dtype, (self.values.extent,)
        stream = partial(stream_extents, extents, dtype)
        return Tensor(name, dtype, self.shape, partial(self._dense, name), extents, stream)

    def _dense(self, name: str) -> np.ndarray:
        path, dtype = self.values.extent.path, self.values.dtype
        size = math.prod(self.shape) * dtype.itemsize
        check_limit(path, f"bytes for the dense form of {name}", size, validation.MAX_ACTIVATION_BYTES)
        dense, values = np.zeros(self.shape, dtype), self.values.tensor(name).load()
        places = [index.tensor(name).load() for index in self.indices]
        try:
            if len(places) == 2 and values.size:
                if places[0][0] != 0 or places[0][-1] != values.size or np.diff(places[0]).min() < 0:
                    raise ValueError
                places[0] = np.repeat(np.arange(self.shape[0]), np.diff(places[0]))
            if values.size:
                dense[tuple(places)] = values
        except (IndexError, ValueError, TypeError):
            raise damaged(path, f"the indices of the sparse tensor {name} don't fit its shape") from None
        return dense


def recognises(path: Path, head: bytes) -> bool:
    return head.startswith(_FILE_MAGIC)


def read(path: Path) -> Checkpoint:
    """List the arrays without reading their values. Arrays saved without names are called 0, 1 and so on."""
    with Reader(path) as reader:
        _, _, count = reader.unpack("<3Q", "the header")
        check_limit(path, "arrays", count, validation.MAX_TENSORS)
        arrays = [_read_record(reader, f"array {index}") for index in range(count)]
        names = _read_names(reader, count)
    tensors: dict[str, Tensor] = {}
    for index, (stored_name, array) in enumerate(zip(names, arrays, strict=True)):
        choices = (without_mxnet_prefix(stored_name), stored_name, f"{stored_name}#{index}")
        name = next((choice for choice in choices if choice not in tensors), choices[-1])
        tensors[name] = array.tensor(name)
    return Checkpoint(path, "mxnet", tensors)


def save(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write dense arrays as MXNet 1 does. Each name must already start with `arg:` or `aux:`."""
    with path.open("wb") as file:
        file.write(_FILE_MAGIC + struct.pack("<2Q", 0, len(arrays)))
        for array in arrays.values():
            file.write(struct.pack(f"<I2i{array.ndim}q", _V2, _DENSE, array.ndim, *array.shape))
            file.write(struct.pack("<3i", 1, 0, _DTYPES.index(array.dtype)))
            file.write(array.tobytes())
        file.write(struct.pack("<Q", len(arrays)))
        for name in map(str.encode, arrays):
            file.write(struct.pack("<Q", len(name)) + name)


def _read_record(reader: Reader, what: str) -> _Array | _SparseArray:
    (version,) = reader.unpack("<I", what)
    (storage,) = reader.unpack("<i", what) if version in (_V2, _V3) else (_DENSE,)
    if storage not in (_DENSE, _ROW_SPARSE, _CSR):
        raise damaged(reader.path, f"{what} has the unknown storage type {storage}")
    stored_shape = _read_shape(reader, what) if storage != _DENSE else None
    if version in (_V1, _V2, _V3):
        shape = _read_shape(reader, what)
    else:  # the oldest format has no version number, so `version` is really the rank
        check_limit(reader.path, f"axes for {what}", version, validation.MAX_RANK)
        shape = checked_shape(reader.path, what, reader.unpack(f"<{version}I", what))
    if shape is None or (not shape and version != _V3):
        return _Array(_DTYPES[0], (0,), Extent(reader.path, reader.position, 0))
    reader.skip(8, what)  # the device that it was saved from
    dtype = _read_dtype(reader, what)
    if storage == _DENSE:
        return _read_values(reader, what, dtype, shape)
    layouts = [(_read_dtype(reader, what), _read_shape(reader, what)) for _ in range(storage)]
    values = _read_values(reader, what, dtype, stored_shape or (0,))
    return _SparseArray(shape, values, [_read_values(reader, what, d, dims or (0,)) for d, dims in layouts])


def _read_shape(reader: Reader, what: str) -> tuple[int, ...] | None:
    (rank,) = reader.unpack("<i", what)
    if rank == -1:
        return None
    check_limit(reader.path, f"axes for {what}", rank % 2**32, validation.MAX_RANK)
    return checked_shape(reader.path, what, reader.unpack(f"<{rank}q", what))


def _read_dtype(reader: Reader, what: str) -> np.dtype:
    (code,) = reader.unpack("<I", what)
    if code >= len(_DTYPES):
        raise damaged(reader.path, f"{what} has the unknown element type {code}")
    return _DTYPES[code]


def _read_values(reader: Reader, what: str, dtype: np.dtype, shape: tuple[int, ...]) -> _Array:
    count = math.prod(shape)
    return _Array(dtype, shape, Extent(reader.path, reader.skip(count * dtype.itemsize, what), count))


def _read_names(reader: Reader, arrays: int) -> list[str]:
    (count,) = reader.unpack("<Q", "the list of names")
    if count == 0:
        return [str(index) for index in range(arrays)]
    if count != arrays:
        raise damaged(reader.path, f"it has {arrays:,} arrays and {count:,} names")
    names = []
    for _ in range(count):
        (length,) = reader.unpack("<Q", "the list of names")
        check_limit(reader.path, "bytes for a name", length, _LONGEST_NAME)
        names.append(decode(reader.take(length, "the list of names")))
    return names
