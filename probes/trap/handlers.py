"""Who has SIGFPE and SIGTRAP: the trap while a tally runs, and otherwise whoever had them before."""

import faulthandler
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import layerlag.kernels._native as native
from layerlag.probes.trap.threads import sync_threads

# Calls that may take SIGFPE, after which the next trap would be fatal, so the trap steps aside for them.
# The first is behind each import of a module that is not loaded yet: MXNet takes the signal as it loads.
_RIVALS = (
    (sys.modules["_frozen_importlib"], "_find_and_load"),
    (faulthandler, "enable"),
    (faulthandler, "disable"),
)


class _Handlers:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        # Whether each open scope wants to trap. The newest decides.
        self._scopes: dict[object, bool] = {}
        self._unwrap = ExitStack()
        self._wrapped = False
        os.register_at_fork(after_in_child=self._replace_lock)

    @contextmanager
    def scope(self, trapping: bool) -> Iterator[None]:
        token = object()
        try:
            with self._lock:
                changes = trapping or self._trapping
                self._scopes[token] = trapping
                if changes:
                    self._apply()
            yield
        finally:
            with self._lock:
                self._scopes.pop(token, None)
                if trapping or self._trapping:
                    self._apply()

    @property
    def _trapping(self) -> bool:
        return next(reversed(self._scopes.values()), False)

    def _apply(self) -> None:
        self._set_rivals_wrapped(any(self._scopes.values()))
        native.trap_take_signals()
        native.trap_set_paused(not self._trapping)
        # A thread that did not obey may still trap, and then needs the handlers.
        if sync_threads() and not self._trapping:
            native.trap_give_back_signals()

    def _set_rivals_wrapped(self, wanted: bool) -> None:
        if wanted and not self._wrapped:
            for owner, name in _RIVALS:
                if original := getattr(owner, name, None):
                    self._unwrap.callback(setattr, owner, name, original)
                    setattr(owner, name, self._stepping_aside(original))
        elif not wanted:
            self._unwrap.close()
        self._wrapped = wanted

    def _stepping_aside(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with self.scope(trapping=False):
                return function(*args, **kwargs)

        return wrapper

    def _replace_lock(self) -> None:
        self._lock = threading.RLock()


handlers = _Handlers()
