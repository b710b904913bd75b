"""Counts the subnormal, tiny, zero and non-finite values of each tensor in one file, in bounded memory.

A tiny value is normal but below 1.08e-19, so the product of two tiny values underflows in float32. A tensor
is suspect if its values may slow the model. Its role says what it is for, such as weights or optimiser state.
"""

import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from layerlag.diagnose.formats.extents import census_extent
from layerlag.diagnose.formats.identify import Identified
from layerlag.diagnose.formats.locating import graph_roles
from layerlag.diagnose.model.checkpoint import Checkpoint, Extent, Role, Tensor, is_packed
from layerlag.diagnose.report.scan import FileScan, TensorScan, Unreadable
from layerlag.diagnose.scanning.checked import without_checked_suspects
from layerlag.diagnose.scanning.discovery import ScanJob
from layerlag.kernels import floatbits
from layerlag.kernels.census import Census, census
from layerlag.kernels.errors import LayerlagError

# A large tensor is counted in pieces of this many bytes, so that several threads can split the work.
_PIECE_BYTES = 32 << 20
_STATISTIC = re.compile(
    r"(running|moving)[_.]?(mean|var|variance)(:\d+)?$|[._]_(mean|variance)$", re.IGNORECASE
)
# The names of PyTorch's optimiser state, which survive conversion to other formats.
_OPTIMISER = re.compile(r"[./](exp_avg|(max_)?exp_avg_sq|momentum_buffer|square_avg)$")
# A tensor has many tiny values if they are at least 0.1% of its values. One is never enough, since it may be
# an epsilon, and 100 always are. A few tiny weights are rarely multiplied by a tiny activation.
_FEWEST_TINY, _ALWAYS_MANY_TINY = 2, 100
_MANY_TINY_SHARE = 0.001
# A threshold for `clean` that is just above every tiny value.
ABOVE_TINY = 1.1e-19

CountingTask = Callable[[], Census]
# Applies a function to each task and keeps their order, as the built-in `map` does.
Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


def scan_file(job: ScanJob, mapper: Mapper = map) -> FileScan | Unreadable:
    path = job.file.path
    try:
        return without_checked_suspects(_scan(job, mapper))
    except LayerlagError as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename or path} can't be read: {error.strerror}."
    except MemoryError:
        message = f"{path} needs more memory than there is. Try a larger machine."
    return Unreadable(path=str(path), message=message)


def _scan(job: ScanJob, mapper: Mapper) -> FileScan:
    file = job.file
    if file.is_graph:
        graph_roles(file)  # raises an error if the graph is damaged
        note = f"{file.path} is a graph with no weights. `layerlag diagnose` can still check its layout."
        return FileScan(
            path=str(file.path), format=file.format.name, tensors=[], graph=str(file.path), notes=[note]
        )
    checkpoint = file.format.weights.read(file.path)
    graph, roles, notes = _graph_and_roles(job, checkpoint)
    tensors = list(checkpoint.tensors.values())
    tasks = [(index, task) for index, tensor in enumerate(tensors) for task in _counting_tasks(tensor)]
    counts = [Census()] * len(tensors)
    for (index, _), count in zip(tasks, mapper(operator.call, [task for _, task in tasks]), strict=True):
        counts[index] += count
    # Describing a tensor may read it a second time, so that runs on the threads too.
    descriptions = [
        partial(_describe, tensor, count, tensor_role(tensor, roles), checkpoint)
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


def _graph_and_roles(
    job: ScanJob, checkpoint: Checkpoint
) -> tuple[Identified | None, Mapping[str, Role], list[str]]:
    """Returns the file's graph, the roles that the graph gives its tensors, and notes for the report."""
    if job.file.format.holds_graph:
        return job.file, {}, []
    why_no_graph = job.why_no_graph
    try:
        if job.graph:
            return job.graph, graph_roles(job.graph), []
    except LayerlagError as error:
        if job.user_chose_graph:
            raise
        why_no_graph = str(error)
    notes = [f"{checkpoint.path.name} was scanned without its graph: {why_no_graph}"] if why_no_graph else []
    return None, {}, notes


def _counting_tasks(tensor: Tensor) -> list[CountingTask]:
    if tensor.quantised:  # it holds integer codes, and its float scales are listed as a separate tensor
        return []
    step = _PIECE_BYTES // tensor.dtype.itemsize
    if len(tensor.extents) != 1 or tensor.extents[0].gap:
        return [lambda: sum(map(census, tensor.chunks()), Census())]
    whole = tensor.extents[0]
    parts = [
        Extent(whole.path, whole.offset + start * tensor.dtype.itemsize, min(step, whole.count - start))
        for start in range(0, whole.count, step)
    ]
    return [partial(census_extent, part, tensor.dtype) for part in parts]


def _describe(tensor: Tensor, count: Census, role: Role, checkpoint: Checkpoint) -> TensorScan:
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
        zero=count.zero + tensor.size - count.size,  # a sparse tensor doesn't store its zeros
        nonfinite=count.nonfinite,
        role=role,
        dead_channels=_dead_channels(tensor, count) if role in ("weight", "filters") else 0,
        strided=tensor.strided,
        suspect=is_suspect(tensor.dtype, count, role) and not is_packed(tensor, checkpoint.tensors),
    )


