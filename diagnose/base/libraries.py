"""Imports optional libraries with a clear error, and speeds up the import of large ones."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from layerlag.kernels.errors import LayerlagError


def import_optional(module: str, title: str, extra: str) -> Any:
    """Import `module`, or raise an error that calls it `title` and names the pip `extra` to install."""
    install = f'In a clone of layerlag, run: pip install ".[{extra}]"'
    if not find_spec(module):
        raise LayerlagError(f"{title} is not installed. {install}")
    try:
        return import_module(module)
    except (ImportError, OSError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise LayerlagError(f"{title} is installed but does not load ({cause}). {install}") from None


@contextmanager
def garbage_collection_paused() -> Iterator[None]:
    """Pause the garbage collector, which otherwise takes a quarter of an import's time and frees little.

    Objects that exist when the block ends are never collected, so use this only in layerlag's own processes.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
