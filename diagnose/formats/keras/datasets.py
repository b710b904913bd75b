"""Reads the datasets (arrays) of a Keras HDF5 file, and writes a copy in which tiny values are zero.

Links to other files are refused, and never followed.
"""

import math
import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from layerlag.diagnose.formats import archive
from layerlag.diagnose.formats.extents import copy_patched, gather, stored_tensor
from layerlag.diagnose.formats.reader import FileWindow
from layerlag.diagnose.formats.validation import MAX_TENSORS, check_limit, checked_shape, damaged, truncated
from layerlag.diagnose.model.checkpoint import CHUNK_BYTES, Checkpoint, Extent, Role, Tensor
from layerlag.kernels import floatbits
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.text import decode

# Matches the HDF5 paths of optimiser and metric state. A group directly under `layers` is a layer, and is not
# matched even if it is called "optimizer" or "metrics".
_TRAINING_STATE = re.compile(
    r"optimizer_weights/.*|(.*(?<!layers)/)?((\w*_)?optimizers?|_?metrics)/(.*/)?vars/.*"
)
_BATCH_NORM = re.compile(r"((.*/)?(sync_)?batch_normalization(_\d+)?/vars/)(\d)")
# A dataset may declare up to 1,100 times its stored size, which is more than deflate can compress. It may
# always declare 64 MiB, because chunks that were never written take no space in the file.
_MOST_INFLATION, _ALWAYS_ALLOWED = 1100, 64 << 20
# The header of an HDF5 local heap has a signature, a size, the offset of the first free block, and the
# address of the data. An offset of 1 ends the list of free blocks.
_HEAP_HEADER, _LAST_FREE_BLOCK = struct.Struct("<5s3xQQQ"), 1


def read_datasets(path: Path, span: range) -> dict[str, Tensor]:
    """The tensors by their HDF5 paths. The HDF5 file is the range `span` of the bytes of `path`."""
    with _open_hdf5(path, span) as file:
        links: list[tuple[bytes, int]] = []
        file.id.links.visit(lambda key, info: links.append((key, info.type)), info=True)
        check_limit(path, "groups and datasets", len(links), MAX_TENSORS)
        keys, tensors = {key for key, _ in links}, {}
        for key, kind in links:
            if kind not in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT):
                raise _external_data_error(path, decode(key))
            # Soft links are skipped, because their targets are also reached through hard links.
            is_dataset = kind == h5py.h5l.TYPE_HARD and isinstance(dataset := file[key], h5py.Dataset)
            if is_dataset and (tensor := _tensor(path, span, key, dataset, _role(decode(key), keys))):
                tensors[tensor.name] = tensor
        return tensors


def write_datasets(checkpoint: Checkpoint, span: range, thresholds: Mapping[str, float], out: Path) -> None:
    if is_zip := archive.is_archive(checkpoint.path):
        archive.verify_checksums(checkpoint.path, archive.members(checkpoint.path))
    copy_patched(checkpoint.path, out, checkpoint, thresholds)
    tensors = [checkpoint.tensors[name] for name in thresholds]
    if scattered := [t for t in tensors if t.size and not t.extents and floatbits.is_float(t.dtype)]:
        raw = FileWindow(out, span, writable=True) if is_zip else out.open("r+b")
        with raw, _h5py_errors_as_damage(checkpoint.path), h5py.File(raw, "r+") as file:
            for tensor in scattered:
                _clamp(checkpoint.path, file[tensor.name], tensor.dtype, thresholds[tensor.name], is_zip)
    if is_zip and thresholds:
        archive.refresh_checksums(out, [m for m in archive.members(checkpoint.path) if m.span == span])


def _clamp(path: Path, dataset: Any, dtype: np.dtype, threshold: float, is_zip: bool) -> None:
    """Zero the values below `threshold` through h5py, in a dataset that isn't one run of plain bytes.

    Rewriting a compressed chunk may change its length and move it, which is not possible inside a zip.
    """
    for slab in _slabs(dataset):
        values = np.asarray(dataset[slab]).view(dtype)
        if (clamped := floatbits.clamp(values, threshold)) is not values:
            if is_zip and dataset.id.get_create_plist().get_nfilters():
                raise LayerlagError(
                    f"{path} has compressed weights, which can't be patched inside a zip. "
                    "Unzip it, and clean its model.weights.h5."
                )
            dataset[slab] = clamped.view(dataset.dtype)


