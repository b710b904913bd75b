"""One running count of trapped instructions."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntFlag
from functools import cache
from typing import NamedTuple

import layerlag.kernels._native as native
from layerlag.kernels.fpmode import Flush, flush_mode, get_flags, set_flags
from layerlag.probes.trap.handlers import handlers
from layerlag.probes.trap.threads import TASKS


class Kinds(IntFlag):
    MULTIPLY = 1  # with FMA, divide and square root
    ADD = 2  # with subtract and scale, and only where the result is subnormal


class Reading(NamedTuple):
    total: int
    capped: bool
    first_library: str | None


class Tally:
    """Counts instructions of `kinds` until there are `cap`, or `others_cap` other traps have passed.

    `on_first` runs on the main thread, as soon as the native call with the first event returns.
    """

    def __init__(
        self, kinds: Kinds, cap: int, others_cap: int, on_first: Callable[[], object] | None = None
    ) -> None:
        self._request = kinds, cap, others_cap, on_first
        self._slot: int | None = None
        self._last = Reading(0, False, None)

    def read(self) -> Reading:
        if self._slot is None:
            return self._last
        total, capped, library = native.trap_read(self._slot)
        return Reading(total, capped, library and os.fsdecode(library))

    @contextmanager
    def running(self) -> Iterator[None]:
        self._slot = native.trap_open(*self._request)
        try:
            with handlers.scope(trapping=True):
                try:
                    yield
                finally:
                    # Before the scope ends, since that disarms each thread that no tally needs.
                    self._close()
        finally:
            self._close()

    def _close(self) -> None:
        if self._slot is not None:
            self._last = self.read()
            native.trap_close(self._slot)
            self._slot = None


def obstacle() -> str | None:
    """Why the calling thread can't be trapped, as a clause; None where it can."""
    if not hasattr(native, "trap_open"):
        return "this is not x86-64 Linux"
    if not TASKS.is_dir():
        return "/proc is not mounted"
    if {signal.SIGFPE, signal.SIGTRAP} & set(signal.pthread_sigmask(signal.SIG_BLOCK, ())):
        return "this thread blocks SIGFPE or SIGTRAP"
    if not _traps_arrive():
        return "this CPU does not trap on subnormals, so it is probably emulated"
    return None


@cache
def _traps_arrive() -> bool:
    flags = get_flags()
    tally, subnormal = Tally(Kinds.MULTIPLY, 1, 1 << 16), 1e-310
    with flush_mode(Flush.OFF), tally.running():
        subnormal *= 2.0
    set_flags(flags)
    return tally.read().total == 1
