"""Where a diagnosis found subnormal arithmetic: the layers and the causes."""

from collections.abc import Iterator, Sequence

from layerlag.diagnose.base.wording import duration, percent
from layerlag.diagnose.render.diagnosis import is_timed, time_basis
from layerlag.diagnose.render.outline.blocks import Table
from layerlag.diagnose.render.outline.replay import against_as_is
from layerlag.diagnose.report.diagnosis import Cause, Diagnosis, Layer, Replay

_MOST_ROWS = 4
_LONGEST_PATH = 4


def layers(report: Diagnosis, everything: bool) -> Table:
    affected = [layer for layer in report.layers if layer.subnormal_ops]
    shown = report.layers if everything else sorted(affected, key=lambda layer: -layer.subnormal_ops)
    # Without a penalty, a replay that differs shows the noise or another effect of the zeros.
    replayed = everything or report.machine.has_penalty
    rows = []
    for layer in shown:
        rows.append(_layer_row(layer, report.summary.engine, replayed))
        rows += _engine_rows(layer, report.summary.engine) if everything else []
    time = f">{time_basis(report)}"
    headings = "layer", "op", ">subnormal ops", ">projected", time, ">flushed", ">clamped"
    return Table(headings, rows, _MOST_ROWS, "layer", spare=(">clamped", "op", ">flushed", time))


def _layer_row(layer: Layer, engine: str, replayed: bool) -> list[str]:
    time = "" if layer.seconds is None else duration(layer.seconds)
    return [
        layer.name,
        next(iter(layer.operators), layer.op).strip("_"),
        f"{'~' * (layer.basis == 'estimated')}{layer.subnormal_ops:,}" if layer.subnormal_ops else "0",
        f"+{duration(layer.projected_seconds)}" if layer.subnormal_ops else "",
        "fused" if layer.fused_into else time,
        *_speedups(layer.replays if replayed else [], engine),
    ]


def _engine_rows(layer: Layer, main: str) -> Iterator[list[str]]:
    """The layer by itself in each other engine."""
    for first in layer.replays:
        if first.mode == "as-is" and first.engine != main and is_timed(first):
            label = f"  in {first.engine} ({first.device[:3]})"
            yield [label, "", "", "", duration(first.seconds), *_speedups(layer.replays, first.engine)]


def _speedups(replays: Sequence[Replay], engine: str) -> list[str]:
    modes = {item.mode: against_as_is(item) for item in replays if item.engine == engine and is_timed(item)}
    return [modes.get("ftz", ""), modes.get("clamp", "")]


def causes(report: Diagnosis, everything: bool) -> Table:
    ops = {layer.name: layer.op for layer in report.layers}
    rows = [
        (
            cause.tensor if cause.kind in ("weight", cause.tensor) else f"{cause.tensor} ({cause.kind})",
            percent(cause.share),
            str(len(cause.channels) or ""),
            _path(cause, ops),
            "".join(cause.path[-1:]),
            ", ".join(cause.together_with) if everything else "",
        )
        for cause in report.causes
    ]
    worthy = sum(cause.share >= 0.005 for cause in report.causes[:_MOST_ROWS])
    headings = "cause", ">share", ">channels", "through", "slows", "together with"
    return Table(headings, rows, max(worthy, 1), "cause", spare=(">channels", "through", "slows"))


def _path(cause: Cause, ops: dict[str, str]) -> str:
    steps = [ops.get(name, name) for name in cause.path]
    if len(steps) > _LONGEST_PATH:
        steps = [*steps[: _LONGEST_PATH - 2], "…", steps[-1]]
    return " → ".join(steps)
