"""Reads and patches tensors that are stored as plain bytes. An extent is a run of values in a file.

To patch or clean a tensor is to zero its values whose magnitude is below a threshold, in a copy of the file.
A lazy tensor reads its values only when they are asked for.

Files are read in chunks and not memory-mapped. Mapped pages count as the process's memory, and the process is
killed if a mapped file disappears from shared storage.
"""

import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from io import BufferedRandom, FileIO
from pathlib import Path
from typing import NamedTuple

import numpy as np

from layerlag.diagnose.formats.validation import MAX_TENSORS, check_limit, checked_shape, damaged, truncated
from layerlag.diagnose.model.checkpoint import CHUNK_BYTES, Checkpoint, Extent, Role, Tensor
from layerlag.kernels import floatbits
from layerlag.kernels.census import Census, census, census_of_file

_File = FileIO | BufferedRandom
_PAGE = 4096


def stored_tensor(
    path: Path,
    name: str,
    dtype: np.dtype,
    dims: Sequence[int],
    extents: Iterable[Extent],
    *,
    role: Role | None = None,
    fortran: bool = False,
) -> Tensor:
    """A lazy tensor of the checkpoint at `path`. The caller must check that the extents fit the file."""
    shape, places = checked_shape(path, name, dims), tuple(extents)
    stored = sum(extent.count for extent in places)
    if stored != math.prod(shape):
        raise damaged(path, f"{name} has the shape {list(shape)} but {stored:,} stored values")
    return Tensor(
        name,
        dtype,
        shape,
        load=partial(load_extents, places, dtype, shape, fortran),
        extents=places,
        stream=partial(stream_extents, places, dtype),
        part=partial(load_part, places[0], dtype) if len(places) == 1 and not fortran else None,
        role=role,
        strided=fortran and sum(length > 1 for length in shape) > 1,
    )


def streamed_tensor(
    name: str, dtype: np.dtype, shape: tuple[int, ...], stream: Callable[[], Iterator[np.ndarray]]
) -> Tensor:
    """A lazy tensor whose values are not plain bytes, and are decoded in flat chunks by `stream`."""
    return Tensor(name, dtype, shape, load=lambda: gather(stream(), dtype, shape), stream=stream)


def stream_extents(extents: Iterable[Extent], dtype: np.dtype) -> Iterator[np.ndarray]:
    """Yield the values in flat chunks. Each chunk is overwritten by the next."""
    for extent in extents:
        with FileIO(extent.path) as file:
            for _, _, values in _read_chunks(file, extent, dtype):
                yield values


def census_extent(extent: Extent, dtype: np.dtype) -> Census:
    """Count the zeros, subnormals and other classes of values in one extent."""
    if extent.gap or not dtype.isnative or not floatbits.is_float(dtype):
        return sum(map(census, stream_extents([extent], dtype)), Census())
    with FileIO(extent.path) as file:
        try:
            return census_of_file(file.fileno(), extent.offset, extent.count, dtype)
        except EOFError:
            end = extent.offset + extent.count * dtype.itemsize
            raise truncated(extent.path, "a tensor", end, os.fstat(file.fileno()).st_size) from None


def write_patched(checkpoint: Checkpoint, thresholds: Mapping[str, float], out: Path) -> list[Path]:
    """Write a cleaned copy of a checkpoint that keeps all of its tensors as plain bytes in one file."""
    copy_patched(checkpoint.path, out, checkpoint, thresholds)
    return [out]


def copy_patched(source: Path, out: Path, checkpoint: Checkpoint, thresholds: Mapping[str, float]) -> None:
    """Copy `source`, one of the checkpoint's files, to `out`, and patch the tensors named in `thresholds`."""
    shutil.copyfile(source, out)
    with out.open("r+b") as file:
        for name, threshold in thresholds.items():
            tensor = checkpoint.tensors[name]
            if not floatbits.is_float(tensor.dtype):
                continue
            if tensor.patch and source == checkpoint.path:
                tensor.patch(file, threshold)
            for extent in tensor.extents:
                if extent.path == source:
                    _clamp_extent(file, extent, tensor.dtype, threshold)


def _clamp_extent(file: BufferedRandom, extent: Extent, dtype: np.dtype, threshold: float) -> None:
    for offset, raw, values in _read_chunks(file, extent, dtype):
        # Most chunks need no change, and counting in C finds that out much faster than NumPy does.
        count = census(values, tiny_below=threshold)
        if count.subnormal or count.tiny:
            floatbits.raw_bits(values)[:] = floatbits.raw_bits(floatbits.clamp(values, threshold))
            file.seek(offset)
            file.write(raw.data)


def load_extents(
    extents: Sequence[Extent], dtype: np.dtype, shape: tuple[int, ...], fortran: bool = False
) -> np.ndarray:
    if len(extents) != 1 or extents[0].gap:
        return gather(stream_extents(extents, dtype), dtype, shape, fortran)
    flat = np.empty(math.prod(shape), dtype)
    with FileIO(extents[0].path) as file:
        _read_exactly(file, extents[0], extents[0].offset, flat.view(np.uint8))
    return flat.reshape(shape, order="F" if fortran else "C")


