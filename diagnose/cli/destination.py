"""Files that a command writes for the user: checked before the work, and written whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from layerlag.kernels.errors import LayerlagError

# How the files that layerlag writes begin, whichever command wrote them.
_OPENINGS = (b"<!doctype html", b'{"traceEvents"', b'{\n "schema"')


def check_destinations(destinations: Mapping[str, Path], others: Iterable[Path]) -> None:
    """Refuse a destination, keyed by its flag, that can't be written or would replace a model or an input.

    `others` are the paths that the command reads, or writes by itself.
    """
    taken = list(others)
    for flag, path in destinations.items():
        if objection := _objection(path, taken):
            raise LayerlagError(f"{flag} {path}: {objection}. Choose another file.")
        taken.append(path)


def write_whole(path: Path, text: str) -> None:
    content = text.encode(errors="backslashreplace")
    try:
        if _is_stream(path):
            path.write_bytes(content)
        else:
            _replace(Path(os.path.realpath(path)), content)
    except OSError as error:
        raise LayerlagError(f"{path}: can't be written: {error.strerror}. Choose another file.") from None


def _replace(path: Path, content: bytes) -> None:
    partial = path.with_name(f".layerlag-{secrets.token_hex(6)}.partial")
    try:
        partial.write_bytes(content)
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _objection(path: Path, taken: list[Path]) -> str | None:
    if _is_stream(path):
        return None
    folder = Path(os.path.realpath(path)).parent
    if path.is_dir():
        return "it is a folder"
    if not folder.is_dir():
        return f"the folder {folder} does not exist"
    if not os.access(folder, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        return "there is no permission to write it"
    if any(_same_file(path, other) for other in taken):
        return "this command already reads or writes that file"
    if path.exists() and not _is_replaceable(path):
        return "it exists and is not a page, trace or profile, so it may be part of a model or an input"
    return None


def _is_stream(path: Path) -> bool:
    return path.is_char_device() or path.is_fifo()


def _same_file(path: Path, other: Path) -> bool:
    if path.exists() and other.exists():
        return path.samefile(other)
    return os.path.realpath(path) == os.path.realpath(other)


def _is_replaceable(path: Path) -> bool:
    """A model reads files that the command line never names: its graph, its shards, its external data."""
    with path.open("rb") as file:
        start = file.read(1024)
    if not start or start.startswith(_OPENINGS) or path.suffix.lower() in (".html", ".htm"):
        return True
    is_model_json = any(key in start for key in (b'"nodes"', b'"weight_map"', b'"total_size"'))
    return path.suffix.lower() == ".json" and not is_model_json
