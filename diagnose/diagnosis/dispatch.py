"""Opens the models for `diagnose`, `compare` and `replay`, calls the worker, and checks the finished report.

This file runs in the user's process, which must never load onnxruntime. The worker is a separate process that
may. So the modules that do the work are imported inside the functions that the worker runs.
"""

from contextlib import AbstractContextManager
from os import PathLike
from typing import Any

from layerlag.diagnose.advice.regression import REGRESSION
from layerlag.diagnose.base.wording import counted, percent, printable, times
from layerlag.diagnose.engines.registry import DEFAULT_ENGINE, call_in_engine
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.formats.source import Source, file_source
from layerlag.diagnose.opening import OpenedSource, Request, open_source
from layerlag.diagnose.report.diagnosis import UNFLUSHED, UNSETTLED, Comparison, Diagnosis, ReplayReport
from layerlag.kernels.errors import LayerlagError
from layerlag.probes.machine import Machine, host_machine

_MAX_NAMED = 3  # layers and causes in the message of a failed `assert_fast`


def diagnose_model(
    model: Any, graph: str | PathLike[str] | None, options: Options, factory: str | None = None
) -> Diagnosis:
    with open_source(model, graph, factory, options) as opened:
        return call_in_engine(DEFAULT_ENGINE, _diagnose, opened.source, opened.options, host_machine())


def _diagnose(source: Source, options: Options, machine: Machine) -> Diagnosis:
    from layerlag.diagnose.diagnosis.diagnosis import diagnose_source

    return diagnose_source(source, options, machine)


def require_complete(report: Diagnosis, override: str) -> None:
    """Raise LayerlagError if the count of subnormal operations is in doubt, or a weighted layer did not run.

    `override` is the flag or keyword with which the user can accept such a report.
    """
    failure = f"{report.model}: layerlag could not check all of this model"
    if doubt := next((finding.message for finding in report.findings if finding.code == UNSETTLED), None):
        raise LayerlagError(f"{failure}. {doubt} To accept that, add {override}.")
    if missed := [layer for layer in report.skipped if layer.has_weights]:
        first = report.skipped[0]  # it may have no weights itself, but explains why later layers did not run
        after = "" if first.has_weights else f"the first is {missed[0].layer}, which comes after "
        raise LayerlagError(
            f"{failure}, because {counted(len(missed), 'layer')} with weights did not run "
            f"({after}{first.layer}: {first.reason}). To accept the part that ran, add {override}."
        )


def compare_models(slow: Any, fast: Any, request: Request) -> Comparison:
    with _open_compared(slow, request) as first, _open_compared(fast, request) as second:
        # Opening a torch module converts its inputs to arrays. If there is one, both models use its arrays.
        shared = next((item for item in (first, second) if item.source.is_live), first).options
        return call_in_engine(DEFAULT_ENGINE, _compare, first.source, second.source, shared, host_machine())


def _open_compared(model: Any, request: Request) -> AbstractContextManager[OpenedSource]:
    """Open one of the two models. --module is ignored for a file that has a graph of its own."""
    has_graph = request.module and file_source(model, None).open().network is not None
    return open_source(model, request.graph, None if has_graph else request.module or None, request.options)


def _compare(slow: Source, fast: Source, options: Options, machine: Machine) -> Comparison:
    from layerlag.diagnose.diagnosis import comparison

    return comparison.compare_sources(slow, fast, options, machine)


def describe_failure(report: Diagnosis, max_slowdown: float) -> str:
    """The message with which `assert_fast` fails, or an empty string if the model passes."""
    lines = _failure_lines(report, max_slowdown) if report.summary.projected_slowdown > max_slowdown else []
    for finding in (finding for finding in report.findings if finding.code == REGRESSION):
        lines += [f"{report.model} has a regression. {finding.message}", f"Fix: {finding.fix}"]
    return "\n".join(map(printable, lines))


def _failure_lines(report: Diagnosis, limit: float) -> list[str]:
    slowdown = times(report.summary.projected_slowdown)
    lines = [
        f"{report.model} has a projected slowdown of {slowdown} on {report.target.name}; "
        f"the limit is {times(limit)}.",
        f"  engine {report.summary.setting}",
        *(f"  {finding.message}" for finding in report.findings if finding.code == UNFLUSHED),
    ]
    if (step := report.summary.worst_step) is not None:
        lines.append(f"  at step {step}; the slowdown begins at step {report.summary.first_costly_step}")
    worst = sorted(report.layers, key=lambda layer: -layer.subnormal_ops)[:_MAX_NAMED]
    lines += [
        f"  layer {layer.name} ({layer.op}): {counted(layer.subnormal_ops, 'subnormal operation')}"
        for layer in worst
        if layer.subnormal_ops
    ]
    lines += [
        f"  cause {cause.tensor} ({cause.kind}, {percent(cause.share)}): {' → '.join(cause.path)}"
        for cause in report.causes[:_MAX_NAMED]
    ]
    code = f"subnormal-{report.causes[0].kind}" if report.causes else "uncounted-subnormals"
    fix = next(finding.fix for finding in report.findings if finding.code == code)
    return [*lines, *f"Fix: {fix}".splitlines()]


def replay(
    weight: str, activation: str, stride: int, pad: int, groups: int, options: Options
) -> ReplayReport:
    """Time one convolution as it is, with flush-to-zero, and with its tiny values set to zero.

    `weight` and `activation` name arrays, as FILE or FILE:KEY.
    """
    return call_in_engine(
        DEFAULT_ENGINE, _replay, weight, activation, stride, pad, groups, options, host_machine()
    )


def _replay(
    weight: str, activation: str, stride: int, pad: int, groups: int, options: Options, machine: Machine
) -> ReplayReport:
    from layerlag.diagnose.diagnosis.replay import replay_saved

    return replay_saved(weight, activation, stride, pad, groups, options, machine)
