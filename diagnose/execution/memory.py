"""A mode that trades a little time for memory."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import psutil

# Below this, the page faults that follow a trim are not worth it.
_ROOM = 140 << 20
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
_watched: ContextVar[psutil.Process | None] = ContextVar("layerlag_heap", default=None)


@contextmanager
def tight_heap() -> Iterator[None]:
    token = _watched.set(psutil.Process())
    try:
        yield
    finally:
        _watched.reset(token)


def is_tight() -> bool:
    return _watched.get() is not None


def trim_heap() -> None:
    """In the tight mode, hands back the holes in glibc's heap, which add up to 80 MB to a long run."""
    if _trim and (process := _watched.get()) and process.memory_info().rss > _ROOM:
        _trim(0)
