"""A checkpoint and its tensors, which are read lazily and look the same for every file format.

A checkpoint is the weights of a model, as one file or as several that belong together.
"""

import itertools
import math
import re
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from io import BufferedRandom
from pathlib import Path
from typing import Literal

import numpy as np

from layerlag.kernels import floatbits
from layerlag.kernels.census import census

# A chunk of this size stays in a core's cache between being read and having its values counted.
CHUNK_BYTES = 1 << 20

# What a tensor is used for. `layerlag clean`, which zeroes tiny values, never changes a "scale" or "aliased".
# filters: a convolution's weights, with the output channels first.
# statistic: a BatchNorm's running mean or variance.
# optimiser: training state that inference never reads, or a torch module's state that isn't a weight.
# scale: the factor that quantised values are multiplied or divided by.
# aliased: shares its bytes with a tensor of another dtype.
# weight: anything else.
Role = Literal["weight", "filters", "statistic", "optimiser", "scale", "aliased"]


@dataclass(frozen=True)
class Extent:
    """A run of `count` values in a file, starting at byte `offset`, with `gap` bytes between neighbours."""

    path: Path
    offset: int
    count: int
    gap: int = 0


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    # Reads the values, with their bits exactly as stored. Nothing is cached, and the array may be read-only.
    load: Callable[[], np.ndarray]
    # Where the values are in the file, if it stores them uncompressed and in this machine's byte order.
    extents: tuple[Extent, ...] = ()
    # Implements `chunks`, for a tensor that can be read in pieces.
    stream: Callable[[], Iterator[np.ndarray]] | None = None
    # `part(shape, axis, indices)` views the tensor in `shape`, and reads only `indices` along `axis`.
    part: Callable[[tuple[int, ...], int, range], np.ndarray] | None = None
    # `patch(file, threshold)` zeroes the tensor's values below `threshold` in an open copy of its file. It is
    # needed only where `extents` can't say where the values are.
    patch: Callable[[BufferedRandom, float], None] | None = None
    # None if the file doesn't say what the tensor is used for.
    role: Role | None = None
    # True where the values are not stored in C order. `chunks` then yields them in the stored order.
    strided: bool = False
    # Set if this tensor is the raw bytes of a block-quantised one, as in GGUF: the name of the quantised
    # type, and the shape that it has when unpacked.
    quantised: tuple[str, tuple[int, ...]] | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def chunks(self) -> Iterator[np.ndarray]:
        """Yields the stored values as flat arrays, each valid only until the next is requested.

        Memory use is bounded if the format allows it. A sparse tensor yields only the values that it stores.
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


# bitsandbytes stores tensors with these suffixes beside a packed weight.
_SUFFIXES = (".absmax", ".quant_map", ".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")
# The names of packed weights in GPTQ, AWQ, HQQ and compressed-tensors.
_PACKED_NAME = re.compile(r"(^|[./])(qweight|qzeros|W_q|weight_packed|packed_weight)$")
# Only this many chunks that are not all zero are examined for packed integers.
_MOST_CHUNKS = 4
# The tensor holds real floats if the first chunk examined has this many nonzero values, and none is huge.
_ENOUGH_ORDINARY = 1024
# A tensor is taken to hold packed integers if 2% of its nonzero values exceed 2**32, with at least 4
# different exponents. In a real float tensor only a mask or a limit is that large, and it repeats one value.
_HUGE_EXPONENT, _HUGE_SHARE, _FEWEST_HUGE_EXPONENTS = 32, 0.02, 4


def is_packed(tensor: Tensor, names: Container[str]) -> bool:
    """Whether a tensor with a float dtype really holds packed integers, such as 4-bit weights.

    The evidence is the tensor's name, the `names` of the other tensors in its checkpoint, or its values.
    """
    if _PACKED_NAME.search(tensor.name) or any(tensor.name + suffix in names for suffix in _SUFFIXES):
        return True
    return floatbits.is_float(tensor.dtype) and _has_huge_values(tensor)


def _has_huge_values(tensor: Tensor) -> bool:
    """Whether many values are huge, as happens when packed integers fill the exponent bits."""
    bias, shift = floatbits.exponent_bias(tensor.dtype), floatbits.mantissa_bits(tensor.dtype)
    counts = np.zeros(2 * bias + 2, np.int64)
    limit = 2.0**_HUGE_EXPONENT
    pieces = ((chunk, seen) for chunk in tensor.chunks() if (seen := census(chunk, limit)).zero < seen.size)
    for chunk, seen in itertools.islice(pieces, _MOST_CHUNKS):
        # With `limit` as the bound, census counts every normal value that is not huge as `tiny`. So this
        # returns if the first chunk has enough nonzero values and none is huge. Nearly every tensor does,
        # which saves making a histogram.
        if not counts.any() and seen.size - seen.zero == seen.subnormal + seen.tiny >= _ENOUGH_ORDINARY:
            return False
        bits = floatbits.magnitude_bits(chunk)
        counts += np.bincount((bits[bits != 0] >> shift).astype(np.intp), minlength=len(counts))
    huge = counts[bias + _HUGE_EXPONENT :]
    return bool(huge.sum() >= _HUGE_SHARE * counts.sum() and np.count_nonzero(huge) >= _FEWEST_HUGE_EXPONENTS)
