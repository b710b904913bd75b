"""Stored tensors, named and lazy, whatever the format that holds them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    # Returns the stored bits, in this dtype and shape. Reads on every call; the array may be read-only.
    load: Callable[[], np.ndarray]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    format: str
    tensors: Mapping[str, Tensor]
    # The other files that belong to it: a graph, external data, shards.
    companions: tuple[Path, ...] = ()
