"""Everything in a diagnosis that needs a stopwatch or the real engine."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from layerlag.diagnose.advice.explanation import explain
from layerlag.diagnose.advice.profiled import Profiled
from layerlag.diagnose.base.wording import listed
from layerlag.diagnose.engines import registry
from layerlag.diagnose.engines.onnxruntime.attribution import Profile
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.execution.memory import is_wide
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.execution.walk import calls
from layerlag.diagnose.report.base import Finding
from layerlag.diagnose.report.diagnosis import Replay
from layerlag.diagnose.report.explanation import Explanation
from layerlag.diagnose.subnormals.survey import Survey
from layerlag.diagnose.subnormals.worst_case import WorstCase
from layerlag.diagnose.timing.replays import replay
from layerlag.diagnose.timing.whole_model import ModelTime, time_in_engine, time_in_onnxruntime
from layerlag.kernels.errors import LayerlagError
from layerlag.probes.machine import Machine

# For all of a model's replays on one engine, shared out by each layer's count, beyond the fewest rounds.
_REPLAY_SECONDS = 0.3
_TO_SAVE_MEMORY = "to save memory on activations this large. Add --thorough for that."


@dataclass
class Measurements:
    times: dict[str, ModelTime] = field(default_factory=dict)
    profile: Profile | None = None
    replays: dict[str, list[Replay]] = field(default_factory=dict)
    explanation: Explanation | None = None
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def measure(study: WorstCase, options: Options, machine: Machine) -> Measurements:
    measured = Measurements()
    engines = [registry.DEFAULT_ENGINE, *options.engines]
    if study.survey.readings:
        _in_onnxruntime(study, measured)
    if measured.profile:
        model = Profiled(study.survey, measured.profile, measured.times["onnxruntime"].seconds, machine)
        _explain(study, model, options, measured)
    if study.subject.engine == "mxnet" and _in_mxnet(study, options, measured):
        engines.append("mxnet")
    if study.subject.engine == "torch":
        engines.append("torch")
    if study.survey.affected:
        gpus, failures = registry.gpu_engines()
        measured.notes += (
            failures if gpus or failures else ["No GPU was found, so no layer was replayed on one."]
        )
        _replay_affected(study.survey, list(dict.fromkeys(engines + gpus)), options, measured)
    return measured


def _in_onnxruntime(study: WorstCase, measured: Measurements) -> None:
    try:
        timing = time_in_onnxruntime(study.survey)
    except CannotRun as error:
        measured.notes.append(
            f"onnxruntime runs the layers but not the whole model, so there are no times: {error}."
        )
        return
    measured.times["onnxruntime"], measured.profile = timing.model, timing.profile


def _explain(study: WorstCase, model: Profiled, options: Options, measured: Measurements) -> None:
    try:
        measured.explanation, findings = explain(
            model, study.sample.conversions, options.caller, options.thorough
        )
    except Exception as error:  # an odd graph must not cost the user the verdict on subnormals
        if os.environ.get("LAYERLAG_DEBUG"):
            raise
        measured.notes.append(f"Sparsity and layout were left out, after a {type(error).__name__}: {error}.")
        return
    if study.subject.engine == "torch":  # a gain in onnxruntime says little about eager PyTorch
        findings = [replace(finding, severity="note", fix=None) for finding in findings]
    measured.findings += findings


def _in_mxnet(study: WorstCase, options: Options, measured: Measurements) -> bool:
    """Times the model, and says whether MXNet is there to be used."""
    survey = study.survey
    if not registry.is_installed("mxnet"):
        return False
    if _too_wide(survey, survey.plan.steps, options):
        measured.notes.append(f"The model was not timed in MXNet, {_TO_SAVE_MEMORY}")
        return False
    try:
        time = registry.call_in_engine(
            "mxnet", time_in_engine, "mxnet", study.subject.source, survey.feeds, bool(survey.affected)
        )
    except LayerlagError as error:  # nobody asked for it, so it must not stop the diagnosis
        measured.notes.append(f"MXNet was left out. {error}")
        return False
    if isinstance(time, str):
        measured.notes.append(f"The model was not timed in MXNet: {time}.")
    else:
        measured.times["mxnet"] = time
    return True


def _replay_affected(survey: Survey, engines: list[str], options: Options, measured: Measurements) -> None:
    # Of a layer with several steps, the worst one comes last and stays.
    worst = {reading.step.layer: reading for reading in sorted(survey.affected, key=lambda r: r.count.ops)}
    if wide := [layer for layer, reading in worst.items() if _too_wide(survey, [reading.step], options)]:
        measured.notes.append(f"No replay was made of {listed(wide, 3)}, {_TO_SAVE_MEMORY}")
    shares = {r.step: r.count.ops / survey.subnormal_ops for layer, r in worst.items() if layer not in wide}
    budget = _REPLAY_SECONDS * (10 if options.thorough else 1)
    optional = set(engines) - {registry.DEFAULT_ENGINE, *options.engines}
    for call in calls(survey.engine_plan.leading_to(shares), survey.feeds, "Replaying the affected layers"):
        if call.step in shares:
            replays, notes = replay(
                survey.engine_plan.case(call),
                engines,
                options.threshold,
                budget * shares[call.step],
                optional,
            )
            measured.replays[call.step.layer] = replays
            measured.notes += notes


def _too_wide(survey: Survey, steps: Iterable[Step], options: Options) -> bool:
    return not (options.thorough or options.engines) and is_wide(steps, survey.values)
