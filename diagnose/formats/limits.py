"""Bounds far above any real model, so that a damaged or hostile file is refused at once."""

import math
from collections.abc import Sequence
from pathlib import Path

from layerlag.kernels.errors import LayerlagError

MAX_TENSORS = 1_000_000
MAX_NODES = 1_000_000
MAX_NESTING = 32
# NumPy 1.26 allows no more.
MAX_RANK = 32
MAX_VALUES = 1 << 40
# For a header, a graph in text, or an index.
MAX_TEXT_BYTES = 100_000_000
# For one input or activation.
MAX_ACTIVATION_BYTES = 8 << 30


def check_limit(path: Path, what: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise LayerlagError(
            f"{path} declares {amount:,} {what}, and the limit is {limit:,}. "
            "It is probably damaged: download or export it again."
        )


def checked_shape(path: Path, name: str, dims: Sequence[int]) -> tuple[int, ...]:
    check_limit(path, f"axes for {name}", len(dims), MAX_RANK)
    # An empty tensor's other lengths count too, since NumPy refuses them all the same.
    if any(length < 0 for length in dims) or math.prod(length or 1 for length in dims) > MAX_VALUES:
        raise damaged(path, f"{name} has the impossible shape {list(dims)}")
    return tuple(dims)


def damaged(path: Path, cause: str) -> LayerlagError:
    return LayerlagError(f"{path} is damaged: {cause}. Download or export it again.")


def unknown_type(path: Path, name: str, what: str) -> LayerlagError:
    return LayerlagError(
        f"{path}: {name} has the unknown {what}. Unless the file is damaged, the type is newer than this "
        "layerlag: upgrade it, or export the model with another type."
    )


def truncated(path: Path, what: str, end: int, size: int) -> LayerlagError:
    return LayerlagError(
        f"{path} is truncated, or declares a size that exceeds the file: {what} would end at byte {end:,} "
        f"of {size:,}. Download or export it again."
    )
