"""Flush-to-zero in a scope."""

from functools import partial

from layerlag.kernels.fpmode import Flush, flush_mode
from layerlag.probes.blocks import Block


def flush_to_zero(enabled: bool = True) -> Block:
    """Treat subnormal operands and results as zero (FTZ and DAZ), as a context manager or a decorator.

    The mode belongs to the calling thread. Threads that exist keep their own, and on Linux a thread that
    starts inside the block keeps this one for good.
    """
    if callable(enabled):
        raise TypeError("flush_to_zero takes True or False. As a decorator, write @flush_to_zero().")
    return Block("flush_to_zero", partial(flush_mode, Flush.ON if enabled else Flush.OFF))
