"""Cleans a model that can be run: finds thresholds, writes a copy with smaller values zeroed, and checks it.

Stalls (instructions that take an Intel CPU's slow path on a subnormal) are counted before and after, by a
simulation or by floating-point traps. An engine is an inference library, such as onnxruntime or torch. This
module imports onnxruntime, so it is used only in a worker process.
"""

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from layerlag.diagnose.base.memory import tight_heap
from layerlag.diagnose.base.wording import counted
from layerlag.diagnose.cleaning.changes import Cleaned, NotRun, changes_made, load_only
from layerlag.diagnose.cleaning.cleaner import CleanedCopy, Cleaner
from layerlag.diagnose.cleaning.graph_cleaner import GraphCleaner, TracedModuleCleaner
from layerlag.diagnose.cleaning.run_cleaner import ModuleCleaner, NativeFileCleaner, find_guarded_subnormals
from layerlag.diagnose.engines.live_source import ModuleSource
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.engines.registry import is_installed, load_engine, require
from layerlag.diagnose.engines.runner import can_trap
from layerlag.diagnose.execution.constants import Thresholds
from layerlag.diagnose.execution.opened_model import OpenedModel, open_for_engine
from layerlag.diagnose.execution.options import DEFAULT_TOLERANCE, Options
from layerlag.diagnose.execution.walk import SMALL
from layerlag.diagnose.experiments.agreement import Agreement
from layerlag.diagnose.experiments.segments import loaded
from layerlag.diagnose.formats import write_cleaned
from layerlag.diagnose.formats.source import Source
from layerlag.diagnose.report.base import Finding
from layerlag.diagnose.subnormals import verdict
from layerlag.diagnose.subnormals.analysis import choose_analysis
from layerlag.diagnose.subnormals.counted_model import Analysis, CheckedCount, CountedModel
from layerlag.diagnose.subnormals.hardware_check import check_on_hardware, lane_notes
from layerlag.diagnose.subnormals.run_analysis import ModuleAnalysis, NativeFileAnalysis
from layerlag.diagnose.subnormals.suspects import native_guards
from layerlag.diagnose.subnormals.untrapped import UntrappedCount, add_untrapped
from layerlag.kernels.errors import LayerlagError

# An Analysis is a way to count stalls. The ones not listed here use an ONNX graph, and get a GraphCleaner.
_CLEANERS: dict[type[Analysis], type[Cleaner]] = {
    ModuleAnalysis: ModuleCleaner,
    NativeFileAnalysis: NativeFileCleaner,
}


def clean_if_runnable(
    source: Source, options: Options, threshold: float | None, out: Path, tolerance: float
) -> Cleaned | NotRun:
    """Like `clean_into`, but may return NotRun for a TFLite, OpenVINO or ncnn file that can't be run here.

    It never does so if the user gave an engine, inputs, a shape or --state.
    """
    engines, model = options.deployed, source.open()
    if not engines and model.network and model.network.native_graph and (own := model.network.engine):
        # Some engines flush subnormals by default, and would show no stall. Use a configuration that doesn't.
        engines = [load_engine(own).alternative or own]
        asked_to_run = options.inputs is not None or options.shape or options.fed_back
        if not asked_to_run and (reason := _why_not_runnable(source, options, engines[0])):
            return NotRun(reason, frozenset(native_guards(model)), find_guarded_subnormals(model))
    del model  # `clean_into` opens it again
    return clean_into(source, options, threshold, out, tolerance, engines)


