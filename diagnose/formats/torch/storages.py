"""Finds where a PyTorch checkpoint keeps its values, without importing torch or unpickling anything.

A storage is a buffer in the file, and a tensor is a strided view of a storage.
"""

import math
import pickletools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from io import BufferedRandom
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np

from layerlag.diagnose.formats import archive, validation
from layerlag.diagnose.formats.extents import load_extents, stream_extents
from layerlag.diagnose.formats.reader import Reader
from layerlag.diagnose.formats.validation import check_limit, checked_shape, damaged
from layerlag.diagnose.model.checkpoint import Extent, Role, Tensor
from layerlag.kernels import floatbits
from layerlag.kernels.errors import LayerlagError

_Operations = list[tuple[str, Any]]


class ZipStorages:
    """The zip format, in which each storage is the member `data/KEY`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        members = records(path)
        self._members = {name[5:]: member for name, member in members.items() if name.startswith("data/")}
        if "data.pkl" not in members:
            raise damaged(path, "it has no data.pkl")
        check_readable_in_place(path, members, self._members.values())
        check_limit(path, "bytes of pickle", members["data.pkl"].info.file_size, validation.MAX_TEXT_BYTES)
        with archive.open_member(path, members["data.pkl"]) as stream:
            self._keys = _keys_in_order(_read_opcodes(path, stream), self._members)

    def offsets(self, sizes: Sequence[int]) -> list[int]:
        """The file offset of each storage. `sizes` has their sizes in bytes, in torch.load's order."""
        # torch.load passes an empty storage to its callback once for each use, and any other storage only
        # once. So only the storages that aren't empty can be matched with the keys by their order.
        filled = [self._members[key] for key in self._keys if self._members[key].info.file_size]
        if [member.info.file_size for member in filled] != [size for size in sizes if size]:
            raise damaged(self._path, "the sizes of its storages don't match their records")
        remaining = iter(filled)
        return [next(remaining).offset if size else 0 for size in sizes]


class LegacyStorages:
    """The legacy format: five pickles, and then each storage as a count followed by its values.

    The fourth pickle is the saved object, and the fifth lists the storages' keys in file order.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        with Reader(path) as reader:
            *_, content, listing = [_read_opcodes(path, reader.file) for _ in range(5)]
            self._start = reader.file.tell()
        self._stored = [argument for _, argument in listing if isinstance(argument, str)]
        self._keys = _keys_in_order(content, set(self._stored))

    def offsets(self, sizes: Sequence[int]) -> list[int]:
        if not len(sizes) == len(self._keys) == len(self._stored):
            raise damaged(self._path, "its storages don't match their records")
        size_of, offset_of = dict(zip(self._keys, sizes, strict=True)), {}
        with Reader(self._path) as reader:
            reader.position = self._start
            for key in self._stored:
                reader.skip(8, "a storage's length")
                offset_of[key] = reader.skip(size_of[key], "a storage")
        return [offset_of[key] for key in self._keys]


def records(path: Path, inside: archive.Member | None = None) -> dict[str, archive.Member]:
    """The zip's members, by their names without the top folder that torch puts them all in."""
    return {member.info.filename.split("/", 1)[-1]: member for member in archive.members(path, inside)}


def check_readable_in_place(
    path: Path, members: Mapping[str, archive.Member], storages: Iterable[archive.Member]
) -> None:
    """Refuse storages that are compressed or big-endian, since their bytes can't be used as they are."""
    if any(member.compressed for member in storages) or _is_big_endian(path, members):
        raise LayerlagError(
            f"{path} was zipped again, or saved on a big-endian machine. Load and save it afresh in torch."
        )


def _is_big_endian(path: Path, members: Mapping[str, archive.Member]) -> bool:
    if "byteorder" not in members:
        return False
    with archive.open_member(path, members["byteorder"]) as stream:
        return stream.read(3) == b"big"


def _read_opcodes(path: Path, stream: IO[bytes]) -> _Operations:
    try:
        return [(opcode.name, argument) for opcode, argument, _ in pickletools.genops(stream)]
    except (ValueError, OverflowError, MemoryError):
        raise damaged(path, "its pickle is truncated or malformed") from None


