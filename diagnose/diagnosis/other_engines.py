"""Counts a model's subnormal operations and times it in engines (runtimes) other than the main one.

The report's verdict, its conclusion, is about the main engine. Each engine gets one row, a "deployment".
"""

from dataclasses import dataclass, field

from layerlag.diagnose.base.wording import counted, times
from layerlag.diagnose.diagnosis.measuring import Measurements, check_and_time
from layerlag.diagnose.engines.registry import DEFAULT_ENGINE, load_engine, optional_engine
from layerlag.diagnose.execution.opened_model import OpenedModel
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.formats.source import Source
from layerlag.diagnose.report.base import Finding
from layerlag.diagnose.report.diagnosis import DeploymentSummary
from layerlag.diagnose.report.next_step import NextStep
from layerlag.diagnose.subnormals.analysis import choose_analysis
from layerlag.diagnose.subnormals.counted_model import CheckedCount, CountedModel
from layerlag.diagnose.subnormals.verdict import describe_cause


def deployment_row(checked: CheckedCount, measured: Measurements, options: Options) -> DeploymentSummary:
    run, engine = checked.case.run, checked.case.opened.engine
    return DeploymentSummary(
        engine=engine,
        flushed=options.flushed,
        subnormal_ops=run.subnormal_ops,
        projected_slowdown=run.slowdown(options.target),
        seconds=measured.seconds_in(engine),
        lanes=checked.lanes,
        basis=checked.basis,
        max_output_change=checked.flush_change,
        target_ops=None if run.lane_factor == 1 else round(run.subnormal_ops * run.lane_factor),
    )


@dataclass
class OtherDeployments:
    rows: list[DeploymentSummary] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, source: Source, engine: str, options: Options) -> CheckedCount:
        opened = OpenedModel(source, engine)
        case = choose_analysis(opened).count(opened.samples(options), options.target.lanes)
        checked, measured = check_and_time(case, options)
        self.rows.append(deployment_row(checked, measured, options))
        self.notes += measured.notes
        if checked.doubt:
            self.notes.append(f"layerlag could not check this model in {engine}: {checked.doubt}.")
        return checked


def other_deployments(case: CountedModel, options: Options) -> OtherDeployments:
    """Checks each --deploy engine after the first and, if not `options.flushed`, the first's alternative."""
    others, source, engine = OtherDeployments(), case.opened.source, case.opened.engine
    for name in options.deployed[1:]:
        others.add(source, name, options)
    alternative = load_engine(engine).alternative
    if alternative and alternative not in options.deployed and not options.flushed:
        with optional_engine(alternative, others.notes):
            checked = others.add(source, alternative, options)
            others.notes.append(
                f"The conclusion is for {engine}. To get one for {alternative}, use --deploy {alternative}."
            )
            if checked.case.run.is_problem(options.target) and not case.run.is_problem(options.target):
                others.findings.append(_slower_elsewhere(checked, options))
    return others


def check_export(
    case: CountedModel, measured: Measurements, options: Options, others: OtherDeployments
) -> None:
    """Adds a finding if a torch module is free of subnormal slowdowns but its ONNX export is not.

    That happens where onnxruntime folds a BatchNorm into tiny weights, which makes them subnormal.
    """
    opened, export = case.opened, measured.times.get(DEFAULT_ENGINE)
    if not (opened.source.is_live and export and export.read_a_subnormal):
        return
    if DEFAULT_ENGINE in options.deployed or options.flushed or case.run.is_problem(options.target):
        return
    with optional_engine(DEFAULT_ENGINE, others.notes):
        checked = others.add(opened.source, DEFAULT_ENGINE, options)
        if checked.case.run.is_problem(options.target):
            others.findings.append(_slower_elsewhere(checked, options))


def _slower_elsewhere(checked: CheckedCount, options: Options) -> Finding:
    opened, run, causes = checked.case.opened, checked.case.run, checked.causes()
    where = f"Exported to {opened.engine}" if opened.source.is_live else f"In {opened.engine}"
    headline = f"{where}, subnormals cost a projected {times(run.slowdown(options.target))}"
    led = f", led by {' and '.join(map(describe_cause, causes[:2]))}" if causes else ""
    step = clean_step(checked.case, options)
    clean = str(step.with_options(deploy=opened.engine) if opened.source.is_live else step)
    command = clean if causes and causes[0].kind == "weight" and not options.deployed else None
    return Finding(
        kind="subnormal",
        code="other-deployment",
        severity="suspect",
        headline=headline,
        message=f"{headline}: {counted(run.subnormal_ops, 'operation')}{led}.",
        layers=causes[0].layers if causes else [],
        fix=command or f"If that is how you run it, diagnose with --deploy {opened.engine}.",
        command=command,
    )


def clean_step(case: CountedModel, options: Options) -> NextStep:
    step = options.clean_step(case.opened.source, case.opened.model.checkpoint.path)
    return step.with_options(allow_partial=case.run.partial)