@tight_heap()
def clean_into(
    source: Source,
    options: Options,
    threshold: float | None,
    out: Path,
    tolerance: float = DEFAULT_TOLERANCE,
    engines: Sequence[str] | None = None,
) -> Cleaned:
    """Writes the cleaned copy at `out`, whose folder must hold nothing else, and compares the outputs.

    The stalls are counted by traps in each of `engines`, which by default are those given with --deploy. The
    caller must discard the copy unless `agreement.holds` is true in the result.
    """
    engines = options.deployed if engines is None else engines
    require(engines)
    cleaner = _open_cleaner(source, options, next(iter(engines), None), tolerance, out)
    original, recipe = cleaner.original, cleaner.original.opened.recipe

    def final_count(case: CountedModel) -> CheckedCount:
        checked = _count_in_hardware(case, options) if engines else CheckedCount(case, options.target.lanes)
        return add_untrapped(checked, options)

    ops_before = final_count(original).case.run.subnormal_ops
    if threshold is None:
        copy = cleaner.search()
    else:
        asked = changes_made(cleaner.checkpoint, dict.fromkeys(cleaner.cleanable(), threshold))
        copy = cleaner.write(cleaner.make_safe({change.tensor: threshold for change in asked}))
    left = final_count(copy.counted)
    # The search misses stalls if the engine runs other layers than the simulation does, or if the stalls
    # raise no trap. In those cases, also clean the weights that the final count blames.
    is_beyond_search = not original.analysis.layers_match_engine or isinstance(left, UntrappedCount)
    if threshold is None and is_beyond_search and left.case.run.subnormal_ops:
        names = [cause.tensor for cause in left.causes() if cause.kind == "weight"]
        level = left.least_threshold(names) if names and isinstance(left, UntrappedCount) else SMALL
        blamed = {name: max(level, copy.thresholds.get(name, 0.0)) for name in names}
        if (raised := cleaner.make_safe(copy.thresholds | blamed)) != copy.thresholds:
            copy = cleaner.write(raised)
            left = final_count(copy.counted)
    thresholds, agreement = _check_outputs(cleaner, copy, threshold is not None, out)
    withheld = cleaner.withheld(copy.thresholds)
    if withheld:
        fix = f"Zeroing these values might change the outputs. Turn on flush-to-zero:\n{recipe}"
    elif threshold is None:
        fix = "Turn on flush-to-zero, or try --threshold."
    else:
        fix = "Use a higher --threshold, or leave it out so that layerlag searches for one."
    copied = copy.counted.opened.source
    # An engine that flushes subnormals to zero has no stalls, which says nothing about other engines.
    shows_cost = cleaner.can_count() and not (
        original.run.partial or load_engine(original.opened.engine).flushes
    )
    return Cleaned(
        files=copy.files,
        changes=changes_made(cleaner.checkpoint, thresholds),
        withheld=withheld,
        agreement=agreement,
        other_inputs=cleaner.describe_other_inputs(),
        engine=original.opened.engine,
        can_count=cleaner.can_count(),
        ops_before=ops_before,
        ops_after=left.case.run.subnormal_ops,
        clean_seconds=original.run.clean_seconds(options.target) / original.run.lane_factor,
        findings=_remaining_stalls(left, options, fix) if agreement.holds else [],
        notes=[
            *_notes(original),
            *left.notes,
            *(_compare_counts(source, copied, engine, options) for engine in engines[1:]),
        ],
        checked=frozenset(cleaner.checked_tensors() - cleaner.lookup_tables() if shows_cost else ()),
    )


def _open_cleaner(
    source: Source, options: Options, engine: str | None, tolerance: float, out: Path
) -> Cleaner:
    """Counts the original model's stalls, and chooses how to clean it."""
    original, lanes = _count_original(source, options, engine), options.target.lanes
    run = original.run
    reason = "".join(f" ({layer.layer}: {layer.reason})" for layer in run.plan.graph.skipped[:1])
    if not any(reading.step.node.share for reading in run.readings):
        raise LayerlagError(f"{source.name}: no layer can run{reason}, so no cleaning can be checked.")
    if run.partial and not options.allow_partial:
        raise LayerlagError(
            f"{source.name} was not cleaned: some layers with weights can't run{reason}, so its outputs "
            "can't be checked. To clean and check the part that runs, add --allow-partial."
        )
    on_graph = TracedModuleCleaner if source.is_live else GraphCleaner
    return _CLEANERS.get(type(original.analysis), on_graph)(original, tolerance, lanes, out)


def _count_original(source: Source, options: Options, engine: str | None) -> CountedModel:
    """Counts the stalls, for a torch module in its ONNX export if possible.

    With a graph, the cleaner can estimate how far the outputs would move on inputs that were not run.
    """

    def count(by_runs: bool) -> CountedModel:
        opened = open_for_engine(source, options, not by_runs, engine)
        return choose_analysis(opened, by_runs).count(opened.samples(options), options.target.lanes)

    if not (isinstance(source, ModuleSource) and engine in (None, source.engine) and can_trap()):
        return count(by_runs=False)
    with suppress(LayerlagError):
        if source.exports and (exported := count(by_runs=False)).run.readings and not exported.run.partial:
            return exported
    return count(by_runs=True)


