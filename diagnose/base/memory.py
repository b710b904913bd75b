"""Limits memory use: a cache of bounded size, and a mode that returns free heap memory to the system."""

import ctypes
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import psutil

# A process that uses fewer bytes than this is not trimmed, because a trim causes page faults afterwards.
_ROOM = 140 << 20
_CACHE_BYTES, _TIGHT_CACHE_BYTES = 64 << 20, 24 << 20
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
_watched: ContextVar[psutil.Process | None] = ContextVar("layerlag_heap", default=None)


@contextmanager
def tight_heap() -> Iterator[None]:
    """Trades a little time for memory: caches are smaller, and `trim_heap` takes effect."""
    token = _watched.set(psutil.Process())
    try:
        yield
    finally:
        _watched.reset(token)


def trim_heap() -> None:
    """Inside `tight_heap`, releases the free parts of glibc's heap, which reach 80 MB in a long run."""
    if _trim and (process := _watched.get()) and process.memory_info().rss > _ROOM:
        _trim(0)


class ValueCache:
    """Keeps the most recently used values, up to a total size."""

    def __init__(self) -> None:
        self._values: OrderedDict[tuple, Any] = OrderedDict()
        self._bytes = 0

    def get(self, key: tuple, make: Callable[[], Any]) -> Any:
        if key not in self._values:
            self._values[key] = value = make()
            self._bytes += getattr(value, "nbytes", 0)
            room = _TIGHT_CACHE_BYTES if _watched.get() else _CACHE_BYTES
            while self._bytes > room and len(self._values) > 1:
                self._bytes -= getattr(self._values.popitem(last=False)[1], "nbytes", 0)
        self._values.move_to_end(key)
        return self._values[key]
