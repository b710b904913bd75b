"""Whether a block's arithmetic met a subnormal, and where: by trapping, or failing that by the flags."""

import ctypes
import platform
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from layerlag.kernels.fpmode import Flags, get_flags, set_flags
from layerlag.probes.trap.handlers import handlers
from layerlag.probes.trap.keepers import keeper_doubt
from layerlag.probes.trap.tally import Tally, obstacle

# Compares, conversions and deep underflows trap as well. This many take a second or two.
_HARMLESS_TRAPS = 250_000
# Entering or leaving a kernel for Arm's matrix unit (SME) raises every flag, whatever the values are.
_MAY_HAVE_SME = platform.machine().lower() in ("aarch64", "arm64")
_EVERY_NUMPY_ERROR, _EVERY_ARM_FLAG = 0xF, 0x1F
_OVERWRITTEN = "this CPU's matrix unit (SME) overwrote the flags"
_NOT_THE_USERS = (
    "<frozen ",
    "<string>",  # such as the outermost frame of a pytest-xdist worker
    *(str(Path(__file__).parents[1] / folder) for folder in ("kernels", "probes", "diagnose")),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib", "scripts")),
)


@dataclass
class Sighting:
    """Filled in as the block runs."""

    stalled: bool = False
    met: bool = False  # arithmetic read or wrote a subnormal, and that is free
    # Where the flags had to decide. They fire on all that is free too, so they prove no stall.
    flags: Flags = Flags.NONE
    blind: str | None = None  # why it may have missed one
    line: str | None = None
    library: str | None = None

    def __bool__(self) -> bool:
        return self.stalled or self.met or bool(self.flags)

    def describe(self) -> str:
        if self.stalled:
            event = "a stall: arithmetic met a subnormal or underflowed"
        elif self.met:
            event = "arithmetic met a subnormal for free"
        elif Flags.OPERAND in self.flags:
            event = "flags only: an instruction read a subnormal"
        else:
            event = "flags only: a result underflowed to a subnormal or to zero"
        library = f" in {self.library}" if self.library else ""
        # Python notices at its next call, which may be a line or two on.
        return event + library + (f", at or just before {self.line}" if self.line else "")

    def explain(self) -> str:
        if self.stalled:
            return "That is slow on many Intel CPUs."
        if not self.met:
            return "The flags fire on what is free too, so they can't tell whether it is slow on Intel CPUs."
        if self.blind:
            return f"That one costs nothing, but it can't tell about the rest: {self.blind}."
        return "That costs nothing with these values, as in a multiply by zero, but others may make it slow."

    def note_line(self) -> None:
        frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
        ours = (f"{Path(name).name}:{line}" for name, line in frames if not name.startswith(_NOT_THE_USERS))
        self.line = next(ours, None)


@contextmanager
def looking_for_subnormals() -> Iterator[Sighting]:
    """Changes neither the FP mode nor any result. The first stall ends the cost."""
    sighting = Sighting()
    watch = _by_flags if obstacle() else _by_traps
    earlier, doubt = get_flags(), keeper_doubt()
    try:
        with watch(sighting):
            set_flags(Flags.NONE)
            yield sighting
    finally:
        sighting.blind = sighting.blind or doubt
        set_flags(earlier | get_flags())


@contextmanager
def unobserved() -> Iterator[None]:
    """For layerlag's own work on subnormals, which a caller's check must neither see nor slow down."""
    earlier = get_flags()
    try:
        with handlers.scope(trapping=False):
            yield
    finally:
        set_flags(earlier)


@contextmanager
def _by_traps(sighting: Sighting) -> Iterator[None]:
    # Python runs the callback on the main thread, whose stack says nothing about another thread's block.
    on_first = sighting.note_line if threading.current_thread() is threading.main_thread() else None
    tally = Tally(1, _HARMLESS_TRAPS, on_first)
    try:
        with tally.running():
            yield
    finally:
        reading = tally.read()
        sighting.stalled, sighting.met, sighting.blind = reading.total > 0, reading.met > 0, reading.missed
        sighting.library = reading.first_library and Path(reading.first_library).name
        if reading.capped and not sighting.stalled:
            sighting.flags = get_flags() & Flags.OPERAND
            sighting.blind = (
                f"after {_HARMLESS_TRAPS:,} free instructions, such as compares and deep underflows, it "
                "watched only what the calling thread read. Check a smaller input, or a smaller block"
            )
        elif reading.missed and not reading.free:  # no trap accounts for a flag
            sighting.flags = get_flags()


@contextmanager
def _by_flags(sighting: Sighting) -> Iterator[None]:
    import numpy as np

    def on_error(error: str, status: int) -> None:
        if _MAY_HAVE_SME and status == _EVERY_NUMPY_ERROR:
            sighting.blind = _OVERWRITTEN
            set_flags(Flags.NONE)
        elif error == "underflow":
            sighting.flags |= Flags.UNDERFLOW
            if not sighting.line:
                sighting.note_line()
        elif callable(previous):
            previous(error, status)

    previous, libm = np.geterrcall(), ctypes.CDLL(None)
    if _MAY_HAVE_SME:
        libm.feclearexcept(_EVERY_ARM_FLAG)
    # NumPy clears the underflow flag before each operation, but can report the ones that it raises.
    with np.errstate(under="call", call=on_error):
        try:
            yield
        finally:
            if _MAY_HAVE_SME and libm.fetestexcept(_EVERY_ARM_FLAG) == _EVERY_ARM_FLAG:
                sighting.blind = _OVERWRITTEN
            else:
                sighting.flags |= get_flags()
