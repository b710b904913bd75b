"""Reads GGUF models, in one file or in parts, and writes copies in which tiny float weights are zero.

A quantised tensor is never changed. It is listed as two tensors: NAME has its raw blocks, and NAME.scales has
the scales from those blocks. The `gguf` package is not used, because it builds an array for every token of
the vocabulary, which takes seconds.
"""

import math
import re
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from layerlag.diagnose.formats import validation
from layerlag.diagnose.formats.extents import copy_patched, stored_tensor, stream_extents, streamed_tensor
from layerlag.diagnose.formats.names import uniquely_named
from layerlag.diagnose.formats.reader import Reader
from layerlag.diagnose.formats.validation import check_limit, checked_shape, damaged, truncated
from layerlag.diagnose.model.checkpoint import CHUNK_BYTES, Checkpoint, Extent, Tensor
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.text import decode

_FIRST_PART = re.compile(r"(.*)-00001-of-(\d{5})\.gguf", re.DOTALL)


def recognises(path: Path, head: bytes) -> bool:
    """The magic word is followed by a version number, whose first byte is small in either byte order."""
    return bool(re.match(rb"GGUF([\x00-\x09]|\Z)", head))


def read(path: Path) -> Checkpoint:
    """Read one file, or all parts of a split model if `path` is the first part, as llama.cpp does."""
    header = _read_header(path)
    if header.part:
        note = f"{path.name} is only part {header.part + 1} of {header.parts}. To read them all, give part 1."
        return Checkpoint(path, "gguf", uniquely_named(path, _tensors_of(header)), notes=(note,))
    others, headers = _later_parts(path, header.parts), [header]
    for number, other in enumerate(others, 1):
        headers.append(_read_header(other))
        total = sum(len(each.entries) for each in headers)
        check_limit(path, "tensors or more", total, validation.MAX_TENSORS)
        if (headers[-1].part, headers[-1].parts) != (number, header.parts):
            raise LayerlagError(f"{other} is not part {number + 1} of {path.name}. Download all parts again.")
    tensors = uniquely_named(path, chain.from_iterable(map(_tensors_of, headers)))
    return Checkpoint(path, "gguf", tensors, tuple(others))


def write(checkpoint: Checkpoint, thresholds: Mapping[str, float], out: Path) -> list[Path]:
    sources = [checkpoint.path, *checkpoint.companions]
    names = _part_names(out, len(sources)) if checkpoint.companions else [out.name]
    if not names:
        raise LayerlagError(
            f"{checkpoint.path} is split, and llama.cpp finds the parts by their names. "
            f"Give -o a name like {out.stem}-00001-of-{len(sources):05}.gguf."
        )
    for source, name in zip(sources, names, strict=True):
        copy_patched(source, out.with_name(name), checkpoint, thresholds)
    return [*map(out.with_name, names)]


def shard_paths(path: Path) -> list[Path]:
    header = _read_header(path) if _FIRST_PART.fullmatch(path.name) else None
    return _later_parts(path, header.parts) if header and not header.part else []


def _later_parts(first: Path, parts: int) -> list[Path]:
    names = _part_names(first, parts)
    if parts > 1 and not names:
        raise LayerlagError(
            f"{first} is the first of {parts} parts, and the others are found by its name. "
            f"Rename it so that it ends in -00001-of-{parts:05}.gguf."
        )
    return [validation.companion(first, name, "part") for name in names[1:]]


def _part_names(first: Path, parts: int) -> list[str]:
    """The names of all parts. Empty unless the name of `first` ends in -00001-of-PARTS.gguf."""
    match = _FIRST_PART.fullmatch(first.name)
    if not match or int(match[2]) != parts:
        return []
    return [f"{match[1]}-{number:05}-of-{parts:05}.gguf" for number in range(1, parts + 1)]


