"""Chooses thresholds, writes the cleaned model and recounts it. Runs in the onnxruntime worker."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from layerlag.diagnose.analysis import verdict
from layerlag.diagnose.analysis.causes import trace_causes
from layerlag.diagnose.analysis.guards import guard_tensors, padded_variances
from layerlag.diagnose.analysis.heap import tight_heap
from layerlag.diagnose.analysis.plan import Plan, make_plan
from layerlag.diagnose.analysis.proof import compare_models, generated_inputs
from layerlag.diagnose.analysis.study import Study, Subject, study
from layerlag.diagnose.analysis.survey import survey
from layerlag.diagnose.analysis.suspects import suspects
from layerlag.diagnose.analysis.thresholds import find_thresholds
from layerlag.diagnose.analysis.walk import SMALL
from layerlag.diagnose.changes import Cleaned, can_clean, changes_made
from layerlag.diagnose.formats import write_cleaned
from layerlag.diagnose.inputs import Sample, generate_like
from layerlag.diagnose.options import Options
from layerlag.diagnose.progress import announce
from layerlag.diagnose.render.text import counted
from layerlag.diagnose.source import Source
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.floatbits import smallest_normal

# Unoptimised, the engine has no blocked layout, and that is the width at which the count has none either.
_UNOPTIMISED_LANES = 4


@tight_heap()
def clean_into(
    source: Source, options: Options, threshold: float | None, out: Path, prove: bool = True
) -> Cleaned:
    """Write the cleaned copy at `out`. Without `prove`, the caller compares the outputs in its own engine."""
    subject, lanes = Subject(source, tiles=True), options.target.lanes
    before = study(subject, subject.samples(options), lanes)
    _check_provable(before, options)
    if threshold is None:
        thresholds, files, after = _search(before, lanes, out)
    else:
        thresholds = dict.fromkeys(_cleanable(before), threshold)
        files, after = _write_and_recount(before, thresholds, lanes, out)
    changes = changes_made(subject.model.checkpoint, thresholds)
    causes = trace_causes(after.survey, after.subject.model.checkpoint, lanes)
    cure = (
        "Use a higher --threshold, or none."
        if threshold is not None
        else "Turn on flush-to-zero, or try --threshold."
    )
    samples = [*before.samples.samples, *generated_inputs(before.sample)]
    proof = compare_models(subject, after.subject if changes else subject, samples) if prove else None
    return Cleaned(
        files=files,
        changes=changes,
        ops_before=before.survey.subnormal_ops,
        ops_after=after.survey.subnormal_ops,
        findings=verdict.arithmetic_findings(after.survey, causes, options.target, cure, subject.engine),
        notes=_notes(before),
        proof_inputs=[] if prove else samples,
        proof=proof,
    )


def _check_provable(before: Study, options: Options) -> None:
    ran, name = before.survey, before.subject.source.name
    reason = "".join(f" ({layer.layer}: {layer.reason})" for layer in ran.plan.graph.skipped[:1])
    if not any(reading.step.node.share for reading in ran.readings):
        raise LayerlagError(f"{name}: no layer can run{reason}, so no cleaning can be proven.")
    if ran.partial and not options.allow_partial:
        raise LayerlagError(
            f"{name} was not cleaned: some layers with weights can't run{reason}, "
            "so the real outputs can't be "
            "checked. To clean and prove the part that runs, add --allow-partial."
        )


def _search(before: Study, lanes: int, out: Path) -> tuple[dict[str, float], list[Path], Study]:
    """Searches on the worst input, and then on any other that the result leaves with something to cure."""
    thresholds: dict[str, float] = {}
    if first := _first_affected(before):
        thresholds = _raised(thresholds, before, first)
    files, after = _write_and_recount(before, thresholds, lanes, out)
    written = thresholds
    for sample in _others_affected(after, first) if first else ():
        if _curable(before.subject, sample, thresholds, lanes):
            thresholds = _raised(thresholds, before, sample)
    if thresholds != written:
        files, after = _write_and_recount(before, thresholds, lanes, out)
    return thresholds, files, after


def _raised(thresholds: Mapping[str, float], before: Study, sample: Sample) -> dict[str, float]:
    """`thresholds`, raised to what this input needs."""
    plan = before.survey.plan if sample is before.sample else _runnable_plan(before.subject, sample)
    found = find_thresholds(plan, sample.feeds)
    found = {**_idle_variances(before), **found} if found else {}
    return {**thresholds, **{name: max(found[name], thresholds.get(name, 0.0)) for name in found}}


def _others_affected(after: Study, searched: Sample) -> list[Sample]:
    """The user's inputs that still have subnormal arithmetic, and an unseen one that may."""
    pairs = zip(after.counts, after.samples.samples, strict=True)
    return [*(sample for ops, sample in pairs if ops and sample is not searched), generate_like(searched, 1)]


