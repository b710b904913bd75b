"""Progress of long work. Library code calls `announce`, and the command line installs a listener for it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
# Called with the name of the stage, the items done, and the total number of items (0 if unknown).
Listener = Callable[[str, int, int], None]

_listener: ContextVar[Listener | None] = ContextVar("layerlag_progress", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send the progress that is announced inside the block to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def announce(stage: str, done: int = 0, total: int = 0) -> None:
    if stage and (listener := _listener.get()):
        listener(stage, done, total)


def tracked(items: Sequence[T], stage: str) -> Iterator[T]:
    """Yield the items, and announce the progress of `stage` fewer than 100 times on the way."""
    stride = max(1, len(items) // 50)
    for index, item in enumerate(items):
        if index % stride == 0:
            announce(stage, index, len(items))
        yield item