_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_DEFAULTS = {"general.alignment": 32, "split.no": 0, "split.count": 1}
_LONGEST_NAME = 65_535
# The limit on the number of metadata keys, and also on the total number of metadata arrays.
_MOST_METADATA_ITEMS = 100_000


class _TensorInfo(NamedTuple):
    name: str
    dims: tuple[int, ...]  # outermost first, as in NumPy
    type: int
    offset: int  # from the start of the data


@dataclass(frozen=True)
class _Header:
    path: Path
    order: str  # the byte order: "<" or ">"
    entries: list[_TensorInfo]
    data: range  # the bytes of the file that may hold tensors
    part: int  # this file's index among the parts of a split model
    parts: int


def _read_header(path: Path) -> _Header:
    with _HeaderReader(path) as reader:
        return reader.header()


class _HeaderReader(Reader):
    _order, _array_count = "<", 0

    def header(self) -> _Header:
        self._order = ">" if self.at(4, 2) == b"\0\0" else "<"
        version, tensors, keys = self.unpack(f"{self._order}4xIQQ", "the header")
        if version not in (2, 3):
            step = "Convert the model again with a newer llama.cpp." if version < 2 else "Upgrade layerlag."
            raise LayerlagError(f"{self.path} is GGUF version {version}, and only 2 and 3 are read. {step}")
        check_limit(self.path, "tensors", tensors, validation.MAX_TENSORS)
        check_limit(self.path, "metadata keys", keys, _MOST_METADATA_ITEMS)
        settings = dict(_DEFAULTS)
        for _ in range(keys):
            key = self._name()
            kind = self._number("I", key)
            if key in settings and kind in _NUMBERS:
                settings[key] = self._number(_NUMBERS[kind], key)
            else:
                self._skip_values(key, kind, 1, 0)
        alignment, part, parts = settings.values()
        if any(type(n) is not int or n < 0 for n in settings.values()) or alignment.bit_count() != 1:
            raise damaged(self.path, f"it has an alignment of {alignment}, and is part {part} of {parts}")
        entries = _with_long_q2_0([self._entry() for _ in range(tensors)])
        start = self.position + -self.position % alignment
        return _Header(self.path, self._order, entries, range(start, self.size), part, max(parts, 1))

    def _entry(self) -> _TensorInfo:
        name = self._name()
        check_limit(self.path, f"axes for {name}", rank := self._number("I", name), validation.MAX_RANK)
        *dims, kind, offset = self.unpack(f"{self._order}{rank}QIQ", name)
        return _TensorInfo(name, tuple(reversed(dims)), kind, offset)

    def _number(self, code: str, what: str) -> int:
        return self.unpack(self._order + code, what)[0]

    def _name(self) -> str:
        start = self.skip(length := self._number("Q", "a name"), "a name")
        check_limit(self.path, "bytes for a name", length, _LONGEST_NAME)
        return decode(self.at(start, length))

    def _skip_values(self, key: str, kind: int, count: int, depth: int) -> None:
        if kind in _NUMBERS:
            self.skip(count * struct.calcsize(f"<{_NUMBERS[kind]}"), key)
        elif kind == _STRING:
            self._skip_strings(key, count)
        elif kind == _ARRAY:
            self._array_count += count
            check_limit(self.path, "metadata arrays", self._array_count, _MOST_METADATA_ITEMS)
            check_limit(self.path, "levels of nesting", depth, validation.MAX_NESTING)
            for _ in range(count):
                self._skip_values(key, self._number("I", key), self._number("Q", key), depth + 1)
        else:
            raise damaged(self.path, f"{key} has the unknown type {kind}")

    def _skip_strings(self, key: str, count: int) -> None:
        """Skip `count` strings. A vocabulary has very many, so their lengths are read from large chunks."""
        length_at = struct.Struct(f"{self._order}Q").unpack_from
        while count:
            self.skip(self._number("Q", key), key)
            check_limit(self.path, "bytes of header", self.position, validation.MAX_TEXT_BYTES)
            window, at, done = self.at(self.position, min(CHUNK_BYTES, 64 * (count - 1))), 0, 1
            try:
                for done in range(1, count):  # noqa: B007 - `done` is read after the loop
                    at += 8 + length_at(window, at)[0]
                done = count
            except (struct.error, OverflowError):
                pass
            self.skip(at, key)
            count -= done


