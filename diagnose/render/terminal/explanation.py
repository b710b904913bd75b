"""Advice, and where the time goes; with `everything`, the roofline and the changes that were tried."""

from rich.console import Console

from layerlag.diagnose.base.wording import duration, percent, times
from layerlag.diagnose.render.terminal.parts import plain, print_findings, table
from layerlag.diagnose.report.diagnosis import Diagnosis
from layerlag.diagnose.report.explanation import Explanation

_MOST_FINDINGS = 3


def render_explanation(console: Console, report: Diagnosis, everything: bool) -> None:
    """Prints every finding that is not about subnormals, too."""
    findings = [finding for finding in report.findings if finding.kind != "subnormal"]
    # Beside a problem's tables, there is room for the best advice only.
    room = 1 if report.reaches("problem") else _MOST_FINDINGS
    worthy = [f for f in findings if f.severity != "note" or not report.reaches("problem")]
    shown = findings if everything else worthy[:room]
    if findings or report.explanation:
        console.print()
    print_findings(console, shown)
    if rest := [finding.code for finding in findings if finding not in shown]:
        console.print(plain(f"--all also shows: {', '.join(rest)}.", "dim"))
    if report.explanation and report.explanation.account.layer_seconds:
        _print_account(console, report.explanation)
        if everything:
            _print_roofline(console, report.explanation)
            _print_experiments(console, report.explanation)


def _print_account(console: Console, explanation: Explanation) -> None:
    account = explanation.account
    shares = ", ".join(
        f"{percent(seconds / account.layer_seconds)} by {bound}"
        for bound, seconds in account.seconds_by_bound.items()
        if seconds
    )
    sums = f"{duration(account.layer_seconds)} (the model: {duration(account.model_seconds)})"
    console.print(plain(f"In {explanation.engine}, the layers add up to {sums}, bound {shares}.", "dim"))


def _print_roofline(console: Console, explanation: Explanation) -> None:
    grid = table(
        "layer", "measured", "MFLOP", "MB", "GFLOP/s", "bound", "of the bound", numeric=(1, 2, 3, 4, 6)
    )
    for point in sorted(explanation.roofline, key=lambda point: -point.seconds):
        figures = (f"{value:,.2f}" for value in (point.flops / 1e6, point.bytes / 1e6, point.gflops))
        grid.add_row(
            plain(point.layer), duration(point.seconds), *figures, point.bound, percent(point.efficiency)
        )
    console.print("", grid)


def _print_experiments(console: Console, explanation: Explanation) -> None:
    grid = table("change tried", "on", "before", "after", "measured speedup", numeric=(2, 3, 4))
    for trial in explanation.experiments:
        grid.add_row(
            plain(trial.change),
            trial.scope,
            duration(trial.before_seconds),
            duration(trial.after_seconds),
            times(trial.speedup) if trial.speedup else "no measurable difference",
        )
    if explanation.experiments:
        console.print("", grid)
