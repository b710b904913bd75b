"""Constant values, stored or computed from stored ones, as they would be after cleaning."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from layerlag.diagnose.analysis.executor import NodeFailed, Value
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.graph import Constant, InputSpec, Shape
from layerlag.kernels.floatbits import clamp

# For each stored tensor to clean, the magnitude below which its values become zero.
Thresholds = Mapping[str, float]

_CACHE_BYTES = 64 << 20


@dataclass(frozen=True)
class _Derived:
    inputs: Sequence[str]
    compute: Callable[..., Value]


class Constants:
    """Values are made on demand and only recent ones are kept, so memory doesn't follow model size."""

    def __init__(self, stored: Mapping[str, Constant]) -> None:
        self._definitions: dict[str, Constant | _Derived] = dict(stored)
        self._sources: dict[str, tuple[str, ...]] = {
            name: () if constant.tensor is None else (constant.tensor,) for name, constant in stored.items()
        }
        self._cache: OrderedDict[tuple, Value] = OrderedDict()
        self._cached_bytes = 0
        self._specs: dict[str, InputSpec] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._definitions

    def derive(self, name: str, inputs: Sequence[str], compute: Callable[..., Value]) -> None:
        """Define `name` as `compute` of other constants."""
        self._definitions[name] = _Derived(inputs, compute)
        self._sources[name] = tuple(
            dict.fromkeys(tensor for item in inputs for tensor in self._sources[item])
        )

    def sources(self, name: str) -> tuple[str, ...]:
        """The stored tensors that the value comes from; none for an activation."""
        return self._sources.get(name, ())

    def spec(self, name: str) -> InputSpec:
        """The value's type and shape; the shape is None where an operator that makes it can't run."""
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
        key = name, applied
        if key in self._cache:
            self._cache.move_to_end(key)
            return self._cache[key]
        definition = self._definitions[name]
        if isinstance(definition, _Derived):
            value = definition.compute(*(self.value(item, thresholds) for item in definition.inputs))
        elif any(applied):
            value = clamp(self.value(name), applied[0])
        else:
            value = np.require(
                definition.load(), requirements=["C", "A", "E"]
            )  # files don't align their tensors
        self._remember(key, value)
        return value

    def _remember(self, key: tuple, value: Value) -> None:
        self._cache[key] = value
        self._cached_bytes += getattr(value, "nbytes", 0)
        while self._cached_bytes > _CACHE_BYTES and len(self._cache) > 1:
            self._cached_bytes -= getattr(self._cache.popitem(last=False)[1], "nbytes", 0)
