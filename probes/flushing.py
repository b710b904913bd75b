"""`flush_to_zero`, which makes the CPU treat subnormal floats as zero inside a block or a function."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from types import TracebackType
from typing import ParamSpec, TypeVar

from layerlag.kernels.fpmode import Flush, flush_mode

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_TESTS_FOR_DEFERRED_WORK = (
    inspect.isclass,
    inspect.isgeneratorfunction,
    inspect.iscoroutinefunction,
    inspect.isasyncgenfunction,
)
# For each open `record_modes_set_by_other_tasks` block: its thread and task, and the modes recorded so far.
_listeners: dict[object, tuple[tuple[int, object], set[Flush]]] = {}


def current_thread_and_task() -> tuple[int, object]:
    """Return the calling thread's id, and its running asyncio task or None."""
    try:
        return threading.get_ident(), sys.modules["asyncio"].current_task()
    except (KeyError, AttributeError, RuntimeError):
        return threading.get_ident(), None


class ContextDecorator(AbstractContextManager[None]):
    """A context manager and decorator that calls `begin` for a new context each time it is entered.

    One instance can therefore be nested in itself, and shared between threads. Unlike contextlib's class, it
    refuses to decorate a class, a generator or a coroutine, since their work runs after the call has returned
    and so outside the context.
    """

    def __init__(self, name: str, begin: Callable[[], AbstractContextManager[None]]) -> None:
        self._name, self._begin = name, begin
        # The contexts that are open, each with the thread and task that entered it.
        self._open: list[tuple[tuple[int, object], AbstractContextManager[None]]] = []

    def __enter__(self) -> None:
        block = self._begin()
        block.__enter__()
        self._open.append((current_thread_and_task(), block))

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        __tracebackhide__ = True
        caller = current_thread_and_task()
        # Threads and tasks leave in any order. Close this task's newest context, or else this thread's.
        entry = max(self._open[::-1], key=lambda entry: (entry[0][0] == caller[0], entry[0] == caller))
        self._open.remove(entry)
        entry[1].__exit__(kind, error, trace)

    def __call__(self, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        if any(test(function) for test in _TESTS_FOR_DEFERRED_WORK):
            raise TypeError(
                f"@{self._name}() can't decorate a class, a generator or a coroutine, since their work "
                f"runs after the call returns. Put `with {self._name}():` around that work."
            )

        @wraps(function)
        def wrapper(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            __tracebackhide__ = True
            with ContextDecorator(self._name, self._begin):
                return function(*args, **kwargs)

        return wrapper


def flush_to_zero(enabled: bool = True) -> ContextDecorator:
    """Treat subnormal operands and results as zero (FTZ and DAZ), as a context manager or a decorator.

    With `enabled` false, flush-to-zero is turned off instead.

    Only the calling thread's mode changes, but that affects every asyncio task on the thread. Other existing
    threads keep their modes. On Linux, a thread started inside the block inherits the block's mode, and keeps
    it after the block.
    """
    if callable(enabled):
        raise TypeError("flush_to_zero takes True or False. As a decorator, write @flush_to_zero().")
    return ContextDecorator("flush_to_zero", partial(_set_mode, Flush.ON if enabled else Flush.OFF))


@contextmanager
def _set_mode(mode: Flush) -> Iterator[None]:
    thread, task = current_thread_and_task()
    for (their_thread, their_task), modes in list(_listeners.values()):
        if their_thread == thread and their_task not in (task, None):
            modes.add(mode)
    with flush_mode(mode):
        yield


@contextmanager
def record_modes_set_by_other_tasks() -> Iterator[set[Flush]]:
    """Yield a set that collects the modes that other asyncio tasks on this thread set with flush_to_zero.

    The set stays empty if the caller is not in a task.
    """
    token, modes = object(), set[Flush]()
    _listeners[token] = current_thread_and_task(), modes
    try:
        yield modes
    finally:
        del _listeners[token]