def _check_outputs(
    cleaner: Cleaner, copy: CleanedCopy, user_chose: bool, out: Path
) -> tuple[Thresholds, Agreement]:
    """Returns the thresholds to report, and how well the outputs then agree with the original's.

    Normally these are the copy's thresholds. But if the user chose the threshold, or if nothing could safely
    be cleaned, the model is also run with the thresholds that were rejected as unsafe. If its outputs then
    move too far, that result is returned, so that `clean` fails and shows the change.
    """
    if cleaner.rejected and (user_chose or not copy.thresholds):
        wanted, opened = copy.thresholds | cleaner.rejected, cleaner.original.opened
        with tempfile.TemporaryDirectory(dir=out.parent) as folder:
            write_cleaned(opened.model, wanted, trial := Path(folder, out.name))
            agreement = cleaner.compare(loaded(opened.with_source(opened.source.with_weights(trial))))
        if not agreement.holds:
            return wanted, agreement
    return copy.thresholds, cleaner.check(copy)


def _count_in_hardware(case: CountedModel, options: Options) -> CheckedCount:
    with case.deployed() as engine:
        checked = check_on_hardware(case, engine, options)
    notes = checked.notes
    if checked.hardware_ops is not None:
        notes = [f"The hardware counted the stalls in {engine.engine}.", *lane_notes(options.target)]
    return replace(checked, notes=[*notes, *engine.notes])


def _compare_counts(original: Source, cleaned: Source, engine: str, options: Options) -> str:
    def count(source: Source) -> int:
        opened = OpenedModel(source, engine, tiles=True)
        case = choose_analysis(opened, by_runs=False).count(opened.samples(options), options.target.lanes)
        return _count_in_hardware(case, options).case.run.subnormal_ops

    return f"In {engine}, subnormal operations went from {count(original):,} to {count(cleaned):,}."


def _remaining_stalls(left: CheckedCount, options: Options, fix: str) -> list[Finding]:
    run, causes, recipe = left.case.run, left.causes(), left.case.opened.recipe
    findings = [
        *verdict.arithmetic_findings(run, causes, options.target, fix, recipe),
        *(verdict.unattributed_finding(run, causes, options.target, recipe) if run.unattributed else []),
        *verdict.doubt_finding(left.doubt, recipe),
    ]
    return left.revise_fixes(findings)


def _notes(original: CountedModel) -> list[str]:
    notes = original.notes()
    if original.samples.synthetic:
        notes.append(
            "The inputs were synthetic. For a stronger check, give real ones with --input or --text."
        )
    if skipped := original.run.plan.graph.skipped:
        notes.append(
            f"{counted(len(skipped), 'layer')} could not run, starting at {skipped[0].layer} "
            f"({skipped[0].reason}). The outputs were compared up to there."
        )
    return notes


def _why_not_runnable(source: Source, options: Options, engine: str) -> str | None:
    """Why the model has to be cleaned without being run, or None if it runs.

    A missing engine and an unknown input shape are such reasons. If the engine refuses the model or crashes
    on it, the file may be damaged, so that is an error unless the user gave --allow-partial.
    """
    if not is_installed(engine):
        try:
            require([engine])
        except LayerlagError as error:
            return str(error)
    opened = open_for_engine(source, options, engine=engine)
    try:
        feeds, reason = opened.samples(options).samples[0].feeds, None
    except LayerlagError as error:
        feeds, reason = {}, str(error)
    try:
        with opened.deployed() as deployment:
            if reason and any(spec.usual_shape for spec in opened.network.inputs):
                raise CannotRun(reason)  # the model fails at the input size that its own file gives
            if reason:
                deployment.call(load_only, feeds)
            else:
                deployment.outputs(feeds)
    except (CannotRun, LayerlagError) as error:
        reason = f"{source.name} doesn't run in {engine}: {str(error).rstrip('.')}."
        if not options.allow_partial:
            raise LayerlagError(
                f"{reason} Nothing was written. To clean it unchecked, add --allow-partial."
            ) from None
    return reason
