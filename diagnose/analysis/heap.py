"""Makes glibc return a freed array to the system at once. Otherwise the holes in its heap add 70 MB."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_TIGHT = 256 << 10
_LOOSE = 32 << 20  # as far as glibc raises the threshold by itself, which it stops doing once it is set


@contextmanager
def tight_heap() -> Iterator[None]:
    """Costs page faults, so nothing is timed under it. Does nothing with another C library."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)
    mallopt(_M_MMAP_THRESHOLD, _TIGHT)
    mallopt(_M_TRIM_THRESHOLD, 32 * _TIGHT)
    try:
        yield
    finally:
        mallopt(_M_MMAP_THRESHOLD, _LOOSE)
        mallopt(_M_TRIM_THRESHOLD, 2 * _LOOSE)
