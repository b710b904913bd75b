"""Finds the name of the function at an offset in an ELF file."""

import contextlib
import ctypes
import itertools
import mmap
import re
import struct
from bisect import bisect_left
from collections.abc import Collection, Iterator
from pathlib import Path

_ELF64 = b"\x7fELF\x02\x01"
_HEADER = struct.Struct("<40xQ12xH")  # the offset of the section table, and its number of entries
_SECTION = struct.Struct("<4xI8xQQQI20x")  # type, address, offset, size, link
_SYMBOL = struct.Struct("<IBxHQQ")  # name, kind, section, address, size
# The ELF section types SHT_SYMTAB and SHT_DYNSYM, and the symbol type STT_FUNC.
_SYMBOL_TABLES, _FUNCTION = (2, 11), 2
_OPERATOR = re.compile(r"\boperator(?:\(\)|\[\]|[-+*/%^&|~!=<>,]+| [\w:]+)")
_BRACKETS = re.compile(r"<[^<>()]*>|\([^<>()]*\)|\[[^\[\]]*\]")
_QUALIFIERS = re.compile(r" (const|volatile|&&?)(?!\w)")
_LAMBDA = re.compile(r"\{lambda#\d+\}(::@\d+@)?")


def functions_at(path: str, offsets: Collection[int]) -> dict[int, str]:
    """Map each offset to its function's name.

    An offset is left out if no symbol covers it, as in a stripped library, or if the file can't be read.
    """
    with (
        contextlib.suppress(OSError, ValueError, IndexError, struct.error),
        Path(path).open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image,
    ):
        if image[: len(_ELF64)] == _ELF64:
            return {
                offset: _demangle(name)
                for offset, name in dict(_find_symbols(image, sorted(offsets))).items()
            }
    return {}


def _find_symbols(image: mmap.mmap, offsets: list[int]) -> Iterator[tuple[int, bytes]]:
    sections_at, count = _HEADER.unpack_from(image)
    sections = list(_SECTION.iter_unpack(image[sections_at : sections_at + count * _SECTION.size]))
    for _, _, table_at, size, link in (section for section in sections if section[0] in _SYMBOL_TABLES):
        for name, kind, section_index, address, length in _SYMBOL.iter_unpack(
            image[table_at : table_at + size]
        ):
            if kind & 15 != _FUNCTION or not 0 < section_index < count:
                continue
            start, name_at = (
                address - sections[section_index][1] + sections[section_index][2],
                sections[link][2] + name,
            )
            for offset in offsets[bisect_left(offsets, start) : bisect_left(offsets, start + length)]:
                yield offset, image[name_at : image.find(b"\0", name_at)]


def _demangle(name: bytes) -> str:
    if name.startswith(b"_Z"):
        with contextlib.suppress(OSError):
            demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
            demangle.restype = ctypes.c_void_p
            if address := demangle(name, None, None, None):
                name = ctypes.string_at(address)
                ctypes.CDLL(None).free(ctypes.c_void_p(address))
                return shorten_signature(name.decode(errors="replace"))
    return name.decode(errors="replace")


def shorten_signature(signature: str) -> str:
    """Return a C++ function's qualified name, without its return type, template arguments and parameters."""
    # Replace each operator's name with a placeholder (@0@, @1@, ...) until the end, since a name such as
    # `operator()` or `operator<` would be taken for brackets.
    signature = signature.replace("(anonymous namespace)::", "")
    operators = _OPERATOR.findall(signature)
    numbers = itertools.count()
    name, removed = _OPERATOR.sub(lambda _: f"@{next(numbers)}@", signature), 1
    while removed:
        name, removed = _BRACKETS.subn("", name)
    name = _QUALIFIERS.sub("", name).strip().rpartition(" ")[2]
    name = re.sub(r"@(\d+)@", lambda match: operators[int(match[1])], _LAMBDA.sub("lambda", name))
    return name or signature
