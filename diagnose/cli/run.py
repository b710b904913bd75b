"""The command `layerlag run`, which counts a program's subnormal operations by trapping FP exceptions.

The function's docstring is part of the command's --help.
"""

import sys
from typing import Annotated

import typer

from layerlag.diagnose.cli.flags import flag
from layerlag.diagnose.cli.output import FailOn, Output, exit_on
from layerlag.diagnose.diagnosis.program import run
from layerlag.diagnose.report.targets import BUILT_IN, DEFAULT_TARGET
from layerlag.probes.trap.program import DEFAULT_BUDGET


def run_command(
    program: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="The program and its arguments.")
    ],
    output: Output,
    max_ops: int | None = flag("--max-ops N", "Exit 1 if there are more than N subnormal operations."),
    target: str = flag(
        "--target T",
        f"The CPU to project the cost for: {', '.join(BUILT_IN)}, host (this CPU), "
        "or a file from `layerlag machine --save`.",
        default=DEFAULT_TARGET,
    ),
    budget: int = flag(
        "--budget N",
        "Count exactly for the first N floating-point traps, and then estimate from a sample.",
        default=DEFAULT_BUDGET,
    ),
    ignore: list[str] | None = flag(
        "--ignore NAME", "If layerlag can't count inside this child program, assume that its count is 0."
    ),
) -> None:
    """This needs x86-64 Linux. The exit code is 2 if the program fails, or if part of it can't be counted."""
    output.check(target)
    stdout = sys.stderr.fileno() if output.as_json else None
    report = run(program, max_ops=max_ops, target=target, budget=budget, ignore=ignore or (), stdout=stdout)
    output.emit(report)
    if report.summary.exit_code:
        raise typer.Exit(2)
    if max_ops is not None:
        exit_on(report, FailOn.problem)  # a partial count that is already over the limit is enough to exit 1
    if report.summary.basis in ("partial", "unwatched"):  # some or all of the program was not counted
        raise typer.Exit(2)
