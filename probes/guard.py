"""`no_subnormals`, and the code that detects whether a block's arithmetic reads or writes a subnormal.

On x86-64 Linux each such instruction is trapped: it raises SIGFPE, and a handler works out from its operands
whether it stalls (takes an Intel CPU's slow path). Elsewhere the only evidence is the CPU's floating-point
status flags, which say that some instruction met a subnormal, but not which.
"""

import ctypes
import platform
import sys
import sysconfig
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from layerlag.kernels.fpmode import (
    OPERAND_FLAG_NEEDS_FLUSH,
    Flags,
    Flush,
    flush_mode,
    get_flags,
    get_flush,
    set_flags,
)
from layerlag.probes.flushing import ContextDecorator, record_modes_set_by_other_tasks
from layerlag.probes.pools import one_thread
from layerlag.probes.trap.counter import TrapCounter, why_cannot_trap
from layerlag.probes.trap.handlers import mode_saving_warning

# The flush-to-zero mode in which this CPU raises a flag for every subnormal: x86 needs it off, Arm on.
_REPORTING_MODE = Flush.ON if OPERAND_FLAG_NEEDS_FLUSH else Flush.OFF


def no_subnormals() -> ContextDecorator:
    """Raise AssertionError if arithmetic in the block meets a subnormal or stalls. Also a decorator.

    The message says whether an instruction stalled, met a subnormal without stalling, or only raised a flag,
    in which case it is unknown whether it stalled. For the duration of the block, the flush-to-zero mode is
    overridden and the known thread pools are limited to one thread. The check does not cover other processes,
    a GPU, or a thread that turns on flush-to-zero itself.

    On x86-64 Linux, these harmless instructions don't fail the check: comparisons, conversions (except in
    MKL's vector math), underflows far below the subnormal range, and additions with a normal result. On other
    systems they do fail it, and only the calling thread is checked.
    """
    return ContextDecorator("no_subnormals", _check_block)


@contextmanager
def _check_block() -> Iterator[None]:
    __tracebackhide__ = True
    with one_thread(), flush_mode(_REPORTING_MODE):
        with record_modes_set_by_other_tasks() as modes, detect_subnormals() as detection:
            yield
        changed = get_flush() != _REPORTING_MODE
    if detection:
        raise AssertionError(
            f"no_subnormals: {detection.describe()}. {detection.explain()} "
            "For a model, `layerlag diagnose` or assert_fast() names the tensor at fault."
        )
    if changed:
        raise AssertionError(
            "no_subnormals: code in the block changed the flush-to-zero mode, which hides subnormals from "
            "the check. Make that change before the block."
        )
    if modes - {_REPORTING_MODE}:
        detection.missed = "another asyncio task changed this thread's flush-to-zero mode for a while"
    if detection.missed:
        warnings.warn(
            f"no_subnormals saw only part of the block: {detection.missed}.", RuntimeWarning, stacklevel=4
        )


# Comparisons, conversions and underflows far below the subnormal range trap without stalling. Trapping stops
# after this many of them, which take a second or two.
_MAX_HARMLESS_TRAPS = 250_000
# Entering or leaving a kernel for Arm's matrix unit (SME) raises every flag, whatever the values are.
_MAY_HAVE_SME = platform.machine().lower() in ("aarch64", "arm64")
_EVERY_NUMPY_ERROR, _EVERY_ARM_FLAG = 0xF, 0x1F
_OVERWRITTEN = "this CPU's matrix unit (SME) overwrote the flags"
_LIBRARY_PATHS = (
    "<frozen ",
    "<string>",  # such as the outermost frame of a pytest-xdist worker
    *(str(Path(__file__).parents[1] / folder) for folder in ("kernels", "probes", "diagnose")),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib", "scripts")),
)


