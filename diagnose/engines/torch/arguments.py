"""Converts between a module's nested arguments and the flat, named arrays that the analysis works with.

Those arrays are called feeds. An example is a call as the user gave it, and a sample is its feeds.
"""

import copy
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from layerlag.diagnose.engines.torch.snapshot import attributes, reachable_objects
from layerlag.diagnose.engines.torch.tensors import is_dense, numpy_dtype, to_tensor
from layerlag.diagnose.inputs import ImageOptions, Inputs, Sample, Samples, Shapes, load_samples
from layerlag.diagnose.inputs.given import sources
from layerlag.diagnose.model.values import Feeds, InputSpec
from layerlag.kernels.errors import LayerlagError
from layerlag.probes.arrays import as_array

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True)
class _Slot:
    """Stands for one tensor among the arguments."""

    name: str
    requires_grad: bool = field(default=False, compare=False)
    axes: tuple[int, ...] = field(default=(), compare=False)  # memory order of the axes; () if contiguous
    same_as: str | None = field(default=None, compare=False)  # an earlier slot that held the same tensor


@dataclass(frozen=True)
class _TensorHolder:
    """An argument object that holds tensors, such as a decoder's cache. Each call gets its own copy."""

    original: Any = field(compare=False)
    attributes: Mapping[str, Any]  # only the attributes that contain a tensor


@dataclass(frozen=True)
class Arguments:
    """The arguments of `forward`, with a named slot in the place of each tensor."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    is_one_call = True  # whether one run calls `forward` only once

    def __call__(self, module: Any, tensors: Mapping[str, Any]) -> Any:
        return module(*_with_tensors(self.args, tensors), **_with_tensors(self.kwargs, tensors))

    def tensors(self, feeds: Feeds, training: bool) -> dict[str, Any]:
        """Makes fresh tensors from `feeds`, as they were in the user's example.

        They get the example's memory layout, and a tensor that was passed twice is one object again. Both
        affect which kernels torch chooses.
        """
        tensors = tensors_of(feeds)
        for slot in self._slots:
            if slot.axes and len(slot.axes) == (tensor := tensors[slot.name]).dim():
                laid_out = torch.empty_permuted(tensor.shape, slot.axes, dtype=tensor.dtype)
                tensors[slot.name] = laid_out.copy_(tensor)
            tensors[slot.name].requires_grad_(training and slot.requires_grad)
            if slot.same_as and _is_same(feeds[slot.name], feeds[slot.same_as]):
                tensors[slot.name] = tensors[slot.same_as]
        return tensors

    @cached_property
    def _slots(self) -> list[_Slot]:
        contents = reachable_objects({"": (self.args, self.kwargs)})
        return [item for _, item in contents if isinstance(item, _Slot)]


def _is_same(a: np.ndarray, b: np.ndarray) -> bool:
    return (a.shape, a.dtype) == (b.shape, b.dtype) and a.tobytes() == b.tobytes()


def named_arguments(positional: Sequence[str], keywords: Sequence[str]) -> Arguments:
    """Arguments in which each value is a single tensor."""
    return Arguments(tuple(map(_Slot, positional)), {name: _Slot(name) for name in keywords})


def split_example(
    module: Any, example: Any, float_dtype: np.dtype
) -> tuple[Arguments, dict[str, np.ndarray]]:
    """Splits an example call into the structure of its arguments and their arrays.

    A tuple holds positional arguments. A mapping holds keywords, if `forward` takes them. Anything else is
    one argument. NumPy floats become `float_dtype`, since NumPy defaults to float64 and torch doesn't.
    """
    feeds: dict[str, np.ndarray] = {}
    first_names: dict[int, str] = {}

    def to_slot(name: str, leaf: Any) -> _Slot:
        is_numpy_float = isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f"
        feeds[name] = np.array(as_array(leaf), float_dtype if is_numpy_float else None, order="C")
        first = first_names.setdefault(id(leaf), name)
        if isinstance(leaf, np.ndarray):
            return _Slot(name)
        in_order = leaf.is_contiguous() or 0 in leaf.stride()
        axes = () if in_order else tuple(sorted(range(leaf.dim()), key=lambda axis: -leaf.stride(axis)))
        return _Slot(name, leaf.requires_grad, axes, None if first == name else first)

    if isinstance(example, Mapping) and _takes_keywords(module, example):
        return Arguments((), _with_slots(dict(example), "", to_slot)), feeds
    values = example if _is_argument_tuple(module, example) else (example,)
    names = argument_names(module, len(values))
    args = tuple(_with_slots(value, name, to_slot) for value, name in zip(values, names, strict=True))
    return Arguments(args, {}), feeds


def tensors_of(feeds: Feeds) -> dict[str, Any]:
    return {name: to_tensor(array) for name, array in feeds.items()}


def argument_names(module: Any, count: int | None = None) -> list[str]:
    """The names of the first `count` positional arguments; by default the required ones, at least one."""
    named = [parameter for parameter in _parameters(module) if parameter.kind in _POSITIONAL]
    if count is None:
        count = max(1, sum(parameter.default is parameter.empty for parameter in named))
    return [named[index].name if index < len(named) else f"input{index}" for index in range(count)]


def keyword_names(module: Any) -> list[str]:
    kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    return [parameter.name for parameter in _parameters(module) if parameter.kind in kinds]


def _is_argument_tuple(module: Any, example: Any) -> bool:
    """Whether the example is a tuple of positional arguments.

    A PackedSequence is a single argument. So is a named tuple with more fields than `forward` can take.
    """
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
    try:
        return list(inspect.signature(module.forward).parameters.values())
    except (TypeError, ValueError):  # a TorchScript method has no Python signature
        return [inspect.Parameter("inputs", inspect.Parameter.VAR_POSITIONAL)]


def _with_slots(
    value: Any, name: str, to_slot: Callable[[str, Any], _Slot], inside: tuple[int, ...] = ()
) -> Any:
    """Copies nested containers, with a slot for each tensor. A slot's name is its path, as in `state.0`."""

    def child(key: object, item: Any) -> Any:
        return _with_slots(item, f"{name}.{key}" if name else str(key), to_slot, (*inside, id(value)))

    if isinstance(value, torch.Tensor):
        return to_slot(name, value) if is_dense(value) else value
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OSU":
        return to_slot(name, value)
    if id(value) in inside or isinstance(value, torch.nn.Module):
        return value
    if isinstance(value, dict | list | tuple):
        return _with_items(value, child)
    holders = {key: child(key, item) for key, item in attributes(value).items() if _holds_a_tensor(item)}
    return _TensorHolder(value, holders) if holders else value


