"""`diagnose` for a module: counts and causes from its captured graph, and times from torch."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.base.wording import times
from layerlag.diagnose.commands.diagnose import check_can_run, diagnose_source
from layerlag.diagnose.engines.torch.capture import Capture, capturing, outputs_of
from layerlag.diagnose.engines.torch.stored import stored_module
from layerlag.diagnose.engines.torch.timing import ModuleTime, time_module
from layerlag.diagnose.execution.options import PROBLEM_SLOWDOWN, Options
from layerlag.diagnose.formats import open_model
from layerlag.diagnose.formats.source import Source
from layerlag.diagnose.model.values import Feeds
from layerlag.diagnose.report.diagnosis import Diagnosis
from layerlag.probes.counting import count_subnormal_ops
from layerlag.probes.trap.tally import TrapCount

_WHOSE_TIMES = "Layer and model times are eager torch's. Any advice was measured on its graph in onnxruntime."


def diagnose_module(module: Any, options: Options) -> Diagnosis:
    check_can_run(options)
    with capturing(module, options) as capture:
        return _diagnose(capture, capture.source, options)


def diagnose_stored_module(factory: str, weights: Path, options: Options) -> Diagnosis:
    check_can_run(options)
    output = f"{weights.stem}-clean{weights.suffix}"
    words = ["layerlag", "clean", str(weights), "-o", output, "--module", factory]
    command = f"{shlex.join(words)} {options.input_flags()}".strip()
    model = open_model(weights)
    with stored_module(factory, model) as stored, capturing(stored.module, options, str(weights)) as capture:
        report = _diagnose(capture, replace(capture.source, clean_command=command), options)
    return replace(report, format=model.checkpoint.format, notes=[*stored.notes, *report.notes])


def _diagnose(capture: Capture, source: Source, options: Options) -> Diagnosis:
    exact = [_count(capture, sample.feeds) for sample in capture.samples.samples if options.exact]
    report = diagnose_source(source, replace(capture.worker_options(options), exact_counts=exact))
    samples, counts = capture.samples, report.inputs.subnormal_ops
    shown = samples.samples[counts.index(max(counts))]
    labels = [sample.source for sample in samples.samples]
    inputs = replace(report.inputs, synthetic=samples.synthetic, sources=labels, shown=shown.source)
    report = replace(report, format="torch", inputs=inputs, notes=[*samples.notes, *report.notes])
    if options.measure:
        report = _with_times(report, time_module(capture, shown.feeds, report.summary.subnormal_ops > 0))
    return report


def _with_times(report: Diagnosis, time: ModuleTime) -> Diagnosis:
    captured, ratio = report.summary, time.slowdown
    slowdown = ratio.value if ratio and ratio.measurable else None
    verdict = captured.verdict
    if slowdown and slowdown > 1 and (report.machine.has_penalty or slowdown >= PROBLEM_SLOWDOWN):
        verdict = f"Here torch runs a measured {times(slowdown)} slower than when it flushes. {verdict}"
    ran = captured.seconds is not None
    summary = replace(
        captured,
        engine="torch",
        verdict=verdict,
        seconds=time.seconds,
        measured_slowdown=slowdown,
        measured_interval=(ratio.low, ratio.high) if ratio else None,
        engine_seconds={} if captured.seconds is None else {captured.engine: captured.seconds},
        engine_slowdowns={captured.engine: captured.measured_slowdown} if ran else {},
    )
    layers = [replace(layer, seconds=time.layers.get(layer.name), fused_into=None) for layer in report.layers]
    return replace(report, summary=summary, layers=layers, notes=[*report.notes, _WHOSE_TIMES])


def _count(capture: Capture, feeds: Feeds) -> TrapCount:
    announce("Counting in hardware")
    with count_subnormal_ops() as count:
        outputs_of(capture.module, capture.call, feeds)
    return TrapCount(count.total, count.capped)
