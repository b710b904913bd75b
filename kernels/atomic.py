"""Moves output files into place, so that no error, signal or crash leaves old and new files mixed."""

import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.text import encode

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def write_atomically(path: Path, text: str) -> None:
    """Write `text` so that `path` holds either its old contents or all of `text`, even after a crash."""
    partial = path.with_name(f".layerlag-{os.urandom(6).hex()}.partial")
    with signals_postponed():
        try:
            partial.write_bytes(encode(text))
            move_into_place({partial: path}, path)
        finally:
            partial.unlink(missing_ok=True)


def move_into_place(
    moves: Mapping[Path, Path], result: Path, on_placed: Callable[[Path], None] | None = None
) -> None:
    """Rename each new file or folder to its target. A replaced file's permissions are kept.

    `result` is the path that the user named, and all targets lie under its parent. The first entry of `moves`
    must be the file that a loader opens first. That file's old version is removed first and its new version
    arrives last, so a loader never finds it beside an incomplete set of files.

    An error puts the old files back. On the main thread, _ENDING_SIGNALS are delayed until all the new files
    are in place. With several moves, SIGKILL may leave files missing, but never old ones beside new ones: all
    old files first go to `RESULT.backup-XXXX`. Copying that folder's contents back restores them.

    `on_placed(result)` is called once the files are in place, before any delayed signal is delivered.
    """
    for source, target in moves.items():
        for file in filter(Path.is_file, [source, *source.rglob("*")]):
            with file.open("rb") as stream:
                os.fsync(stream.fileno())
        if target.is_file() and not target.is_symlink():
            shutil.copymode(target, source)
    with signals_postponed():
        if len(moves) == 1:
            os.replace(*next(iter(moves.items())))  # noqa: PTH105
        else:
            _replace_with_backup(moves, result)
        if on_placed:
            on_placed(result)


def _replace_with_backup(moves: Mapping[Path, Path], result: Path) -> None:
    backup = Path(tempfile.mkdtemp(prefix=f"{result.name[:50]}.backup-", dir=result.parent))
    old = [target for target in moves.values() if os.path.lexists(target)]
    renames = [(target, backup / target.relative_to(result.parent)) for target in old]
    started: list[tuple[Path, Path]] = []
    try:
        for _, saved in renames:
            saved.parent.mkdir(parents=True, exist_ok=True)
        for source, target in [*renames, *reversed([*moves.items()])]:
            started.append((source, target))
            source.replace(target)
    except BaseException:
        _undo(started, result, backup)
        shutil.rmtree(backup, ignore_errors=True)
        raise
    # Rename the backup before deleting it, so that nobody restores from a half-deleted one.
    discarded = backup.with_name(f".layerlag-{os.urandom(6).hex()}.discarded")
    try:
        backup.replace(discarded)
    except OSError:
        pass  # the new files are in place, so the only harm is that the backup folder is left behind
    finally:
        shutil.rmtree(discarded, ignore_errors=True)


def _undo(renames: list[tuple[Path, Path]], result: Path, backup: Path) -> None:
    try:
        for source, target in reversed(renames):
            if not os.path.lexists(source):  # the last rename may not have happened
                target.replace(source)
    except OSError as error:
        raise LayerlagError(
            f"{result} was not written, and its old files could not be put back: {error.strerror}. "
            f"To restore them, copy the contents of {backup} into {result.parent}."
        ) from None


@contextmanager
def signals_postponed() -> Iterator[None]:
    """Delay the signals that end a program until after the block.

    On any thread but the main one, this does nothing.
    """
    received: list[int] = []
    try:
        with ExitStack() as restore:
            for number in _ENDING_SIGNALS if threading.current_thread() is threading.main_thread() else ():
                # Skip a handler that was set from C, which Python reports as None and could not restore.
                if (handler := signal.getsignal(number)) is not None:
                    restore.callback(signal.signal, number, handler)
                    signal.signal(number, lambda caught, _: received.append(caught))
            yield
    finally:
        for caught in received:
            signal.raise_signal(caught)
