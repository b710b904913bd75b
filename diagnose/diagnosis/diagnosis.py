"""Builds the report of `diagnose`: counts, causes, times, advice and findings.

What is counted is stalls: instructions that take an Intel CPU's slow path on a subnormal. This file runs in
the onnxruntime worker process.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from layerlag.diagnose.advice.baseline import Baseline
from layerlag.diagnose.advice.breakdown import breakdown_of
from layerlag.diagnose.advice.explanation import explain
from layerlag.diagnose.advice.padding import NOTABLE, padded_batch, padding_finding, time_unpadded
from layerlag.diagnose.advice.profiled_model import ProfiledModel
from layerlag.diagnose.advice.regression import compare_work
from layerlag.diagnose.advice.rewrite_trials import OptimizeArguments
from layerlag.diagnose.advice.torch_modules import ModuleAdvice, ModuleProfile, advise_module, spatial_share
from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.base.wording import counted, times
from layerlag.diagnose.diagnosis.layers import layer_table
from layerlag.diagnose.diagnosis.replay import TO_SAVE_MEMORY, export_layer, replay_affected, too_wide
from layerlag.diagnose.diagnosis.step_times import with_step_times
from layerlag.diagnose.engines.deployment import Deployment
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.engines.registry import (
    DEFAULT_ENGINE,
    ENGINES,
    is_installed,
    load_engine,
    optional_engine,
    require,
    start_gpu_engines,
    uses_fallback,
)
from layerlag.diagnose.execution.opened_model import OpenedModel
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.experiments.model_time import NO_PROFILE, ModelTime, time_flushed, time_model
from layerlag.diagnose.experiments.timing import Flushing
from layerlag.diagnose.formats.source import Source
from layerlag.diagnose.inputs import Sample, Samples
from layerlag.diagnose.model.values import shapes_of
from layerlag.diagnose.report.base import SEVERITIES, Finding
from layerlag.diagnose.report.diagnosis import Cause, DeploymentSummary, Diagnosis, Inputs, Replay, Summary
from layerlag.diagnose.report.explanation import LEAST_SPEEDUP, Explanation, PaddingWaste
from layerlag.diagnose.report.next_step import NextStep
from layerlag.diagnose.report.targets import PROBLEM_SLOWDOWN
from layerlag.diagnose.subnormals import verdict
from layerlag.diagnose.subnormals.analysis import choose_analysis, open_analysis
from layerlag.diagnose.subnormals.counted_model import CheckedCount, CountedModel, CountedRun
from layerlag.diagnose.subnormals.hardware_check import check_on_hardware
from layerlag.diagnose.subnormals.untrapped import add_untrapped
from layerlag.diagnose.subnormals.verdict import describe_cause
from layerlag.probes.machine import Machine


@dataclass
class Measurements:
    times: dict[str, ModelTime] = field(default_factory=dict)
    replays: dict[str, list[Replay]] = field(default_factory=dict)
    explanation: Explanation | None = None
    padding: PaddingWaste | None = None
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def is_slowed(self) -> bool:
        """Whether flush-to-zero clearly speeds the model up on this CPU, in any engine that was timed."""
        return any(time.slowdown and time.slowdown.low >= LEAST_SPEEDUP for time in self.times.values())

    def flushing(self, options: Options) -> Flushing:
        return Flushing.ON if options.flushed else Flushing.BOTH if self.is_slowed else Flushing.OFF


def diagnose_source(source: Source, options: Options, machine: Machine) -> Diagnosis:
    require(options.all_engines)
    analysis = open_analysis(source, options)
    samples = analysis.opened.samples(options)
    _check_comparable(analysis.opened, samples, options)
    case = analysis.count(samples, options.target.lanes)
    return with_step_times(diagnose_case(case, options, machine), case, options)


def diagnose_case(case: CountedModel, options: Options, machine: Machine) -> Diagnosis:
    if options.measure and case.run.affected:
        start_gpu_engines()
    grown, baseline_notes = _compare_with_baseline(case, options)
    checked, measured = _check_and_time(case, options)
    others = _other_deployments(case, options)
    target, case, opened = options.target, checked.case, case.opened
    run, checkpoint, causes = case.run, opened.model.checkpoint, checked.causes()
    exported = []
    if options.export:
        runnable = case.on_graph(target.lanes).run
        exported = [export_layer(runnable, options.export, options.export_layer, target.argument)]
    if options.measure:
        measure_further(case, options, machine, measured)
        _check_export(case, measured, options, others)
    own = measured.times.get(opened.engine)
    clean = _clean_step(case, options)
    state_fix = verdict.state_fix(causes, checkpoint, opened.recipe)
    findings = [
        *verdict.arithmetic_findings(run, causes, target, state_fix or clean, opened.recipe),
        *verdict.unattributed_finding(run, causes, target, opened.recipe, clean),
        *(verdict.unflushed_finding(run, target, opened.engine) if options.flushed else []),
        *verdict.doubt_finding(checked.doubt, opened.recipe),
        *(verdict.stored_finding(run, causes) if not (checked.doubt or others.findings) else []),
        *_slowdown_findings(measured, opened, run.slowdown(target)),
        *others.findings,
        *_fallback_finding(opened.engine, checked.notes),
        *grown,
        *measured.findings,
    ]
    findings = [verdict.with_state_fix(item, causes, options.fed_back, opened.recipe) for item in findings]
    findings = checked.revise_fixes(findings)
    needs_cleaning = any(
        finding.code == "subnormal-weight" and finding.severity == "problem" for finding in findings
    )
    findings.sort(key=lambda f: (-SEVERITIES.index(f.severity), f.is_fallback, -(f.speedup or 0)))
    notes = [*baseline_notes, *case.notes(), *checked.notes, *measured.notes, *others.notes, *exported]
    if not opened.simulated and any(c.kind != "operator" and c.removed_alone is None for c in causes):
        notes.append("Some causes' shares are estimates, because testing each alone would take too long.")
    layers = layer_table(run, target, own.profile if own else None, measured.replays)
    if not case.analysis.layers_match_engine:  # the flags were raised in onnxruntime
        layers = [replace(layer, flags=[]) for layer in layers]
    return Diagnosis(
        model=opened.source.name,
        format=checkpoint.format,
        machine=machine,
        target=target,
        inputs=Inputs(
            synthetic=case.samples.synthetic,
            sources=[sample.source for sample in case.samples.samples],
            subnormal_ops=case.counts,
            shown=case.sample.source,
            shapes={name: list(value.shape) for name, value in run.feeds.items()},
        ),
        summary=summarise(checked, causes, measured, options, machine),
        findings=findings,
        skipped=list(run.plan.graph.skipped),
        layers=layers,
        causes=causes,
        notes=list(dict.fromkeys(notes)),
        next_command=str(clean) if needs_cleaning and not state_fix else None,
        explanation=measured.explanation,
        breakdown=breakdown_of(
            opened.engine, layers, own, machine, findings, measured.explanation, measured.padding, run.partial
        ),
        deployments=[_deployment_row(checked, measured, options), *others.rows],
        steps=verdict.step_counts(case, target),
    )


def _clean_step(case: CountedModel, options: Options) -> NextStep:
    step = options.clean_step(case.opened.source, case.opened.model.checkpoint.path)
    return step.with_options(allow_partial=case.run.partial)


def summarise(
    checked: CheckedCount, causes: list[Cause], measured: Measurements, options: Options, machine: Machine
) -> Summary:
    case, run, target = checked.case, checked.case.run, options.target
    slowdowns = {
        engine: time.slowdown.value if time.slowdown and time.slowdown.measurable else None
        for engine, time in measured.times.items()
    }
    own = measured.times.get(name := case.opened.engine)
    slowdown = slowdowns.pop(name, None)
    is_slowed_here = slowdown and slowdown > 1 and (machine.has_penalty or slowdown >= PROBLEM_SLOWDOWN)
    is_slowed_here = is_slowed_here and not checked.untrapped_ops  # the flushed run may still have those
    steps = verdict.step_counts(case, target)
    first_costly = verdict.first_costly(steps, case, target)
    sentence = verdict.verdict(run, causes, target, slowdown if is_slowed_here else None, checked.doubt)
    sentence += verdict.steps_sentence(case, steps, first_costly)
    return Summary(
        engine=name,
        verdict=verdict.NO_WEIGHTS if case.opened.network.seeded_weights else sentence,
        subnormal_ops=run.subnormal_ops,
        projected_slowdown=run.slowdown(target),
        projected_clean_seconds=run.clean_seconds(target),
        measured_slowdown=slowdown,
        measured_interval=(own.slowdown.low, own.slowdown.high) if own and own.slowdown else None,
        seconds=own.seconds if own else None,
        engine_seconds={engine: measured.times[engine].seconds for engine in slowdowns},
        engine_slowdowns=slowdowns,
        worst_step=case.sample.step,
        first_costly_step=first_costly,
        hardware_ops=checked.hardware_ops,
        untrapped_ops=checked.untrapped_ops,
        flushed=options.flushed,
    )


def _check_comparable(opened: OpenedModel, samples: Samples, options: Options) -> None:
    """Refuses a --baseline that was made in another engine or on inputs of other shapes."""
    if options.baseline:
        shapes = [_shapes(sample) for sample in samples.samples]
        options.baseline.check_setting(opened.engine, options.backward, options.generate or 0, shapes)


def _compare_with_baseline(case: CountedModel, options: Options) -> tuple[list[Finding], list[str]]:
    """Findings and notes on how the model's work grew. Raises LayerlagError if it can't be compared."""
    if not options.baseline:
        return [], []
    _check_comparable(case.opened, case.samples, options)
    run = _counted_like(options.baseline, case, options.target.lanes)
    options.baseline.check_skipped([layer.layer for layer in run.plan.graph.skipped])
    return compare_work(layer_table(run, options.target, None, {}), options.baseline, options.max_growth)


def _counted_like(baseline: Baseline, case: CountedModel, lanes: int) -> CountedRun:
    """The model counted on the baseline's input, at its vector width, and by its kind of analysis."""
    fitting = [sample for sample in case.samples.samples if baseline.has_shapes(_shapes(sample))]
    sample = next((sample for sample in fitting if sample.source == baseline.input), fitting[0])
    # A module is simulated on its ONNX export where hardware can't count, and is otherwise counted as it
    # runs. The two give different figures, so use the baseline's method.
    analysis = choose_analysis(case.opened, by_runs=not baseline.simulated)
    if type(analysis) is type(case.analysis) and sample is case.sample and lanes == baseline.lanes:
        return case.run
    return next(analysis.count_each([sample], baseline.lanes))


