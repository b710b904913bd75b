"""Reads and edits protobuf's binary format directly, to find where values lie without loading them."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from layerlag.diagnose.formats.reader import Reader
from layerlag.diagnose.formats.validation import damaged, truncated
from layerlag.diagnose.model.checkpoint import CHUNK_BYTES, Extent
from layerlag.kernels.text import decode

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5
_WIDTHS = {FIXED32: 4, FIXED64: 8}
_LONGEST_VARINT = 10


class Field(NamedTuple):
    """One field in a file. Its tag is at `start`, and its payload runs from `offset` to `end`.

    `kind` is the wire type. For a varint, `value` is the number that it encodes. Adjacent fixed-width fields
    with the same number are merged into one Field, and `value` is then their count.
    """

    number: int
    kind: int
    value: int
    start: int
    offset: int
    end: int


class Message:
    """One message's fields, by number. If a single-valued field occurs twice, the last one counts."""

    def __init__(self, reader: Reader, field: Field | None = None) -> None:
        self.reader = reader
        self._fields: dict[int, list[Field]] = {}
        for item in fields(reader, field):
            self._fields.setdefault(item.number, []).append(item)

    def __contains__(self, number: int) -> bool:
        return number in self._fields

    def all(self, number: int) -> list[Field]:
        return self._fields.get(number, [])

    def child(self, number: int) -> "Message":
        empty = Field(0, BYTES, 0, 0, 0, 0)
        return Message(self.reader, self._fields[number][-1] if number in self else empty)

    def integer(self, number: int) -> int:
        return self._fields[number][-1].value if number in self else 0

    def integers(self, number: int) -> list[int]:
        return [value for field in self.all(number) for value in integers(self.reader, field)]

    def text(self, number: int) -> str:
        return self.texts(number)[-1] if number in self else ""

    def texts(self, number: int) -> list[str]:
        return [decode(self.reader.at(field.offset, field.end - field.offset)) for field in self.all(number)]


def fields(reader: Reader, message: Field | None = None) -> Iterator[Field]:
    """The fields of an embedded message, or of the whole file."""
    if message and message.kind != BYTES:
        raise damaged(reader.path, f"the field at byte {message.start:,} should be a message")
    position, stop = (message.offset, message.end) if message else (0, reader.size)
    while position < stop:
        try:
            field = _parse(reader.at(position, 2 * _LONGEST_VARINT), position)
        except IndexError:
            raise truncated(reader.path, "a field", reader.size + 1, reader.size) from None
        except ValueError:
            raise damaged(reader.path, f"there is no protobuf field at byte {position:,}") from None
        if field.end > reader.size:
            raise truncated(reader.path, f"the field at byte {position:,}", field.end, reader.size)
        if field.end > stop:
            raise damaged(reader.path, f"the field at byte {position:,} overruns the message around it")
        if field.kind in _WIDTHS:
            field = _merge_repeats(reader, field, stop)
        yield field
        position = field.end


def leading_fields(head: bytes) -> list[Field]:
    """The fields that start in `head`. The last may end beyond it. Empty if `head` is not protobuf."""
    found: list[Field] = []
    position = 0
    while position < len(head):
        try:
            found.append(_parse(head[position : position + 2 * _LONGEST_VARINT], position))
        except IndexError:
            break
        except ValueError:
            return []
        position = found[-1].end
    return found


def looks_like_text(head: bytes, field: Field) -> bool:
    """Whether a field could be a string. A nested message usually has tags that are control characters."""
    return not re.search(rb"[\x00-\x08\x0e-\x1f]|\A\n", head[field.offset : field.end].rstrip(b"\0"))


def integers(reader: Reader, field: Field) -> list[int]:
    """The signed 64-bit values of one occurrence of a repeated field, packed or not."""
    if field.kind == VARINT:
        return [(field.value + 2**63) % 2**64 - 2**63]
    return [value for values, _ in varints(reader, field) for value in values.view(np.int64).tolist()]


