"""Arms or disarms every thread of the process, so that none is left to trap after the handlers are gone."""

import os
import signal
import threading
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import layerlag.kernels._native as native

TASKS = Path("/proc/self/task")
_PATIENCE = 2.0
_POLL = 2e-5


class _Status(NamedTuple):
    asleep: bool
    blocks_requests: bool
    has_a_request: bool


def thread_ids() -> set[int]:
    return set(map(int, os.listdir(TASKS)))  # noqa: PTH208 - only the names are needed


def sync_threads(skip: Collection[int] = ()) -> bool:
    """Bring each thread in line with the open tallies. Returns whether every one of them obeyed."""
    native.trap_sync()
    seen = {threading.get_native_id(), *skip}
    obeyed = True
    # A thread that has not been reached yet may start another, which inherits its state.
    while unseen := thread_ids() - seen:
        for thread in unseen:
            obeyed &= _sync(thread)
        seen |= unseen
    return obeyed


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
