"""The commands that measure this computer: `layerlag machine` and `layerlag bench`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from layerlag.diagnose.base.wording import counted
from layerlag.diagnose.bench.layers import parse_layer
from layerlag.diagnose.bench.machine import machine
from layerlag.diagnose.bench.reporting import SUITES, bench
from layerlag.diagnose.cli.flags import GRAPH, SHAPE, flag
from layerlag.diagnose.cli.output import Output, check_destinations, progress_bar, write_whole
from layerlag.diagnose.formats.source import FileSource
from layerlag.kernels.conv.backends import BACKENDS
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.gpu.tunings import cached_tunings, tunings_to_json


def machine_command(
    output: Output,
    save: Path | None = flag("--save FILE", "Write this CPU's figures, for use as --target elsewhere."),
    refresh: bool = flag("--refresh", "Measure again, instead of using the cached figures."),
) -> None:
    output.check(save=save)
    with progress_bar():
        report = machine(refresh=refresh)
    if save:
        write_whole(save, report.to_json() + "\n")
    output.emit(report)


def bench_command(
    output: Output,
    suites: Annotated[
        list[str] | None, typer.Argument(metavar="[SUITE]...", help=f"{', '.join(SUITES)}. All by default.")
    ] = None,
    layer: list[str] | None = flag(
        "--layer SPEC", "Measure this convolution, as in channels=64,filters=128,size=56,kernel=3."
    ),
    model: Path | None = flag("--model MODEL", "Measure the heaviest convolutions of this model."),
    shape: list[str] | None = SHAPE,
    graph: Path | None = GRAPH,
    engine: list[str] | None = flag("--engine E", f"The kernels to measure: {', '.join(BACKENDS)}."),
    threads: int = flag("--threads N", "Threads for each CPU kernel.", default=1, min=1, max=1024),
    merge_tuning: list[Path] | None = flag(
        "--merge-tuning FILE", "Before measuring, add this file's tuned GPU kernel settings to the cache."
    ),
    export_tuning: Path | None = flag(
        "--export-tuning FILE", "After measuring, write the cached GPU kernel settings to this file."
    ),
) -> None:
    if (shape or graph) and not model:
        raise LayerlagError("--shape and --graph describe a model. Add --model MODEL, or use --layer.")
    output.check(model, graph, export_tuning, *merge_tuning or [])
    if export_tuning:
        check_destinations({"--export-tuning": export_tuning}, filter(None, [model, graph]))
    only_tuning_files = not suites and (merge_tuning or export_tuning)
    with progress_bar():
        report = bench(
            [] if only_tuning_files else suites or None,
            layers=[parse_layer(text) for text in layer or []],
            model=FileSource(model, graph) if model else None,
            shape=shape,
            engines=engine or [],
            threads=threads,
            merge_tuning=merge_tuning or [],
        )
    if export_tuning:
        tunings = cached_tunings()
        write_whole(export_tuning, tunings_to_json(tunings))
        note = f"Wrote {counted(len(tunings), 'tuning')} to {export_tuning}."
        report = replace(report, notes=[*report.notes, note])
    output.emit(report)
