"""Runs the stages of `scan`, on this machine's threads or on a Dask cluster, and assembles its report."""

import dataclasses
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from layerlag.diagnose.base import progress
from layerlag.diagnose.base.wording import listed
from layerlag.diagnose.formats.identify import Identified
from layerlag.diagnose.report.base import SEVERITIES
from layerlag.diagnose.report.scan import FileScan, ForeignModel, Scan, Unreadable
from layerlag.diagnose.scanning.counting import scan_file
from layerlag.diagnose.scanning.discovery import ScanJob, discover
from layerlag.diagnose.scanning.findings import file_findings, find_trends, trend_findings
from layerlag.kernels.errors import LayerlagError
from layerlag.probes.cpu import allowed_cpus

# More threads than this would only wait for memory or for the disk.
_MOST_THREADS = 8
_CONNECT_SECONDS = 10
Result = FileScan | Unreadable


def scan_paths(paths: Sequence[str], graph: Path | None, jobs: int | None, scheduler: str | None) -> Scan:
    """Scan the paths and return the report. Raises LayerlagError if no file can be read."""
    progress.announce("Finding checkpoints")
    found = discover(paths, graph)
    work = [item for item in found if isinstance(item, ScanJob)]
    results = _scan_on_dask(work, scheduler) if scheduler and work else _scan_on_threads(work, jobs)
    files = [result for result in results if isinstance(result, FileScan)]
    errors = [item for item in (*found, *results) if isinstance(item, Unreadable)]
    read = {os.path.realpath(Path(file.path).parent / name) for file in files for name in file.companions}
    skipped = [
        item for item in found if isinstance(item, ForeignModel) and os.path.realpath(item.path) not in read
    ]
    if not files:
        unread = [_describe_skipped(skipped)] if skipped else []
        raise LayerlagError("\n".join([*(error.message for error in errors), *unread]))
    trends = find_trends(files)
    findings = [finding for trend in trends for finding in trend_findings(trend)]
    findings += [finding for file in files for finding in file_findings(file)]
    findings.sort(key=lambda finding: -SEVERITIES.index(finding.severity))
    return Scan(files=files, errors=errors, skipped=skipped, trends=trends, findings=findings)


def require_complete(report: Scan, override: str) -> None:
    """Raise LayerlagError if a model was skipped. The message suggests the flag `override`."""
    if report.skipped:
        raise LayerlagError(
            f"The scan is incomplete. {_describe_skipped(report.skipped)}\n"
            f"To accept the part that was read, add {override}."
        )


def _describe_skipped(skipped: Sequence[ForeignModel]) -> str:
    kinds = defaultdict(list)
    for item in skipped:
        kinds[item.reason, item.next_step].append(item.path)
    return "\n".join(
        f"layerlag can't read {listed(paths)} ({what}). {step}" for (what, step), paths in kinds.items()
    )


def _scan_on_threads(jobs: Sequence[ScanJob], threads: int | None) -> list[Result]:
    """Scans on threads, which run in parallel because reading and counting release the GIL.

    With many files, each thread takes whole files. With few, the threads split each file between them.
    """
    threads = threads or min(allowed_cpus(), _MOST_THREADS)
    stopping = threading.Event()

    def until_stopped(perform: Callable[[Any], Any], tasks: Iterable[Any]) -> Iterator[Any]:
        for task in tasks:
            if stopping.is_set():
                raise CancelledError
            yield perform(task)

    pool = ThreadPoolExecutor(threads, "layerlag-scan")
    try:
        if len(jobs) < 2 * threads:
            return _collect((scan_file(job, pool.map) for job in jobs), jobs)
        return _collect(pool.map(partial(scan_file, mapper=until_stopped), jobs), jobs)
    finally:
        stopping.set()
        pool.shutdown(cancel_futures=True)


def _scan_on_dask(jobs: Sequence[ScanJob], address: str) -> list[Result]:
    """Scans on a Dask cluster, whose workers must have layerlag and see the files at the same paths."""
    if not find_spec("distributed"):
        raise LayerlagError('--scheduler needs Dask. In a clone of layerlag, run: pip install ".[dask]"')
    from distributed import Client

    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise LayerlagError(
            f"The Dask scheduler at {address} can't be reached ({error}). Check --scheduler."
        ) from None
    with client:
        try:
            client.wait_for_workers(1, timeout=6 * _CONNECT_SECONDS)
            futures = client.map(scan_file, [_with_absolute_paths(job) for job in jobs], pure=False)
        except OSError:
            raise LayerlagError(f"The Dask scheduler at {address} has no workers. Start some.") from None
        return _collect((_fetch_result(future, job) for future, job in zip(futures, jobs, strict=True)), jobs)


def _collect(results: Iterator[Result], jobs: Sequence[ScanJob]) -> list[Result]:
    done = []
    for index, job in enumerate(jobs):
        progress.announce(f"Scanning {job.file.path.name}", index, len(jobs))
        done.append(next(results))
    return done


def _with_absolute_paths(job: ScanJob) -> ScanJob:
    def absolute(found: Identified) -> Identified:
        return dataclasses.replace(found, path=found.path.absolute())

    return dataclasses.replace(job, file=absolute(job.file), graph=job.graph and absolute(job.graph))


def _fetch_result(future: Any, job: ScanJob) -> Result:
    """Waits for a worker's result, and restores the paths as the user typed them."""
    path = str(job.file.path)
    try:
        result = future.result()
    except Exception as error:  # for example, the worker was killed or lacks layerlag
        message = f"{path} failed on the cluster ({type(error).__name__}: {error}). Check the workers' logs."
        return Unreadable(path=path, message=message)
    if isinstance(result, FileScan):
        typed = {str(found.path.absolute()): str(found.path) for found in (job.file, job.graph) if found}
        result = dataclasses.replace(result, graph=typed.get(result.graph or "", result.graph))
    return dataclasses.replace(result, path=path)