def _shapes(sample: Sample) -> dict[str, tuple[int, ...]]:
    return shapes_of(sample.feeds)


def time_in(case: CountedModel, engine: Deployment, measured: Measurements, flushed: bool = False) -> None:
    announce(f"Timing in {engine.engine}")
    try:
        timer = time_flushed if flushed else partial(time_model, affected=case.run.subnormal_ops > 0)
        measured.times[engine.engine] = engine.call(timer, case.run.feeds)
    except CannotRun as error:
        measured.notes.append(f"The whole model was not timed in {engine.engine}: {error}.")


def measure_further(case: CountedModel, options: Options, machine: Machine, measured: Measurements) -> None:
    """Adds the advice, the times in other engines and the replays to `measured`."""
    _measure_padding(case, options, measured)
    _measure_graph(case, options, machine, measured)
    in_torch = _module_advice(case, measured, options)
    # Findings about the module replace those about its export.
    codes = {finding.code for finding in in_torch.findings}
    measured.findings = [*in_torch.findings, *(item for item in measured.findings if item.code not in codes)]
    measured.notes += in_torch.notes
    gains_here = any(finding.severity == "advice" for finding in measured.findings)
    if gains_here and case.run.is_problem(options.target) and measured.flushing(options) is Flushing.OFF:
        measured.notes.append(
            "The measured gains are for this CPU, where subnormals don't slow the model. "
            f"On {options.target.name}, expect them only once the subnormals are gone."
        )
    if explanation := measured.explanation:
        experiments = in_torch.experiments + explanation.experiments
        measured.explanation = replace(explanation, experiments=experiments)


