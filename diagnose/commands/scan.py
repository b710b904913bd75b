"""`scan` counts the subnormal and tiny values that files store, without running any model.

A tiny value is normal but below 1.08e-19, so that a product of two can underflow.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from layerlag.diagnose.report.scan import Scan
from layerlag.diagnose.scanning.reporting import scan_paths
from layerlag.kernels.errors import LayerlagError

PathName = str | os.PathLike[str]


def scan(
    *paths: PathName | Iterable[PathName],
    graph: PathName | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> Scan:
    """Count the subnormal, tiny, zero and non-finite values in the given files.

    Each path is a file, a folder, a glob, or the prefix that a checkpoint's files share, as in MXNet.

    A file that can't be read goes into the report's `errors`, and a model in a format that layerlag doesn't
    read goes into `skipped`. Check both before trusting a report with no findings. If no file can be read,
    LayerlagError is raised.

    `jobs` is the number of threads, and `scheduler` is the address of a Dask cluster to use instead.
    """
    try:
        given = [
            os.fspath(p) for item in paths for p in ([item] if isinstance(item, str | os.PathLike) else item)
        ]
    except TypeError:
        raise LayerlagError(
            "scan takes paths. For arrays and tensors in memory, use layerlag.probes.census."
        ) from None
    if not given:
        raise LayerlagError("There is nothing to scan. Give a file, a folder or a glob.")
    if jobs is not None and jobs < 1:
        raise LayerlagError(f"--jobs {jobs} is too few. Give 1 or more.")
    return scan_paths(given, Path(graph) if graph else None, jobs, scheduler)
