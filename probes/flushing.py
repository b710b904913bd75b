"""Flush-to-zero in a scope."""

from contextlib import _GeneratorContextManager

from layerlag.kernels.fpmode import Flush, flush_mode


def flush_to_zero(enabled: bool = True) -> "_GeneratorContextManager[None]":
    """Treat subnormal operands and results as zero (FTZ and DAZ), as a context manager or a decorator.

    The mode belongs to the calling thread. Threads that exist keep their own, and on Linux a thread that
    starts inside the block keeps this one for good.
    """
    if callable(enabled):
        raise TypeError("flush_to_zero takes True or False. As a decorator, write @flush_to_zero().")
    return flush_mode(Flush.ON if enabled else Flush.OFF)
