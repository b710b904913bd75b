"""Reads and sets the calling thread's flush-to-zero mode, and the CPU's status flags for subnormals.

The flags are sticky: once an instruction raises one, it stays raised until it is cleared. This module must
not import NumPy, since the pytest plugin loads it in every test run.
"""

import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntFlag

import layerlag.kernels._native as native

# aarch64 raises the flag for a subnormal operand only while flush-to-zero is on.
OPERAND_FLAG_NEEDS_FLUSH = platform.machine().lower() in ("aarch64", "arm64")


class Flush(IntFlag):
    OFF = 0
    RESULTS = 1  # FTZ: subnormal results become zero
    OPERANDS = 2  # DAZ: subnormal operands are read as zero
    ON = 3


class Flags(IntFlag):
    NONE = 0
    OPERAND = 1  # an operand was subnormal (MXCSR.DE on x86, FPSR.IDC on Arm)
    UNDERFLOW = 2  # a result underflowed to a subnormal or to zero (MXCSR.UE, FPSR.UFC)


def get_flush() -> Flush:
    return Flush(native.get_flush_mode())


def set_flush(mode: Flush) -> None:
    native.set_flush_mode(mode)


def get_flags() -> Flags:
    return Flags(native.get_fp_flags())


def set_flags(flags: Flags) -> None:
    native.set_fp_flags(flags)


class _Scopes(threading.local):
    def __init__(self) -> None:
        # For each open `flush_mode` block, oldest first, the mode to restore when the block ends.
        self.previous: dict[object, Flush] = {}


_scopes = _Scopes()


@contextmanager
def flush_mode(mode: Flush) -> Iterator[None]:
    """Set the mode for a block. Blocks may end in any order, and the newest open one decides the mode."""
    scope, previous = object(), _scopes.previous
    previous[scope] = get_flush()
    set_flush(mode)
    try:
        yield
    finally:
        order = list(previous)
        if scope is order[-1]:
            set_flush(previous.pop(scope))
        else:
            # A newer block is still open, so keep its mode. When it ends, it restores the mode that this
            # block would have restored.
            previous[order[order.index(scope) + 1]] = previous.pop(scope)


def flags_raised_by(work: Callable[[], object]) -> Flags:
    """Run `work`, and return the flags that it raises on this thread.

    `work` must not end in NumPy arithmetic, which clears the underflow flag. On aarch64, if flush-to-zero is
    off, it runs a second time with that on, to learn whether it reads a subnormal.
    """
    set_flags(Flags.NONE)
    work()
    if OPERAND_FLAG_NEEDS_FLUSH and not get_flush():
        unflushed = get_flags()
        with flush_mode(Flush.ON):
            work()
        return unflushed | (get_flags() & Flags.OPERAND)
    return get_flags()
