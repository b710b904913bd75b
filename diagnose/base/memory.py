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
_trim, _set_option = (getattr(ctypes.CDLL(None), name, None) for name in ("malloc_trim", "mallopt"))
# Options of glibc's allocator: how much free memory its heap may keep, and the size from which a block gets
# pages of its own. By default glibc raises both as large blocks are freed, up to the values in _USUAL.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_USUAL = {_TRIM_THRESHOLD: 64 << 20, _MMAP_THRESHOLD: 32 << 20}
_watched: ContextVar[psutil.Process | None] = ContextVar("layerlag_heap", default=None)


@contextmanager
def tight_heap() -> Iterator[None]:
    """Trades a little time for memory: caches are smaller, and `trim_heap` takes effect."""
    token = _watched.set(psutil.Process())
    try:
        yield
    finally:
        _watched.reset(token)


def is_tight() -> bool:
    return _watched.get() is not None


def trim_heap() -> None:
    """Calls `release_heap`, but only inside `tight_heap` and if the process uses over _ROOM bytes."""
    if (process := _watched.get()) and process.memory_info().rss > _ROOM:
        release_heap()


def release_heap() -> None:
    """Returns the free parts of glibc's heap to the system."""
    if _trim:
        _trim(0)


@contextmanager
def unfragmented_heap(weight_bytes: int) -> Iterator[None]:
    """If `weight_bytes` exceeds _ROOM, makes glibc return freed blocks of 512 KiB or more to the system.

    An engine copies the weights several times as it loads a model, and each copy would grow the heap.
    """
    if not (_trim and _set_option and weight_bytes > _ROOM):
        yield
        return
    value_cache.clear()
    release_heap()
    _set_option(_MMAP_THRESHOLD, 512 << 10)
    try:
        yield
    finally:
        for option, value in _USUAL.items():
            _set_option(option, value)
        release_heap()


class ValueCache:
    """Keeps the most recently used values, up to a total size."""

    def __init__(self) -> None:
        self._values: OrderedDict[tuple, Any] = OrderedDict()
        self._bytes = 0

    def clear(self) -> None:
        self._values.clear()
        self._bytes = 0

    def get(self, key: tuple, make: Callable[[], Any]) -> Any:
        if key not in self._values:
            self._values[key] = value = make()
            self._bytes += getattr(value, "nbytes", 0)
            room = _TIGHT_CACHE_BYTES if is_tight() else _CACHE_BYTES
            while self._bytes > room and len(self._values) > 1:
                self._bytes -= getattr(self._values.popitem(last=False)[1], "nbytes", 0)
        self._values.move_to_end(key)
        return self._values[key]


# One cache for the whole process, so that its size limit holds however many models are open.
value_cache = ValueCache()
