"""Flush-to-zero in a scope."""

from collections.abc import Iterator
from contextlib import contextmanager

from layerlag.kernels.fpmode import Flush, flush_mode


@contextmanager
def flush_to_zero(enabled: bool = True) -> Iterator[None]:
    """Treat subnormal operands and results as zero (FTZ and DAZ), as a context manager or a decorator.

    The mode belongs to the calling thread. Threads that exist keep their own, and on Linux a thread that
    starts inside the block keeps this one for good.
    """
    if not isinstance(enabled, int):
        raise TypeError("flush_to_zero takes True or False. As a decorator, write @flush_to_zero().")
    with flush_mode(Flush.ON if enabled else Flush.OFF):
        yield
