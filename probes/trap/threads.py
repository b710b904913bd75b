"""Arms or disarms every thread of the process, so that none is left to trap after the handlers are gone."""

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
_PATIENCE = 2.0
_POLL = 2e-5
# Watchdogs and allocators keep native threads that block every signal, and wake for less time than this.
_HOUSEKEEPING = 1e-3


class _Status(NamedTuple):
    asleep: bool
    blocks_requests: bool
    has_a_request: bool


def thread_ids() -> set[int]:
    return set(map(int, os.listdir(TASKS)))  # noqa: PTH208 - only the names are needed


def sync_threads(skip: Collection[int] = ()) -> set[int]:
    """Bring each thread in line with the open tallies. Returns those that did not obey."""
    native.trap_sync()
    seen = {threading.get_native_id(), *skip}
    unreached = set()
    # A thread that has not been reached yet may start another, which inherits its state.
    while unseen := thread_ids() - seen:
        unreached |= {thread for thread in unseen if not _sync(thread)}
        seen |= unseen
    return unreached


def work_check(threads: Collection[int]) -> Callable[[], bool]:
    """Returns a function that tells whether any of these threads has worked since now."""
    if not threads:
        return lambda: False
    pythons = {thread.native_id for thread in threading.enumerate()}
    before = {thread: _cpu_seconds(thread) for thread in threads}
    return lambda: any(
        _cpu_seconds(thread) > seconds + (0 if thread in pythons else _HOUSEKEEPING)
        for thread, seconds in before.items()
    )


def _cpu_seconds(thread: int) -> float:
    """Infinite where the thread has ended, since what it did first is unknown."""
    try:
        return time.clock_gettime(~thread << 3 | 6)  # how Linux names a thread's CPU clock
    except OSError:
        return math.inf


def _sync(thread: int) -> bool:
    deadline = time.monotonic() + _PATIENCE
    asked = False
    while status := _status(thread):
        if asked and native.trap_obeyed():
            break
        # A running thread blocks signals only for a moment: while it starts, and inside a handler.
        if (status.asleep and status.blocks_requests) or time.monotonic() > deadline:
            return False
        # A request is lost when it meets a trap, which has the same signal number.
        if not status.has_a_request and not status.blocks_requests:
            native.trap_request_sync(thread)
            asked = True
        time.sleep(_POLL)
    return True


def _status(thread: int) -> _Status | None:
    """None where the thread has ended."""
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
