"""The tensors of a PyTorch checkpoint, as views of the storages in its file."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from layerlag.diagnose.formats import archive
from layerlag.diagnose.formats.limits import (
    MAX_NESTING,
    MAX_TENSORS,
    check_limit,
)
from layerlag.diagnose.formats.names import Names
from layerlag.diagnose.formats.torch.loading import load_weights_only
from layerlag.diagnose.formats.torch.storages import LegacyStorages, ZipStorages
from layerlag.diagnose.formats.torch.views import dtype_named, viewed
from layerlag.diagnose.model.checkpoint import Role, Tensor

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
    dtype = dtype_named(str(value.dtype).removeprefix("torch.")) or np.dtype(f"u{value.element_size()}")
    storage = value.untyped_storage()
    # These have several values to a byte, and are listed as the bytes that they are.
    if value.dtype in (torch.quint4x2, torch.quint2x4) and value.numel():
        value = torch.empty(0, dtype=torch.uint8).set_(storage)
    start = offset_of.get(storage.data_ptr())
    stored = range(0) if start is None else range(start, start + storage.nbytes())
    return viewed(path, name, dtype, [*value.shape], value.stride(), value.storage_offset(), stored, role)
