"""Calls that may take SIGFPE, after which the next trap would be fatal, so the trap steps aside for them."""

import ctypes
import faulthandler
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import layerlag.kernels._native as native

_Manager = Callable[[], AbstractContextManager[object]]


class Rivals:
    """An import takes only its own thread out of the trap, until it loads native code or sets a handler.

    From then to its end every thread is out: MXNet takes the signal as it loads, and others just after.
    """

    def __init__(self, pause: _Manager, refresh: Callable[[], None]) -> None:
        self._pause, self._refresh = pause, refresh
        self._imports: dict[int, ExitStack] = {}  # each thread's outermost
        self._originals: list[tuple[object, str, object]] = []
        self._sites: tuple[tuple[object, str, _Manager], ...] = (
            (sys.modules["_frozen_importlib"], "_find_and_load", self._importing),
            (sys.modules["_imp"], "create_dynamic", self._pausing_the_import),
            (ctypes, "_dlopen", self._pausing_the_import),
            (sys.modules["_signal"], "signal", self._pausing_the_import),
            (faulthandler, "enable", pause),
            (faulthandler, "disable", pause),
        )

    def set_wrapped(self, wanted: bool) -> None:
        if wanted and not self._originals:
            for owner, name, manager in self._sites:
                if original := getattr(owner, name, None):
                    self._originals.append((owner, name, original))
                    setattr(owner, name, _inside(manager, original))
        while not wanted and self._originals:
            setattr(*self._originals.pop())

    def set_import_aside(self) -> Callable[[], object]:
        """For a tally that a module opens as it loads: its imports are outermost. Returns the undo."""
        thread = threading.get_ident()
        shelved = {thread: self._imports.pop(thread)} if thread in self._imports else {}
        return lambda: self._imports.update(shelved)

    @contextmanager
    def _importing(self) -> Iterator[None]:
        thread = threading.get_ident()
        with ExitStack() as stack:
            if self._imports.setdefault(thread, stack) is stack:
                stack.callback(self._refresh)
                stack.callback(self._imports.pop, thread, None)
                stack.callback(native.trap_close, native.trap_look_away())
                native.trap_sync()
            yield

    @contextmanager
    def _pausing_the_import(self) -> Iterator[None]:
        if stack := self._imports.get(threading.get_ident()):
            stack.enter_context(self._pause())
        yield


@functools.lru_cache(maxsize=32)  # making one costs as much as the rest of opening a tally
def _inside(manager: _Manager, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with manager():
            return function(*args, **kwargs)

    return wrapper