def _measure_graph(case: CountedModel, options: Options, machine: Machine, measured: Measurements) -> None:
    """Adds the advice and replays that need an ONNX graph, and the time in the model's own framework."""
    exported, notes = case.analysis.graph_for_advice(case, options)
    measured.notes += notes
    if exported is None:
        return
    own_run, case, run, opened = case.run, exported, exported.run, case.opened
    deployed = None
    if run.readings and opened.engine != DEFAULT_ENGINE:
        with case.deployed(DEFAULT_ENGINE, timed=True) as engine:
            time_in(case, engine, measured)
        own = measured.times.get(opened.engine, ModelTime(0.0, None))
        deployed = ProfiledModel(own_run, own.profile or NO_PROFILE, own.seconds, machine, opened.engine)
        measured.notes.append(
            f"The times of the model and its layers were measured in {opened.engine}. "
            f"Rewrites were measured on its ONNX graph in {DEFAULT_ENGINE}."
        )
    if (time := measured.times.get(DEFAULT_ENGINE)) and time.profile:
        flushing = measured.flushing(options)
        model = ProfiledModel(run, time.profile, time.seconds, machine, deployed=deployed, flushing=flushing)
        _explain(case, model, options, measured)
    engines = [DEFAULT_ENGINE, *options.engines]
    engines += [opened.engine] if "layers" in ENGINES[opened.engine].runs else []
    if opened.home_engine != opened.engine and _time_in_home_engine(case, options, measured):
        engines.append(opened.home_engine)
    if run.affected:
        slowed = machine.has_penalty or any(
            t.slowdown and t.slowdown.low > 1 for t in measured.times.values()
        )
        measured.replays, notes = replay_affected(run, engines, slowed, options)
        measured.notes += notes


