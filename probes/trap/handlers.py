"""Who has SIGFPE and SIGTRAP: the trap while a tally runs, and otherwise whoever had them before."""

import os
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import layerlag.kernels._native as native
from layerlag.probes.trap.keepers import loaded_keeper
from layerlag.probes.trap.rivals import Rivals
from layerlag.probes.trap.threads import sync_threads, thread_ids


@dataclass(eq=False)
class Scope:
    trapping: bool
    alone: bool
    thread: int = field(default_factory=threading.get_ident)
    interrupted: bool = False  # whether another thread stopped the trapping for a while


class _Handlers:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._scopes: list[Scope] = []  # the newest decides whether to trap
        self._rivals = Rivals(lambda: self.scope(trapping=False), self.refresh)
        self.unreached: set[int] = set()  # the threads that could not be armed or disarmed
        self._timers: list[int] = []
        os.register_at_fork(after_in_child=self._begin_child)

    @contextmanager
    def scope(self, trapping: bool, alone: bool = False) -> Iterator[Scope]:
        scope = Scope(trapping, alone)
        # A thread that starts inside is armed by inheritance, so only the earlier ones can be left alone.
        bystanders = thread_ids() if alone else ()
        resume_import = self._rivals.set_import_aside() if trapping else lambda: None
        unmasked = 0  # by the program itself, which gets them back with its handlers
        try:
            with self._lock:
                if trapping and self._idle:
                    unmasked = native.trap_unmask(0)
                changes = trapping or self._trapping
                self._scopes.append(scope)
                if changes:
                    self._apply(bystanders)
            yield scope
        finally:
            resume_import()
            with self._lock:
                if scope in self._scopes:
                    self._scopes.remove(scope)
                if trapping or self._trapping:
                    self._apply(bystanders)
                if unmasked and self._idle:
                    native.trap_unmask(unmasked)

    def refresh(self) -> None:
        """Take the signals and arm every thread again, if a tally is running."""
        with self._lock:
            if self._trapping:
                self._apply(())

    @property
    def _trapping(self) -> bool:
        return bool(self._scopes) and self._scopes[-1].trapping

    @property
    def _idle(self) -> bool:
        return not self.unreached and not any(scope.trapping for scope in self._scopes)

    def _apply(self, bystanders: Collection[int]) -> None:
        tallies = [scope for scope in self._scopes if scope.trapping]
        if not all(scope.alone and scope.thread == threading.get_ident() for scope in tallies):
            bystanders = ()
        if not self._trapping:
            for scope in tallies:
                scope.interrupted |= scope.thread != self._scopes[-1].thread
        self._rivals.set_wrapped(bool(tallies))
        while self._timers:
            native.trap_stop_ticks(self._timers.pop())
        native.trap_take_signals()
        native.trap_set_paused(not self._trapping)
        self.unreached = sync_threads(bystanders) | self.unreached.intersection(bystanders)
        if self._trapping and not all(scope.alone for scope in tallies):
            self._timers = [native.trap_start_ticks(thread) for thread in thread_ids() - self.unreached]
        # A thread that did not obey may still trap, and so may a library that kept an armed mode.
        if not self.unreached and not self._trapping and not loaded_keeper():
            native.trap_give_back_signals()

    def _begin_child(self) -> None:
        self._lock = threading.RLock()
        self._timers = []  # they are not inherited, and their numbers will be reused


handlers = _Handlers()
