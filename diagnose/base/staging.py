"""Temporary folders: scratch folders for intermediate files, and staging folders for output files.

Output files are written to a hidden staging folder, checked there, and only then moved into place.

Libraries report a full disk in many different ways, so this module tests for one with its own small write.
"""

import errno
import filecmp
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from layerlag.kernels.atomic import move_into_place, signals_postponed
from layerlag.kernels.errors import LayerlagError

_PREFIX = "layerlag-"
_TEST_WRITE_BYTES = 1 << 16
# The last output that was moved into place. If a signal then ends the command, its message names this path,
# so that the user knows that the output is complete.
last_published: Path | None = None


class NoRoom(LayerlagError):
    """The disk of the temporary folder is full."""

    def __init__(self, folder: str | Path) -> None:
        super().__init__(folder)

    def __str__(self) -> str:
        # A worker process has its own folder inside the user's TMPDIR. Name the TMPDIR in the message.
        folder = str(self.args[0]).partition(f"{os.sep}{_PREFIX}")[0]
        return (
            f"The temporary folder {folder} is full. Free some space there, or set TMPDIR to a folder with "
            "room for a few copies of the model."
        )


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield an empty folder, and remove it afterwards. If its disk is full, any error becomes NoRoom."""
    folder = Path(tempfile.gettempdir())
    try:
        with _temporary_folder(_PREFIX, folder) as name:
            try:
                yield Path(name)
            except Exception:
                if _is_full(Path(name)):  # tested before the folder is removed, which frees space
                    raise NoRoom(folder) from None
                raise
    except OSError as error:
        if _is_out_of_space(error) and _is_full(folder):
            raise NoRoom(folder) from None
        raise


@contextmanager
def _temporary_folder(prefix: str, parent: Path) -> Iterator[str]:
    """Yield a new folder in `parent`, and remove it afterwards.

    Signals such as Ctrl-C are delayed while it is made and removed, since either would leave it behind if it
    were interrupted.
    """
    removal = ExitStack()
    try:
        with signals_postponed():
            folder = tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True)
            name = removal.enter_context(folder)
        yield name
    finally:
        with signals_postponed():
            removal.close()


def _is_full(folder: Path) -> bool:
    """Whether a small write fails for lack of room. Asking for the free space would miss a used-up quota."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(_TEST_WRITE_BYTES))
    except OSError as error:
        return _is_out_of_space(error)
    return False


def _is_out_of_space(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


# A program that removes the staging folder when its standard input closes, which happens however the parent
# ends, even by SIGKILL. It retries, because a worker process may still be writing there.
_REMOVE_AFTER_PARENT = """
import os, shutil, sys, time
sys.stdin.read()
for _ in range(20):
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    if not os.path.exists(sys.argv[1]):
        break
    time.sleep(0.05)
"""


def check_destination(path: Path, originals: Sequence[Path], force: bool) -> None:
    """Refuse a path that can't be written, is one of the `originals`, or exists without `force`."""
    if reason := why_not_writable(path, originals):
        raise LayerlagError(f"{path}: {reason}. Name the new weights file with another -o.")
    if os.path.lexists(path) and not force:
        raise LayerlagError(f"{path} exists. Add --force to replace it, or choose another -o.")


@contextmanager
def staging(destination: Path) -> Iterator[Path]:
    """Yield a path with the destination's name, in an empty folder beside it that is removed afterwards."""
    try:
        with _temporary_folder(".layerlag-", destination.parent) as folder:
            command = [sys.executable, "-I", "-S", "-c", _REMOVE_AFTER_PARENT, str(Path(folder).absolute())]
            quiet = subprocess.DEVNULL
            with subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
            ):
                try:
                    yield Path(folder, destination.name)
                except OSError as error:
                    # If the destination's disk has room, it must be the temporary folder's that is full.
                    if _is_out_of_space(error) and not _is_full(Path(folder)):
                        raise NoRoom(tempfile.gettempdir()) from None
                    raise
    except OSError as error:
        raise LayerlagError(
            f"{destination} was not written: {error.strerror or error}. Check its disk and folder."
        ) from None


def publish(staged: Sequence[Path], destination: Path, originals: Sequence[Path], force: bool) -> None:
    """Move the staged files into the folder of `destination`. The first must have `destination`'s name."""
    moves = {path: destination.with_name(path.name) for path in staged}
    for companion in staged[1:]:
        if moves[companion].is_file() and filecmp.cmp(companion, moves[companion], shallow=False):
            # Leave an identical file in place, such as the symbol file that MXNet checkpoints share.
            del moves[companion]
    for target in moves.values():
        check_destination(target, originals, force)
    move_into_place(moves, destination, _record_published)


def publish_folder(staged: Path, destination: Path, entry_files: Sequence[str]) -> None:
    """Move the staged folder's files into `destination`. Files that only `destination` has stay there.

    `entry_files` are the files that a loader opens first, in that order. They are put in place last.
    """

    def moves(source: Path, target: Path) -> Iterator[tuple[Path, Path]]:
        if not (source.is_dir() and target.is_dir()):
            yield source, target
            return
        entries = [source / name for name in entry_files if (source / name).exists()]
        for path in dict.fromkeys([*entries, *sorted(source.iterdir())]):
            yield from moves(path, target / path.name)

    move_into_place(dict(moves(staged, destination)), destination, _record_published)


def _record_published(destination: Path) -> None:
    global last_published
    last_published = destination


def why_not_writable(path: Path, in_use: Iterable[Path]) -> str | None:
    """Why `path` can't be an output file, or None. It must not be a file `in_use`, even through a link."""
    if path.is_dir():
        return "it is a folder"
    if not path.parent.is_dir():
        return f"the folder {path.parent} does not exist"
    if path.exists() and not path.is_file():
        return "it is not an ordinary file"
    # Imported Python files count as in use, since they may be the user's code that builds a torch module.
    taken = [*in_use, *(_imported_files() if path.exists() else ())]
    if _identity(path) in map(_identity, taken):
        return "this command already reads or writes that file, so it is never overwritten"
    return None


def _imported_files() -> list[Path]:
    # Read each `__dict__` directly, since ordinary attribute access would import a lazily loaded module.
    modules = [value for value in sys.modules.copy().values() if issubclass(type(value), type(sys))]
    spaces = [object.__getattribute__(module, "__dict__") for module in modules]
    return [Path(name) for space in spaces if isinstance(name := space.get("__file__"), str)]


def _identity(path: Path) -> tuple[int, int] | str:
    """A value that is equal for all paths to one file, including hard and symbolic links."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino
