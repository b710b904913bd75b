"""One layer's replays."""

from collections.abc import Iterator

from layerlag.diagnose.base.wording import counted, duration, times
from layerlag.diagnose.render.diagnosis import is_timed, replays_agree
from layerlag.diagnose.render.outline.blocks import Block, Facts, Prose, Table
from layerlag.diagnose.render.outline.findings import Agenda
from layerlag.diagnose.report.diagnosis import Replay, ReplayReport

_SEEN = {True: "yes", False: "no", None: "no flags"}


def outline(report: ReplayReport, everything: bool) -> Iterator[Block]:
    target = report.target
    count = f"{counted(report.subnormal_ops, 'subnormal operation')} counted at {target.lanes} lanes"
    cost = f", a projected {times(report.projected_slowdown)} on {target.name}" * bool(report.subnormal_ops)
    yield Prose(f"{report.layer}: {count}{cost}.", "bad" if report.reaches("problem") else "strong")
    agenda = Agenda([f for f in report.findings if everything or f.severity != "note"], everything)
    yield from agenda.actions()
    agreement = replays_agree(report.replays, report.machine)
    rows = [_row(replay, everything, compared=not agreement) for replay in report.replays]
    headings = "engine", "mode", ">measured", ">95% interval", ">against as-is", ">output error", "subnormals"
    yield Table(headings, rows, spare=(">95% interval",))
    if agreement:
        yield Prose(agreement)
    yield Facts(list({replay.engine: f"ran on {replay.device}" for replay in report.replays}.items()))
    yield agenda.notes(report.notes)


def _row(replay: Replay, everything: bool, compared: bool) -> tuple[str, ...]:
    first, timed = replay.mode == "as-is", is_timed(replay)
    return (
        replay.engine if first else "",
        replay.mode,
        duration(replay.seconds) if timed else "",
        " to ".join(map(duration, replay.interval)) if timed and (compared or everything) else "",
        against_as_is(replay) if timed and compared and not first else "",
        "" if first else "not finite" if replay.max_error is None else f"{replay.max_error:.2g}",
        _SEEN[replay.subnormal_seen],
    )


def against_as_is(replay: Replay) -> str:
    if not replay.speedup:
        return "same"
    return f"{times(replay.speedup)} faster" if replay.speedup > 1 else f"{times(1 / replay.speedup)} slower"
