"""Holds the loaded thread pools to one thread, so that the caller's FP mode and flags cover their work."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from threadpoolctl import threadpool_limits


@contextmanager
def one_thread() -> Iterator[None]:
    """Reaches OpenMP, OpenBLAS, MKL, BLIS and torch, but not an onnxruntime session's own pool."""
    with ExitStack() as stack:
        # torch links its own MKL, out of threadpoolctl's sight, and resets OpenMP at its first parallel call.
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        stack.enter_context(threadpool_limits(limits=1))
        yield
