"""One layer's replays in the terminal."""

from rich.console import Console

from layerlag.diagnose.base.wording import counted, duration, times
from layerlag.diagnose.render.terminal.parts import plain, print_findings, print_notes, table
from layerlag.diagnose.report.diagnosis import Replay, ReplayReport

_SEEN = {True: "yes", False: "no", None: "no flags"}


def render(console: Console, report: ReplayReport, everything: bool) -> None:
    target = report.target
    count = f"{counted(report.subnormal_ops, 'subnormal operation')} counted at {target.lanes} lanes"
    projection = (
        f", a projected {times(report.projected_slowdown)} on {target.name}" if report.subnormal_ops else ""
    )
    console.print(plain(f"{report.layer}: {count}{projection}.", "bold"))
    grid = table(
        "engine",
        "mode",
        "measured",
        "95% interval",
        "against as-is",
        "output error",
        "subnormals",
        numeric=range(2, 6),
    )
    for replay in report.replays:
        first = replay.mode == "as-is"
        cells = (
            replay.engine if first else "",
            replay.mode,
            duration(replay.seconds),
            " to ".join(map(duration, replay.interval)),
            "" if first else against_as_is(replay, "no measurable difference"),
            "" if first else "not finite" if replay.max_error is None else f"{replay.max_error:.2g}",
            _SEEN[replay.subnormal_seen],
        )
        grid.add_row(*map(plain, cells))
    console.print()
    console.print(grid)
    devices = {replay.engine: replay.device for replay in report.replays}
    print_notes(
        console, [*(f"{engine} ran on {device}." for engine, device in devices.items()), *report.notes]
    )
    print_findings(
        console, [finding for finding in report.findings if everything or finding.severity != "note"]
    )


def against_as_is(replay: Replay, unchanged: str = "same") -> str:
    if replay.speedup is None:
        return unchanged
    return f"{times(replay.speedup)} faster" if replay.speedup > 1 else f"{times(1 / replay.speedup)} slower"
