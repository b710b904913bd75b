"""The one check that every output passes: it can be written, and it replaces nothing that is read."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path


def objection(path: Path, in_use: Iterable[Path]) -> str | None:
    """Why `path` can't take an output, whatever it holds. `in_use` may name it through any kind of link."""
    if path.is_dir():
        return "it is a folder"
    if not path.parent.is_dir():
        return f"the folder {path.parent} does not exist"
    if path.exists() and not path.is_file():
        return "it is not an ordinary file"
    # A module's code is an input too, with all that it imports.
    taken = [*in_use, *(_imported_files() if path.exists() else ())]
    if _identity(path) in map(_identity, taken):
        return "this command already reads or writes that file, so it is never overwritten"
    return None


def _imported_files() -> list[Path]:
    # Asking a lazy module for an attribute would import it.
    spaces = [object.__getattribute__(m, "__dict__") for m in sys.modules.copy().values() if _is_module(m)]
    return [Path(name) for space in spaces if isinstance(name := space.get("__file__"), str)]


def _is_module(value: object) -> bool:
    return issubclass(type(value), type(sys))


def _identity(path: Path) -> tuple[int, int] | str:
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino
