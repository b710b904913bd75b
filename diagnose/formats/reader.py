"""Bounds-checked reading of a file's structure, as bytes or as text."""

import codecs
import json
import os
import struct
from pathlib import Path
from typing import Any, Self

from layerlag.diagnose.formats.limits import MAX_TEXT_BYTES, check_limit, damaged, truncated


class Reader:
    """A cursor in a file. `what` names the thing being read, for the error where the file ends too soon."""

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
        """Up to `length` bytes from anywhere. The cursor stays where it is."""
        self.file.seek(offset)
        return self.file.read(length)


def decode_text(data: bytes) -> str:
    """Text in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. Takes a cut-off head, too."""
    encoding = json.detect_encoding(data)
    return codecs.decode(data, encoding, "replace").lstrip("\ufeff")


def read_text(path: Path) -> str:
    check_limit(path, "bytes of text", path.stat().st_size, MAX_TEXT_BYTES)
    return decode_text(path.read_bytes())


def parse_json(path: Path, text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise damaged(path, "its JSON is nested too deeply") from None
    except json.JSONDecodeError as error:
        cut_off = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        fault = "is truncated" if cut_off else f"is invalid at line {error.lineno}, column {error.colno}"
        raise damaged(path, f"its JSON {fault}") from None
    except ValueError:
        raise damaged(path, "its JSON holds an impossibly long number") from None
