"""Temporary folders. A library that meets a full disk fails in any number of ways, so the disk is asked."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from layerlag.kernels.errors import LayerlagError

_PREFIX = "layerlag-"
_PROBE_BYTES = 1 << 16


class NoRoom(LayerlagError):
    def __init__(self, folder: str | Path) -> None:
        super().__init__(folder)

    def __str__(self) -> str:
        # Workers nest their folders in the user's.
        folder = str(self.args[0]).partition(f"{os.sep}{_PREFIX}")[0]
        return (
            f"The temporary folder {folder} is full. Free some space there, or set TMPDIR to a folder with "
            "room for a few copies of the model."
        )


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """An empty folder that is gone afterwards. Raises NoRoom for any failure that its disk explains."""
    folder = Path(tempfile.gettempdir())
    try:
        with tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as name:
            try:
                yield Path(name)
            except Exception:
                if is_full(Path(name)):  # asked now, since removing the folder makes room
                    raise NoRoom(folder) from None
                raise
    except OSError as error:
        if is_out_of_space(error) and is_full(folder):
            raise NoRoom(folder) from None
        raise


def is_full(folder: Path) -> bool:
    """By writing, since a quota doesn't show in the free space."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(_PROBE_BYTES))
    except OSError as error:
        return is_out_of_space(error)
    return False


def is_out_of_space(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)
