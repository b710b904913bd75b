"""The values of a graph's constants: the tensors stored in the model's file, and those computed from them.

With `Thresholds`, a value is computed from cleaned tensors: those with their tiny values set to zero.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from layerlag.diagnose.base.memory import value_cache
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.execution.steps import NodeFailed, Value
from layerlag.diagnose.model.graph import Constant
from layerlag.diagnose.model.values import InputSpec, Shape
from layerlag.kernels.counting import holds_below
from layerlag.kernels.floatbits import clamp

# For each stored tensor to clean, the magnitude below which its values become zero.
Thresholds = Mapping[str, float]


@dataclass(frozen=True)
class _Derived:
    inputs: Sequence[str]
    compute: Callable[..., Value]


class Constants:
    """A graph's constants. Each is loaded on demand, and only recent values are cached, to bound memory."""

    def __init__(self, stored: Mapping[str, Constant]) -> None:
        self._definitions: dict[str, Constant | _Derived] = dict(stored)
        self._sources: dict[str, tuple[str, ...]] = {
            name: () if constant.tensor is None else (constant.tensor,) for name, constant in stored.items()
        }
        self._identity = object()
        self._specs = {
            name: InputSpec(name, constant.stored.dtype, constant.shape)
            for name, constant in stored.items()
            if constant.stored
        }

    def __contains__(self, name: str) -> bool:
        return name in self._definitions

    def derive(self, name: str, inputs: Sequence[str], compute: Callable[..., Value]) -> None:
        """Defines the constant `name` as the result of calling `compute` on the constants in `inputs`."""
        self._definitions[name] = _Derived(inputs, compute)
        tensors = (tensor for item in inputs for tensor in self._sources[item])
        self._sources[name] = tuple(dict.fromkeys(tensors))

    def sources(self, name: str) -> tuple[str, ...]:
        """The stored tensors that the value comes from; none for an activation."""
        return self._sources.get(name, ())

    def declare(self, spec: InputSpec) -> None:
        """Records a value's type and shape, so that `spec` need not compute the value."""
        self._specs[spec.name] = spec

    def spec(self, name: str) -> InputSpec:
        """The value's type and shape. The shape is None if an operator that computes the value can't run."""
        if name not in self._specs:
            try:
                value = self.value(name)
                self._specs[name] = InputSpec(name, value.dtype, value.shape)
            except (CannotRun, NodeFailed, AttributeError):  # a sequence has no dtype
                self._specs[name] = InputSpec(name, np.dtype(np.float32), None)
        return self._specs[name]

    def shape(self, name: str) -> Shape:
        return tuple(length or 0 for length in self.spec(name).shape or ())

    def value(self, name: str, thresholds: Thresholds | None = None) -> Value:
        applied = tuple(thresholds.get(tensor, 0.0) if thresholds else 0.0 for tensor in self._sources[name])
        return value_cache.get((self._identity, name, applied), lambda: self._make(name, thresholds, applied))

    def _make(self, name: str, thresholds: Thresholds | None, applied: tuple[float, ...]) -> Value:
        definition = self._definitions[name]
        if isinstance(definition, _Derived):
            return definition.compute(*(self.value(item, thresholds) for item in definition.inputs))
        if not any(applied):
            # A tensor mapped from a file may be unaligned.
            return np.require(definition.load(), requirements=["C", "A", "E"])
        value = self.value(name)
        return clamp(value, applied[0]) if holds_below(value, applied[0]) else value