def _fallback_finding(engine: str, notes: Sequence[str]) -> Iterator[Finding]:
    """The verdict is then not for the configuration that the user gets by default."""
    if uses_fallback(engine):
        yield Finding(
            kind="runtime",
            code="engine-fallback",
            severity="suspect",
            headline=f"{engine} can't run this model in its default configuration",
            message=" ".join(
                [f"The counts and times hold only for the way in which {engine} ran it here.", *notes]
            ),
        )


def _slowdown_findings(measured: Measurements, opened: OpenedModel, projected: float) -> Iterator[Finding]:
    """A finding for each of the user's engines in which flushing gains more than the counts explain."""
    for engine, time in measured.times.items():
        if engine not in (opened.engine, opened.home_engine):
            continue
        if time.read_a_subnormal and time.slowdown and projected < PROBLEM_SLOWDOWN <= time.slowdown.low:
            recipe = load_engine(engine).recipe_for(opened.model.checkpoint.format)
            yield Finding(
                kind="subnormal",
                code="measured-slowdown",
                severity="suspect",
                message=f"Flush-to-zero makes {engine} a measured {times(time.slowdown.value)} faster here, "
                "which is more than the count explains.",
                fix=f"Diagnose with --target host, or turn on flush-to-zero:\n{recipe}",
            )


def _explain(case: CountedModel, model: ProfiledModel, options: Options, measured: Measurements) -> None:
    samples = sorted(case.samples.samples, key=lambda sample: sample is not case.sample)
    is_for_optimize = case.opened.engine == DEFAULT_ENGINE and not case.opened.source.is_live
    optimize = OptimizeArguments(case.opened, samples, options) if is_for_optimize else None
    try:
        measured.explanation, findings = explain(
            model, case.sample.conversions, options.caller, options.thorough, optimize
        )
    except Exception as error:  # an odd graph must not cost the user the verdict on subnormals
        if os.environ.get("LAYERLAG_DEBUG"):
            raise
        measured.notes.append(
            f"The advice on the graph was left out, because of a {type(error).__name__}: {error}."
        )
        return
    measured.findings += findings


def _module_advice(case: CountedModel, measured: Measurements, options: Options) -> ModuleAdvice:
    """Advice about a torch module. It is given only for inference, and only if the module runs in torch."""
    opened, own = case.opened, measured.times.get(case.opened.engine)
    if not own or options.backward or opened.engine != opened.source.engine:
        return ModuleAdvice()
    operators = {each.step.layer: each.step.op_type for each in case.run.readings if len(each.shape) > 3}
    module = ModuleProfile(
        source=opened.source,
        sample=case.sample,
        seconds=own.seconds,
        spatial_share=spatial_share(operators, own.profile),
        weight_bytes=sum(x.size * x.dtype.itemsize for x in opened.model.checkpoint.tensors.values()),
        export_seconds=export.seconds if (export := measured.times.get(DEFAULT_ENGINE)) else None,
        flushing=measured.flushing(options),
    )
    with case.deployed() as engine:
        return advise_module(module, engine, options)


