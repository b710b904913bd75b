"""Stored tensors, named and lazy, whatever the format that holds them."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from io import BufferedRandom
from pathlib import Path
from typing import Literal

import numpy as np

# Small enough to stay in a core's cache between being read and being counted.
CHUNK_BYTES = 1 << 20

# `statistic`: BatchNorm's running mean or variance. `filters`: a convolution's weights, output channels
# first. `optimiser`: training state that inference never reads, or a live module's cache.
# `scale`: what quantised values are multiplied or divided by. `aliased`: its bytes are also another tensor's,
# of another type. Neither is ever cleaned. `weight`: anything else that a graph reads.
Role = Literal["weight", "filters", "statistic", "optimiser", "scale", "aliased"]


@dataclass(frozen=True)
class Extent:
    """`count` values in a file from byte `offset` on, with `gap` bytes between each and the next."""

    path: Path
    offset: int
    count: int
    gap: int = 0


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    # Returns the stored bits, in this dtype and shape. Reads on every call; the array may be read-only.
    load: Callable[[], np.ndarray]
    # Where the values lie, if the file holds them as they are in memory.
    extents: tuple[Extent, ...] = ()
    # Implements `chunks`, for a tensor that can be read in pieces.
    stream: Callable[[], Iterator[np.ndarray]] | None = None
    # Takes a shape to see the values in, an axis and a span of it, and reads only that part.
    part: Callable[[tuple[int, ...], int, range], np.ndarray] | None = None
    # Clamps the values at a threshold in an open copy of their file, where `extents` can't describe them.
    patch: Callable[[BufferedRandom, float], None] | None = None
    # None where the file doesn't say.
    role: Role | None = None
    # True where the values are not stored in C order. `chunks` then has the stored order.
    strided: bool = False
    # True where only some values are stored, with their indices.
    sparse: bool = False
    # For bytes that are blocks of quantised values: their type's name, and the shape that they stand for.
    quantised: tuple[str, tuple[int, ...]] | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def chunks(self) -> Iterator[np.ndarray]:
        """The stored values as flat pieces, each valid only until the next is taken.

        Memory is bounded where the format allows. A sparse tensor leaves out the zeros that it implies.
        """
        return self.stream() if self.stream else iter([self.load().ravel()])


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    format: str
    tensors: Mapping[str, Tensor]
    # The other files that belong to it: a graph, external data, shards.
    companions: tuple[Path, ...] = ()
    # What the reader left out, in sentences for the report.
    notes: tuple[str, ...] = ()
