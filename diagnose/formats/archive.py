"""Reads zip archives. An uncompressed member is read and patched at its offset, without unpacking.

To patch a tensor is to zero its values whose magnitude is below a threshold, in a copy of the file.
"""

import bisect
import io
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from layerlag.diagnose.formats.extents import copy_patched, stream_extents
from layerlag.diagnose.formats.reader import FileWindow, Reader, read_head
from layerlag.diagnose.formats.validation import MAX_TENSORS, check_limit, damaged
from layerlag.diagnose.model.checkpoint import CHUNK_BYTES, Checkpoint, Extent
from layerlag.kernels.text import decode

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_DIRECTORY_ENTRY = struct.Struct("<28xHHH12x")
_LOCAL_CRC, _DIRECTORY_CRC = 14, 16
_ENCRYPTED, _HAS_DESCRIPTOR = 0x1, 0x8
_BROKEN = (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, OSError)


@dataclass(frozen=True)
class Member:
    """A file in the archive. Its stored bytes start at `offset` in the outermost file."""

    info: zipfile.ZipInfo
    offset: int
    # The offsets of the two copies of the member's checksum: beside its data, and in the directory.
    crc_offsets: tuple[int, ...]

    @property
    def span(self) -> range:
        return range(self.offset, self.offset + self.info.compress_size)

    @property
    def has_checksum(self) -> bool:
        """False if torch.save wrote 0 as the checksum, as it does after `set_crc32_options(False)`."""
        return self.info.CRC != 0 or self.compressed

    @property
    def compressed(self) -> bool:
        return self.info.compress_type != zipfile.ZIP_STORED


def first_member_name(head: bytes) -> str:
    """The name of the first member, or an empty string if `head` is not the start of a zip archive."""
    if not head.startswith(b"PK\x03\x04") or len(head) < _LOCAL_HEADER.size:
        return ""
    return decode(head[_LOCAL_HEADER.size :][: _LOCAL_HEADER.unpack_from(head)[1]])


def is_archive(path: Path) -> bool:
    return read_head(path, 2) == b"PK"


def member_names(path: Path) -> list[str]:
    """The names of all members, or an empty list if the archive is damaged."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except _BROKEN:
        return []


def members(path: Path, inside: Member | None = None) -> list[Member]:
    """The members of the archive at `path`.

    If `inside` is given, it is an uncompressed member that is itself an archive, and its members are listed.
    """
    with Reader(path) as reader:
        span = inside.span if inside else range(reader.size)
        reader.size = span.stop
        try:
            with FileWindow(path, span) as window, zipfile.ZipFile(window) as archive:
                infos, entry = archive.infolist(), span.start + archive.start_dir
        except _BROKEN:
            raise damaged(path, "it is truncated, or the directory at its end is broken") from None
        # In a truncated file, zipfile may have found the directory of a nested archive.
        if infos and min(info.header_offset for info in infos) > 0:
            raise damaged(path, "it is truncated")
        check_limit(path, "archive members", len(infos), MAX_TENSORS)
        found = []
        for info in infos:
            found.append(_member(reader, info, entry, span.start))
            reader.position = entry
            entry += _DIRECTORY_ENTRY.size + sum(reader.unpack(_DIRECTORY_ENTRY.format, "the zip directory"))
        return found


@contextmanager
def open_member(path: Path, member: Member) -> Iterator[IO[bytes]]:
    """A stream of the member's bytes, decompressed. Reading to its end verifies the checksum, if any.

    ZipFile.open is not used, because it would read the archive's directory again for each member.
    """
    if not member.has_checksum:
        with io.BufferedReader(FileWindow(path, member.span)) as window:
            yield window
        return
    with path.open("rb") as file:
        file.seek(member.offset)
        try:
            yield zipfile.ZipExtFile(file, "r", member.info)  # type: ignore[misc]
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            cause = str(error) or "truncated"
            raise damaged(path, f"{member.info.filename} can't be unpacked ({cause})") from None


def write_patched(
    checkpoint: Checkpoint, thresholds: Mapping[str, float], out: Path, nested: Sequence[Member] = ()
) -> list[Path]:
    """Copy an archive, zero each named tensor's values below its threshold, and update the checksums.

    `nested` lists the members of archives inside this one, whose checksums must be updated too.
    """
    verify_checksums(checkpoint.path, [*members(checkpoint.path), *nested])
    copy_patched(checkpoint.path, out, checkpoint, thresholds)
    tensors = [checkpoint.tensors[name] for name in thresholds]
    places = sorted(extent.offset for tensor in tensors for extent in tensor.extents)
    # A tensor with its own `patch` function, such as a strided view, doesn't list where its bytes are. Any
    # member may then have changed.
    anywhere = any(tensor.patch for tensor in tensors)

    def is_touched(member: Member) -> bool:
        first, last = (bisect.bisect_left(places, end) for end in (member.span.start, member.span.stop))
        return anywhere or first < last

    # An outer member's checksum covers the nested checksums, so the nested ones are updated first.
    for level in (nested, members(checkpoint.path)):
        refresh_checksums(out, [member for member in level if not member.compressed and is_touched(member)])
    return [out]


def verify_checksums(path: Path, to_check: Iterable[Member]) -> None:
    """Raise an error if a member is damaged.

    Call this before patching, because recomputing the checksums afterwards would hide the damage.
    """
    for member in to_check:
        with open_member(path, member) as stream:
            while member.has_checksum and stream.read(CHUNK_BYTES):
                pass


def refresh_checksums(path: Path, patched: Iterable[Member]) -> None:
    """Recompute the checksums of the `patched` members, and store them in the archive at `path`."""
    with path.open("r+b") as file:
        for member in (member for member in patched if member.has_checksum):
            crc = 0
            for chunk in stream_extents([Extent(path, member.offset, member.info.file_size)], np.dtype("u1")):
                crc = zlib.crc32(chunk.data, crc)
            for offset in member.crc_offsets if crc != member.info.CRC else ():
                file.seek(offset)
                file.write(struct.pack("<I", crc))


def _member(reader: Reader, info: zipfile.ZipInfo, entry: int, base: int) -> Member:
    if info.flag_bits & _ENCRYPTED or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise damaged(reader.path, f"{info.filename} is encrypted, or compressed in an unusual way")
    reader.position = base + max(info.header_offset, 0)
    magic, *lengths = reader.unpack(_LOCAL_HEADER.format, info.filename)
    # Deflate compresses by a factor of 1,032 at most.
    most = info.compress_size * (1032 if info.compress_type else 1)
    if info.header_offset < 0 or magic != b"PK\x03\x04" or info.file_size > most:
        raise damaged(reader.path, f"the zip directory is wrong about the place or size of {info.filename}")
    reader.skip(sum(lengths), info.filename)
    offset = reader.skip(info.compress_size, info.filename)
    local = base + info.header_offset + _LOCAL_CRC
    if info.flag_bits & _HAS_DESCRIPTOR:
        local = reader.position + (4 if reader.at(reader.position, 4) == b"PK\x07\x08" else 0)
    return Member(info, offset, (local, entry + _DIRECTORY_CRC))
