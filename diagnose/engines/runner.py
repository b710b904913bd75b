"""Runs a computation on the calling thread, with flush-to-zero on or off, to time it or count its stalls.

A stall is an instruction that takes an Intel CPU's slow path on a subnormal. Stalls are counted by trapping:
floating-point exceptions are unmasked, so that each one interrupts the run.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any, Self

import layerlag.kernels._native as native
from layerlag.diagnose.engines.protocol import Instance
from layerlag.diagnose.model.values import Feeds
from layerlag.kernels.fpmode import Flags, Flush, flags_raised_by, flush_mode
from layerlag.probes.arrays import as_array
from layerlag.probes.timing import cpu_clock
from layerlag.probes.trap.counter import TrapCount, TrapCounter, why_cannot_trap


def clock_for(threads: int) -> Callable[[], float]:
    """The thread's CPU clock for one thread. Work on several threads needs the wall clock."""
    return cpu_clock() if threads == 1 else time.perf_counter


class CpuRunner:
    def __init__(
        self,
        compute: Callable[[], Sequence[Any]],
        flush: bool = False,
        reset: Callable[[], None] = lambda: None,
        threads: int = 1,
    ) -> None:
        self._compute, self._reset, self._threads = compute, reset, threads
        self._mode = Flush.ON if flush else Flush.OFF
        self._outputs: Sequence[Any] = []

    @classmethod
    def of(cls, instance: Instance, feeds: Feeds, flush: bool = False) -> Self:
        return cls(partial(instance.infer, feeds), flush, instance.reset, instance.threads)

    def flushed(self) -> Self:
        """The same computation with flush-to-zero on."""
        return type(self)(self._compute, True, self._reset, self._threads)

    def run(self) -> float:
        self._outputs = []  # frees the last outputs before the new ones are allocated
        self._reset()
        with flush_mode(self._mode):
            seconds, self._outputs = self._time_once()
        return seconds

    def run_with_flags(self) -> tuple[float, Flags]:
        """Like `run`, and also returns the floating-point exception flags that the run raised."""
        runs: list[tuple[float, Sequence[Any]]] = []  # on aarch64, flags_raised_by may run it twice
        self._outputs = []
        self._reset()
        with flush_mode(self._mode):
            flags = flags_raised_by(lambda: runs.append(self._time_once()))
        seconds, self._outputs = runs[0]
        return seconds, flags

    def _time_once(self) -> tuple[float, Sequence[Any]]:
        clock = clock_for(self._threads)
        start = clock()
        outputs = self._compute()
        return clock() - start, outputs

    def outputs(self) -> list[Any]:
        return _arrays(self._outputs)

    def flags(self) -> Flags:
        self._reset()
        with flush_mode(self._mode):
            return flags_raised_by(self._compute)

    def count(self, stalls: int, free: int) -> TrapCount:
        """Counts one run's stalls, and stops after `stalls` of them or `free` traps on harmless instructions.

        A count that stopped early is `capped`. On a machine that can't trap, the count is always 0, and it is
        `capped` if the run raised a floating-point flag.
        """
        if not can_trap():
            return TrapCount(capped=bool(self.flags()))
        with trapped(1):  # a warm-up, so that the engine's one-time work is not counted
            self.run()
        counter = TrapCounter(stalls, free, alone=True)
        with counter.running():
            self.run()
        counted = counter.read()
        return counted._replace(capped=counted.capped or bool(counted.missed))


def _arrays(outputs: Sequence[Any]) -> list[Any]:
    """Converts outputs to NumPy arrays, except for ONNX's sequences, maps and absent values."""
    return [out if isinstance(out, list | dict | None) else as_array(out) for out in outputs]


def copied(outputs: Sequence[Any]) -> list[Any]:
    """Copies the outputs, since one may be a view of weights or buffers that will change later."""
    return [output if output is None else output.copy() for output in _arrays(outputs)]


def outputs_of(instance: Instance, feeds: Feeds) -> list[Any]:
    """Runs the model once, with flush-to-zero off, and returns copies of its outputs."""
    runner = CpuRunner.of(instance, feeds)
    runner.run()
    return copied(runner.outputs())


def trapped(traps: int) -> AbstractContextManager[None]:
    """Turns trapping on in the calling thread, for at most `traps` traps."""
    return TrapCounter(traps, traps, alone=True).running()


def is_trapped() -> bool:
    """Whether trapping is on in the calling thread."""
    return can_trap() and bool(native.trap_unmask(0))


_why_cannot_trap = cache(why_cannot_trap)


def can_trap() -> bool:
    """Whether this machine can count stalls in hardware."""
    return _why_cannot_trap() is None
