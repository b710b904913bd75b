"""Installs the SIGFPE and SIGTRAP handlers while a counter runs, and restores the previous ones afterwards.

A counter (counter.py) counts the instructions that subnormals slow down, called stalls. It does so by
"arming" threads, which makes each instruction that meets a subnormal raise SIGFPE (a trap).

Counting is paused during calls that may install another SIGFPE handler, such as the import of a native
library. The next trap would go to that handler, which would end the process.
"""

import ctypes
import faulthandler
import functools
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import layerlag.kernels._native as native
from layerlag.kernels.fpmode import get_flags, set_flags
from layerlag.probes.trap.threads import sync_threads, thread_ids

# These libraries save the FP mode, which includes whether traps are on, when they start. They load it again
# for each piece of work. So if one started before the count, its work is not trapped. A periodic timer looks
# for such untrapped work, but misses any that lasts under a few milliseconds. If the library started during a
# count, its work still traps after the count has ended.
_MODE_SAVING_LIBRARIES = {"openvino": "OpenVINO"}


def loaded_mode_saving_library() -> str | None:
    return next((name for module, name in _MODE_SAVING_LIBRARIES.items() if module in sys.modules), None)


def mode_saving_warning() -> str | None:
    """If one of _MODE_SAVING_LIBRARIES is loaded, return a warning that a count may miss its stalls."""
    name = loaded_mode_saving_library()
    return name and (
        f"{name} is loaded. It keeps the floating-point settings that it started with, so its work may not "
        "be counted. `layerlag run -- COMMAND` starts counting before it loads"
    )


_Manager = Callable[[], AbstractContextManager[object]]


class _CallWrappers:
    """Wraps the Python functions that may install a SIGFPE handler, to pause counting around imports.

    When an import starts, only the importing thread stops being counted. Once the import loads native code or
    sets a signal handler, counting pauses on every thread until the import ends. Pausing just for the load
    would not be enough, since some packages install their handler after their library has loaded.

    Outside an import, only faulthandler's calls pause counting. A ctypes load is followed by `refresh`.
    """

    def __init__(self, pause: _Manager, refresh: Callable[[], None]) -> None:
        self._pause, self._refresh = pause, refresh
        self._imports: dict[int, ExitStack] = {}  # each thread's outermost running import
        self._originals: list[tuple[object, str, object]] = []
        self._targets: tuple[tuple[object, str, _Manager], ...] = (
            (sys.modules["_frozen_importlib"], "_find_and_load", self._around_import),
            (sys.modules["_imp"], "create_dynamic", self._pause_until_import_ends),
            (ctypes, "_dlopen", self._around_library_load),
            (sys.modules["_signal"], "signal", self._pause_until_import_ends),
            (faulthandler, "enable", pause),
            (faulthandler, "disable", pause),
        )

    def set_wrapped(self, wanted: bool) -> None:
        if wanted and not self._originals:
            for owner, name, manager in self._targets:
                if original := getattr(owner, name, None):
                    self._originals.append((owner, name, original))
                    setattr(owner, name, _wrap_in(manager, original))
        while not wanted and self._originals:
            setattr(*self._originals.pop())

    def forget_running_import(self) -> Callable[[], object]:
        """Forget the calling thread's running import, and return a function that restores it.

        A module may start a count while it is being imported. An import inside that count must then be
        treated as the outermost one, so that it is left out of the count.
        """
        thread = threading.get_ident()
        forgotten = {thread: self._imports.pop(thread)} if thread in self._imports else {}
        return lambda: self._imports.update(forgotten)

    @contextmanager
    def _around_import(self) -> Iterator[None]:
        thread = threading.get_ident()
        with ExitStack() as stack:
            if self._imports.setdefault(thread, stack) is stack:
                stack.callback(self._refresh)
                stack.callback(self._imports.pop, thread, None)
                stack.callback(native.trap_close, native.trap_exclude_thread())
                native.trap_sync()
            yield

    @contextmanager
    def _around_library_load(self) -> Iterator[None]:
        with self._pause_until_import_ends():
            yield
        self._refresh()

    @contextmanager
    def _pause_until_import_ends(self) -> Iterator[None]:
        if stack := self._imports.get(threading.get_ident()):
            stack.enter_context(self._pause())
        yield


