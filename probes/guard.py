"""A check that a block of code does no subnormal arithmetic."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from layerlag.kernels.fpmode import OPERAND_FLAG_NEEDS_FLUSH, Flush, flush_mode, get_flush
from layerlag.probes.blocks import Block
from layerlag.probes.flushing import noticing_other_tasks
from layerlag.probes.pools import one_thread
from layerlag.probes.sighting import looking_for_subnormals

# The mode in which this CPU shows every subnormal.
_REVEALING = Flush.ON if OPERAND_FLAG_NEEDS_FLUSH else Flush.OFF


def no_subnormals() -> Block:
    """Raise AssertionError if arithmetic in the block met a subnormal, or stalled. Also a decorator.

    The message says which it was: a stall, a subnormal met for free, or flags that can't tell the two apart.
    It overrides flush-to-zero for the block, and holds known thread pools to one thread. It can't see other
    processes, a GPU, or a thread that flushes by itself. On x86-64 Linux it lets compares, conversions, deep
    underflows and adds with a normal result pass. Elsewhere it has only the calling thread's flags, which
    miss other threads and fire on those too.
    """
    return Block("no_subnormals", _checking)


@contextmanager
def _checking() -> Iterator[None]:
    __tracebackhide__ = True
    with one_thread(), flush_mode(_REVEALING):
        with noticing_other_tasks() as modes, looking_for_subnormals() as sighting:
            yield
        changed = get_flush() != _REVEALING
    if sighting:
        raise AssertionError(
            f"no_subnormals: {sighting.describe()}. {sighting.explain()} "
            "For a model, `layerlag diagnose` or assert_fast() names the tensor at fault."
        )
    if changed:
        raise AssertionError(
            "no_subnormals: code in the block changed the flush-to-zero mode, which hides subnormals from "
            "the check. Make that change before the block."
        )
    if modes - {_REVEALING}:
        sighting.blind = "another asyncio task changed this thread's flush-to-zero mode for a while"
    if sighting.blind:
        warnings.warn(f"no_subnormals saw only part: {sighting.blind}.", RuntimeWarning, stacklevel=4)
