"""Runs a user's module without lasting effects: saves its state, and puts that back afterwards.

Tensors that are not dense, memory-mapped arrays and most standard-library objects are not saved.
"""

import random
import sys
from argparse import Namespace
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from operator import is_
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from layerlag.diagnose.engines.torch.tensors import is_dense, to_tensor
from layerlag.kernels.floatbits import raw_bits
from layerlag.kernels.fpmode import Flush, flush_mode
from layerlag.probes.arrays import as_array
from layerlag.probes.pools import one_thread

_PLAIN = (str, bytes, int, float, type(None), type)
_RECORDS = (SimpleNamespace, Namespace, UserDict, UserList)
_NOT_RECORDS = (ModuleType, torch.Tensor, np.ndarray)


def reachable_objects(roots: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields each object in the roots, except _PLAIN ones, with its shortest path, as in `layers.0.cache`."""
    waiting, seen = deque(roots.items()), set()
    while waiting:
        path, value = waiting.popleft()
        if not isinstance(value, _PLAIN) and id(value) not in seen:
            seen.add(id(value))
            yield path, value
            waiting += ((f"{path}.{key}".strip("."), item) for key, item in _contents(value))


def attributes(value: Any) -> dict[str, Any]:
    """The object's attributes, or nothing if `_is_record` is false for its class."""
    if not _is_record(value.__class__):
        return {}
    slots = {name: getattr(value, name) for name in _slots(value.__class__) if hasattr(value, name)}
    return {**getattr(value, "__dict__", {}), **slots}


@cache
def _is_record(kind: Any) -> bool:
    """Whether the attributes of this class's objects are saved and restored.

    Most standard-library objects, such as loggers and queues, are not: the whole program shares them.
    """
    is_standard = str(kind.__module__).partition(".")[0] in sys.stdlib_module_names
    return issubclass(kind, _RECORDS) or not (is_standard or issubclass(kind, (*_PLAIN, *_NOT_RECORDS)))


@cache
def _slots(kind: Any) -> list[str]:
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def _contents(value: Any) -> list[tuple[Any, Any]]:
    items: list[tuple[Any, Any]] = []
    if isinstance(value, torch.nn.Module):
        items += value.named_children()
    if isinstance(value, dict):
        items += ((key if isinstance(key, str | int) else "", item) for key, item in value.items())
    elif isinstance(value, list | tuple | deque):
        items += enumerate(value)
    return [*items, *attributes(value).items()]


class Snapshot:
    """The state of some objects, and of the global random generators.

    `restore` writes to a tensor only if it has changed, and resets its version counter, so that the caller
    can still call `backward` on an earlier result.
    """

    def __init__(self, *roots: Any, frozen: bool = False) -> None:
        """With `frozen`, parameters are assumed not to change and are not copied, which halves the memory."""
        self._undo: list[Callable[[], object]] = [
            partial(random.setstate, random.getstate()),
            partial(np.random.set_state, np.random.get_state()),
            partial(torch.set_rng_state, torch.get_rng_state()),
        ]
        self._tensors: list[_SavedTensor] = []
        for _, value in reachable_objects({str(index): root for index, root in enumerate(roots)}):
            if not (frozen and isinstance(value, torch.nn.Parameter)):
                self._remember(value)

    def restore(self, thorough: bool = True) -> None:
        """With `thorough`, every parameter is compared, which also finds writes through `.data`."""
        for undo in self._undo:
            undo()
        for tensor in self._tensors:
            tensor.restore(thorough)

    def drop_gradients(self) -> None:
        for saved in self._tensors:
            if saved.tensor.is_leaf:
                saved.tensor.grad = None

    def _remember(self, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self._tensors += [_SavedTensor(value)] if is_dense(value) else []
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and not isinstance(value, np.memmap):
                self._undo.append(partial(np.copyto, value, value.copy()))
        elif isinstance(value, torch.Generator):
            self._undo.append(partial(value.set_state, value.get_state()))
        elif isinstance(value, random.Random):
            self._undo.append(partial(value.setstate, value.getstate()))
        elif isinstance(value, np.random.RandomState):
            self._undo.append(partial(value.set_state, value.get_state()))
        elif isinstance(value, np.random.Generator):
            self._undo.append(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        else:
            if isinstance(value, dict | list | set | deque):
                self._undo.append(partial(_refill, value, _entries(value)))
            if _is_record(value.__class__) and isinstance(table := getattr(value, "__dict__", None), dict):
                self._undo.append(partial(_refill, table, _entries(table)))
            for name in attributes(value).keys() & _slots(value.__class__):
                self._undo.append(partial(object.__setattr__, value, name, getattr(value, name)))


def _entries(container: Any) -> list[Any]:
    return [*container.keys(), *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, entries: list[Any]) -> None:
    """Gives a container the contents that `_entries` saved."""
    if len(now := _entries(container)) == len(entries) and all(map(is_, now, entries)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(entries, entries[len(entries) // 2 :], strict=False):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(entries)


class _SavedTensor:
    def __init__(self, tensor: Any) -> None:
        self.tensor, self._memory, self._values = tensor, tensor.data, tensor.detach().clone()
        self._gradient = tensor.grad if tensor.is_leaf else None
        counts_writes = not tensor.is_inference()
        self._version = torch.autograd._unsafe_preserve_version_counter(tensor) if counts_writes else None
        self._written = tensor._version if counts_writes else 0

    def restore(self, thorough: bool) -> None:
        tensor, memory = self.tensor, self._memory
        if not tensor.is_set_to(memory):
            tensor.data = memory
        written = self._version is not None and tensor._version != self._written
        may_differ = thorough or written or not isinstance(tensor, torch.nn.Parameter)
        if may_differ and not _same_bits(memory, self._values):
            with torch.inference_mode():  # this mode may write to tensors made in any mode
                memory.copy_(self._values)
        if self._version and written:
            self._version.__exit__()
        if tensor.is_leaf and tensor.grad is not self._gradient:
            tensor.grad = self._gradient


def _same_bits(a: Any, b: Any) -> bool:
    first, second = as_array(a), as_array(b)
    if first.dtype.kind == "c":
        return first.tobytes() == second.tobytes()
    return np.array_equal(raw_bits(first), raw_bits(second))


@contextmanager
def borrow(module: Any, *others: Any, training: bool = False, frozen: bool = False) -> Iterator[Snapshot]:
    """Runs the block eagerly, on one thread and without flush-to-zero.

    Unless `training`, the module is in eval mode and records no gradients. Afterwards, the state of the
    module and the `others` is restored. The snapshot can also restore it between runs.
    """
    with torch.inference_mode(False), ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(training))
        stack.enter_context(one_thread())
        stack.enter_context(flush_mode(Flush.OFF))
        if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled, and the import is slow
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if not training:
            for part in module.modules():
                stack.callback(setattr, part, "training", getattr(part, "training", False))
            with suppress(NotImplementedError):  # a module from torch.export has a fixed mode
                module.eval()
        snapshot = Snapshot(module, *others, frozen=frozen)
        stack.callback(snapshot.restore)
        yield snapshot


@contextmanager
def temporary_values(tensors: Mapping[str, Any], values: Mapping[str, np.ndarray]) -> Iterator[None]:
    """Gives the named tensors other values until the block ends."""
    originals = {name: as_array(tensors[name]).copy() for name in values}
    try:
        assign(tensors, values)
        yield
    finally:
        assign(tensors, originals)


def assign(tensors: Mapping[str, Any], values: Mapping[str, np.ndarray]) -> None:
    """Writes the values into the tensors' own memory, so that views of the tensors change too."""
    # Inference mode may write to tensors made in any mode. Through .data, autograd sees no change.
    with torch.inference_mode():
        for name, value in values.items():
            tensors[name].data.copy_(to_tensor(value))