def varints(reader: Reader, field: Field) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield a field's varints in chunks, as pairs of arrays.

    The first array has the values, as uint64. The second has the file offset at which each varint starts,
    followed by the offset at which the last one ends.
    """
    position = field.offset
    while position < field.end:
        raw = np.frombuffer(reader.at(position, min(CHUNK_BYTES, field.end - position)), np.uint8)
        edges = np.concatenate([[0], np.flatnonzero(raw < 0x80) + 1])
        lengths = np.diff(edges)
        if field.kind in _WIDTHS or not lengths.size or lengths.max() > _LONGEST_VARINT:
            raise damaged(reader.path, f"the field at byte {field.start:,} should hold integers")
        values = np.zeros(lengths.size, np.uint64)
        for index in range(lengths.max()):
            longer = lengths > index
            digits = (raw[edges[:-1][longer] + index] & 0x7F).astype(np.uint64)
            values[longer] |= digits << np.uint64(7 * index)
        yield values, position + edges
        position += int(edges[-1])


def extent(reader: Reader, field: Field, itemsize: int) -> Extent:
    """Locate the values of one occurrence of a repeated float or double field, packed or not."""
    if _WIDTHS.get(field.kind) == itemsize:
        return Extent(reader.path, field.offset, field.value, gap=field.offset - field.start)
    count, rest = divmod(field.end - field.offset, itemsize)
    if field.kind != BYTES or rest:
        raise damaged(reader.path, f"the field at byte {field.start:,} should hold {itemsize}-byte values")
    return Extent(reader.path, field.offset, count)


def encode_varint(value: int, length: int = 1) -> bytes:
    """Encode in at least `length` bytes. Padding lets a varint replace a longer one in place."""
    groups = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 7 * length), 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def _encode_tag_and_length(number: int, length: int) -> bytes:
    return encode_varint(number << 3 | BYTES) + encode_varint(length)


def encode_bytes(number: int, content: bytes) -> bytes:
    return _encode_tag_and_length(number, len(content)) + content


def _parse(window: bytes, start: int) -> Field:
    """Parse one field. Raises IndexError if `window` ends too soon, and ValueError if it holds no field."""
    tag, used = _varint(window, 0)
    number, kind = tag >> 3, tag & 7
    if not 0 < number < 1 << 29:
        raise ValueError
    if kind in _WIDTHS:
        return Field(number, kind, 1, start, start + used, start + used + _WIDTHS[kind])
    value, after = _varint(window, used)
    if kind == VARINT:
        return Field(number, kind, value, start, start + used, start + after)
    if kind == BYTES:
        return Field(number, kind, 0, start, start + after, start + after + value)
    raise ValueError


def _varint(window: bytes, position: int) -> tuple[int, int]:
    value = 0
    for index in range(_LONGEST_VARINT):
        byte = window[position + index]
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError


def _merge_repeats(reader: Reader, first: Field, stop: int) -> Field:
    """Extend `first` over its adjacent repeats, so that a million unpacked floats make one Field."""
    tag, stride = reader.at(first.start, first.offset - first.start), first.end - first.start
    end, batch = first.end, 16
    while stop - end >= stride and reader.at(end, len(tag)) == tag:
        raw = np.frombuffer(reader.at(end, min(batch, (stop - end) // stride) * stride), np.uint8)
        same = (raw.reshape(-1, stride)[:, : len(tag)] == np.frombuffer(tag, np.uint8)).all(axis=1)
        end += stride * (same.size if same.all() else int(same.argmin()))
        batch = min(8 * batch, CHUNK_BYTES)
    return first._replace(value=(end - first.start) // stride, end=end)


# An edit replaces one field. Its first item lists the enclosing fields, outermost first, and then the field
# itself. Its second item is the new bytes, including the tag.
Edit = tuple[Sequence[Field], bytes]


def splice(reader: Reader, edits: Sequence[Edit]) -> Iterator[bytes]:
    """Yield the file's bytes in chunks, with the edits made and the enclosing messages' lengths corrected."""
    in_order = sorted(edits, key=lambda edit: edit[0][-1].start)
    for part in _spliced_pieces(range(reader.size), in_order, depth=0):
        if isinstance(part, bytes):
            yield part
        else:
            for start in part[::CHUNK_BYTES]:
                yield reader.at(start, min(CHUNK_BYTES, part.stop - start))


def _spliced_pieces(span: range, edits: Sequence[Edit], depth: int) -> list[bytes | range]:
    """The edited `span`, as a list of new bytes and of unchanged ranges of the file."""
    parts: list[bytes | range] = []
    position = span.start
    for field, group in groupby(edits, key=lambda edit: edit[0][depth]):
        inside = list(group)
        parts.append(range(position, field.start))
        if len(inside[0][0]) == depth + 1:
            parts.append(inside[0][1])
        else:
            content = _spliced_pieces(range(field.offset, field.end), inside, depth + 1)
            parts += [_encode_tag_and_length(field.number, sum(map(len, content))), *content]
        position = field.end
    return [*parts, range(position, span.stop)]