def _decode_iq1_m_scales(words: np.ndarray) -> np.ndarray:
    """Decode IQ1_M scales: each is a float16 spread over the top four bits of four 16-bit words."""
    nibbles = words.view(np.dtype("u2").newbyteorder(words.dtype.byteorder)).reshape(-1, 4) & 0xF000
    return (nibbles[:, 0] >> 12 | nibbles[:, 1] >> 8 | nibbles[:, 2] >> 4 | nibbles[:, 3]).view(np.float16)


def _decode_mxfp4_scales(blocks: np.ndarray) -> np.ndarray:
    """Decode MXFP4 scales, which are powers of two. The scale of an all-zero block becomes 0 if it is tiny.

    Quantisers give such a block the lowest exponent, which is a subnormal in float32. That scale should not
    be reported, because multiplying a subnormal by zero doesn't slow a CPU.
    """
    rows = blocks.view(np.uint8).reshape(len(blocks), -1)
    exponents = rows[:, 0].astype(np.uint32)
    bits, low = np.maximum(exponents << 23, np.uint32(1 << 22)), np.flatnonzero(exponents < 64)
    bits[low[~(rows[low, 1:] & 0x77).any(axis=1)]] = 0
    return bits.view(np.float32)


class _Block(NamedTuple):
    """The layout of one block of a quantised type: `values` weights in `size` bytes."""

    name: str
    values: int
    size: int
    start: int = 0  # the offset of the block's scale, and of its minimum if it has one
    width: int = 2  # the bytes read there: the scales and any minimum, or all that `decode` needs
    scale: type = np.float16
    # Turns those bytes into one scale, if they aren't plain floats.
    decode: Callable[[np.ndarray], np.ndarray] | None = None


# Type 42 has 64 weights in a block, but a fork of llama.cpp writes it with 128. The header doesn't say which,
# so `_with_long_q2_0` tells from the tensors' offsets. -42 is this module's own code for the fork's type.
_Q2_0, _LONG_Q2_0 = 42, -42
_PLAIN = {0: "f4", 1: "f2", 24: "i1", 25: "i2", 26: "i4", 27: "i8", 28: "f8", 30: ml_dtypes.bfloat16}
_BLOCKS = {
    2: _Block("q4_0", 32, 18),
    3: _Block("q4_1", 32, 20, 0, 4),
    6: _Block("q5_0", 32, 22),
    7: _Block("q5_1", 32, 24, 0, 4),
    8: _Block("q8_0", 32, 34),
    9: _Block("q8_1", 32, 36, 0, 4),
    10: _Block("q2_k", 256, 84, 80, 4),
    11: _Block("q3_k", 256, 110, 108),
    12: _Block("q4_k", 256, 144, 0, 4),
    13: _Block("q5_k", 256, 176, 0, 4),
    14: _Block("q6_k", 256, 210, 208),
    15: _Block("q8_k", 256, 292, 0, 4, np.float32),
    16: _Block("iq2_xxs", 256, 66),
    17: _Block("iq2_xs", 256, 74),
    18: _Block("iq3_xxs", 256, 98),
    19: _Block("iq1_s", 256, 50),
    20: _Block("iq4_nl", 32, 18),
    21: _Block("iq3_s", 256, 110),
    22: _Block("iq2_s", 256, 82),
    23: _Block("iq4_xs", 256, 136),
    29: _Block("iq1_m", 256, 56, 48, 8, np.float16, _decode_iq1_m_scales),
    34: _Block("tq1_0", 256, 54, 52),
    35: _Block("tq2_0", 256, 66, 64),
    39: _Block("mxfp4", 32, 17, 0, 17, np.float32, _decode_mxfp4_scales),
    40: _Block("nvfp4", 64, 36, 0, 4, ml_dtypes.float8_e4m3fn),
    41: _Block("q1_0", 128, 18),
    _Q2_0: _Block("q2_0", 64, 18),
    _LONG_Q2_0: _Block("q2_0", 128, 34),
}


