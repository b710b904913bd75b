"""`layerlag scan` and `layerlag report`, which run no model. A command's docstring is part of its --help."""

from pathlib import Path
from typing import Annotated

import typer

from layerlag.diagnose.cli.flags import flag
from layerlag.diagnose.cli.output import ALL, JSON, FailOn, Output, exit_on, fail_on_flag, progress_bar
from layerlag.diagnose.commands.scan import scan
from layerlag.diagnose.scanning.reporting import require_complete
from layerlag.kernels.errors import LayerlagError


def scan_command(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="PATH...", help="Model files, folders, glob patterns or MXNet prefixes."),
    ],
    graph: Path | None = flag("--graph FILE", "The MXNet symbol or Caffe prototxt, if it isn't found."),
    jobs: int | None = flag("--jobs N", "The number of threads. By default one per core, up to 8."),
    scheduler: str | None = flag(
        "--scheduler ADDRESS", "Scan on this Dask cluster, which must see the same files."
    ),
    allow_partial: bool = flag(
        "--allow-partial", "Don't exit 2 if a model is in a format that layerlag can't read."
    ),
    as_json: bool = JSON,
    full: bool = ALL,
    fail_on: FailOn = fail_on_flag(FailOn.suspect),
) -> None:
    """A tensor with subnormals or many tiny values is a suspect: it may slow the model, or may be harmless.
    `layerlag diagnose` runs the model, and tells whether it really is slowed.
    """
    with progress_bar():
        report = scan(paths, graph=graph, jobs=jobs, scheduler=scheduler)
    Output(as_json, full).emit(report)
    if report.errors:
        raise LayerlagError("\n".join(error.message for error in report.errors))
    # Exit code 1, for a suspect tensor, takes precedence over exit code 2, for a skipped model.
    if not allow_partial and not (report.reaches("suspect") and report.reaches(fail_on.value)):
        require_complete(report, "--allow-partial")
    exit_on(report, fail_on)


def report_command(
    report: Annotated[
        Path, typer.Argument(metavar="REPORT.json", help="The saved output of a command's --json.")
    ],
    output: Output,
) -> None:
    from layerlag.diagnose.report.loading import load_report  # imported here so that `scan` starts faster

    output.check(report)
    output.emit(load_report(report))
