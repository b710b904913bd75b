"""Arms or disarms every thread of this process.

A thread is "armed" when each of its instructions that meets a subnormal raises SIGFPE (a trap). Only a thread
itself can change that, so each one is sent a "request": a specially marked SIGFPE, whose handler arms or
disarms the thread and then acknowledges it. A counter is a running count of traps (counter.py).
"""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

import layerlag.kernels._native as native

TASKS = Path("/proc/self/task")
_TIMEOUT_SECONDS = 2.0
_POLL_SECONDS = 2e-5
# A thread that Python did not start is taken to be idle if it uses less CPU time than this. Watchdogs and
# allocators keep such threads, which block every signal and wake only briefly.
_IDLE_SECONDS = 1e-3


class _Status(NamedTuple):
    """What /proc says about a thread: whether it sleeps, blocks SIGFPE, or has a SIGFPE pending."""

    asleep: bool
    blocks_requests: bool
    has_a_request: bool


def thread_ids() -> set[int]:
    return set(map(int, os.listdir(TASKS)))  # noqa: PTH208 - only the names are needed


def block_ticks() -> None:
    """Block the timer signal ("tick") on the calling thread, and on the threads that it starts.

    During a count, each tick checks that its thread is still armed. With ticks blocked, a library that
    disarms the thread by loading its own FP mode is not armed again, and is not reported in
    `TrapCount.missed`.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGURG})  # TICK_SIGNAL in kernels/csrc/trap/handler.h


def sync_threads(skip: Collection[int] = ()) -> set[int]:
    """Arm or disarm each thread not in `skip`, as the open counters need. Returns those not reached."""
    native.trap_sync()
    seen = {threading.get_native_id(), *skip}
    unreached = set()
    # Repeat, since a thread that has not been reached yet may start another, which inherits its mode.
    while unseen := thread_ids() - seen:
        unreached |= {thread for thread in unseen if not _sync(thread)}
        seen |= unseen
    return unreached


def make_activity_check(threads: Collection[int]) -> Callable[[], bool]:
    """Return a function that tells whether any of these threads has worked or ended since this call."""
    if not threads:
        return lambda: False
    python_threads = {thread.native_id for thread in threading.enumerate()}
    before = {thread: _cpu_seconds(thread) for thread in threads}
    return lambda: any(
        _cpu_seconds(thread) > seconds + (0 if thread in python_threads else _IDLE_SECONDS)
        for thread, seconds in before.items()
    )


def _cpu_seconds(thread: int) -> float:
    """Return a thread's CPU time, or infinity if it has ended, since it may have worked before it did."""
    try:
        return time.clock_gettime(~thread << 3 | 6)  # Linux's clock id for a thread's CPU time
    except OSError:
        return math.inf


def _sync(thread: int) -> bool:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    asked = False
    while status := _status(thread):
        if asked and native.trap_sync_acknowledged():
            break
        # Give up on a sleeping thread that blocks SIGFPE. Keep waiting for a running one, which usually
        # blocks it only because it is just starting, or is inside a signal handler.
        if (status.asleep and status.blocks_requests) or time.monotonic() > deadline:
            return False
        # Send the request again if it is no longer pending. It is lost if it coincides with a trap, since
        # both are SIGFPE.
        if not status.has_a_request and not status.blocks_requests:
            native.trap_request_sync(thread)
            asked = True
        time.sleep(_POLL_SECONDS)
    return True


def _status(thread: int) -> _Status | None:
    """Return None if the thread has ended."""
    try:
        lines = (TASKS / str(thread) / "status").read_bytes().split(b"\n")
    except (FileNotFoundError, ProcessLookupError):
        return None
    fields = {name: value.strip() for name, _, value in (line.partition(b":") for line in lines)}
    state = fields.get(b"State", b"X")[:1]
    if state in b"XZ":
        return None
    blocked, pending = (int(fields.get(name, b"0"), 16) for name in (b"SigBlk", b"SigPnd"))
    bit = 1 << (signal.SIGFPE - 1)
    return _Status(state == b"S", bool(blocked & bit), bool(pending & bit))
