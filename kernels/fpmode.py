"""The calling thread's flush-to-zero mode and sticky subnormal flags. Imports no NumPy."""

import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntFlag

import layerlag.kernels._native as native

# aarch64 reports a subnormal operand only while it flushes.
OPERAND_FLAG_NEEDS_FLUSH = platform.machine().lower() in ("aarch64", "arm64")


class Flush(IntFlag):
    OFF = 0
    RESULTS = 1  # FTZ
    OPERANDS = 2  # DAZ
    ON = 3


class Flags(IntFlag):
    NONE = 0
    OPERAND = 1  # MXCSR.DE, FPSR.IDC
    UNDERFLOW = 2  # MXCSR.UE, FPSR.UFC; raised by an underflow all the way to zero, too


def get_flush() -> Flush:
    return Flush(native.get_flush_mode())


def set_flush(mode: Flush) -> None:
    native.set_flush_mode(mode)


def get_flags() -> Flags:
    return Flags(native.get_fp_flags())


def set_flags(flags: Flags) -> None:
    native.set_fp_flags(flags)


@contextmanager
def flush_mode(mode: Flush) -> Iterator[None]:
    previous = get_flush()
    set_flush(mode)
    try:
        yield
    finally:
        set_flush(previous)


def flags_raised_by(work: Callable[[], object]) -> Flags:
    """The flags that `work` raises on this thread. It must not end in NumPy arithmetic, which clears one.

    On aarch64 `work` runs a second time, flushed, to learn whether it reads a subnormal.
    """
    set_flags(Flags.NONE)
    work()
    if OPERAND_FLAG_NEEDS_FLUSH and not get_flush():
        unflushed = get_flags()
        with flush_mode(Flush.ON):
            work()
        return unflushed | (get_flags() & Flags.OPERAND)
    return get_flags()
