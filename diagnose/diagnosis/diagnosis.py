"""Builds the report of `diagnose`: counts, causes, times, advice and findings.

What is counted is stalls: instructions that take an Intel CPU's slow path on a subnormal. A case is a model
with its counts, and the target is the CPU for which slowdowns are projected. An engine is a library that runs
models. This file runs in the onnxruntime worker process.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from layerlag.diagnose.advice.baseline import Baseline
from layerlag.diagnose.advice.breakdown import breakdown_of
from layerlag.diagnose.advice.regression import compare_work
from layerlag.diagnose.base.wording import times
from layerlag.diagnose.diagnosis.layers import layer_table
from layerlag.diagnose.diagnosis.measuring import (
    Measurements,
    check_and_time,
    engines_starting,
    measure_further,
)
from layerlag.diagnose.diagnosis.other_engines import (
    check_export,
    clean_step,
    deployment_row,
    other_deployments,
)
from layerlag.diagnose.diagnosis.replay import export_layer
from layerlag.diagnose.diagnosis.step_times import with_step_times
from layerlag.diagnose.engines.registry import load_engine, require, uses_fallback
from layerlag.diagnose.execution.opened_model import OpenedModel
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.formats.source import Source
from layerlag.diagnose.inputs import Samples
from layerlag.diagnose.model.values import shapes_of
from layerlag.diagnose.report.base import SEVERITIES, Finding
from layerlag.diagnose.report.diagnosis import Cause, Diagnosis, Inputs, Summary
from layerlag.diagnose.report.targets import PROBLEM_SLOWDOWN
from layerlag.diagnose.subnormals import verdict
from layerlag.diagnose.subnormals.analysis import choose_analysis, open_analysis
from layerlag.diagnose.subnormals.counted_model import CheckedCount, CountedModel, CountedRun
from layerlag.probes.machine import Machine


def diagnose_source(source: Source, options: Options, machine: Machine) -> Diagnosis:
    require(options.all_engines)
    analysis = open_analysis(source, options)
    samples = analysis.opened.samples(options)
    _check_comparable(analysis.opened, samples, options)
    case = analysis.count(samples, options.target.lanes)
    return with_step_times(diagnose_case(case, options, machine), case, options)


def diagnose_case(case: CountedModel, options: Options, machine: Machine) -> Diagnosis:
    grown, baseline_notes = _compare_with_baseline(case, options)
    checked, measured = check_and_time(case, options)
    others = other_deployments(case, options)
    target, case, opened = options.target, checked.case, case.opened
    run, checkpoint = case.run, opened.model.checkpoint
    with engines_starting(case, options, machine):
        causes = checked.causes()
    exported = []
    if options.export:
        runnable = case.on_graph(target.lanes).run
        exported = [export_layer(runnable, options.export, options.export_layer, target.argument)]
    if options.measure:
        measure_further(case, options, machine, measured)
        check_export(case, measured, options, others)
    own = measured.times.get(opened.engine)
    clean = clean_step(case, options)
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
    if options.threads > 1 and own:
        notes.append(
            f"Whole models were timed on {options.threads} threads and layers on one; counts and projections "
            "are for one core. The comparison with flush-to-zero was timed on one thread too."
        )
    layers = layer_table(run, target, own.profile if own else None, measured.replays)
    if not case.analysis.layers_match_engine:  # the FP flags are from onnxruntime, not the user's engine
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
            opened.engine,
            layers,
            own,
            machine,
            findings,
            measured.explanation,
            measured.padding,
            run.partial,
            channels_last=bool((native := opened.network.native_graph) and native.channel_axis == -1),
        ),
        deployments=[deployment_row(checked, measured, options), *others.rows],
        steps=verdict.step_counts(case, target),
    )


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
    # `slowdown` compares runs with and without flush-to-zero. Stalls that raise no trap are in library code
    # that ignores that mode, so they slow both runs and `slowdown` misses them.
    is_slowed_here = is_slowed_here and not checked.untrapped_ops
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
        seconds=measured.seconds_in(name),
        threads=options.threads,
        one_thread_seconds=own.seconds if own else None,
        engine_seconds={engine: seconds for engine in slowdowns if (seconds := measured.seconds_in(engine))},
        engine_slowdowns=slowdowns,
        worst_step=case.sample.step,
        first_costly_step=first_costly,
        hardware_ops=checked.hardware_ops,
        untrapped_ops=checked.untrapped_ops,
        flushed=options.flushed,
    )


def _check_comparable(opened: OpenedModel, samples: Samples, options: Options) -> None:
    """Refuses a --baseline whose engine, --backward, --generate or input shapes differ from this run's."""
    if options.baseline:
        shapes = [shapes_of(sample.feeds) for sample in samples.samples]
        options.baseline.check_setting(opened.engine, options.backward, options.generate or 0, shapes)


def _compare_with_baseline(case: CountedModel, options: Options) -> tuple[list[Finding], list[str]]:
    """Findings and notes on how the model's work grew. Raises LayerlagError if it can't be compared."""
    if not options.baseline:
        return [], []
    _check_comparable(case.opened, case.samples, options)
    run = _count_like(options.baseline, case, options.target.lanes)
    options.baseline.check_skipped([layer.layer for layer in run.plan.graph.skipped])
    return compare_work(layer_table(run, options.target, None, {}), options.baseline, options.max_growth)


def _count_like(baseline: Baseline, case: CountedModel, lanes: int) -> CountedRun:
    """Counts with the baseline's vector width and method, on its input or else on one of the same shapes."""
    fitting = [sample for sample in case.samples.samples if baseline.has_shapes(shapes_of(sample.feeds))]
    sample = next((sample for sample in fitting if sample.source == baseline.input), fitting[0])
    # A torch module can be counted as it runs, or by simulating its ONNX export. Their figures differ.
    analysis = choose_analysis(case.opened, by_runs=not baseline.simulated)
    if type(analysis) is type(case.analysis) and sample is case.sample and lanes == baseline.lanes:
        return case.run
    return next(analysis.count_each([sample], baseline.lanes))


def _fallback_finding(engine: str, notes: Sequence[str]) -> Iterator[Finding]:
    """Warns if the engine failed in its default configuration, so that the report is about another one."""
    if uses_fallback(engine):
        yield Finding(
            kind="runtime",
            code="engine-fallback",
            severity="suspect",
            headline=f"{engine} can't run this model in its default configuration",
            message=" ".join(
                [f"{engine} ran the model with other settings, so your counts and times may differ.", *notes]
            ),
        )


def _slowdown_findings(measured: Measurements, opened: OpenedModel, projected: float) -> Iterator[Finding]:
    """A finding for each of the user's engines whose measured slowdown is a problem, if `projected` isn't."""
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
