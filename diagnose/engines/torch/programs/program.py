"""A loaded program as a module. It calls no Python modules, so it reports its own layers."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils import _pytree as pytree

from layerlag.diagnose.base.wording import listed
from layerlag.diagnose.engines.torch.layers import Label, Observer
from layerlag.diagnose.model.values import InputSpec
from layerlag.kernels.errors import LayerlagError


class Marks:
    """Tells an observer where each layer of one run begins and ends."""

    def __init__(self, observer: Observer) -> None:
        self._observer, self._seen = observer, Counter[str]()
        self._open: Label | None = None

    def enter(self, label: Label | None) -> None:
        """Ends the layer that is open. With None, no other begins."""
        if ended := self._open:
            self._observer.end()
            self._seen[ended.layer] += 1
            count = self._seen[ended.layer]
            self._observer.name(ended if count == 1 else Label(f"{ended.layer}#{count}", ended.op))
        if label:
            self._observer.begin()
        self._open = label


def call_in(owner: str, op: str) -> Label:
    """An operator that a module with children calls itself, named as in an eager module."""
    op = op.strip("_")
    return Label(f"{owner}:{op}" if owner else op, op)


class Run(Protocol):
    def __call__(self, tensors: Mapping[str, Any], marks: Marks | None) -> Any: ...


@dataclass(frozen=True)
class LoadedProgram:
    run: Run
    # By the file's names. Those that are tied are one object.
    tensors: Mapping[str, Any]
    inputs: Sequence[InputSpec]
    example: Mapping[str, np.ndarray]
    notes: Sequence[str] = ()
    exports: bool = True
    training: bool = False


class Program(torch.nn.Module):  # type: ignore[misc]
    """It holds the tensors under the file's names, and takes each input by keyword."""

    def __init__(self, loaded: LoadedProgram) -> None:
        super().__init__()
        for name, tensor in loaded.tensors.items():
            (self._parameters if isinstance(tensor, torch.nn.Parameter) else self._buffers)[name] = tensor
        self.training = loaded.training
        self._run, self._marks = loaded.run, list[Marks]()

    def forward(self, /, **tensors: Any) -> Any:
        return self._run(tensors, self._marks[-1] if self._marks else None)

    @contextmanager
    def observed_by(self, observer: Observer) -> Iterator[None]:
        self._marks.append(Marks(observer))
        try:
            yield
        finally:
            self._marks.pop().enter(None)


def place_of(tensor: Any) -> tuple[object, ...]:
    """Equal for tensors that are tied."""
    return tensor.data_ptr() or id(tensor), tensor.dtype, tensor.shape, tensor.stride()


def by_name(inputs: Any, names: Sequence[str]) -> Any:
    """As for any module, a tuple of arrays is the arguments of one call, and a list is several calls."""
    if isinstance(inputs, list):
        return [by_name(item, names) for item in inputs]
    values = pytree.tree_leaves(inputs) if isinstance(inputs, tuple) else []
    if not values or any(isinstance(value, str | os.PathLike) for value in values):
        return inputs
    if len(values) > len(names):
        raise LayerlagError(f"The example has {len(values)} values, and the inputs are {listed(names)}.")
    return dict(zip(names, values, strict=False))
