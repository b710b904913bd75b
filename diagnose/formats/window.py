"""A span of a file, as a file of its own: an archive's member, for a library that seeks in it."""

import errno
import io
import os
from pathlib import Path
from typing import Any


class FileWindow(io.RawIOBase):
    """It never grows or shrinks."""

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
            raise OSError(errno.EFBIG, "a member of the archive would have to grow")
        self._at += (count := os.pwrite(self._file.fileno(), buffer, self._span.start + self._at))
        return count

    def truncate(self, size: int | None = None) -> int:
        return len(self._span)

    def close(self) -> None:
        self._file.close()
        super().close()
