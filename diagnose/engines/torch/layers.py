"""Divides a forward pass into named layers, in the same way whether it is traced, timed or counted.

A submodule with no children is one layer under its own name, such as `features.3` (`_is_layer` has the full
rule). A torch function called outside those is a layer too, such as `features:add`. A name that recurs gets
`#2`, `#3` and so on. When one run calls the whole module again, as text generation does, that starts afresh.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple, Protocol
from unittest.mock import patch

import torch

from layerlag.diagnose.engines.torch.tensors import tensors_in
from layerlag.probes.timing import cpu_clock

# Children that only hold their parent's weights.
WEIGHT_HOLDERS = {"parametrizations", "_packed_params", "_all_weight_values"}


class Label(NamedTuple):
    layer: str
    op: str
    call: int = 0  # which call of the whole module, in a run that makes several


def function_label(owner: str, function: str) -> Label:
    """The label of a torch function that the module `owner` calls directly."""
    op = function.strip("_")
    return Label(f"{owner}:{op}" if owner else op, op)


class Observer(Protocol):
    """Is told when each layer begins and ends, and then what the layer is called."""

    def begin(self) -> None: ...

    def end(self) -> None: ...

    def name(self, label: Label) -> None:
        """Names the layer that has just ended. This is not called for arithmetic on sizes."""


@contextmanager
def observe_layers(module: Any, observer: Observer) -> Iterator[None]:
    """Reports each layer to `observer`, without changing which kernels the module chooses."""
    if hasattr(module, "observed_by"):  # a .pt2 or TorchScript program reports its own layers
        with module.observed_by(observer):
            yield
        return
    tracker = _Tracker(module, observer)
    # The hooks are global, because nn.TransformerEncoderLayer skips its fused kernel if it has a hook.
    with (
        torch.nn.modules.module.register_module_forward_pre_hook(tracker.enter),
        torch.nn.modules.module.register_module_forward_hook(tracker.leave, always_call=True),
        _hidden_from_modules(tracker.mode),
        tracker.mode,
        tracker.paused,
    ):
        yield


def _hidden_from_modules(mode: "FunctionCalls") -> AbstractContextManager[object]:
    """Hides the TorchFunctionMode from `has_torch_function`, so that modules keep their fast paths."""
    original = torch.overrides.has_torch_function

    def without_the_mode(arguments: Any) -> bool:
        if torch.overrides._get_current_function_mode() is not mode:
            return original(arguments)
        with torch.overrides._pop_mode_temporarily():
            return original(arguments)

    return patch.object(torch.overrides, "has_torch_function", without_the_mode)


def _is_layer(name: str, part: Any) -> bool:
    """Whether the submodule counts as one layer, so that nothing inside it is reported."""
    if isinstance(part, torch.jit.ScriptModule):  # its children call no Python hooks
        return True
    if not name and not type(part).__module__.startswith(("torch.nn", "torch.ao")):
        return False
    # MultiheadAttention reads its child's weights, and never calls the child.
    children = {child for child, _ in part.named_children()} - WEIGHT_HOLDERS
    return not children or isinstance(part, torch.nn.MultiheadAttention)


class _Tracker:
    """Turns module hooks and torch function calls into calls of an observer."""

    def __init__(self, module: Any, observer: Observer) -> None:
        self._observer, self._thread = observer, threading.get_ident()
        self._parts = {
            id(part): (name, Label(name or type(part).__name__, type(part).__name__), _is_layer(name, part))
            for name, part in module.named_modules()
        }
        self._open: list[tuple[str, Label | None]] = []
        self._seen: Counter[str] = Counter()
        self._in_a_call = False
        self._calls = 0
        self.mode, self.paused = FunctionCalls(self.call), ExitStack()

    def enter(self, part: Any, *_: object) -> None:
        if self._is_tracked(part):
            name, label, is_layer = self._parts[id(part)]
            if not name and not self._open:
                if self._calls:
                    self._seen.clear()
                self._calls += 1
            self._open.append((name, label if is_layer and not self._inside_a_layer() else None))
            if self._open[-1][1]:
                # The TorchFunctionMode is not needed inside a layer, and can cost more than a small operator.
                if torch.overrides._get_current_function_mode() is self.mode:
                    self.paused.enter_context(torch.overrides._pop_mode_temporarily())
                self._observer.begin()

    def leave(self, part: Any, *_: object) -> None:
        if self._is_tracked(part) and (label := self._open.pop()[1]):
            self._observer.end()
            self.paused.close()
            self._name(label)

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._inside_a_layer():
            return function(*args, **kwargs)
        self._observer.begin()
        self._in_a_call = True
        try:
            result = function(*args, **kwargs)
        finally:
            self._in_a_call = False
            self._observer.end()
        op = _function_name(function)
        # Tracing turns sizes into integer scalar tensors. Leave operations on those unnamed, so that traced
        # and untraced runs have the same layers.
        if op == "setitem" or any(item.dim() or item.is_floating_point() for item in tensors_in(result)):
            owner = self._open[-1][0] if self._open else ""
            self._name(function_label(owner, op))
        return result

    def _is_tracked(self, part: Any) -> bool:
        return id(part) in self._parts and threading.get_ident() == self._thread

    def _inside_a_layer(self) -> bool:
        return self._in_a_call or any(label for _, label in self._open)

    def _name(self, label: Label) -> None:
        self._seen[label.layer] += 1
        count = self._seen[label.layer]
        layer = label.layer if count == 1 else f"{label.layer}#{count}"
        self._observer.name(Label(layer, label.op, max(self._calls - 1, 0)))


def _function_name(function: Any) -> str:
    # A property such as `.T` arrives as its descriptor's __get__.
    named = function.__self__ if getattr(function, "__name__", "") == "__get__" else function
    return getattr(named, "__name__", "call").strip("_")


class FunctionCalls(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Hands each call of a torch function to `call`. Calls that the function itself makes are not seen."""

    def __init__(self, call: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._call = call

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._call(function, args, kwargs or {})


class LayerClock:
    """An observer that adds up each layer's time, by the thread's CPU clock."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._clock = cpu_clock()
        self._start = self._last = 0.0
        # Reading a CPU clock is a system call, which takes as long as a small operator.
        self._overhead = min(-self._clock() + self._clock() for _ in range(10))

    def begin(self) -> None:
        self._start = self._clock()

    def end(self) -> None:
        self._last = max(self._clock() - self._start - self._overhead, 0.0)

    def name(self, label: Label) -> None:
        self.seconds[label.layer] += self._last
