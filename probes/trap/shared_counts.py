"""The shared memory in which the processes under `layerlag run` record their stalls and launches.

A stall is an instruction that a subnormal slows down. A launch is the start of a program, which is recorded
to find the programs that did not load the counting library. The memory's layout must match
kernels/csrc/preload/shared_counts.h, which describes the fields.
"""

import ctypes
import enum
import fcntl
import mmap
import os
import time
from collections import Counter
from typing import NamedTuple

_MAGIC = 0x3167616C7279616C
_PLACES, _LAUNCHES, _TEXT = 1 << 15, 1 << 18, 496
# The kind of record that says that a program was launched. A record of any other kind says that a launch
# failed, or that the program loaded the counting library.
_LAUNCHED = 1
_CLOSE_ON_EXEC = 1
_WORD = ctypes.c_uint64


class Gap(enum.Flag):
    """Reasons why stalls may have gone uncounted. program.py has the message for each."""

    MASKED = 1
    COSTLY = 2
    OWN_TRAPS = 4
    HELPER_THREAD = 8
    SIGNAL_TAKEN = 16
    NO_TRAP = 32


class StallSite(NamedTuple):
    """How often one instruction was slowed by a subnormal, when reached from one line of Python."""

    library: str  # empty for code that comes from no file, such as a JIT compiler's
    offset: int  # the instruction's offset in the library's file
    line: str | None  # such as "train.py:12"
    stalls: int


class _PlaceEntry(ctypes.Structure):
    _fields_ = (
        *((name, _WORD) for name in ("stalls", "offset", "line")),
        *((name, ctypes.c_char * _TEXT) for name in ("library", "script")),
    )


class _LaunchEntry(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_uint32),
        ("process", ctypes.c_uint32),
        ("program", ctypes.c_char * (_TEXT // 2)),
    )


class _SharedMemory(ctypes.Structure):
    _fields_ = (
        *((name, _WORD) for name in ("magic", "budget", "started_ns", "stalls", "traps", "sampled_traps")),
        *((name, _WORD) for name in ("variance", "sampled", "checked_runs", "check_traps")),
        *((name, _WORD) for name in ("gaps", "launch_count")),
        ("keys", _WORD * _PLACES),
        ("places", _PlaceEntry * _PLACES),
        ("launches", _LaunchEntry * _LAUNCHES),
    )


class SharedCounts:
    """Creates and reads the shared memory. It is an anonymous file (memfd), so nothing is left on disk."""

    def __init__(self, budget: int) -> None:
        # conda's Pythons are built without os.memfd_create.
        self._file = ctypes.CDLL(None, use_errno=True).memfd_create(b"layerlag", _CLOSE_ON_EXEC)
        if self._file < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        os.ftruncate(self._file, ctypes.sizeof(_SharedMemory))
        self.path = f"/proc/{os.getpid()}/fd/{self._file}"
        self.shared = _SharedMemory.from_buffer(mmap.mmap(self._file, 0))
        self.shared.magic, self.shared.budget, self.shared.started_ns = _MAGIC, budget, time.monotonic_ns()

    def close(self) -> None:
        os.close(self._file)

    def is_in_use(self) -> bool:
        """Whether any counted process is still running. Each holds a shared lock on the file."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self._file, fcntl.LOCK_UN)
        return False

    def sites(self) -> list[StallSite]:
        places = (self.shared.places[slot] for slot, key in enumerate(self.shared.keys[:]) if key)
        return [
            StallSite(os.fsdecode(place.library), place.offset, _line_of(place), place.stalls)
            for place in places
        ]

    @property
    def overflowed(self) -> bool:
        return self.shared.launch_count > _LAUNCHES

    def unwatched(self, process: int, program: str) -> list[str]:
        """Return the programs that were launched and never loaded the counting library.

        `process` and `program` are those of the first launch, which layerlag made itself.
        """
        launches = [(_LAUNCHED, process, program)] + [
            (entry.kind, entry.process, os.fsdecode(entry.program))
            for entry in self.shared.launches[: min(self.shared.launch_count, _LAUNCHES)]
        ]
        unanswered: Counter[tuple[int, str]] = Counter()
        paths = {}
        for kind, pid, path in launches:
            # exec keeps the process id, so match by name too. A statically linked program can't load the
            # library, and must not be credited with the record of a program that it execs.
            key = pid, path.rpartition("/")[2]
            unanswered[key] += 1 if kind == _LAUNCHED else -1
            paths[key] = path
        return list(dict.fromkeys(paths[key] for key in +unanswered))


def _line_of(place: _PlaceEntry) -> str | None:
    return f"{place.script.decode(errors='replace')}:{place.line}" if place.line else None
