"""Names the function at an offset in an ELF file."""

import contextlib
import ctypes
import mmap
import struct
from bisect import bisect_left
from collections.abc import Collection, Iterator
from pathlib import Path

_ELF64 = b"\x7fELF\x02\x01"
_HEADER = struct.Struct("<40xQ12xH")  # where the sections are listed, and how many
_SECTION = struct.Struct("<4xI8xQQQI20x")  # type, address, offset, size, link
_SYMBOL = struct.Struct("<IBxHQQ")  # name, kind, section, address, size
_SYMBOL_TABLES, _FUNCTION = (2, 11), 2


def functions_at(path: str, offsets: Collection[int]) -> dict[int, str]:
    """An offset is left out where no symbol covers it, as in a stripped library, or the file is gone."""
    with (
        contextlib.suppress(OSError, ValueError, IndexError, struct.error),
        Path(path).open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image,
    ):
        if image[: len(_ELF64)] == _ELF64:
            return {
                offset: _demangled(name) for offset, name in dict(_covering(image, sorted(offsets))).items()
            }
    return {}


def _covering(image: mmap.mmap, offsets: list[int]) -> Iterator[tuple[int, bytes]]:
    listed_at, count = _HEADER.unpack_from(image)
    sections = list(_SECTION.iter_unpack(image[listed_at : listed_at + count * _SECTION.size]))
    for _, _, table_at, size, link in (section for section in sections if section[0] in _SYMBOL_TABLES):
        for name, kind, home, address, length in _SYMBOL.iter_unpack(image[table_at : table_at + size]):
            if kind & 15 != _FUNCTION or not 0 < home < count:
                continue
            start, name_at = address - sections[home][1] + sections[home][2], sections[link][2] + name
            for offset in offsets[bisect_left(offsets, start) : bisect_left(offsets, start + length)]:
                yield offset, image[name_at : image.find(b"\0", name_at)]


def _demangled(name: bytes) -> str:
    if name.startswith(b"_Z"):
        with contextlib.suppress(OSError):
            demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
            demangle.restype = ctypes.c_void_p
            if address := demangle(name, None, None, None):
                name = ctypes.string_at(address)
                ctypes.CDLL(None).free(ctypes.c_void_p(address))
    return name.decode(errors="replace")
