"""The census of one file, in bounded memory."""

import dataclasses
import operator
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from layerlag.diagnose.formats.extents import census_extent
from layerlag.diagnose.formats.identify import Identified
from layerlag.diagnose.formats.pairing import graph_roles
from layerlag.diagnose.model.checkpoint import Checkpoint, Role, Tensor
from layerlag.diagnose.model.packing import is_packed
from layerlag.diagnose.report.scan import FileScan, TensorScan, Unreadable
from layerlag.diagnose.scanning.discovery import ScanJob
from layerlag.diagnose.scanning.roles import is_suspect, tensor_role
from layerlag.kernels import floatbits
from layerlag.kernels.census import Census, census
from layerlag.kernels.errors import LayerlagError

# Long enough to hide the cost of handing it to a thread, and short enough to share out evenly.
_PIECE_BYTES = 32 << 20

Piece = Callable[[], Census]
# Applies a function to each task and keeps their order, as the built-in `map` does.
Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


def scan_file(job: ScanJob, mapper: Mapper = map) -> FileScan | Unreadable:
    path = job.file.path
    try:
        return _scan(job, mapper)
    except LayerlagError as error:
        return Unreadable(path=str(path), message=str(error))
    except OSError as error:
        return Unreadable(
            path=str(path), message=f"{error.filename or path} can't be read: {error.strerror}."
        )
    except MemoryError:
        return Unreadable(
            path=str(path), message=f"{path} needs more memory than there is. Try a larger machine."
        )


def _scan(job: ScanJob, mapper: Mapper) -> FileScan:
    file = job.file
    if file.is_graph:
        graph_roles(file)  # raises if it is damaged
        note = f"{file.path} is a graph with no weights. `layerlag diagnose` can still check its layout."
        return FileScan(
            path=str(file.path), format=file.format.name, tensors=[], graph=str(file.path), notes=[note]
        )
    checkpoint = file.format.weights.read(file.path)
    graph, roles, notes = _graph_facts(job, checkpoint)
    tensors = list(checkpoint.tensors.values())
    pieces = [(index, piece) for index, tensor in enumerate(tensors) for piece in _pieces(tensor)]
    counts = [Census()] * len(tensors)
    for (index, _), count in zip(pieces, mapper(operator.call, [piece for _, piece in pieces]), strict=True):
        counts[index] += count
    # These may read a tensor again.
    descriptions = [
        partial(_described, tensor, count, tensor_role(tensor, roles), checkpoint)
        for tensor, count in zip(tensors, counts, strict=True)
    ]
    return FileScan(
        path=str(file.path),
        format=checkpoint.format,
        tensors=[*mapper(operator.call, descriptions)],
        graph=str(graph.path) if graph else None,
        companions=[os.path.relpath(path, file.path.parent) for path in checkpoint.companions],
        notes=[*checkpoint.notes, *notes],
    )


def _graph_facts(
    job: ScanJob, checkpoint: Checkpoint
) -> tuple[Identified | None, Mapping[str, Role], list[str]]:
    if job.file.format.holds_graph:
        return job.file, {}, []
    obstacle = job.obstacle
    try:
        if job.graph:
            return job.graph, graph_roles(job.graph), []
    except LayerlagError as error:
        if job.paired:
            raise
        obstacle = str(error)
    return None, {}, [f"{checkpoint.path.name} was scanned without its graph: {obstacle}"] if obstacle else []


def _pieces(tensor: Tensor) -> list[Piece]:
    if tensor.quantised:  # its scales are a tensor of their own
        return []
    step = _PIECE_BYTES // tensor.dtype.itemsize
    if len(tensor.extents) != 1 or tensor.extents[0].gap:
        return [lambda: sum(map(census, tensor.chunks()), Census())]
    whole = tensor.extents[0]
    parts = [
        dataclasses.replace(
            whole, offset=whole.offset + start * tensor.dtype.itemsize, count=min(step, whole.count - start)
        )
        for start in range(0, whole.count, step)
    ]
    return [partial(census_extent, part, tensor.dtype) for part in parts]


def _described(tensor: Tensor, count: Census, role: Role, checkpoint: Checkpoint) -> TensorScan:
    if tensor.quantised:
        kind, shape = tensor.quantised
        return TensorScan(
            name=tensor.name, dtype=kind, shape=[*shape], subnormal=0, tiny=0, zero=0, nonfinite=0
        )
    return TensorScan(
        name=tensor.name,
        dtype=tensor.dtype.name,
        shape=list(tensor.shape),
        subnormal=count.subnormal,
        tiny=count.tiny,
        zero=count.zero + tensor.size - count.size,  # a sparse tensor implies the rest
        nonfinite=count.nonfinite,
        role=role,
        dead_channels=_dead_channels(tensor, count) if role in ("weight", "filters") else 0,
        strided=tensor.strided,
        suspect=is_suspect(tensor.dtype, count, role) and not is_packed(tensor, checkpoint.tensors),
    )


def _dead_channels(tensor: Tensor, count: Census) -> int:
    in_order = not tensor.strided and count.size == tensor.size
    if len(tensor.shape) < 2 or not tensor.size or not in_order or not floatbits.is_float(tensor.dtype):
        return 0
    width = tensor.size // tensor.shape[0]
    # Only a tensor with enough small values to fill a channel is read a second time.
    # float16's subnormals are not small, and healthy weights have many.
    small = count.zero + count.tiny + (0 if tensor.dtype.name == "float16" else count.subnormal)
    if tensor.shape[0] == 1 or small < width:
        return 0
    return _dead_rows(tensor.chunks(), width, floatbits.bound_bits(floatbits.TINY, tensor.dtype))


def _dead_rows(chunks: Iterable[np.ndarray], width: int, bound: int) -> int:
    def are_dead(rows: np.ndarray) -> np.ndarray:
        return floatbits.magnitude_bits(rows).max(axis=-1, initial=0) < bound

    dead, wanted, open_row_dead = 0, 0, False
    for chunk in chunks:
        head, rest = chunk[:wanted], chunk[wanted:]
        if wanted:
            open_row_dead, wanted = open_row_dead and bool(are_dead(head)), wanted - head.size
            dead += open_row_dead and not wanted
        whole = rest.size - rest.size % width
        rows = rest[:whole].reshape(-1, width)
        # Nearly every live row shows itself in its first few values.
        dead += int(are_dead(rows[are_dead(rows[:, :16])]).sum())
        if whole < rest.size:
            open_row_dead, wanted = bool(are_dead(rest[whole:])), width - (rest.size - whole)
    return dead
