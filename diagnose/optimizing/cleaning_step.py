"""The cleaning stage of `optimize`: finds the threshold below which each tensor's values can become zero.

This removes stalls, the instructions that take an Intel CPU's slow path on a subnormal. No file is kept. The
code runs in onnxruntime's worker process.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from layerlag.diagnose.base.staging import scratch_folder
from layerlag.diagnose.cleaning.pipeline import clean_into
from layerlag.diagnose.engines.registry import DEFAULT_ENGINE
from layerlag.diagnose.engines.runner import CpuRunner
from layerlag.diagnose.execution.opened_model import OpenedModel
from layerlag.diagnose.execution.options import DEFAULT_TOLERANCE, Options
from layerlag.diagnose.experiments.loaded_model import OnnxModel
from layerlag.diagnose.formats.source import FileSource, Source
from layerlag.diagnose.inputs import Samples
from layerlag.diagnose.report.base import Finding
from layerlag.diagnose.report.cleaning import Change
from layerlag.diagnose.subnormals.analysis import choose_analysis
from layerlag.diagnose.subnormals.counted_model import projected_slowdown

# Cleaning takes as long as hundreds of runs, so for onnxruntime it is skipped below this projected slowdown.
_WORTH_CLEANING = 1.05
# New stalls that add less than this to the projected slowdown are not worth a second cleaning.
_NEGLIGIBLE = 0.01


@dataclass(frozen=True)
class StallCost:
    ops: int  # the number of stalls in one run
    slowdown: float  # as projected for the target CPU


@dataclass(frozen=True)
class CleaningResult:
    before: StallCost
    after: StallCost
    changes: Sequence[Change] = ()
    findings: Sequence[Finding] = ()  # about the stalls that remain
    refusal: str | None = None  # set if cleaning was rejected because it changed the outputs too much

    @property
    def thresholds(self) -> dict[str, float]:
        return {change.tensor: change.threshold for change in self.changes}


NO_STALLS = CleaningResult(StallCost(0, 1.0), StallCost(0, 1.0))


def find_cleaning(
    source: Source, as_onnx: Path, options: Options, engine: str, tolerance: float | None, known_ops: int
) -> CleaningResult:
    """Finds the thresholds. `as_onnx` is `source` as an ONNX file.

    For onnxruntime, the search is skipped if the stalls cost little, or barely more than the `known_ops`
    stalls that an earlier cleaning left.
    """
    simulated, target = engine == DEFAULT_ENGINE, options.target

    def stalls(ops: int, clean_seconds: float) -> StallCost:
        return StallCost(ops, projected_slowdown(target, ops, clean_seconds))

    if simulated:
        run = choose_analysis(OpenedModel(FileSource(as_onnx))).count(options.inputs, target.lanes).run
        found, known = (stalls(ops, run.clean_seconds(target)) for ops in (run.subnormal_ops, known_ops))
        if found.slowdown < max(_WORTH_CLEANING, known.slowdown + _NEGLIGIBLE):
            return CleaningResult(found, found)
        del run  # frees its memory
    # onnxruntime's stalls are simulated. Naming it in `engines` would add a far slower count by FP traps.
    engines = [] if simulated and not source.engine else [engine]
    tolerance = DEFAULT_TOLERANCE if tolerance is None else min(tolerance, DEFAULT_TOLERANCE)
    with scratch_folder() as folder:
        (folder / "cleaned").mkdir()
        copy = folder / "cleaned" / source.open().checkpoint.path.name
        cleaned = clean_into(source, options, None, copy, tolerance, engines)
    before, after = (stalls(ops, cleaned.clean_seconds) for ops in (cleaned.ops_before, cleaned.ops_after))
    if cleaned.changes and not cleaned.agreement.holds:
        return CleaningResult(before, before, refusal=f"it {cleaned.agreement.failure()}")
    return CleaningResult(before, after, cleaned.changes, cleaned.findings)


def raises_a_flag(model: OnnxModel, samples: Samples) -> bool:
    """Whether any run raises a floating-point status flag. If none does, the slow count can be skipped."""
    return any(CpuRunner.of(model.instance(each.feeds), each.feeds).flags() for each in samples.samples)
