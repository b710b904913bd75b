"""The tensors of a PyTorch checkpoint, as views of the storages in its file."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from io import BufferedRandom
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch

from layerlag.diagnose.formats import archive
from layerlag.diagnose.formats.extents import load_extents, stream_extents
from layerlag.diagnose.formats.limits import (
    MAX_ACTIVATION_BYTES,
    MAX_NESTING,
    MAX_TENSORS,
    check_limit,
    checked_shape,
    damaged,
)
from layerlag.diagnose.formats.names import Names
from layerlag.diagnose.formats.torch.loading import load_weights_only
from layerlag.diagnose.formats.torch.storages import LegacyStorages, ZipStorages
from layerlag.diagnose.model.checkpoint import Extent, Role, Tensor
from layerlag.kernels import floatbits

_OPTIMISER_KEY = re.compile(r"(\w+_)?optimi[sz]ers?(_\w+)?", re.IGNORECASE)


def read_tensors(path: Path) -> dict[str, Tensor]:
    zipped = archive.is_archive(path)
    places = ZipStorages(path) if zipped else LegacyStorages(path)
    storages: list[Any] = []

    def keep(storage: Any, _device: str) -> Any:
        storages.append(storage)
        return storage

    content = load_weights_only(path, zipped, keep)
    offsets = places.offsets([storage.nbytes() for storage in storages])
    offset_of = {s.data_ptr(): offset for s, offset in zip(storages, offsets, strict=True) if s.nbytes()}
    tensors: dict[str, Tensor] = {}
    names = Names()
    for name, value, role in _named_tensors(path, content, (), set()):
        check_limit(path, "tensors or more", len(tensors) + 1, MAX_TENSORS)
        name = names.fresh(name or path.stem)
        tensors[name] = _tensor(path, name, _stored_values(value), offset_of, role)
    return tensors


def _named_tensors(
    path: Path, value: Any, keys: tuple[str, ...], seen: set[int], role: Role | None = None
) -> Iterator[tuple[str, Any, Role | None]]:
    if isinstance(value, torch.Tensor):
        if not value.is_meta:
            yield ".".join(keys), value, role
    elif isinstance(value, Mapping | list | tuple) and id(value) not in seen:
        check_limit(path, "levels of nesting", len(keys), MAX_NESTING)
        seen.add(id(value))
        role = "optimiser" if _is_optimiser(value, keys) else role
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _named_tensors(path, item, (*keys, str(key)), seen, role)


def _is_optimiser(container: Any, keys: tuple[str, ...]) -> bool:
    """By the container, never by a tensor's own name: a model's layers may be called `opt_proj`."""
    if isinstance(container, Mapping) and "state" in container and "param_groups" in container:
        return True
    return bool(keys and _OPTIMISER_KEY.fullmatch(keys[-1]))


def _stored_values(value: Any) -> Any:
    if value.layout == torch.strided:
        return value
    return value._values() if value.layout == torch.sparse_coo else value.values()


def _tensor(path: Path, name: str, value: Any, offset_of: Mapping[int, int], role: Role | None) -> Tensor:
    dtype, shape = _dtype(value), checked_shape(path, name, list(value.shape))
    if not math.prod(shape):
        return Tensor(name, dtype, shape, partial(np.empty, shape, dtype), role=role)
    storage, strides = value.untyped_storage(), tuple(value.stride())
    if value.dtype in (
        torch.quint4x2,
        torch.quint2x4,
    ):  # several to a byte: listed as the bytes that they are
        value = torch.empty(0, dtype=torch.uint8).set_(storage)
        shape, strides = (storage.nbytes(),), (1,)
    span = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    start = value.storage_offset() * dtype.itemsize
    if storage.data_ptr() not in offset_of or start + span * dtype.itemsize > storage.nbytes():
        raise damaged(path, f"{name} has a size that exceeds its storage")
    view = _View(Extent(path, offset_of[storage.data_ptr()] + start, span), dtype, shape, strides)
    strided = not value.is_contiguous()
    if not view.is_dense:
        # A stride of 0 lets a few stored bytes stand for any number.
        check_limit(
            path, f"bytes for the view {name}", math.prod(shape) * dtype.itemsize, MAX_ACTIVATION_BYTES
        )
        return Tensor(
            name, dtype, shape, view.load, stream=view.stream, patch=view.patch, role=role, strided=strided
        )
    stream = partial(stream_extents, [view.span], dtype)
    return Tensor(name, dtype, shape, view.load, (view.span,), stream, role=role, strided=strided)


def _dtype(value: Any) -> np.dtype:
    name = str(value.dtype).removeprefix("torch.").removeprefix("q")
    known = getattr(ml_dtypes, name, None) or np.sctypeDict.get(name)
    return np.dtype(known or f"u{value.element_size()}")


@dataclass(frozen=True)
class _View:
    """A tensor as strides over the span from its first value to its last."""

    span: Extent
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def is_dense(self) -> bool:
        """Whether it holds each value of its span once, in whatever order."""
        expected = 1
        for stride, length in sorted(zip(self.strides, self.shape, strict=True)):
            if length > 1 and stride != expected:
                return False
            expected *= length
        return True

    def load(self) -> np.ndarray:
        return self._over(load_extents([self.span], self.dtype, (self.span.count,)))

    def stream(self) -> Iterator[np.ndarray]:
        bits = floatbits.raw_bits(self.load()) if self.dtype.itemsize <= 8 else self.load()
        for chunk in np.nditer(bits, flags=["external_loop", "buffered"], order="C"):
            yield np.ascontiguousarray(chunk).view(self.dtype)

    def patch(self, file: BufferedRandom, threshold: float) -> None:
        # Read from the copy, where another view of this storage may have been clamped already.
        file.seek(self.span.offset)
        flat = np.frombuffer(bytearray(file.read(self.span.count * self.dtype.itemsize)), self.dtype)
        values = self._over(flat)
        floatbits.raw_bits(values)[...] = floatbits.raw_bits(floatbits.clamp(values, threshold))
        file.seek(self.span.offset)
        file.write(flat.tobytes())

    def _over(self, flat: np.ndarray) -> np.ndarray:
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, flat.view(np.uint8), strides=strides)