def load_part(extent: Extent, dtype: np.dtype, shape: tuple[int, ...], axis: int, span: range) -> np.ndarray:
    """View the extent as an array of `shape`, and load only the indices `span` along `axis`.

    This takes one read for each combination of indices along the earlier axes.
    """
    stride, inner = dtype.itemsize + extent.gap, math.prod(shape[axis + 1 :])
    run, pitch = len(span) * inner * stride, shape[axis] * inner * stride
    raw = np.empty(math.prod(shape[:axis]) * run, np.uint8)
    offset, memory, length = extent.offset + span.start * inner * stride, raw.data, run - extent.gap
    with FileIO(extent.path) as file:
        for start in range(0, raw.size, run):
            if os.preadv(file.fileno(), [memory[start : start + length]], offset) < length:
                _read_exactly(file, extent, offset, raw[start : start + length])
            offset += pitch
    values: np.ndarray = np.ndarray(raw.size // stride, dtype, raw, strides=(stride,))
    return values.reshape(*shape[:axis], len(span), *shape[axis + 1 :])


def gather(
    chunks: Iterable[np.ndarray], dtype: np.dtype, shape: tuple[int, ...], fortran: bool = False
) -> np.ndarray:
    """Join a tensor's flat chunks into one array."""
    flat, start = np.empty(math.prod(shape), dtype), 0
    for values in chunks:
        flat[start : start + values.size] = values
        start += values.size
    return flat.reshape(shape, order="F" if fortran else "C")


def _read_chunks(
    file: _File, extent: Extent, dtype: np.dtype
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield each chunk's file offset, its bytes, and a view of the values in them. The buffer is reused."""
    stride = dtype.itemsize + extent.gap
    step = max(1, CHUNK_BYTES // stride)
    memory = np.empty(min(step, extent.count) * stride + _PAGE, np.uint8)
    for start in range(0, extent.count, step):
        count, offset = min(step, extent.count - start), extent.offset + start * stride
        # Linux copies fastest when the buffer and the file position have the same offset in a page.
        lead = (offset - memory.ctypes.data) % _PAGE // dtype.alignment * dtype.alignment
        raw = memory[lead : lead + count * stride - extent.gap]
        _read_exactly(file, extent, offset, raw)
        yield offset, raw, np.ndarray(count, dtype, raw, strides=(stride,))


def _read_exactly(file: _File, extent: Extent, offset: int, raw: np.ndarray) -> None:
    file.seek(offset)
    done = 0
    while done < raw.size:
        if not (received := file.readinto(raw[done:].data)):
            raise truncated(extent.path, "a tensor", offset + raw.size, os.fstat(file.fileno()).st_size)
        done += received


class TensorSpan(NamedTuple):
    """A tensor as a file declares it: `size` bytes at `offset`.

    `dtype` is None for text and for types with several values in a byte. Such a tensor is read as bytes. If
    `shape` is None, the tensor gets one axis.
    """

    name: str
    dtype: np.dtype | None
    shape: Sequence[int] | None
    offset: int
    size: int
    role: Role = "weight"

    @property
    def end(self) -> int:
        return self.offset + self.size


def tensors_from_spans(path: Path, spans: Sequence[TensorSpan]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the distinct tensors, and a map from each span's name to the tensor that holds its values.

    A span inside another of the same dtype, and aligned with its values, gets no tensor of its own, so that
    they are counted once. Tensors that overlap in any other way get the role "aliased", and are not cleaned.
    """
    check_limit(path, "tensors", len(spans), MAX_TENSORS)
    length, spans = path.stat().st_size, [_without_padding(path, span) for span in spans]
    tensors = {span.name: _tensor(path, length, span) for span in spans}
    holders = {name: name for name in tensors}
    # For each dtype, the span that ends last among those seen so far.
    furthest: dict[np.dtype, TensorSpan] = {}
    for span in sorted((span for span in spans if span.size), key=lambda c: (c.offset, -c.size)):
        dtype = tensors[span.name].dtype
        overlapped = {kind: other for kind, other in furthest.items() if other.end > span.offset}
        same_type = overlapped.get(dtype)
        is_inside = same_type and same_type.end >= span.end
        if same_type and is_inside and not (span.offset - same_type.offset) % dtype.itemsize:
            holders[span.name] = same_type.name
            del overlapped[dtype]
            if span.role == "scale":
                tensors[same_type.name] = replace(tensors[same_type.name], role="scale")
        elif not same_type or span.end > same_type.end:
            furthest[dtype] = span
        if overlapped:
            for name in (holders[span.name], *(other.name for other in overlapped.values())):
                tensors[name] = replace(tensors[name], role="aliased")
    return {name: tensor for name, tensor in tensors.items() if holders[name] == name}, holders


def _without_padding(path: Path, span: TensorSpan) -> TensorSpan:
    """Shorten a span to the size that its shape needs. OpenVINO writes one byte for an empty constant."""
    if span.dtype is None or span.shape is None:
        return span
    needed = math.prod(checked_shape(path, span.name, span.shape)) * span.dtype.itemsize
    return span._replace(size=min(span.size, needed))


def _tensor(path: Path, length: int, span: TensorSpan) -> Tensor:
    if min(span.offset, span.size) < 0 or span.end > length:
        raise truncated(path, span.name, span.end, length)
    dtype = np.dtype("u1") if span.dtype is None else span.dtype
    flat = span.dtype is None or span.shape is None
    shape = checked_shape(path, span.name, [span.size // dtype.itemsize] if flat else span.shape or ())
    if math.prod(shape) * dtype.itemsize != span.size:
        raise damaged(path, f"{span.name} has the shape {list(shape)} but a size of {span.size:,} bytes")
    extent = Extent(path, span.offset, math.prod(shape))
    return stored_tensor(path, span.name, dtype, shape, [extent], role=span.role)
