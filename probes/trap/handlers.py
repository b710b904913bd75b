"""Who has SIGFPE and SIGTRAP: the trap while a tally runs, and otherwise whoever had them before."""

import faulthandler
import functools
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import layerlag.kernels._native as native
from layerlag.probes.trap.threads import sync_threads, thread_ids

# Calls that may take SIGFPE, after which the next trap would be fatal, so the trap steps aside for them.
# The first is behind each import of a module that is not loaded yet: MXNet takes the signal as it loads.
_RIVALS = (
    (sys.modules["_frozen_importlib"], "_find_and_load"),
    (faulthandler, "enable"),
    (faulthandler, "disable"),
)


@dataclass(eq=False)
class Scope:
    trapping: bool
    alone: bool
    thread: int


class _Handlers:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._scopes: list[Scope] = []  # the newest decides whether to trap
        self._all_obeyed = True
        self._unwrap = ExitStack()
        self._wrapped = False
        os.register_at_fork(after_in_child=self._replace_lock)

    @contextmanager
    def scope(self, trapping: bool, alone: bool = False) -> Iterator[Scope]:
        scope = Scope(trapping, alone, threading.get_ident())
        # A thread that starts inside is armed by inheritance, so only the earlier ones can be left alone.
        bystanders = thread_ids() if alone else ()
        try:
            with self._lock:
                changes = trapping or self._trapping
                self._scopes.append(scope)
                if changes:
                    self._apply(bystanders)
            yield scope
        finally:
            with self._lock:
                if scope in self._scopes:
                    self._scopes.remove(scope)
                if trapping or self._trapping:
                    self._apply(bystanders)

    @property
    def _trapping(self) -> bool:
        return bool(self._scopes) and self._scopes[-1].trapping

    def _apply(self, bystanders: Collection[int]) -> None:
        tallies = [scope for scope in self._scopes if scope.trapping]
        if not all(scope.alone and scope.thread == threading.get_ident() for scope in tallies):
            bystanders = ()
        self._set_rivals_wrapped(bool(tallies))
        native.trap_take_signals()
        native.trap_set_paused(not self._trapping)
        self._all_obeyed = sync_threads(bystanders) and (self._all_obeyed or not bystanders)
        # A thread that did not obey may still trap, and then needs the handlers.
        if self._all_obeyed and not self._trapping:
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
