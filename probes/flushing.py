"""Flush-to-zero in a scope."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from layerlag.kernels.fpmode import Flush, flush_mode
from layerlag.probes.blocks import Block, current_flow

_listeners: dict[object, tuple[tuple[int, object], set[Flush]]] = {}


def flush_to_zero(enabled: bool = True) -> Block:
    """Treat subnormal operands and results as zero (FTZ and DAZ), as a context manager or a decorator.

    The mode belongs to the calling thread. Threads that exist keep their own, and on Linux a thread that
    starts inside the block keeps this one for good. The asyncio tasks of a thread share its mode.
    """
    if callable(enabled):
        raise TypeError("flush_to_zero takes True or False. As a decorator, write @flush_to_zero().")
    return Block("flush_to_zero", partial(_flushing, Flush.ON if enabled else Flush.OFF))


@contextmanager
def _flushing(mode: Flush) -> Iterator[None]:
    thread, task = current_flow()
    for (their_thread, their_task), modes in list(_listeners.values()):
        if their_thread == thread and their_task not in (task, None):
            modes.add(mode)
    with flush_mode(mode):
        yield


@contextmanager
def noticing_other_tasks() -> Iterator[set[Flush]]:
    """Collects the modes that other asyncio tasks give this thread, and so this task too."""
    token, modes = object(), set[Flush]()
    _listeners[token] = current_flow(), modes
    try:
        yield modes
    finally:
        del _listeners[token]