@dataclass
class Detection:
    """What was detected in a block, filled in as the block runs. It is true if anything was detected."""

    stalled: bool = False
    met: bool = False  # arithmetic read or wrote a subnormal without stalling
    # The CPU's status flags. They are recorded only if trapping was unavailable or incomplete. Harmless
    # instructions raise them too, so they don't prove that anything stalled.
    flags: Flags = Flags.NONE
    missed: str | None = None  # why a subnormal may have been missed
    line: str | None = None  # the user's line of Python that was running, such as "train.py:12"
    library: str | None = None  # the shared library that holds the instruction

    def __bool__(self) -> bool:
        return self.stalled or self.met or bool(self.flags)

    def describe(self) -> str:
        if self.stalled:
            event = "a stall: arithmetic met a subnormal or underflowed"
        elif self.met:
            event = "arithmetic met a subnormal without stalling"
        elif Flags.OPERAND in self.flags:
            event = "CPU flags show that an instruction read a subnormal"
        else:
            event = "CPU flags show that a result underflowed to a subnormal or to zero"
        library = f" in {self.library}" if self.library else ""
        # The line is recorded by a callback that Python may run only a line or two after the instruction.
        return event + library + (f", at or just before {self.line}" if self.line else "")

    def explain(self) -> str:
        if self.stalled:
            return "That is slow on many Intel CPUs."
        if not self.met:
            return "Harmless instructions raise the flags too, so they can't tell if this is slow on Intel."
        if self.missed:
            return f"That instruction is not slow, but part of the block was not checked: {self.missed}."
        return "That is not slow with these values (a multiply by zero, say), but may be with others."

    def record_line(self) -> None:
        """Record the innermost line on the stack that is the user's own code."""
        frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
        users = (f"{Path(name).name}:{line}" for name, line in frames if not name.startswith(_LIBRARY_PATHS))
        self.line = next(users, None)


@contextmanager
def detect_subnormals() -> Iterator[Detection]:
    """Watch a block without changing its FP mode or results. Trapping stops at the first stall."""
    detection = Detection()
    watch = _detect_by_flags if why_cannot_trap() else _detect_by_traps
    earlier, warning = get_flags(), mode_saving_warning()
    try:
        with watch(detection):
            set_flags(Flags.NONE)
            yield detection
    finally:
        detection.missed = detection.missed or warning
        set_flags(earlier | get_flags())


@contextmanager
def _detect_by_traps(detection: Detection) -> Iterator[None]:
    # Python runs the callback on the main thread, whose stack is of no use for a block on another thread.
    on_first = detection.record_line if threading.current_thread() is threading.main_thread() else None
    counter = TrapCounter(1, _MAX_HARMLESS_TRAPS, on_first, hidden=True)
    try:
        with counter.running():
            yield
    finally:
        reading = counter.read()
        detection.stalled, detection.met = reading.total > 0, reading.met > 0
        detection.missed = reading.missed
        detection.library = reading.first_library and Path(reading.first_library).name
        if reading.capped and not detection.stalled:
            detection.flags = get_flags() & Flags.OPERAND
            detection.missed = (
                f"the full check stopped after {_MAX_HARMLESS_TRAPS:,} instructions that met tiny values "
                "without stalling, such as comparisons. After that, other threads and subnormal results were "
                "not checked. Use a smaller input, or check less code at a time"
            )
        # No harmless instruction trapped, so a raised flag comes from a stall or from code that was missed.
        elif reading.missed and not reading.free:
            detection.flags = get_flags()


@contextmanager
def _detect_by_flags(detection: Detection) -> Iterator[None]:
    import numpy as np

    def on_error(error: str, status: int) -> None:
        if _MAY_HAVE_SME and status == _EVERY_NUMPY_ERROR:
            detection.missed = _OVERWRITTEN
            set_flags(Flags.NONE)
        elif error == "underflow":
            detection.flags |= Flags.UNDERFLOW
            if not detection.line:
                detection.record_line()
        elif callable(previous):
            previous(error, status)

    previous, libm = np.geterrcall(), ctypes.CDLL(None)
    if _MAY_HAVE_SME:
        libm.feclearexcept(_EVERY_ARM_FLAG)
    # NumPy clears the underflow flag before each operation, so its underflows are taken from a callback.
    with np.errstate(under="call", call=on_error):
        try:
            yield
        finally:
            if _MAY_HAVE_SME and libm.fetestexcept(_EVERY_ARM_FLAG) == _EVERY_ARM_FLAG:
                detection.missed = _OVERWRITTEN
            else:
                detection.flags |= get_flags()
