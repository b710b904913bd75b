"""`count_subnormal_ops`, which counts the stalls in a `with` block.

A stall is an instruction that takes an Intel CPU's slow path on a subnormal. Stalls are counted by trapping:
the CPU is set to raise SIGFPE at each instruction that meets a subnormal, and a handler examines its
operands.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from layerlag.kernels.errors import LayerlagError
from layerlag.probes.trap.counter import TrapCounter, why_cannot_trap
from layerlag.probes.trap.handlers import mode_saving_warning

DEFAULT_CAP = 1_000_000
_LARGEST_CAP = 2**63


class SubnormalCount:
    """The result of `count_subnormal_ops`. It can be read inside the block, and is final after it."""

    def __init__(self, counter: TrapCounter, incomplete: bool) -> None:
        self._counter, self._incomplete = counter, incomplete

    @property
    def total(self) -> int:
        return self._counter.read().total

    @property
    def capped(self) -> bool:
        """Whether `total` is only a lower bound, because counting stopped early or missed some work."""
        reading = self._counter.read()
        return reading.capped or reading.missed is not None or self._incomplete

    def __repr__(self) -> str:
        return f"SubnormalCount(total={self.total}, capped={self.capped})"


@contextmanager
def count_subnormal_ops(cap: int | None = DEFAULT_CAP) -> Iterator[SubnormalCount]:
    """Count the instructions that stall an Intel core on a subnormal or an underflow (x86-64 Linux).

    Every thread of the process is counted, except a thread that has opened a block of its own. Imports and
    child processes are not counted. Counting does not change the code's results. In MKL's vector math, which
    torch uses for exp, tanh and sqrt, the count is an estimate.

    Each counted instruction takes microseconds, so counting stops at `cap` stalls, and the rest of the block
    runs at full speed. Some instructions trap on a subnormal without stalling. They are not counted, but
    their traps take as long, so counting also stops after `cap` such traps, or after a million if `cap` is
    less than that.
    """
    if cap is not None and cap < 1:
        raise ValueError(f"cap must be at least 1, or None for no cap, not {cap}")
    if reason := why_cannot_trap():
        raise LayerlagError(
            f"Subnormal operations can't be counted in hardware here: {reason}. "
            "no_subnormals() and diagnose's estimate work everywhere."
        )
    limit = _LARGEST_CAP if cap is None else min(int(cap), _LARGEST_CAP)
    counter, warning = TrapCounter(limit, max(limit, DEFAULT_CAP), hidden=True), mode_saving_warning()
    with counter.running():
        yield SubnormalCount(counter, warning is not None)
    if missed := counter.read().missed or warning:
        warnings.warn(
            f"count_subnormal_ops saw only part of the block: {missed}.", RuntimeWarning, stacklevel=3
        )
