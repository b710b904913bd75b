"""`clean`'s search and proof, as thresholds for a graph. Runs in onnxruntime's worker."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from layerlag.diagnose.base.scratch import scratch_folder
from layerlag.diagnose.engines.registry import DEFAULT_ENGINE
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.execution.subject import subject_for
from layerlag.diagnose.formats.source import Source
from layerlag.diagnose.report.base import Finding
from layerlag.diagnose.report.cleaning import Change
from layerlag.diagnose.subnormals.cure.changes import DEFAULT_TOLERANCE
from layerlag.diagnose.subnormals.cure.search import clean_into
from layerlag.diagnose.subnormals.survey import projected_slowdown
from layerlag.diagnose.subnormals.worst_case import worst_case

# New stalls that are projected to cost less than this are not worth a second cleaning.
_NEGLIGIBLE = 0.01


@dataclass(frozen=True)
class Stalls:
    ops: int
    slowdown: float  # projected


@dataclass(frozen=True)
class Cure:
    before: Stalls
    after: Stalls
    changes: Sequence[Change] = ()
    findings: Sequence[Finding] = ()  # what remains
    refusal: str | None = None

    @property
    def thresholds(self) -> dict[str, float]:
        return {change.tensor: change.threshold for change in self.changes}


def cure(source: Source, options: Options, engine: str, tolerance: float, known: int | None = None) -> Cure:
    """`known` is a count that was already found incurable, and so is no reason to search again."""
    simulated = engine == DEFAULT_ENGINE
    # Naming the simulated engine would have the hardware count too, which takes far longer.
    options = replace(options, deploy=None if simulated and not source.engine else engine)
    subject, target = subject_for(source, options, tiles=True), options.target
    survey = worst_case(subject, subject.samples(options), target.lanes).survey

    def stalls(ops: int) -> Stalls:
        return Stalls(ops, projected_slowdown(target, ops, survey.clean_seconds(target)))

    found = stalls(survey.subnormal_ops)
    settled = not found.ops if known is None else found.slowdown < stalls(known).slowdown + _NEGLIGIBLE
    if settled and simulated:
        return Cure(found, found)
    tolerance = min(tolerance, DEFAULT_TOLERANCE)
    with scratch_folder() as folder:
        (folder / "cleaned").mkdir()
        copy = folder / "cleaned" / subject.model.checkpoint.path.name
        cleaned = clean_into(source, options, None, copy, tolerance)
    before, change = stalls(cleaned.ops_before), cleaned.proof.max_output_change
    if cleaned.changes and change > tolerance:
        return Cure(before, before, refusal=f"it moves an output by {change:.2g} of its size")
    return Cure(before, stalls(cleaned.ops_after), cleaned.changes, cleaned.findings)
