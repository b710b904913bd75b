"""The safetensors format: a JSON header, then raw values.

The safetensors library is not used. It can't load bfloat16 into NumPy, and it doesn't give the offsets that
are needed to read a tensor in chunks or to change it in place.
"""

import math
import re
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from layerlag.diagnose.formats import validation
from layerlag.diagnose.formats.extents import stored_tensor, write_patched
from layerlag.diagnose.formats.reader import Reader, parse_json
from layerlag.diagnose.formats.validation import check_limit, checked_shape, damaged, truncated
from layerlag.diagnose.model.checkpoint import Checkpoint, Extent, Tensor

_DTYPES = {
    "BOOL": "?", "U8": "u1", "I8": "i1", "U16": "<u2", "I16": "<i2", "U32": "<u4", "I32": "<i4",
    "U64": "<u8", "I64": "<i8", "F16": "<f2", "F32": "<f4", "F64": "<f8", "C64": "<c8",
    "BF16": ml_dtypes.bfloat16, "F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz, "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}  # fmt: skip
# These types pack several values into a byte, so their tensors are read as plain bytes.
_PACKED = ("F4", "F6_E2M3", "F6_E3M2")

write = write_patched


def recognises(path: Path, head: bytes) -> bool:
    """The JSON header starts at byte 8. Byte 7 must not be text, or a plain JSON file could match."""
    return bool(re.match(rb'[^\t-~]\{\s*("|\}|$)', head[7:]))


def read(path: Path) -> Checkpoint:
    with Reader(path) as reader:
        (length,) = reader.unpack("<Q", "the header's length")
        start = reader.skip(length, "the header")
        check_limit(path, "bytes of header", length, validation.MAX_TEXT_BYTES)
        header = parse_json(path, reader.at(start, length))
    if not isinstance(header, dict):
        raise damaged(path, "its header is not a JSON object")
    header.pop("__metadata__", None)
    check_limit(path, "tensors", len(header), validation.MAX_TENSORS)
    tensors = {name: _tensor(reader, name, entry) for name, entry in header.items()}
    _check_disjoint(path, list(tensors.values()))
    return Checkpoint(path, "safetensors", tensors)


def _tensor(reader: Reader, name: str, entry: Any) -> Tensor:
    match entry:
        case {"dtype": str(code), "shape": [*dims], "data_offsets": [int(start), int(stop)]} if (
            0 <= start <= stop and all(type(length) is int for length in dims)
        ):
            shape = checked_shape(reader.path, name, [stop - start] if code in _PACKED else dims)
        case _:
            raise damaged(reader.path, f"the header's entry for {name} is malformed")
    if code not in _DTYPES and code not in _PACKED:
        raise validation.unknown_type(reader.path, name, f"dtype {code}")
    dtype = np.dtype(_DTYPES.get(code, "u1"))
    if reader.position + stop > reader.size:
        raise truncated(reader.path, name, reader.position + stop, reader.size)
    if stop - start != math.prod(shape) * dtype.itemsize:
        raise damaged(reader.path, f"{name} has the shape {list(shape)} but a size of {stop - start:,} bytes")
    extent = Extent(reader.path, reader.position + start, math.prod(shape))
    return stored_tensor(reader.path, name, dtype, shape, [extent])


def _check_disjoint(path: Path, tensors: list[Tensor]) -> None:
    end = 0
    for tensor in sorted((tensor for tensor in tensors if tensor.size), key=lambda t: t.extents[0].offset):
        if tensor.extents[0].offset < end:
            raise damaged(path, f"{tensor.name} overlaps another tensor")
        end = tensor.extents[0].offset + tensor.size * tensor.dtype.itemsize
