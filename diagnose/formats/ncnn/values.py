"""Walks a .bin, which has no index, by the arrays that its layers take."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import ml_dtypes
import numpy as np

from layerlag.diagnose.formats.limits import checked_shape
from layerlag.diagnose.formats.ncnn.layouts import Array
from layerlag.diagnose.formats.reader import Reader
from layerlag.diagnose.formats.sharing import Claim
from layerlag.kernels.errors import LayerlagError

# Any other tag is followed by a table of floats, and then by a byte for each value that picks from it.
_TAGS = {0: "<f4", 0x0002C056: "<f4", 0x01306B47: "<f2", 0x01348B83: ml_dtypes.bfloat16, 0x000D4B38: "i1"}
_TABLE, _ALIGNMENT = 256, 4


def locate_arrays(param: Path, path: Path, arrays: Mapping[str, Array]) -> dict[str, list[Claim]]:
    """For each array, by its full name: its values first, and then the indices into those if it has any."""
    with Reader(path) as reader:
        claims = {name: list(_claims(reader, name, array)) for name, array in arrays.items()}
        if reader.position < reader.size:
            raise LayerlagError(
                f"{path} has {reader.size:,} bytes, and the layers of {param.name} take "
                f"{reader.position:,}, so the two don't belong together. Export both again."
            )
    return claims


def _claims(reader: Reader, name: str, array: Array) -> Iterator[Claim]:
    def taken(label: str, dtype: np.dtype, shape: Sequence[int]) -> Claim:
        size = math.prod(checked_shape(reader.path, label, shape)) * dtype.itemsize
        return Claim(label, dtype, shape, reader.skip(size + -size % _ALIGNMENT, label), size, array.role)

    if array.form != "tagged":
        yield taken(name, np.dtype("<f4" if array.form == "float" else "u1"), array.shape)
    elif (tag := reader.unpack("<I", name)[0]) in _TAGS:
        yield taken(name, np.dtype(_TAGS[tag]), array.shape)
    else:
        yield taken(f"{name}.table", np.dtype("<f4"), [_TABLE])._replace(role="weight")
        yield taken(name, np.dtype("u1"), array.shape)