def _tensor(path: Path, span: range, key: bytes, dataset: Any, role: Role | None) -> Tensor | None:
    name = decode(key)
    if dataset.external or dataset.is_virtual:
        raise _external_data_error(path, name)
    # h5py has no bfloat16 or float8, and saves them as opaque bytes.
    dtype = {"|V2": floatbits.BFLOAT16, "|V1": np.dtype("u1")}.get(dataset.dtype.str, dataset.dtype)
    if dataset.shape is None or not (dtype.kind in "biufc" or dtype == floatbits.BFLOAT16):
        return None  # not numbers: a vocabulary, for example
    shape = checked_shape(path, name, dataset.shape)
    size, stored = math.prod(shape) * dtype.itemsize, dataset.id.get_storage_size()
    is_raw = dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
    if (offset := dataset.id.get_offset()) is not None and size == stored and is_raw:
        if offset + size > len(span):
            raise truncated(path, name, span.start + offset + size, span.stop)
        extent = Extent(path, span.start + offset, math.prod(shape))
        return stored_tensor(path, name, dtype, shape, [extent], role=role)
    most = max(min(stored, len(span)) * _MOST_INFLATION, _ALWAYS_ALLOWED)
    check_limit(path, f"bytes for {name}", size, most)
    stream = partial(_stream, path, span, key, dtype)
    return Tensor(name, dtype, shape, lambda: gather(stream(), dtype, shape), stream=stream, role=role)


def _role(name: str, keys: set[bytes]) -> Role | None:
    if _TRAINING_STATE.fullmatch(name):
        return "optimiser"
    # A BatchNormalization's variables are numbered, not named. The last two are the mean and variance.
    if (match := _BATCH_NORM.fullmatch(name)) and f"{match[1]}{int(match[5]) + 2}".encode() not in keys:
        return "statistic"
    return None


def _stream(path: Path, span: range, key: bytes, dtype: np.dtype) -> Iterator[np.ndarray]:
    with _open_hdf5(path, span) as file:
        for slab in _slabs(dataset := file[key]):
            yield np.asarray(dataset[slab]).view(dtype).ravel()


def _slabs(dataset: Any) -> list[Any]:
    """Slices that cover the dataset in whole rows of chunks, so that each chunk is decompressed once."""
    if not dataset.shape or not dataset.size:
        return [...]
    rows = dataset.chunks[0] if dataset.chunks else 1
    rows *= max(1, CHUNK_BYTES // (rows * dataset.nbytes // len(dataset)))
    return [slice(start, start + rows) for start in range(0, len(dataset), rows)]


class _LoopCheckingWindow(FileWindow):
    """Refuses a heap whose list of free blocks is a loop, which HDF5 would follow until memory ran out."""

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer)
        if count >= _HEAP_HEADER.size and (heap := _HEAP_HEADER.unpack_from(buffer))[0] == b"HEAP\0":
            resume, (_, size, free, start), seen = self.tell(), heap, set()
            while free < size and free != _LAST_FREE_BLOCK:
                if free in seen:
                    raise ValueError("a heap's free list is a loop")
                seen.add(free)
                self.seek(start + free)
                free = int.from_bytes(self.read(8) or b"\1", "little")
            self.seek(resume)
        return count


@contextmanager
def _open_hdf5(path: Path, span: range) -> Iterator[Any]:
    with _LoopCheckingWindow(path, span) as raw, _h5py_errors_as_damage(path), h5py.File(raw, "r") as file:
        yield file


@contextmanager
def _h5py_errors_as_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError, TypeError, LookupError, OverflowError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        cause = str(error).partition("\n")[0][:160]
        raise damaged(path, f"it is truncated, or h5py can't read it ({cause})") from None


def _external_data_error(path: Path, name: str) -> LayerlagError:
    return LayerlagError(
        f"{path} keeps {name} in another file, which will not be read. Save the weights into one file."
    )
