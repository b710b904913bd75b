"""NumPy's .npy format: a header, then the raw values of one array."""

import math
import tokenize
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from layerlag.diagnose.formats.extents import stored_tensor, write_patched
from layerlag.diagnose.formats.reader import Reader
from layerlag.diagnose.formats.validation import checked_shape, damaged
from layerlag.diagnose.model.checkpoint import Checkpoint, Extent
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.floatbits import BFLOAT16

write = write_patched


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype
    length: int  # of the header, in bytes

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_numeric(self) -> bool:
        return self.dtype.kind in "biufc" or self.dtype == BFLOAT16


def recognises(path: Path, head: bytes) -> bool:
    return head.startswith(b"\x93NUMPY")


def read(path: Path) -> Checkpoint:
    with Reader(path) as reader:
        header = read_header(path, "the array", reader.file)
        if header.dtype.kind in "SU":  # strings, such as the class labels that often lie beside a model
            return Checkpoint(path, "npy", {}, notes=(f"{path.name} holds text, and no numbers.",))
        if not header.is_numeric:
            pickled = "pickled objects, which are never loaded"
            held = pickled if header.dtype.hasobject else f"{header.dtype} values"
            raise LayerlagError(f"{path} holds {held}. Save a plain array of numbers with numpy.save.")
        reader.skip(header.length + header.size * header.dtype.itemsize, "the array")
    extents = [Extent(path, header.length, header.size)]
    tensor = stored_tensor(path, path.stem, header.dtype, header.shape, extents, fortran=header.fortran)
    return Checkpoint(path, "npy", {tensor.name: tensor})


def read_header(path: Path, name: str, stream: IO[bytes]) -> Header:
    start = stream.tell()
    try:
        old = npy_format.read_magic(stream) == (1, 0)
        parse = npy_format.read_array_header_1_0 if old else npy_format.read_array_header_2_0
        shape, fortran, dtype = parse(stream)
    except (ValueError, TypeError, LookupError, SyntaxError, RecursionError, tokenize.TokenError):
        raise damaged(path, f"the header of {name} is truncated or malformed") from None
    # NumPy has no code for bfloat16, and saves it as two opaque bytes.
    dtype = BFLOAT16 if dtype == np.dtype("V2") else dtype
    return Header(checked_shape(path, name, [int(n) for n in shape]), fortran, dtype, stream.tell() - start)