@functools.lru_cache(maxsize=32)  # cached, since making the wrappers would double the time to start a count
def _wrap_in(manager: _Manager, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with manager():
            return function(*args, **kwargs)

    return wrapper


@dataclass(eq=False)
class Scope:
    """An open `with` block that turns trapping on or off. With `alone`, only its own thread is trapped."""

    trapping: bool
    alone: bool
    # Whether to patch the loaded libraries, which makes stalls trap that otherwise would not
    # (kernels/csrc/trap/patches.h). None means that the enclosing scope decides.
    patched: bool | None
    thread: int = field(default_factory=threading.get_ident)
    interrupted: bool = False  # whether another thread paused the trapping for a while


class _Handlers:
    """Keeps the open scopes of the whole process, and arms or disarms the threads as they require."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._scopes: list[Scope] = []  # the newest scope decides whether to trap
        self._wrappers = _CallWrappers(lambda: self.scope(trapping=False), self.refresh)
        self.unreached: set[int] = set()  # the threads that could not be armed or disarmed
        self._timers: list[int] = []
        self._patched = False
        os.register_at_fork(after_in_child=self._begin_child)

    @contextmanager
    def scope(self, trapping: bool, alone: bool = False, patched: bool | None = None) -> Iterator[Scope]:
        scope = Scope(trapping, alone, patched)
        # With `alone`, the existing threads need no signal. A thread that starts inside the scope inherits
        # the armed mode, so it must still be disarmed at the end.
        skipped_threads = thread_ids() if alone else ()
        resume_import = self._wrappers.forget_running_import() if trapping else lambda: None
        unmasked = 0  # exceptions that the program had unmasked itself, which are restored at the end
        try:
            with self._lock:
                if trapping and self._idle:
                    unmasked = native.trap_unmask(0)
                changes = trapping or self._trapping
                self._scopes.append(scope)
                if changes:
                    self._apply(skipped_threads)
            yield scope
        finally:
            resume_import()
            with self._lock:
                if scope in self._scopes:
                    self._scopes.remove(scope)
                if trapping or self._trapping:
                    self._apply(skipped_threads)
                if unmasked and self._idle:
                    native.trap_unmask(unmasked)

    def refresh(self) -> None:
        """Install the handlers and arm every thread again, if a counter is running."""
        with self._lock:
            if self._trapping:
                self._apply(())

    @property
    def _trapping(self) -> bool:
        return bool(self._scopes) and self._scopes[-1].trapping

    @property
    def _idle(self) -> bool:
        return not self.unreached and not any(scope.trapping for scope in self._scopes)

    def _apply(self, skipped_threads: Collection[int]) -> None:
        """Bring the wrappers, patches, handlers, threads and timers in line with the open scopes."""
        counters = [scope for scope in self._scopes if scope.trapping]
        if not all(scope.alone and scope.thread == threading.get_ident() for scope in counters):
            skipped_threads = ()
        if not self._trapping:
            for scope in counters:
                scope.interrupted |= scope.thread != self._scopes[-1].thread
        self._wrappers.set_wrapped(bool(counters))
        patched = self._trapping and next(
            (scope.patched for scope in reversed(self._scopes) if scope.patched is not None), False
        )
        if patched or self._patched:
            self._patched = True  # so that the patches are removed even if Ctrl-C comes right after them
            native.trap_set_patched(patched)
            self._patched = patched
        while self._timers:
            native.trap_stop_ticks(self._timers.pop())
        native.trap_take_signals()
        native.trap_set_paused(not self._trapping)
        self.unreached = sync_threads(skipped_threads) | self.unreached.intersection(skipped_threads)
        if self._trapping and not all(scope.alone for scope in counters):
            self._timers = [native.trap_start_ticks(thread) for thread in thread_ids() - self.unreached]
        # Keep the handlers while a trap can still come: from a thread that could not be disarmed, or from a
        # library that saved the FP mode while the traps were on.
        if not self.unreached and not self._trapping and not loaded_mode_saving_library():
            native.trap_give_back_signals()

    def _begin_child(self) -> None:
        self._lock = threading.RLock()
        self._timers = []  # a forked child has none of the parent's timers, so these ids are invalid
        if self._patched:  # a patch can raise SIGFPE, and a forked child has no handler for it
            native.trap_set_patched(False)
            self._patched = False


handlers = _Handlers()


@contextmanager
def suspend_probes() -> Iterator[None]:
    """Stop trapping in the block, and restore the FP status flags afterwards.

    layerlag's own work on subnormals then goes unnoticed by an enclosing no_subnormals or
    count_subnormal_ops.
    """
    earlier = get_flags()
    try:
        with handlers.scope(trapping=False, patched=False):
            yield
    finally:
        set_flags(earlier)
