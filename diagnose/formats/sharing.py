"""Tensors of a format in which several may point at the same bytes, which must be counted only once."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from layerlag.diagnose.formats.extents import stored_tensor
from layerlag.diagnose.formats.limits import MAX_TENSORS, check_limit, checked_shape, damaged, truncated
from layerlag.diagnose.model.checkpoint import Extent, Role, Tensor


class Claim(NamedTuple):
    """With no `dtype` its values are packed or text. With no `shape` it has as many as fit."""

    name: str
    dtype: np.dtype | None
    shape: Sequence[int] | None
    offset: int
    size: int
    role: Role = "weight"


def claimed(path: Path, claims: Sequence[Claim]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors in the file at `path`, and for each claim the name of the one that holds its values."""
    check_limit(path, "tensors", len(claims), MAX_TENSORS)
    length = path.stat().st_size
    tensors = {claim.name: _tensor(path, length, claim) for claim in claims}
    holders = {name: name for name in tensors}
    furthest: dict[np.dtype, Claim] = {}  # of the claims so far, the one of each type that ends last
    for claim in sorted((claim for claim in claims if claim.size), key=lambda c: (c.offset, -c.size)):
        dtype = tensors[claim.name].dtype
        met = {kind: other for kind, other in furthest.items() if _end(other) > claim.offset}
        twin = met.get(dtype)
        if twin and _end(twin) >= _end(claim) and not (claim.offset - twin.offset) % dtype.itemsize:
            holders[claim.name] = twin.name
            del met[dtype]
            if claim.role == "scale":
                tensors[twin.name] = replace(tensors[twin.name], role="scale")
        elif not twin or _end(claim) > _end(twin):
            furthest[dtype] = claim
        for name in [holders[claim.name], *(other.name for other in met.values())] if met else ():
            tensors[name] = replace(tensors[name], role="aliased")
    return {name: tensor for name, tensor in tensors.items() if holders[name] == name}, holders


def _end(claim: Claim) -> int:
    return claim.offset + claim.size


def _tensor(path: Path, length: int, claim: Claim) -> Tensor:
    if min(claim.offset, claim.size) < 0 or _end(claim) > length:
        raise truncated(path, claim.name, _end(claim), length)
    dtype = np.dtype("u1") if claim.dtype is None else claim.dtype
    flat = claim.dtype is None or claim.shape is None
    shape = checked_shape(path, claim.name, [claim.size // dtype.itemsize] if flat else claim.shape or ())
    if math.prod(shape) * dtype.itemsize != claim.size:
        raise damaged(path, f"{claim.name} has the shape {list(shape)} but a size of {claim.size:,} bytes")
    extent = Extent(path, claim.offset, math.prod(shape))
    return stored_tensor(path, claim.name, dtype, shape, [extent], role=claim.role)
