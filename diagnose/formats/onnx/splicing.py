"""Replaces fields deep in a protobuf file, and corrects the lengths of the messages around them."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from layerlag.diagnose.formats import wire
from layerlag.diagnose.formats.reader import Reader
from layerlag.diagnose.formats.wire import Field
from layerlag.diagnose.model.checkpoint import CHUNK_BYTES

# The fields from the top of the file down to one, and the bytes that replace that one, tag and all.
Edit = tuple[Sequence[Field], bytes]


def spliced(reader: Reader, edits: Sequence[Edit]) -> Iterator[bytes]:
    """The edited file, in pieces of bounded size."""
    for part in _parts(range(reader.size), sorted(edits, key=lambda edit: edit[0][-1].start), depth=0):
        if isinstance(part, bytes):
            yield part
        else:
            for start in part[::CHUNK_BYTES]:
                yield reader.at(start, min(CHUNK_BYTES, part.stop - start))


def _parts(span: range, edits: Sequence[Edit], depth: int) -> list[bytes | range]:
    """New bytes, and ranges of the file that stay as they are."""
    parts: list[bytes | range] = []
    position = span.start
    for field, group in groupby(edits, key=lambda edit: edit[0][depth]):
        inside = list(group)
        parts.append(range(position, field.start))
        if len(inside[0][0]) == depth + 1:
            parts.append(inside[0][1])
        else:
            content = _parts(range(field.offset, field.end), inside, depth + 1)
            parts += [wire.encode_heading(field.number, sum(map(len, content))), *content]
        position = field.end
    return [*parts, range(position, span.stop)]
