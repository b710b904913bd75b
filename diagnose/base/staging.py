"""Writes a checkpoint beside its destination, and moves it into place only when it is whole and proven."""

import filecmp
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from layerlag.diagnose.base.destinations import objection
from layerlag.diagnose.base.scratch import NoRoom, is_full, is_out_of_space
from layerlag.kernels.atomic import move_into_place
from layerlag.kernels.errors import LayerlagError

# Waits for its input to close, which happens however the parent ends, even by SIGKILL. It tries again
# because a worker may still be writing at that moment.
_JANITOR = """
import os, shutil, sys, time
sys.stdin.read()
for _ in range(20):
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    if not os.path.exists(sys.argv[1]):
        break
    time.sleep(0.05)
"""


def check_destination(path: Path, originals: Sequence[Path], force: bool) -> None:
    """Refuse a path that is one of `originals`, under any name, or that can't be written."""
    if reason := objection(path, originals):
        raise LayerlagError(f"{path}: {reason}. Name the new weights file with another -o.")
    if os.path.lexists(path) and not force:
        raise LayerlagError(f"{path} exists. Add --force to replace it, or choose another -o.")


def check_folder_destination(path: Path, original: Path, read: Sequence[Path], force: bool) -> None:
    """--force replaces only a model folder, and none that holds anything that the command reads."""
    place, own = Path(os.path.realpath(path)), Path(os.path.realpath(original))
    links = [Path(os.path.realpath(file.parent), file.name) for file in read]
    taken = [own, Path.cwd(), *links, *map(Path, map(os.path.realpath, read))]
    reason = None
    if place.is_relative_to(own):
        reason = "it is the model's own folder, or inside it"
    elif any(item.is_relative_to(place) for item in taken):
        reason = "it holds the working folder or a file that this command reads, so it is never replaced"
    elif not place.parent.is_dir():
        reason = f"the folder {path.parent} does not exist"
    elif path.is_symlink() or (path.exists() and not path.is_dir()):
        reason = "it is a file or a link, and the cleaned model is a folder"
    elif path.exists() and any(path.iterdir()):
        if not any((path / name).exists() for name in ("config.json", "modules.json")):
            reason = "it is a folder of other files, so it is never replaced"
        elif not force:
            raise LayerlagError(f"{path} exists. Add --force to replace it, or choose another -o.")
    if reason:
        raise LayerlagError(f"{path}: {reason}. Name the new folder with another -o.")


def publish_folder(staged: Path, destination: Path) -> None:
    """One rename, once every file is on the disk. What it replaces goes with the staging folder."""
    for path in filter(Path.is_file, staged.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
    with ExitStack() as undo:
        if destination.exists():
            undo.callback(destination.rename(staged.with_name(f"{staged.name}.old")).rename, destination)
        staged.rename(destination)
        undo.pop_all()


@contextmanager
def staging(destination: Path) -> Iterator[Path]:
    """A path with the destination's name, in an empty folder on the same disk that is gone afterwards."""
    try:
        with tempfile.TemporaryDirectory(prefix=".layerlag-", dir=destination.parent) as folder:
            command = [sys.executable, "-I", "-S", "-c", _JANITOR, str(Path(folder).absolute())]
            quiet = subprocess.DEVNULL
            with subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
            ):
                try:
                    yield Path(folder, destination.name)
                except OSError as error:
                    if is_out_of_space(error) and not is_full(Path(folder)):
                        raise NoRoom(tempfile.gettempdir()) from None
                    raise
    except OSError as error:
        raise LayerlagError(
            f"{destination} was not written: {error.strerror or error}. Check its disk and folder."
        ) from None


def publish(staged: Sequence[Path], destination: Path, originals: Sequence[Path], force: bool) -> None:
    """Move the files into place. The first is the main one, and goes last, so it never lacks a companion."""
    moves = {path: destination.parent / path.relative_to(staged[0].parent) for path in reversed(staged)}
    for companion in staged[1:]:
        if moves[companion].is_file() and filecmp.cmp(companion, moves[companion], shallow=False):
            del moves[companion]  # such as the symbol file that several epochs share
    for target in moves.values():
        target.parent.mkdir(parents=True, exist_ok=True)
        check_destination(target, originals, force)
    move_into_place(moves)
