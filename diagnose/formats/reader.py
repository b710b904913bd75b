"""Reads untrusted files: binary fields with bounds checks, text, JSON, and a byte range as a file."""

import codecs
import errno
import io
import json
import os
import struct
from pathlib import Path
from typing import Any, Self

from layerlag.diagnose.formats.validation import MAX_TEXT_BYTES, check_limit, damaged, truncated
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.text import ESCAPE


class Reader:
    """A cursor in a binary file. `what` names the field being read, for the error if the file ends early."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = path.open("rb")
        self.size = os.fstat(self.file.fileno()).st_size
        self.position = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()

    def skip(self, length: int, what: str) -> int:
        """Step over `length` bytes, and return where they start."""
        start = self.position
        if length < 0 or start + length > self.size:
            raise truncated(self.path, what, start + length, self.size)
        self.position += length
        return start

    def take(self, length: int, what: str) -> bytes:
        return self.at(self.skip(length, what), length)

    def unpack(self, layout: str, what: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout), what))

    def at(self, offset: int, length: int) -> bytes:
        """Read up to `length` bytes at `offset`. The cursor stays where it is."""
        self.file.seek(offset)
        return self.file.read(length)


def read_head(path: Path, length: int) -> bytes:
    """The file's first `length` bytes, or all of a shorter file."""
    with path.open("rb") as file:
        return file.read(length)


def has_byte_order_mark(path: Path) -> bool:
    return read_head(path, 3).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def read_text(path: Path, strict: bool = False) -> str:
    """Read a UTF-8 file, and drop its byte-order mark if it has one.

    A byte that is not valid UTF-8 raises an error if `strict` is set, and is otherwise kept as an escape.
    """
    data = _read_within_limit(path)
    if b"\0" in data:
        raise LayerlagError(
            f"{path} is not UTF-8 text: it has NUL bytes, as UTF-16 does. "
            "Save it as UTF-8, or download it again."
        )
    try:
        return data.decode("utf-8-sig", "strict" if strict else ESCAPE)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise LayerlagError(
            f"{path} is not UTF-8 text: line {line:,} has the byte 0x{error.object[error.start]:02X}, as "
            "text in Windows-1252 or another older encoding does. Save it as UTF-8."
        ) from None


def read_json(path: Path) -> Any:
    return parse_json(path, _read_within_limit(path))


def parse_json(path: Path, data: bytes) -> Any:
    try:
        return json.loads(data)
    except RecursionError:
        raise damaged(path, "its JSON is nested too deeply") from None
    except UnicodeDecodeError as error:
        raise LayerlagError(
            f"{path}: its JSON is not valid {error.encoding.upper()} at byte {error.start:,} "
            f"({error.reason}). Save it as UTF-8, or download it again."
        ) from None
    except json.JSONDecodeError as error:
        cut_off = error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated")
        fault = "is truncated" if cut_off else f"is invalid at line {error.lineno}, column {error.colno}"
        raise damaged(path, f"its JSON {fault}") from None
    except ValueError:
        raise damaged(path, "its JSON holds an impossibly long number") from None


def _read_within_limit(path: Path) -> bytes:
    check_limit(path, "bytes of text", path.stat().st_size, MAX_TEXT_BYTES)
    return path.read_bytes()


class FileWindow(io.RawIOBase):
    """A range of bytes that acts as a file of fixed size, so that h5py or zipfile can read a zip's member."""

    def __init__(self, path: Path, span: range, writable: bool = False) -> None:
        self._file, self._span, self._at = io.FileIO(path, "r+" if writable else "r"), span, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (at := offset + (0, self._at, len(self._span))[whence]) < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._at = at
        return at

    def readinto(self, buffer: Any) -> int:
        room = memoryview(buffer).cast("B")[: max(len(self._span) - self._at, 0)]
        count = os.preadv(self._file.fileno(), [room], self._span.start + self._at) if room else 0
        self._at += count
        return count

    def write(self, buffer: Any) -> int:
        if self._at + memoryview(buffer).nbytes > len(self._span):
            raise OSError(errno.EFBIG, "the changed data no longer fits in its place in the zip file")
        self._at += (count := os.pwrite(self._file.fileno(), buffer, self._span.start + self._at))
        return count

    def truncate(self, size: int | None = None) -> int:
        return len(self._span)

    def close(self) -> None:
        self._file.close()
        super().close()
