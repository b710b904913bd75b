"""`Watcher` warns in a training loop when tensors get values so tiny that they may soon be subnormal.

Subnormal values make many CPUs slow. A value is "tiny" if it is normal but its square would underflow, which
in float32 means below 1.08e-19.
"""

import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import numpy as np

from layerlag.kernels import floatbits
from layerlag.kernels.census import census
from layerlag.probes.arrays import as_array

Role = Literal["parameter", "buffer", "optimizer"]

# Optimiser state is multiplied only by factors near 1, and a healthy squared gradient can be 1e-20. So
# optimiser state counts as tiny only below this multiple of the smallest normal number: 8e-31 in float32.
_OPTIMIZER_HEADROOM = 2.0**26
_MOST_TENSORS_IN_WARNING = 4


@dataclass(frozen=True)
class SmallValuesEvent:
    """A tensor was seen with tiny values for the first time, or with subnormal ones for the first time."""

    step: int
    tensor: str
    role: Role
    size: int
    tiny: int
    subnormal: int

    def __str__(self) -> str:
        count, state = (self.subnormal, "subnormal") if self.subnormal else (self.tiny, "tiny")
        return f"{self.tensor} ({count} of {self.size} {state})"


class SubnormalWarning(RuntimeWarning):
    """Tensors of a model in training have values that are subnormal, or close to it."""


class Watcher:
    """Call `step()` after each optimiser step. Once in `every` steps, it checks the tensors for tiny values.

    `model` is a torch module, or a mapping from names to arrays that is kept up to date. Each tensor is
    reported at most twice, when it first has tiny values and when it first has subnormal ones. Only float32,
    bfloat16 and float64 tensors are checked.
    """

    def __init__(self, model: Any, optimizer: Any = None, *, every: int = 100, start: int = 0) -> None:
        if every < 1:
            raise ValueError(f"every must be at least 1, not {every}")
        if not isinstance(model, Mapping) and not hasattr(model, "named_parameters"):
            raise TypeError(
                f"Watcher takes a torch module or a mapping of arrays, not {type(model).__name__}"
            )
        if optimizer is not None and not hasattr(optimizer, "state"):
            raise TypeError(f"Watcher takes one torch optimiser, not {type(optimizer).__name__}")
        self.events: list[SmallValuesEvent] = []
        self._model, self._optimizer = model, optimizer
        self._every, self._step = every, start
        self._reported: set[tuple[str, bool]] = set()

    def step(self) -> list[SmallValuesEvent]:
        """Count one step, and check the tensors if the step's number is a multiple of `every`.

        Returns the new events, which are also added to `events` and issued as one warning.
        """
        self._step += 1
        return [] if self._step % self._every else self._inspect()

    def check(self) -> list[SmallValuesEvent]:
        """Check the tensors now, without counting a step. Use it before saving a checkpoint, for example."""
        return self._inspect()

    def _inspect(self) -> list[SmallValuesEvent]:
        found = [event for entry in self._tensors() if (event := self._new_event(*entry))]
        if found:
            self.events += found
            warnings.warn(_describe(found), SubnormalWarning, stacklevel=3)
        return found

    def _new_event(self, name: str, role: Role, tensor: Any) -> SmallValuesEvent | None:
        if (name, True) in self._reported or (array := _values(tensor)) is None:
            return None
        counts = census(array, _tiny_below(array.dtype, role))
        stage = name, counts.subnormal > 0
        if not (counts.tiny or counts.subnormal) or stage in self._reported:
            return None
        self._reported.add(stage)
        return SmallValuesEvent(self._step, name, role, counts.size, counts.tiny, counts.subnormal)

    def _tensors(self) -> Iterator[tuple[str, Role, Any]]:
        is_mapping = isinstance(self._model, Mapping)
        parameters = dict(self._model if is_mapping else self._model.named_parameters())
        yield from ((name, "parameter", tensor) for name, tensor in parameters.items())
        if not is_mapping:
            yield from ((name, "buffer", tensor) for name, tensor in self._model.named_buffers())
        if self._optimizer is not None:
            names = {id(tensor): name for name, tensor in parameters.items()}
            for index, (parameter, state) in enumerate(self._optimizer.state.items()):
                owner = names.get(id(parameter), f"parameter {index}")
                yield from ((f"{owner}[{key}]", "optimizer", state[key]) for key in state if key != "step")


@cache
def _tiny_below(dtype: np.dtype, role: Role) -> float:
    smallest = floatbits.smallest_normal(dtype)
    return smallest * _OPTIMIZER_HEADROOM if role == "optimizer" else math.sqrt(smallest)


def _values(tensor: Any) -> np.ndarray | None:
    """Return the tensor as an array, or None if it has no values that could slow a CPU.

    float16 is left out because its subnormals are normal numbers once they are widened to float32.
    """
    dtype = str(getattr(tensor, "dtype", "")).removeprefix("torch.")
    # A meta tensor has no values, and nor has a lazy module's parameter, which has `materialize`.
    is_unset = getattr(tensor, "is_meta", False) or hasattr(tensor, "materialize")
    if dtype not in ("float32", "bfloat16", "float64") or is_unset:
        return None
    return as_array(tensor.to_local() if hasattr(tensor, "to_local") else tensor)


def _describe(events: list[SmallValuesEvent]) -> str:
    # Parameters and buffers come first, since they ship with the model. Optimiser state slows only training.
    ranked = sorted(events, key=lambda event: (event.role == "optimizer", -event.subnormal, -event.tiny))
    listed = ", ".join(map(str, ranked[:_MOST_TENSORS_IN_WARNING]))
    more = (
        f" and {len(ranked) - _MOST_TENSORS_IN_WARNING} more"
        if len(ranked) > _MOST_TENSORS_IN_WARNING
        else ""
    )
    advice = (
        "flush_to_zero() around the optimiser step keeps them from slowing the training."
        if ranked[0].role == "optimizer"
        else "Run layerlag's clean on the model before it ships."
    )
    return f"Step {events[0].step}: values are subnormal or close to it in {listed}{more}. {advice}"