def _measure_padding(case: CountedModel, options: Options, measured: Measurements) -> None:
    feeds, name = case.run.feeds, case.opened.engine
    if name not in measured.times or not (batch := padded_batch(feeds)):
        return
    measured.padding = batch.waste(measured.times[name].seconds)
    if batch.share >= NOTABLE:
        announce("Timing the batch without its padding")
        try:
            with case.deployed() as engine:
                speedup = engine.call(time_unpadded, feeds, batch, measured.flushing(options))
                finding = padding_finding(batch, name, speedup)
        except CannotRun as error:
            finding = padding_finding(batch, name, str(error))
        measured.findings.append(finding)


def _time_in_home_engine(case: CountedModel, options: Options, measured: Measurements) -> bool:
    """Times the model in the framework that wrote it, and returns whether it could be run there."""
    home = case.opened.home_engine
    if not is_installed(home):
        return False
    if too_wide(case.run, case.run.plan.steps, options):
        measured.notes.append(f"The model was not timed in {home}, {TO_SAVE_MEMORY}")
        return False
    with optional_engine(home, measured.notes), case.deployed(home) as engine:
        time_in(case, engine, measured)
        measured.notes += engine.notes if uses_fallback(home) else []
        return True
    return False


def _check_and_time(case: CountedModel, options: Options) -> tuple[CheckedCount, Measurements]:
    """Checks the count in the model's engine and times the model there, with a single load."""
    measured = Measurements()
    with case.deployed(timed=options.measure) as engine:
        checked = add_untrapped(check_on_hardware(case, engine, options), options)
        if options.measure and case.run.readings:
            time_in(checked.case, engine, measured, checked.flushes)
        measured.notes += engine.notes
    return checked, measured


def _deployment_row(checked: CheckedCount, measured: Measurements, options: Options) -> DeploymentSummary:
    run, engine = checked.case.run, checked.case.opened.engine
    time = measured.times.get(engine)
    return DeploymentSummary(
        engine=engine,
        flushed=options.flushed,
        subnormal_ops=run.subnormal_ops,
        projected_slowdown=run.slowdown(options.target),
        seconds=time.seconds if time else None,
        lanes=checked.lanes,
        basis=checked.basis,
        max_output_change=checked.flush_change,
        target_ops=None if run.lane_factor == 1 else round(run.subnormal_ops * run.lane_factor),
    )


@dataclass
class OtherDeployments:
    """The rows, findings and notes for engines other than the one that the verdict is about."""

    rows: list[DeploymentSummary] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, source: Source, engine: str, options: Options) -> CheckedCount:
        opened = OpenedModel(source, engine)
        case = choose_analysis(opened).count(opened.samples(options), options.target.lanes)
        checked, measured = _check_and_time(case, options)
        self.rows.append(_deployment_row(checked, measured, options))
        self.notes += measured.notes
        if checked.doubt:
            self.notes.append(f"layerlag could not check this model in {engine}: {checked.doubt}.")
        return checked


def _other_deployments(case: CountedModel, options: Options) -> OtherDeployments:
    """Checks each --deploy engine after the first, and the first engine's alternative configuration."""
    others, source, engine = OtherDeployments(), case.opened.source, case.opened.engine
    for name in options.deployed[1:]:
        others.add(source, name, options)
    alternative = load_engine(engine).alternative
    if alternative and alternative not in options.deployed and not options.flushed:
        with optional_engine(alternative, others.notes):
            checked = others.add(source, alternative, options)
            others.notes.append(
                f"The verdict is for {engine}. To get it for {alternative}, use --deploy {alternative}."
            )
            if checked.case.run.is_problem(options.target) and not case.run.is_problem(options.target):
                others.findings.append(_slower_elsewhere(checked, options))
    return others


def _check_export(
    case: CountedModel, measured: Measurements, options: Options, others: OtherDeployments
) -> None:
    """A fast module may be slow as ONNX, where folding BatchNorm multiplies tiny weights into subnormals."""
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
    step = _clean_step(checked.case, options)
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