def _dead_channels(tensor: Tensor, count: Census) -> int:
    """The number of output channels (rows of the first axis) whose values are all below 1.08e-19.

    Returns 0 for a tensor that is strided or sparse, or that has only one axis or one channel.
    """
    in_order = not tensor.strided and count.size == tensor.size
    if len(tensor.shape) < 2 or not tensor.size or not in_order or not floatbits.is_float(tensor.dtype):
        return 0
    width = tensor.size // tensor.shape[0]
    # Read the tensor a second time only if it has enough near-zero values to fill a channel. float16
    # subnormals don't count as near zero: they reach 6e-5, and healthy weights have many.
    small = count.zero + count.tiny + (0 if tensor.dtype.name == "float16" else count.subnormal)
    if tensor.shape[0] == 1 or small < width:
        return 0
    return _dead_rows(tensor.chunks(), width, floatbits.bound_bits(floatbits.TINY, tensor.dtype))


def _dead_rows(chunks: Iterable[np.ndarray], width: int, bound: int) -> int:
    """Counts the rows of `width` values whose magnitude bits are all below `bound`. Rows may span chunks."""

    def are_dead(rows: np.ndarray) -> np.ndarray:
        return floatbits.magnitude_bits(rows).max(axis=-1, initial=0) < bound

    dead, rest_of_row, open_row_dead = 0, 0, False
    for chunk in chunks:
        head, rest = chunk[:rest_of_row], chunk[rest_of_row:]
        if rest_of_row:
            open_row_dead, rest_of_row = open_row_dead and bool(are_dead(head)), rest_of_row - head.size
            dead += open_row_dead and not rest_of_row
        whole = rest.size - rest.size % width
        rows = rest[:whole].reshape(-1, width)
        # Checking the first few values rules out nearly every row, without reading the rest.
        dead += int(are_dead(rows[are_dead(rows[:, :16])]).sum())
        if whole < rest.size:
            open_row_dead, rest_of_row = bool(are_dead(rest[whole:])), width - (rest.size - whole)
    return dead


def tensor_role(tensor: Tensor, from_graph: Mapping[str, Role]) -> Role:
    """What a tensor is for, according to the graph, or else the weights file, or else its name and shape."""
    if role := from_graph.get(tensor.name) or tensor.role:
        return role
    if _STATISTIC.search(tensor.name):
        return "statistic"
    if _OPTIMISER.search(tensor.name):
        return "optimiser"
    return "filters" if len(tensor.shape) in (4, 5) and tensor.name.endswith("weight") else "weight"


def is_suspect(dtype: np.dtype, count: Census, role: Role) -> bool:
    # A CPU widens float16 to float32 before it computes, and float16's subnormals are normal in float32.
    if role in ("statistic", "optimiser") or dtype.name == "float16":
        return False
    many = min(max(_FEWEST_TINY, _MANY_TINY_SHARE * count.size), _ALWAYS_MANY_TINY)
    return count.subnormal > 0 or count.tiny >= many
