"""Divides a forward pass into named layers, the same way whether it is being traced or timed.

A module with no children is one layer under its own name, `features.3`. Each torch function that another
module calls is a layer too, `features:add`. A name that recurs gets `#2`, `#3` and so on.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from layerlag.diagnose.engines.torch.tensors import tensors_in


class Label(NamedTuple):
    layer: str
    op: str


class Observer(Protocol):
    def begin(self) -> None: ...

    def end(self) -> None: ...

    def name(self, label: Label) -> None:
        """What has just ended. It is not called for mere arithmetic on shapes."""


@contextmanager
def observing_layers(module: Any, observer: Observer) -> Iterator[None]:
    """Tell `observer` of each layer of one forward pass."""
    tracker = _Tracker(observer)
    with ExitStack() as stack:
        for name, part in module.named_modules():
            label = Label(name or type(part).__name__, type(part).__name__)
            enter = partial(tracker.enter, name, label if _is_layer(name, part) else None)
            stack.enter_context(part.register_forward_pre_hook(enter, prepend=True))
            stack.enter_context(part.register_forward_hook(tracker.leave, always_call=True))
        stack.enter_context(FunctionCalls(tracker.call))
        yield


def _is_layer(name: str, part: Any) -> bool:
    if not name and not type(part).__module__.startswith("torch.nn"):
        return False
    # Attention uses its child's weights without calling it, and parametrizations only compute weights.
    children = {child for child, _ in part.named_children()} - {"parametrizations"}
    return not children or isinstance(part, torch.nn.MultiheadAttention)


class _Tracker:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._open: list[tuple[str, Label | None]] = []
        self._seen: Counter[str] = Counter()

    def enter(self, name: str, label: Label | None, *_: object) -> None:
        label = None if self._inside_a_layer() else label
        self._open.append((name, label))
        if label:
            self._observer.begin()

    def leave(self, *_: object) -> None:
        if label := self._open.pop()[1]:
            self._observer.end()
            self._name(label)

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._inside_a_layer():
            return function(*args, **kwargs)
        self._observer.begin()
        try:
            result = function(*args, **kwargs)
        finally:
            self._observer.end()
        op = _function_name(function)
        # A trace turns sizes into integer scalars, and their arithmetic into calls that a timing never sees.
        if op == "setitem" or any(item.dim() or item.is_floating_point() for item in tensors_in(result)):
            owner = self._open[-1][0] if self._open else ""
            self._name(Label(f"{owner}:{op}" if owner else op, op))
        return result

    def _inside_a_layer(self) -> bool:
        return any(label for _, label in self._open)

    def _name(self, label: Label) -> None:
        self._seen[label.layer] += 1
        count = self._seen[label.layer]
        self._observer.name(label if count == 1 else Label(f"{label.layer}#{count}", label.op))


def _function_name(function: Any) -> str:
    # A property such as `.T` arrives as its descriptor's __get__.
    named = function.__self__ if getattr(function, "__name__", "") == "__get__" else function
    return getattr(named, "__name__", "call").strip("_")


class FunctionCalls(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Passes each torch function, with its arguments, to `call`; but not the ones that it calls in turn."""

    def __init__(self, call: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._call = call

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._call(function, args, kwargs or {})
