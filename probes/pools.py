"""Limits BLAS, OpenMP and torch to one thread, so that their work runs on the calling thread.

The flush-to-zero mode and the floating-point status flags belong to each thread. So work on a pool's threads
would ignore the caller's mode, and would not raise the caller's flags.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from threadpoolctl import ThreadpoolController


class _Pool(NamedTuple):
    name: str
    size: int
    resize: Callable[[int], object]
    per_thread: bool  # whether each thread has its own limit, which only that thread can set


def _loaded_pools() -> list[_Pool]:
    pools = []
    # Set torch's limit directly: threadpoolctl can't see torch's static MKL, and torch resets OpenMP's thread
    # count at its first parallel call.
    if torch := sys.modules.get("torch"):
        pools.append(_Pool("torch", torch.get_num_threads(), torch.set_num_threads, per_thread=True))
    for library in ThreadpoolController().lib_controllers:
        kinds = {library.internal_api, getattr(library, "threading_layer", None)}
        per_thread = bool(kinds & {"openmp", "mkl"})
        # Since threadpoolctl 3.8, once a thread has called `set_num_threads` for OpenBLAS, calls from other
        # threads do nothing while that thread lives. The private method works from any thread.
        resize = getattr(library, "_real_set_num_threads", library.set_num_threads)
        pools.append(_Pool(library.filepath, library.num_threads, resize, per_thread))
    return pools


class _Limits:
    """Tracks open `one_thread` blocks. They may end in any order, and the last restores the old limits."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._open: list[int] = []  # the thread of each open block
        self._original: dict[tuple[int | None, str], _Pool] = {}  # keyed by thread (None if shared) and name
        os.register_at_fork(after_in_child=self._replace_lock)

    def begin(self, thread: int) -> None:
        with self._lock:
            self._open.append(thread)
            pools = _loaded_pools()
            for pool in pools:
                # If another block is open, torch may report that block's limit of 1. So save the limit that
                # the earlier block saved.
                earlier = [old for old in self._original.values() if old.name == pool.name == "torch"]
                key = thread if pool.per_thread else None, pool.name
                self._original.setdefault(key, earlier[0] if earlier else pool)
            for pool in pools:
                pool.resize(1)

    def end(self, thread: int) -> None:
        with self._lock:
            self._open.remove(thread)
            for owner, name in reversed(list(self._original)):
                # A shared limit is restored after the last block of all, and a thread's own after its last.
                if not self._open if owner is None else owner == thread and thread not in self._open:
                    pool = self._original.pop((owner, name))
                    pool.resize(pool.size)

    def _replace_lock(self) -> None:
        self._lock = threading.RLock()


_limits = _Limits()


@contextmanager
def one_thread() -> Iterator[None]:
    """Limit OpenMP, OpenBLAS, MKL, BLIS and torch to one thread. onnxruntime's threads are not affected."""
    thread = threading.get_ident()
    try:
        _limits.begin(thread)
        yield
    finally:
        _limits.end(thread)
