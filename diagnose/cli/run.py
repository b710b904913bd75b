"""`layerlag run`."""

import sys
from typing import Annotated

import typer

from layerlag.diagnose.cli.output import (
    FailOn,
    Output,
    exit_on,
)
from layerlag.diagnose.commands.run import run
from layerlag.probes.trap.program import DEFAULT_BUDGET


def command(
    program: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="The program and its arguments.")
    ],
    max_ops: Annotated[
        int | None, typer.Option(metavar="N", help="Exit 1 past this many subnormal operations.")
    ] = None,
    budget: Annotated[
        int, typer.Option(metavar="N", help="Count this many traps one by one, and then sample.")
    ] = DEFAULT_BUDGET,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A child that can't be watched, and does no arithmetic."),
    ] = None,
    *,
    output: Output,
) -> None:
    output.check()
    stdout = sys.stderr.fileno() if output.as_json else None
    report = run(program, max_ops=max_ops, budget=budget, ignore=ignore or (), stdout=stdout)
    output.emit(report)
    if report.summary.exit_code:
        raise typer.Exit(2)
    exit_on(report, FailOn.problem)  # a part that is already past the limit settles it
    if report.summary.basis in ("partial", "unwatched"):
        raise typer.Exit(2)