def _holds_a_tensor(value: Any) -> bool:
    return any(isinstance(item, torch.Tensor) for _, item in reachable_objects({"": value}))


def _with_tensors(value: Any, tensors: Mapping[str, Any], inside: tuple[int, ...] = ()) -> Any:
    """Copies nested containers, with each slot replaced by the tensor of its name."""
    if isinstance(value, _Slot):
        return tensors[value.name]
    if isinstance(value, _TensorHolder):
        made = copy.copy(value.original)
        for name, item in value.attributes.items():
            object.__setattr__(made, name, _with_tensors(item, tensors))
        return made
    if isinstance(value, dict | list | tuple) and id(value) not in inside:
        return _with_items(value, lambda _, item: _with_tensors(item, tensors, (*inside, id(value))))
    return value


def _with_items(container: Any, convert: Callable[[Any, Any], Any]) -> Any:
    """Copies a dict, list or tuple, with `convert(key, item)` in place of each item."""
    if isinstance(container, tuple):
        items = [convert(index, item) for index, item in enumerate(container)]
        # `_make` skips a constructor that looks into its tensors, as PackedSequence's does.
        return container._make(items) if hasattr(container, "_make") else type(container)(items)
    made = copy.copy(container)
    for key, item in container.items() if isinstance(container, dict) else enumerate(container):
        made[key] = convert(key, item)
    return made


def module_samples(
    module: Any, inputs: Inputs, shape: Shapes, image: ImageOptions, main: str | None = None
) -> tuple[Arguments, Samples]:
    """Returns how to call the module, and the arrays to call it with.

    `inputs` holds example calls or names files. A list is several examples, and a tuple is the arguments of
    one call. `main` names the parameter that takes a file, if that is not the first.
    """
    examples = inputs if isinstance(inputs, list) else [inputs]
    if not examples or any(map(_names_files, examples)):
        return _load_inputs(module, inputs, shape, image, main)
    dtype = float_dtype(module)
    calls, feeds = zip(*(split_example(module, example, dtype) for example in examples), strict=True)
    if any(call != calls[0] for call in calls[1:]):
        raise LayerlagError(
            "The examples differ in their nesting, or in arguments that aren't tensors. Run each separately."
        )
    labels = [f"example {number}" for number in range(1, len(feeds) + 1)] if feeds[1:] else ["the example"]
    return calls[0], Samples([*map(Sample, labels, feeds)], synthetic=False, notes=[])


def _names_files(example: Any) -> bool:
    if isinstance(example, Mapping | tuple):
        values = example.values() if isinstance(example, Mapping) else example
        return all(isinstance(value, str | os.PathLike) for value in values)
    return example is None or isinstance(example, str | os.PathLike)


def _load_inputs(
    module: Any, inputs: Inputs, shape: Shapes, image: ImageOptions, main: str | None
) -> tuple[Arguments, Samples]:
    """Loads files or generates inputs. An optional parameter is passed only if a file names it."""
    required = [main] if main else argument_names(module)
    found = sources(inputs, [*required, *keyword_names(module)]) if inputs else ()
    given = {name or required[0]: value for source in found for name, value in source.values.items()}
    names = list(dict.fromkeys([*required, *given]))
    specs = [
        InputSpec(name, _input_dtype(module, given.get(name), name, name == names[0]), None) for name in names
    ]
    samples = load_samples(specs, inputs or None, shape, image)
    return named_arguments([], names) if main else named_arguments(required, names[len(required) :]), samples


def _input_dtype(module: Any, given: Any, name: str, is_first: bool) -> np.dtype:
    """Guesses an input's dtype, which `forward` doesn't declare, from its array, name and first layer."""
    if isinstance(given, np.ndarray) and given.dtype.name in ("bool", "int32", "int64"):
        return np.dtype(given.dtype.name)
    first_layer = next((part for part in module.modules() if [*part.parameters(recurse=False)]), None)
    if given is None and (name == "input_ids" or (is_first and isinstance(first_layer, torch.nn.Embedding))):
        return np.dtype(np.int64)
    return float_dtype(module)


def float_dtype(module: Any) -> np.dtype:
    """The type of the module's first floating-point parameter, or float32."""
    dtypes = (parameter.dtype for parameter in module.parameters() if parameter.is_floating_point())
    return numpy_dtype(next(dtypes, torch.float32))