def _keys_in_order(operations: _Operations, keys: Collection[str]) -> list[str]:
    """The storages' keys, in the order in which the pickle first uses them.

    The pickle refers to a storage with a tuple that holds the key, followed by the opcode BINPERSID.
    """
    used: dict[str, None] = {}
    pending: list[str] = []
    for name, argument in operations:
        if name == "MARK":
            pending = []
        elif name == "BINPERSID":
            used |= dict.fromkeys(pending[:1])
        elif isinstance(argument, str) and argument in keys:
            pending.append(argument)
    return list(used)


def dtype_from_name(name: str) -> np.dtype | None:
    """The NumPy dtype for a torch name such as `bfloat16` or `qint8`, or None if there is none."""
    plain = name.removeprefix("q")
    known = getattr(ml_dtypes, plain, None) or np.sctypeDict.get(plain)
    is_number = isinstance(known, type) and issubclass(known, np.generic) and plain[-1].isdigit()
    return np.dtype(known) if plain == "bool" or (is_number and np.dtype(known).itemsize) else None


def view_tensor(
    path: Path,
    name: str,
    dtype: np.dtype,
    dims: Sequence[int],
    strides: Sequence[int],
    first: int,
    storage: range,
    role: Role | None = None,
) -> Tensor:
    """A tensor that is a strided view of the file's bytes `storage`, and is read on demand.

    `first` is the index of its first value in the storage. `first` and `strides` count values, not bytes.
    """
    shape = checked_shape(path, name, dims)
    if not math.prod(shape):
        return Tensor(name, dtype, shape, partial(np.empty, shape, dtype), role=role)
    if len(strides) != len(shape) or min(first, *strides, 0) < 0:
        raise damaged(path, f"{name} has impossible strides")
    steps = tuple(stride if length > 1 else 0 for length, stride in zip(shape, strides, strict=True))
    span = 1 + sum((length - 1) * step for length, step in zip(shape, steps, strict=True))
    if (first + span) * dtype.itemsize > len(storage):
        raise damaged(path, f"{name} has a size that exceeds its storage")
    view = _View(Extent(path, storage.start + first * dtype.itemsize, span), dtype, shape, steps)
    strided = any(shape[at] > 1 and step != math.prod(shape[at + 1 :]) for at, step in enumerate(steps))
    if not view.is_dense:
        # With a stride of 0, a few stored bytes can declare a tensor of any size.
        size = math.prod(shape) * dtype.itemsize
        check_limit(path, f"bytes for the view {name}", size, validation.MAX_ACTIVATION_BYTES)
        return Tensor(
            name, dtype, shape, view.load, stream=view.stream, patch=view.patch, role=role, strided=strided
        )
    stream = partial(stream_extents, [view.span], dtype)
    return Tensor(name, dtype, shape, view.load, (view.span,), stream, role=role, strided=strided)


@dataclass(frozen=True)
class _View:
    """A strided view of `span`, the part of a storage from the tensor's first value to its last."""

    span: Extent
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def is_dense(self) -> bool:
        """Whether the view holds each value of its span exactly once, in any order."""
        expected = 1
        for stride, length in sorted(zip(self.strides, self.shape, strict=True)):
            if length > 1 and stride != expected:
                return False
            expected *= length
        return True

    def load(self) -> np.ndarray:
        return self._view_of(load_extents([self.span], self.dtype, (self.span.count,)))

    def stream(self) -> Iterator[np.ndarray]:
        bits = floatbits.raw_bits(self.load()) if self.dtype.itemsize <= 8 else self.load()
        for chunk in np.nditer(bits, flags=["external_loop", "buffered"], order="C"):
            yield np.ascontiguousarray(chunk).view(self.dtype)

    def patch(self, file: BufferedRandom, threshold: float) -> None:
        """Zero the view's values below `threshold` in `file`, which is an open copy of the checkpoint."""
        # Read from the copy, in which another view of this storage may already have had values zeroed.
        file.seek(self.span.offset)
        flat = np.frombuffer(bytearray(file.read(self.span.count * self.dtype.itemsize)), self.dtype)
        values = self._view_of(flat)
        floatbits.raw_bits(values)[...] = floatbits.raw_bits(floatbits.clamp(values, threshold))
        file.seek(self.span.offset)
        file.write(flat.tobytes())

    def _view_of(self, flat: np.ndarray) -> np.ndarray:
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, flat.view(np.uint8), strides=strides)
