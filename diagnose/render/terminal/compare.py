"""Two checkpoints side by side in the terminal."""

from rich.console import Console

from layerlag.diagnose.base.wording import duration, times
from layerlag.diagnose.render.terminal.diagnosis import print_causes, print_closing, print_deployments
from layerlag.diagnose.render.terminal.parts import plain, table
from layerlag.diagnose.report.diagnosis import Comparison, Swap

_MOST_ROWS = 3


def render(console: Console, report: Comparison, everything: bool) -> None:
    print_experiment(console, report, everything, f"{report.summary.setting}: ")
    print_deployments(console, report)
    if report.reaches("problem") or everything:
        print_causes(console, report, everything)
    print_closing(console, report)


def print_experiment(console: Console, report: Comparison, everything: bool, lead: str = "") -> None:
    console.print(plain(lead + report.conclusion, "bold"))
    _print_pairs(console, report, everything)
    layers = list(dict.fromkeys(swap.layer for swap in report.swaps))
    for layer in layers if everything else layers[:1]:
        _print_swaps(console, report, layer)


def _print_pairs(console: Console, report: Comparison, everything: bool) -> None:
    slow, fast = report.summary, report.fast_summary
    slow_seconds, fast_seconds = report.paired_seconds or (None, None)
    grid = table("counted ops, measured time", "slow", "", "fast", "", numeric=range(1, 5))
    grid.add_row(
        "whole model", *_cells(slow.subnormal_ops, slow_seconds), *_cells(fast.subnormal_ops, fast_seconds)
    )
    differing = sorted(
        (p for p in report.pairs if p.slow_ops != p.fast_ops), key=lambda p: p.fast_ops - p.slow_ops
    )
    for pair in report.pairs if everything else differing[:_MOST_ROWS]:
        grid.add_row(
            plain(pair.name),
            *_cells(pair.slow_ops, pair.slow_seconds),
            *_cells(pair.fast_ops, pair.fast_seconds),
        )
    grid.add_row(
        plain(f"projected on {report.target.name}"),
        "",
        times(slow.projected_slowdown),
        "",
        times(fast.projected_slowdown),
    )
    console.print()
    console.print(grid)
    sentences = [f"They first part at {report.first_difference}."] if report.first_difference else []
    if report.measured_ratio:
        sentences.append(
            f"Measured here, the first takes {times(report.measured_ratio)} the time of the second."
        )
    elif report.paired_seconds:
        sentences.append("On this CPU there is no measurable difference.")
    console.print(plain(" ".join(sentences)))


def _print_swaps(console: Console, report: Comparison, layer: str) -> None:
    grid = table(layer, "slow activations", "", "fast activations", "", numeric=range(1, 5))
    for suffix, swaps in (("", report.swaps), (", clamped", report.clamped_swaps)):
        for weights in ("slow", "fast"):
            row: list[Swap] = [swap for swap in swaps if (swap.layer, swap.weights) == (layer, weights)]
            grid.add_row(
                f"{weights} weights{suffix}",
                *(c for swap in row for c in _cells(swap.subnormal_ops, swap.seconds)),
            )
    console.print()
    console.print(plain("Swapped: counted subnormal ops, and measured time", "dim"))
    console.print(grid)


def _cells(ops: int, seconds: float | None) -> tuple[str, str]:
    return f"{ops:,}", "" if seconds is None else duration(seconds)