def _with_long_q2_0(entries: list[_TensorInfo]) -> list[_TensorInfo]:
    """Give the Q2_0 tensors the fork's type if they lie too close together to have the standard blocks."""
    block, in_order = _BLOCKS[_Q2_0], sorted(entries, key=lambda entry: entry.offset)
    if not any(
        a.type == _Q2_0 and b.offset - a.offset < math.prod(a.dims) // block.values * block.size
        for a, b in pairwise(in_order)
    ):
        return entries
    return [entry._replace(type=_LONG_Q2_0) if entry.type == _Q2_0 else entry for entry in entries]


def _tensors_of(header: _Header) -> list[Tensor]:
    tensors = [tensor for entry in header.entries for tensor in _entry_tensors(header, entry)]
    _check_offsets(header)
    return tensors


def _entry_tensors(header: _Header, entry: _TensorInfo) -> list[Tensor]:
    path, name, start = header.path, entry.name, header.data.start + entry.offset
    shape = checked_shape(path, name, entry.dims)
    if entry.type in _PLAIN:
        dtype = _with_byte_order(np.dtype(_PLAIN[entry.type]), header.order)
        return [stored_tensor(path, name, dtype, shape, [Extent(path, start, math.prod(shape))])]
    if not (block := _BLOCKS.get(entry.type)):
        raise validation.unknown_type(path, name, f"GGML type {entry.type}")
    if not shape or shape[-1] % block.values:
        raise damaged(path, f"the rows of {name} are not a whole number of {block.name} blocks")
    count = math.prod(shape) // block.values
    extent = Extent(path, start, count * block.size)
    blocks = stored_tensor(path, name, np.dtype("u1"), (count, block.size), [extent])
    dtype = np.dtype(block.scale) if block.decode else _with_byte_order(np.dtype(block.scale), header.order)
    length = count * (1 if block.decode else block.width // dtype.itemsize)
    fields = Extent(path, start + block.start, count, block.size - block.width)
    stream = partial(_scales, fields, block, header.order, dtype)
    scales = streamed_tensor(f"{name}.scales", dtype, (length,), stream)
    return [replace(blocks, quantised=(block.name, shape)), replace(scales, role="scale")]


def _with_byte_order(dtype: np.dtype, order: str) -> np.dtype:
    return dtype.newbyteorder(">") if order == ">" and dtype.itemsize > 1 else dtype


def _scales(fields: Extent, block: _Block, order: str, dtype: np.dtype) -> Iterator[np.ndarray]:
    # NumPy gathers integers several times faster than opaque bytes.
    field = np.dtype(f"{order}u{block.width}" if block.width <= 8 else f"V{block.width}")
    for chunk in map(np.ascontiguousarray, stream_extents([fields], field)):
        yield block.decode(chunk) if block.decode else chunk.view(dtype)


def _check_offsets(header: _Header) -> None:
    end = 0
    for entry in sorted(header.entries, key=lambda entry: entry.offset):
        count, block = math.prod(entry.dims), _BLOCKS.get(entry.type)
        size = count // block.values * block.size if block else count * np.dtype(_PLAIN[entry.type]).itemsize
        if size and entry.offset < end:
            raise damaged(header.path, f"{entry.name} overlaps another tensor")
        end = max(end, entry.offset + size)
        if end > len(header.data):
            raise truncated(header.path, entry.name, header.data.start + end, header.data.stop)
