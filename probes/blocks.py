"""Context managers that are also decorators, and refuse a target whose work a call would not cover."""

import inspect
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from types import TracebackType
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_RUNS_LATER = (
    inspect.isclass,
    inspect.isgeneratorfunction,
    inspect.iscoroutinefunction,
    inspect.isasyncgenfunction,
)


def current_flow() -> tuple[int, object]:
    """The calling thread, and its running asyncio task if it has one."""
    try:
        return threading.get_ident(), sys.modules["asyncio"].current_task()
    except (KeyError, AttributeError, RuntimeError):
        return threading.get_ident(), None


class Block(AbstractContextManager[None]):
    def __init__(self, name: str, begin: Callable[[], AbstractContextManager[None]]) -> None:
        self._name, self._begin = name, begin
        # Threads and tasks may share one Block, and leave it in any order.
        self._open: list[tuple[tuple[int, object], AbstractContextManager[None]]] = []

    def __enter__(self) -> None:
        block = self._begin()
        block.__enter__()
        self._open.append((current_flow(), block))

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        __tracebackhide__ = True
        flow = current_flow()
        entry = max(self._open[::-1], key=lambda entry: (entry[0][0] == flow[0], entry[0] == flow))
        self._open.remove(entry)
        entry[1].__exit__(kind, error, trace)

    def __call__(self, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        if any(test(function) for test in _RUNS_LATER):
            raise TypeError(
                f"@{self._name}() can't cover a class, a generator or a coroutine, whose work comes after "
                f"the call. Put `with {self._name}():` around that work."
            )

        @wraps(function)
        def covered(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            __tracebackhide__ = True
            with Block(self._name, self._begin):
                return function(*args, **kwargs)

        return covered