def _curable(subject: Subject, sample: Sample, thresholds: Mapping[str, float], lanes: int) -> bool:
    """Whether cleaning everything would remove more than these thresholds do."""
    stage = f"Counting on {sample.source}"
    now = survey(subject.plan(sample.feeds), sample.feeds, lanes, stage, thresholds)
    if not now.subnormal_ops:
        return False
    everything = dict.fromkeys(suspects(now.plan, now.plan), SMALL)
    return survey(now.plan, sample.feeds, lanes, stage, everything).subnormal_ops < now.subnormal_ops


def _idle_variances(before: Study) -> dict[str, float]:
    """Their subnormals cost nothing, but they raise the FPU's flag, which tests of a cleaned model watch."""
    tensors = before.subject.model.checkpoint.tensors
    names = padded_variances(before.subject.lowered(before.sample.feeds))
    names -= before.survey.plan.unseen
    return {name: smallest_normal(tensors[name].dtype) for name in names if can_clean(tensors[name])}


def _runnable_plan(subject: Subject, sample: Sample) -> Plan:
    return survey(subject.plan(sample.feeds), sample.feeds, _UNOPTIMISED_LANES).plan


def _first_affected(before: Study) -> Sample | None:
    """An input with subnormal arithmetic, whether BatchNorm is folded or not."""
    if before.survey.subnormal_ops:
        return before.sample
    for sample in before.samples.samples:
        plan = before.subject.plan(sample.feeds)
        other = make_plan(plan.graph, not plan.folds, plan.executor)
        if survey(other, sample.feeds, _UNOPTIMISED_LANES, "Counting with and without folding").subnormal_ops:
            return sample
    return None


def _write_and_recount(
    before: Study, thresholds: Mapping[str, float], lanes: int, out: Path
) -> tuple[list[Path], Study]:
    announce("Writing the cleaned copy")
    shutil.rmtree(out.parent)  # what an earlier search wrote
    out.parent.mkdir()
    files = write_cleaned(before.subject.model, thresholds, out)
    reloaded = Subject(before.subject.source.with_weights(out), tiles=True)
    return files, study(reloaded, before.samples, lanes) if thresholds else replace(before, subject=reloaded)


def _cleanable(before: Study) -> set[str]:
    plan, tensors = before.survey.plan, before.subject.model.checkpoint.tensors
    guards = guard_tensors(before.subject.lowered(before.sample.feeds)) | plan.unseen
    read = {tensor for step in plan.steps for tensor in plan.tensors(step)} - guards
    return {name for name in read if can_clean(tensors[name])}


def _notes(before: Study) -> list[str]:
    notes = before.notes()
    if before.samples.synthetic:
        notes.append("The inputs were synthetic. Real ones, given with --input, make a stronger proof.")
    if skipped := before.survey.plan.graph.skipped:
        notes.append(
            f"{counted(len(skipped), 'layer')} could not run, "
            f"from {skipped[0].layer} on ({skipped[0].reason}). "
            "The outputs were compared up to there."
        )
    return notes
