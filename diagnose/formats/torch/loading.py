"""Lists the tensors of a torch.save checkpoint, using a restricted `torch.load` that runs no code from it."""

import re
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from layerlag.diagnose.formats import archive
from layerlag.diagnose.formats.names import Names
from layerlag.diagnose.formats.torch.storages import LegacyStorages, ZipStorages, dtype_from_name, view_tensor
from layerlag.diagnose.formats.validation import MAX_NESTING, MAX_TENSORS, check_limit, damaged
from layerlag.diagnose.model.checkpoint import Role, Tensor
from layerlag.kernels.errors import LayerlagError

# Classes and functions that are needed to unpickle what training scripts often save beside the weights:
# command-line options, a best score, or a random generator's state.
_BOOKKEEPING = (
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"pathlib.{inner}{system}Path" for inner in ("", "_local.") for system in ("Posix", "Windows")),
)
# torch keeps one list of allowed classes for the whole process, so threads must take turns.
_lock = threading.Lock()


class _Ignored:
    """Replaces each of the _BOOKKEEPING classes during loading, so that their code doesn't run."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def _load_weights_only(path: Path, zipped: bool, on_storage: Callable[[Any, str], Any]) -> Any:
    """Call torch.load, which passes each storage (a tensor's buffer) to `on_storage`.

    A file in the zip format is memory-mapped, so its values are never read. A legacy file is read in full.
    """
    stand_ins = [(_Ignored, name) for name in _BOOKKEEPING]
    with _lock, torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
        try:
            return torch.load(path, map_location=on_storage, weights_only=True, mmap=zipped)
        except (MemoryError, LayerlagError):
            raise
        except Exception as error:  # a damaged file can make torch raise any type of error
            raise _load_error(path, str(error)) from None


def _load_error(path: Path, message: str) -> LayerlagError:
    if name := re.search(r"GLOBAL (\S+)", message):
        return LayerlagError(
            f"{path} needs {name[1]} to load, and layerlag never runs a file's code (weights_only). "
            "If you trust the file, load it yourself and save its state_dict() alone."
        )
    if "UntypedStorage' has no attribute 'dtype'" in message:
        return LayerlagError(
            f"{path} holds a newer type, such as float8, in PyTorch's legacy format, and torch.load can't "
            "read that back. Save it again without _use_new_zipfile_serialization=False."
        )
    if "EOF" in message or not message:
        return damaged(path, "it is truncated")
    if "Weights only load failed" in message:
        return LayerlagError(
            f"{path} is damaged, or holds more than tensors and plain containers, so torch.load refuses it "
            "with weights_only. If you trust the file, load it yourself and save its state_dict() alone."
        )
    return damaged(path, f"torch.load can't read it ({message.splitlines()[0][:160]})")


_OPTIMISER_KEY = re.compile(r"(\w+_)?optimi[sz]ers?(_\w+)?", re.IGNORECASE)


def read_tensors(path: Path) -> dict[str, Tensor]:
    zipped = archive.is_archive(path)
    places = ZipStorages(path) if zipped else LegacyStorages(path)
    storages: list[Any] = []

    def keep(storage: Any, _device: str) -> Any:
        storages.append(storage)
        return storage

    content = _load_weights_only(path, zipped, keep)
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
    """Whether `container` has the keys of an optimiser's state_dict, or its own key names an optimiser."""
    if isinstance(container, Mapping) and "state" in container and "param_groups" in container:
        return True
    return bool(keys and _OPTIMISER_KEY.fullmatch(keys[-1]))


def _stored_values(value: Any) -> Any:
    if value.layout == torch.strided:
        return value
    return value._values() if value.layout == torch.sparse_coo else value.values()


def _tensor(path: Path, name: str, value: Any, offset_of: Mapping[int, int], role: Role | None) -> Tensor:
    dtype = dtype_from_name(str(value.dtype).removeprefix("torch.")) or np.dtype(f"u{value.element_size()}")
    storage = value.untyped_storage()
    # These types pack several values into a byte, so their tensors are read as plain bytes.
    if value.dtype in (torch.quint4x2, torch.quint2x4) and value.numel():
        value = torch.empty(0, dtype=torch.uint8).set_(storage)
    start = offset_of.get(storage.data_ptr())
    stored = range(0) if start is None else range(start, start + storage.nbytes())
    dims, strides = [*value.shape], value.stride()
    return view_tensor(path, name, dtype, dims, strides, value.storage_offset(), stored, role)
