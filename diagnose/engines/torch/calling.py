"""How a module is called: its arguments as named arrays, which is how the analysis knows inputs, and back."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from layerlag.diagnose.engines.torch.tensors import to_tensor
from layerlag.diagnose.model.values import Feeds
from layerlag.probes.arrays import as_array

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True)
class _Slot:
    name: str


@dataclass(frozen=True)
class Arguments:
    """The arguments of `forward`, with a named slot in the place of each tensor."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def __call__(self, module: Any, tensors: Mapping[str, Any]) -> Any:
        def fill(_name: str, leaf: Any) -> Any:
            return tensors[leaf.name] if isinstance(leaf, _Slot) else leaf

        return module(*_rebuilt(self.args, "", fill), **_rebuilt(self.kwargs, "", fill))


def call_with(positional: Sequence[str], keywords: Sequence[str]) -> Arguments:
    return Arguments(tuple(map(_Slot, positional)), {name: _Slot(name) for name in keywords})


def split(module: Any, example: Any, float_dtype: np.dtype) -> tuple[Arguments, dict[str, np.ndarray]]:
    """A tuple is positional arguments, and a mapping is keywords if `forward` takes them. Else it is one.

    NumPy floats become `float_dtype`, since NumPy's default is not torch's. Tensors keep their type.
    """
    feeds: dict[str, np.ndarray] = {}

    def lift(name: str, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor | np.ndarray):
            return leaf
        is_numpy_float = isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f"
        feeds[name] = np.array(as_array(leaf), float_dtype if is_numpy_float else None, order="C")
        return _Slot(name)

    if isinstance(example, Mapping) and _takes_keywords(module, example):
        return Arguments((), _rebuilt(example, "", lift)), feeds
    values = example if _is_arguments(module, example) else (example,)
    names = argument_names(module, len(values))
    return Arguments(tuple(_rebuilt(*pair, lift) for pair in zip(values, names, strict=True)), {}), feeds


def tensors_of(feeds: Feeds) -> dict[str, Any]:
    return {name: to_tensor(array) for name, array in feeds.items()}


def argument_names(module: Any, count: int | None = None) -> list[str]:
    """The names of the first `count` positional arguments; by default, of those that are required."""
    named = [parameter for parameter in _parameters(module) if parameter.kind in _POSITIONAL]
    if count is None:
        count = max(1, sum(parameter.default is parameter.empty for parameter in named))
    return [named[index].name if index < len(named) else f"input{index}" for index in range(count)]


def keyword_names(module: Any) -> list[str]:
    kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    return [parameter.name for parameter in _parameters(module) if parameter.kind in kinds]


def _is_arguments(module: Any, example: Any) -> bool:
    """A named tuple is one argument where `forward` has no room for its fields."""
    if isinstance(example, torch.nn.utils.rnn.PackedSequence) or not isinstance(example, tuple):
        return False
    kinds = [parameter.kind for parameter in _parameters(module)]
    fits = inspect.Parameter.VAR_POSITIONAL in kinds or len(example) <= sum(k in _POSITIONAL for k in kinds)
    return fits or not hasattr(example, "_fields")


def _takes_keywords(module: Any, example: Mapping[Any, Any]) -> bool:
    parameters = _parameters(module)
    names = {parameter.name for parameter in parameters}
    required = {
        entry.name for entry in parameters if entry.kind in _POSITIONAL and entry.default is entry.empty
    }
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    return required <= example.keys() and (takes_any or example.keys() <= names)


def _parameters(module: Any) -> list[inspect.Parameter]:
    return list(inspect.signature(module.forward).parameters.values())


def _rebuilt(value: Any, name: str, convert: Callable[[str, Any], Any]) -> Any:
    """The same nesting, with each leaf converted. A leaf's name is its path, such as `state.0`."""

    def child(key: object, item: Any) -> Any:
        return _rebuilt(item, f"{name}.{key}" if name else str(key), convert)

    if isinstance(value, Mapping):
        return {key: child(key, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [child(index, item) for index, item in enumerate(value)]
        # `_make` skips a constructor that looks into its tensors, as PackedSequence's does.
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return convert(name, value)
