"""The whole diagnosis, from a study to its report. Runs in the onnxruntime worker."""

from layerlag.diagnose.commands.worker.layers import layer_table
from layerlag.diagnose.commands.worker.measurements import Measurements, measure
from layerlag.diagnose.commands.worker.reproducer import export_layer
from layerlag.diagnose.execution.options import PROBLEM_SLOWDOWN, Options
from layerlag.diagnose.report.base import SEVERITIES
from layerlag.diagnose.report.diagnosis import Cause, Diagnosis, Inputs, Summary
from layerlag.diagnose.subnormals import verdict
from layerlag.diagnose.subnormals.causes import trace_causes
from layerlag.diagnose.subnormals.referee import Ruling, referee
from layerlag.diagnose.subnormals.worst_case import WorstCase
from layerlag.kernels.census import census
from layerlag.kernels.counting import holds_below
from layerlag.probes.machine import Machine


def diagnose_study(study: WorstCase, options: Options, machine: Machine) -> Diagnosis:
    ruling = referee(study, options)
    target, study, subject = options.target, ruling.study, study.subject
    survey, checkpoint = study.survey, subject.model.checkpoint
    causes = trace_causes(survey, checkpoint, target.lanes)
    exported = [export_layer(survey, options.export, options.export_layer)] if options.export else []
    measured = measure(study, options, machine) if options.measure else Measurements()
    cure = verdict.clean_command(subject.source, checkpoint.path, options)
    findings = [
        *verdict.arithmetic_findings(survey, causes, target, cure, subject.engine),
        *verdict.unplaced_finding(survey, target, subject.engine),
        *verdict.doubt_finding(ruling.doubt, subject.engine),
        *([] if ruling.doubt else verdict.stored_finding(survey, _stored_subnormals(study), causes)),
        *(
            finding
            for engine, time in measured.times.items()
            for finding in verdict.uncounted_finding(engine, time, survey.slowdown(target))
        ),
        *measured.findings,
    ]
    curable = any(
        finding.code == "subnormal-weight" and finding.severity == "problem" for finding in findings
    )
    return Diagnosis(
        model=subject.source.name,
        format=checkpoint.format,
        machine=machine,
        target=target,
        inputs=Inputs(
            synthetic=study.samples.synthetic,
            sources=[sample.source for sample in study.samples.samples],
            subnormal_ops=study.counts,
            shown=study.sample.source,
            shapes={name: list(value.shape) for name, value in survey.feeds.items()},
        ),
        summary=summarise(ruling, causes, measured, options, machine),
        findings=sorted(findings, key=lambda finding: -SEVERITIES.index(finding.severity)),
        skipped=list(survey.plan.graph.skipped),
        layers=layer_table(survey, target, measured.profile, measured.replays),
        causes=causes,
        notes=list(dict.fromkeys([*study.notes(), *ruling.notes, *measured.notes, *exported])),
        next_command=cure if curable else None,
        explanation=measured.explanation,
    )


def summarise(
    ruling: Ruling, causes: list[Cause], measured: Measurements, options: Options, machine: Machine
) -> Summary:
    study, survey, target = ruling.study, ruling.study.survey, options.target
    slowdowns = {
        engine: time.slowdown.value if time.slowdown and time.slowdown.measurable else None
        for engine, time in measured.times.items()
    }
    own = measured.times.get("onnxruntime")
    slowdown = slowdowns.pop("onnxruntime", None)
    leading = (
        slowdown
        if slowdown and slowdown > 1 and (machine.has_penalty or slowdown >= PROBLEM_SLOWDOWN)
        else None
    )
    if study.subject.engine == "torch":  # torch's own figure is put in front, in the caller's process
        leading = None
    return Summary(
        engine="onnxruntime",
        verdict=verdict.NO_WEIGHTS
        if study.subject.network.seeded_weights
        else verdict.verdict(survey, causes, target, leading, ruling.doubt),
        subnormal_ops=survey.subnormal_ops,
        projected_slowdown=survey.slowdown(target),
        projected_clean_seconds=survey.clean_seconds(target),
        measured_slowdown=slowdown,
        measured_interval=(own.slowdown.low, own.slowdown.high) if own and own.slowdown else None,
        seconds=own.seconds if own else None,
        engine_seconds={engine: measured.times[engine].seconds for engine in slowdowns},
        engine_slowdowns=slowdowns,
        hardware_ops=ruling.hardware_ops,
    )


def _stored_subnormals(study: WorstCase) -> dict[str, int]:
    plan = study.survey.plan
    return {
        constant.tensor: census(value).subnormal
        for name, constant in plan.graph.constants.items()
        if constant.tensor and holds_below(value := plan.constants.value(name), 0.0)
    }
