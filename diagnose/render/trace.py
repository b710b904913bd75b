"""Renders a report as a Chrome trace, which Perfetto opens.

A track is one row of the trace, and a span is one timed bar in it. Reports hold median times and no
timestamps, so each track's spans are placed end to end. A replay is a timed run of one layer by itself.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from layerlag.diagnose.report.base import Report
from layerlag.diagnose.report.diagnosis import Comparison, Diagnosis, Layer, Replay, ReplayReport
from layerlag.diagnose.report.machine import Bench, MachineReport
from layerlag.diagnose.report.optimization import Optimization


@dataclass(frozen=True)
class _Span:
    track: str
    name: str
    seconds: float | None
    basis: str = "measured"
    details: dict[str, Any] = field(default_factory=dict)


def render_trace(report: Report) -> str:
    events = [_name_event("process_name", 0, f"layerlag {report.command}")]
    threads: dict[str, int] = {}
    # Where each track ends so far, in whole nanoseconds. Spans are placed 1 ns apart, because Perfetto would
    # nest two spans that overlap by a rounding error.
    ends: dict[str, int] = {}
    for span in _spans(report):
        if not span.seconds or not 0 < span.seconds < math.inf:
            continue
        if span.track not in threads:
            threads[span.track] = len(threads) + 1
            events.append(_name_event("thread_name", threads[span.track], f"{span.basis}: {span.track}"))
        start, length = ends.get(span.track, 0), max(round(span.seconds * 1e9), 1)
        ends[span.track] = start + length + 1
        place = {"ph": "X", "pid": 1, "tid": threads[span.track], "ts": start / 1e3, "dur": length / 1e3}
        events.append({"name": span.name, "cat": span.basis, **place, "args": span.details})
    for finding in report.findings:
        place = {"ph": "i", "s": "p", "pid": 1, "tid": 0, "ts": 0}
        events.append(
            {"name": f"{finding.severity}: {finding.code}", **place, "args": {"message": finding.message}}
        )
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}, allow_nan=False) + "\n"


def _name_event(kind: str, thread: int, name: str) -> dict[str, Any]:
    return {"name": kind, "ph": "M", "pid": 1, "tid": thread, "ts": 0, "args": {"name": name}}


def _spans(report: Report) -> Iterator[_Span]:
    if isinstance(report, Diagnosis):
        yield from _layer_spans(report)
    if isinstance(report, Comparison):
        yield from (_Span("the fast model's layers", pair.name, pair.fast_seconds) for pair in report.pairs)
    if isinstance(report, ReplayReport):
        yield from (_replay_span(report.layer, replay) for replay in report.replays)
    if isinstance(report, Optimization):
        for track, state in (("before", report.before), ("after", report.after)):
            yield _Span(track, "the whole model", state.seconds if state else None)
    if isinstance(report, Bench):
        for case in report.cases:
            yield _Span(f"{case.suite}, baselines", f"{case.name}: {case.baseline}", case.baseline_seconds)
            yield _Span(f"{case.suite}, variants", f"{case.name}: {case.variant}", case.seconds)
    if isinstance(report, MachineReport):
        for cost in report.machine.penalties:
            timings = {"as it is": cost.ns, "ordinary": cost.normal_ns, "flushed": cost.flushed_ns}
            for track, ns in timings.items():
                yield _Span(f"a million instructions, {track}", f"{cost.operation}, {cost.operand}", ns / 1e3)


def _layer_spans(report: Diagnosis) -> Iterator[_Span]:
    fused: dict[str | None, list[str]] = {}
    for layer in report.layers:
        fused.setdefault(layer.fused_into, []).append(layer.name)
    for layer in report.layers:
        details = {**_details(layer), "fused": fused.get(layer.name, [])}
        yield _Span(
            f"layers in {report.summary.engine}", layer.name, layer.seconds, report.layer_time_basis, details
        )
    for layer in report.layers:
        track = f"what subnormals would add on {report.target.name}"
        yield _Span(track, layer.name, layer.projected_seconds, "projected", _details(layer))
    for layer in report.layers:
        yield from (_replay_span(layer.name, replay) for replay in layer.replays)


def _details(layer: Layer) -> dict[str, Any]:
    return {"op": layer.op, "subnormal_ops": layer.subnormal_ops, "flops": layer.flops, "bytes": layer.bytes}


def _replay_span(layer: str, replay: Replay) -> _Span:
    return _Span(
        f"replays in {replay.engine}, {replay.mode}",
        layer,
        replay.seconds if replay.is_timed else None,
        details={"device": replay.device},
    )
