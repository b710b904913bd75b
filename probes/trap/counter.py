"""Counts this process's stalls by trapping them, and says why when that is not possible.

A stall is an instruction that takes an Intel CPU's slow path on a subnormal. To trap is to make the CPU raise
SIGFPE at each instruction that meets a subnormal. A handler in kernels/csrc/trap/counters.c then decides from
the operands whether it stalls. A thread is "armed" while its traps are on.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import layerlag.kernels._native as native
from layerlag.kernels.fpmode import Flush, flush_mode, get_flags, set_flags
from layerlag.probes.trap.handlers import Scope, handlers
from layerlag.probes.trap.threads import TASKS, make_activity_check

COUNTS_VARIABLE = "LAYERLAG_COUNTS"  # tells the processes under `layerlag run` where their shared memory is
UNWATCHED_STALLS = (
    "some stalls raise no trap and could not be counted: x87 arithmetic (long double), or AVX-512 "
    "instructions with embedded rounding in code that could not be patched"
)
# The bits of native.trap_found_by_ticks(). A periodic timer looks for code that runs with the traps masked,
# and for stalls that can't trap (kernels/csrc/trap/counters.c).
_RAN_MASKED, _UNWATCHED_STALL = 1, 2


class TrapCount(NamedTuple):
    """What a TrapCounter has counted."""

    total: int = 0  # the instructions that stall (kernels/csrc/stall_rule.h)
    capped: bool = False  # whether counting stopped early, at `cap` or `free_cap`
    # The shared library in which the first stall happened. If nothing stalled, it is the library of the first
    # instruction that computed with a subnormal (see `met`).
    first_library: str | None = None
    free: int = 0  # the instructions that trapped and would not stall
    # How many of the `free` instructions were arithmetic that read or wrote a subnormal, such as a subnormal
    # times zero. The others are comparisons, conversions and the like.
    met: int = 0
    wide: int = 0  # how many of `total` worked on this CPU's widest vectors
    # How many halves of those vectors hold a lane that stalls, which is what `wide` would be on a CPU with
    # vectors half as wide. It is used to project the count to another vector width.
    wide_halves: int = 0
    missed: str | None = None  # why stalls may have been missed, other than a cap; set when the count ends


class TrapCounter:
    """Counts stalls inside `running()`, up to `cap` stalls or `free_cap` traps that don't stall.

    `on_first` is called after the first stall, on the main thread, as soon as that thread next runs Python
    code. It is also called for the first instruction that `TrapCount.met` counts, if that comes before any
    stall.

    With `alone`, only the calling thread is counted. Starting and stopping then take microseconds, since no
    other thread has to be signalled.

    With `hidden`, two kinds of stall that would not trap are counted too: those in a library that turns the
    traps off by loading its own FP mode, and those of AVX-512 instructions that never raise an exception. For
    that, the loaded libraries are patched in memory while the count runs (kernels/csrc/trap/patches.h).
    """

    def __init__(
        self,
        cap: int,
        free_cap: int,
        on_first: Callable[[], object] | None = None,
        *,
        alone: bool = False,
        hidden: bool = False,
    ) -> None:
        self._request = cap, free_cap, on_first
        self._alone, self._hidden = alone, hidden
        self._handle: object = None
        self._last = TrapCount()

    def read(self) -> TrapCount:
        if self._handle is None:
            return self._last
        total, capped, library, *rest = native.trap_read(self._handle)
        return TrapCount(total, capped, library and os.fsdecode(library), *rest)

    @contextmanager
    def running(self) -> Iterator[None]:
        self._handle = native.trap_open(*self._request, self._alone)
        try:
            with handlers.scope(trapping=True, alone=self._alone, patched=self._hidden) as scope:
                unreached_worked = make_activity_check(() if self._alone else handlers.unreached)
                try:
                    yield
                finally:
                    missed = _why_missed(scope, self._handle, unreached_worked)
                    # Close the counter before the scope ends. Otherwise the scope would leave the threads
                    # armed, since an open counter would still need them.
                    self._close(missed)
        finally:
            self._close()

    def _close(self, missed: str | None = None) -> None:
        if self._handle is not None:
            self._last = self.read()._replace(missed=missed)
            native.trap_close(self._handle)
            self._handle = None


def _why_missed(scope: Scope, handle: object, unreached_worked: Callable[[], bool]) -> str | None:
    if scope.interrupted:
        return (
            "counting was paused while another thread did one of these: imported a native library, turned "
            "faulthandler on or off, or called layerlag. Do those before the block"
        )
    if scope.thread == threading.get_ident() and native.trap_was_masked():
        return "code in the block reset the CPU's floating-point exception masks, which stops the counting"
    if native.trap_found_by_ticks(handle) & _UNWATCHED_STALL:
        return UNWATCHED_STALLS
    if native.trap_found_by_ticks(handle) & _RAN_MASKED:
        return (
            "a library in the block used floating-point settings of its own, which stops the counting. "
            "Try `layerlag run -- COMMAND`, which starts counting before the library loads"
        )
    if unreached_worked():
        return "a thread that blocks SIGFPE ran, and such a thread can't be trapped"
    return None


def why_cannot_trap() -> str | None:
    """Return why subnormals can't be trapped on the calling thread, as part of a sentence, or else None."""
    if not hasattr(native, "trap_open"):
        return "this is not x86-64 Linux"
    if not TASKS.is_dir():
        return "/proc is not mounted"
    if {signal.SIGFPE, signal.SIGTRAP} & set(signal.pthread_sigmask(signal.SIG_BLOCK, ())):
        return "this thread blocks SIGFPE or SIGTRAP"
    if not _traps_arrive():
        if COUNTS_VARIABLE in os.environ:
            return "`layerlag run` is already counting this process"
        return "this CPU does not trap on subnormals, so it is probably emulated"
    return None


@cache
def _traps_arrive() -> bool:
    """Test whether an underflow really traps, which it doesn't in an emulator."""
    flags = get_flags()
    counter = TrapCounter(1, 1 << 16, alone=True)
    with flush_mode(Flush.OFF), counter.running():
        # The subnormal is computed, since a literal would be 0 in a .pyc compiled under flush-to-zero.
        _ = sys.float_info.min / 3
    set_flags(flags)
    return counter.read().total == 1
