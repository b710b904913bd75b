"""Holds the loaded thread pools to one thread, so that the caller's FP mode and flags cover their work."""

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
    per_thread: bool  # whether each thread has a size of its own, which only that thread can set


def _loaded_pools() -> list[_Pool]:
    pools = []
    # torch links its own MKL, out of threadpoolctl's sight, and resets OpenMP at its first parallel call.
    if torch := sys.modules.get("torch"):
        pools.append(_Pool("torch", torch.get_num_threads(), torch.set_num_threads, per_thread=True))
    for library in ThreadpoolController().lib_controllers:
        kinds = {library.internal_api, getattr(library, "threading_layer", None)}
        per_thread = bool(kinds & {"openmp", "mkl"})
        # From threadpoolctl 3.8, OpenBLAS's public setter obeys only the first thread that called it.
        resize = getattr(library, "_real_set_num_threads", library.set_num_threads)
        pools.append(_Pool(library.filepath, library.num_threads, resize, per_thread))
    return pools


class _Holds:
    """Blocks in threads or tasks end in any order, so the last one out restores what the first one found."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._open: list[int] = []  # the thread of each block
        self._found: dict[tuple[int | None, str], _Pool] = {}  # by the thread, if any, and the name
        os.register_at_fork(after_in_child=self._replace_lock)

    def begin(self, thread: int) -> None:
        with self._lock:
            self._open.append(thread)
            pools = _loaded_pools()
            for pool in pools:
                # A new thread takes torch's size from the last one set, which may be another block's 1.
                earlier = [found for found in self._found.values() if found.name == pool.name == "torch"]
                self._found.setdefault((thread if pool.per_thread else None, pool.name), [*earlier, pool][0])
            for pool in pools:
                pool.resize(1)

    def end(self, thread: int) -> None:
        with self._lock:
            self._open.remove(thread)
            for owner, name in reversed(list(self._found)):
                if not self._open if owner is None else owner == thread and thread not in self._open:
                    pool = self._found.pop((owner, name))
                    pool.resize(pool.size)

    def _replace_lock(self) -> None:
        self._lock = threading.RLock()


_holds = _Holds()


@contextmanager
def one_thread() -> Iterator[None]:
    """Reaches OpenMP, OpenBLAS, MKL, BLIS and torch, but not an onnxruntime session's own pool."""
    thread = threading.get_ident()
    try:
        _holds.begin(thread)
        yield
    finally:
        _holds.end(thread)
