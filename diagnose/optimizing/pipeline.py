"""The stages of `optimize`: zero the tiny weights (clean), search for rewrites, write, time and check.

A rewrite is a change to the graph that may make it faster. A candidate is a graph with some rewrites applied,
and a draft is a candidate that was written to the output file. An export is the ONNX form of a torch module.
The engine is the runtime that the model is tuned for, and this code runs in that engine's worker process.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.base.staging import scratch_folder
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.engines.registry import DEFAULT_ENGINE, call_in_engine
from layerlag.diagnose.execution.opened_model import OpenedModel
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.experiments.agreement import Agreement
from layerlag.diagnose.experiments.check_inputs import CheckInput
from layerlag.diagnose.experiments.loaded_model import LoadedModel, ModelFiles, OnnxModel
from layerlag.diagnose.experiments.timing import Budget, Speedup, compare_speed, on_threads
from layerlag.diagnose.formats.onnx.saving import SideFile, save
from layerlag.diagnose.formats.source import FileSource, Source
from layerlag.diagnose.model.graph import Graph
from layerlag.diagnose.optimizing.cleaning_step import NO_STALLS, CleaningResult, find_cleaning, raises_a_flag
from layerlag.diagnose.optimizing.int8 import int8_note
from layerlag.diagnose.optimizing.interface import with_engine
from layerlag.diagnose.optimizing.original import prepare
from layerlag.diagnose.optimizing.reporting import Attempt, Draft, Speedups, report_of
from layerlag.diagnose.optimizing.search import BUDGET, Search
from layerlag.diagnose.optimizing.trials import Candidate, Trials
from layerlag.diagnose.report.base import Finding
from layerlag.diagnose.report.optimization import Optimization
from layerlag.diagnose.report.targets import PROBLEM_SLOWDOWN
from layerlag.diagnose.rewrites.structure import tidied
from layerlag.kernels.errors import LayerlagError

# One protobuf message holds less than 2 GiB.
_LARGEST_IN_ONE_FILE = 2_000_000_000
# The limits on timing the written file: at the size of the first input, and at each other size.
_FIRST_BUDGET = replace(BUDGET, least_seconds=0.2, most_seconds=1.2)
_OTHER_SIZES_BUDGET = replace(BUDGET, seconds_for_three_rounds=0.3)
# A torch module is timed through calls to another process. A budget's seconds don't count the time of those
# calls, so the number of rounds is limited too.
_ROUNDS_WITH_A_MODULE = 8
_FEWEST_LOADS, _MOST_LOADS, _MOST_SECONDS_IN_ALL_LOADS = 3, 6, 4.0
# A gain above this is far more than the difference between two loads of a model, so one load shows it.
_OBVIOUS_GAIN = 1.2
# int8 is tried only if the rewrites gained less than this.
_GAIN_WITHOUT_INT8 = 1.2


def optimize_into(
    source: Source,
    options: Options,
    engine: str,
    tolerance: float | None,
    change_precision: bool,
    out: Path,
    destination: Path,
) -> tuple[list[Path], Optimization]:
    """Returns the files written at `out`, if any, and the report, which refers to `out` as `destination`."""
    with scratch_folder() as folder:
        try:
            pipeline = _Pipeline(OpenedModel(source, engine), options, tolerance, change_precision, folder)
            return pipeline.run(out, destination)
        except CannotRun as error:
            raise LayerlagError(
                f"{source.name} can't be optimized for {engine}: {error}. Check that it runs there."
            ) from None


class _Pipeline:
    def __init__(
        self,
        opened: OpenedModel,
        options: Options,
        tolerance: float | None,
        change_precision: bool,
        folder: Path,
    ) -> None:
        self._opened, self._tolerance, self._change_precision = opened, tolerance, change_precision
        samples, source = opened.samples(options), opened.source
        self._original = prepare(
            opened, samples.samples[0], ModelFiles(opened.engine, folder), options.allow_partial
        )
        self._trials = Trials(self._original, samples.samples, options)
        # Without `allow_partial`, cleaning refuses a model if some layers with weights have no ONNX form. In
        # a torch module that was exported, such layers can't affect the outputs, so cleaning may go ahead.
        in_part = options.allow_partial or self._original.is_export
        # --state feeds a model's outputs back in as inputs, for --steps calls. `samples` already holds the
        # inputs of all those calls, so both options are cleared to keep cleaning from adding them again.
        self._cleaning_options = replace(
            options, inputs=samples, state=None, steps=None, allow_partial=in_part
        )
        notes = [*opened.model.notes, *samples.notes]
        # Cleaning compares outputs, so for a model with random operators it works on a copy of the model
        # in which the random numbers are fixed.
        cleaning = self._clean(self._trials.unchanged, None if self._original.graph.random_nodes else source)
        self._start = Candidate(tidied(self._original.graph.cleaned(cleaning.thresholds)))
        self._had_slow_subnormals = cleaning.before.slowdown >= PROBLEM_SLOWDOWN and bool(cleaning.changes)
        self._attempt = Attempt(source, options, self._trials, samples.synthetic, cleaning, notes)

    def run(self, out: Path, destination: Path) -> tuple[list[Path], Optimization]:
        if draft := self._search_and_check(out):
            draft = self._timed_at_all_sizes(draft)
        report = report_of(self._attempt, draft)
        notes = self._try_int8(draft.candidate, destination) if draft else self._try_int8(self._start, None)
        return (draft.files if draft else []), replace(report, findings=[*report.findings, *notes])

    def _try_int8(self, result: Candidate, written_to: Path | None) -> list[Finding]:
        """int8 is tried if the user has an ONNX file to quantise, and the rewrites gained little."""
        file = written_to or (None if self._original.is_converted else self._opened.network.path)
        gain = math.prod(rewrite.speedup or 1 for rewrite in result.rewrites)
        return int8_note(self._attempt, result, file) if file and gain < _GAIN_WITHOUT_INT8 else []

    def _search_and_check(self, out: Path) -> Draft | None:
        """Returns a draft whose outputs agree with the original's, or None. Failing rewrites are dropped."""
        attempt, best, banned = self._attempt, self._start, dict[str, str]()
        while True:
            search = Search(self._trials, best, banned, self._tolerance, self._change_precision)
            best = search.run()
            attempt.dropped = {**search.dropped, **banned}
            if not (draft := self._draft_worth_checking(best, out)):
                return None
            agreement = self._check(draft.candidate, draft.model, bool(draft.cleaning.changes))
            if agreement.holds:
                return replace(draft, agreement=agreement)
            draft.model.unload()
            culprit, agreement = self._first_to_fail(draft.candidate, agreement)
            if not (culprit.rewrite and culprit.parent):
                step = "Converting it to ONNX" if self._original.is_converted else "Saving it again"
                raise LayerlagError(
                    f"{attempt.source.name} was not optimized. "
                    f"{step}, before any rewrite, {agreement.failure()}."
                )
            banned[culprit.rewrite.name], best = f"it {agreement.failure()}", culprit.parent

    def _draft_worth_checking(self, best: Candidate, out: Path) -> Draft | None:
        """Writes and times `best`. Returns None if no draft is worth keeping.

        If `best` is rejected and the model had slow subnormals, the cleaned model is tried without rewrites.
        """
        if not (best.rewrites or self._attempt.cleaning.changes or self._original.is_export):
            return None
        for candidate in dict.fromkeys([best, self._start] if self._had_slow_subnormals else [best]):
            draft = self._write(candidate, out)
            # With -o FOLDER (`drop_in`), an export is written even with no gain, since it runs without torch.
            if self._is_better(draft) or (self._original.is_export and self._attempt.options.drop_in):
                return draft
            try:  # an export may gain only at another size
                if self._original.is_export and self._is_better(draft := self._timed_at_all_sizes(draft)):
                    return draft
            except CannotRun:  # the check will find the rewrite that fails at that size
                return draft
            self._reject(draft)
        return None

    def _timed_at_all_sizes(self, draft: Draft) -> Draft:
        untimed = self._trials.workloads[len(draft.speedups) :]
        return replace(
            draft, speedups=[*draft.speedups, *self._time(draft.model, untimed, _OTHER_SIZES_BUDGET)]
        )

    def _is_better(self, draft: Draft) -> bool:
        """Whether the draft is faster at any size, or is rid of slow subnormals and is no slower.

        The second case exists because subnormals may cost nothing on this CPU. It applies only to an export,
        or to a draft with no rewrites.
        """
        ratios = [speedup.ratio for _, speedup in draft.speedups]
        is_last = draft.candidate is self._start or self._original.is_export
        is_fixed = self._had_slow_subnormals and is_last and ratios[0].high >= 1
        return is_fixed or any(ratio.low > 1 for ratio in ratios)

    def _reject(self, draft: Draft) -> None:
        reason = "the final timing showed no measurable gain"
        self._attempt.dropped.update({rewrite.name: reason for rewrite in draft.candidate.rewrites})
        self._attempt.rejected = draft.speedups
        draft.model.unload()

    def _first_to_fail(self, last: Candidate, its_agreement: Agreement) -> tuple[Candidate, Agreement]:
        for candidate in [*last.history()][:-1]:
            with self._original.files.load(candidate.graph) as model:
                if not (agreement := self._check(candidate, model)).holds:
                    return candidate, agreement
        return last, its_agreement

    def _write(self, candidate: Candidate, out: Path) -> Draft:
        """Writes the file, and times it on the first input."""
        announce("Writing the model")
        # Hugging Face's ONNX loaders download an external data file only if its name ends in _data.
        suffix = "_data" if self._attempt.options.drop_in else ".data"
        cleaning, side = self._attempt.cleaning, out.with_name(out.name + suffix)
        named = {name: replace(constant, tensor=name) for name, constant in candidate.graph.constants.items()}
        graph = replace(candidate.graph, constants=named)
        model = self._save(graph, out, side)
        # Folding weights together can make new subnormals, so the result may need cleaning too.
        if (cleaning := self._clean(model, known_ops=cleaning.after.ops)).changes:
            model.unload()
            model = self._save(graph.cleaned(cleaning.thresholds), out, side)
        speedups = self._time(model, self._trials.given_sizes[:1], _FIRST_BUDGET, _needs_another_load)
        return Draft(candidate, model, [out, side] if side.exists() else [out], cleaning, speedups)

    def _save(self, graph: Graph, out: Path, side: Path) -> OnnxModel:
        files, stored = self._original.files, self._opened.model.checkpoint
        side.unlink(missing_ok=True)
        had_side_files = stored.format == "onnx" and bool(stored.companions)
        needs_side_file = had_side_files or files.weights.size(graph) > _LARGEST_IN_ONE_FILE
        interface = with_engine(files.interface, files.engine)
        save(graph, interface, out, SideFile(side) if needs_side_file else None)
        return files.load(graph, path=out)

    def _time(
        self,
        model: LoadedModel,
        sizes: Sequence[CheckInput],
        budget: Budget,
        reload_if: Callable[[Speedup], bool] = lambda _: False,
    ) -> Speedups:
        """Times the written file against the original as a user runs them, without flush-to-zero."""
        budget = replace(budget, most_rounds=_ROUNDS_WITH_A_MODULE) if self._original.is_export else budget
        with on_threads([self._original.model, model], self._trials.threads, flush=False) as (old, new):
            speedups = []
            for size in sizes:
                announce(f"Timing it against the original at {size.size}")
                speedups.append((size, compare_speed(old, new, size.feeds, budget, False, reload_if)))
        return speedups

    def _check(self, candidate: Candidate, model: LoadedModel, cleaned_again: bool = False) -> Agreement:
        is_cleaned, trials = cleaned_again or bool(self._attempt.cleaning.changes), self._trials
        return trials.check(
            candidate, model, candidate.tolerance(self._tolerance), is_cleaned, trials.workloads
        )

    def _clean(self, model: OnnxModel, source: Source | None = None, known_ops: int = 0) -> CleaningResult:
        """Finds thresholds for the tensors of `source` if it is given, or else for the graph's constants."""
        options, engine = self._cleaning_options, self._opened.engine
        if engine == DEFAULT_ENGINE and not raises_a_flag(model, options.inputs):
            return NO_STALLS
        path = self._original.files.write(model.graph)
        arguments = source or FileSource(path), path, options, engine, self._tolerance, known_ops
        return call_in_engine(DEFAULT_ENGINE, find_cleaning, *arguments)


def _needs_another_load(speedup: Speedup) -> bool:
    """Whether to load both models and time them again.

    If the draft seems slower than the original, timing goes on up to the limits on loads and seconds, because
    that result rejects even a draft that is rid of slow subnormals.
    """
    loads, ratio = len(speedup.loads), speedup.ratio
    is_decided = loads >= _FEWEST_LOADS and ratio.decides(BUDGET.least_gain) and ratio.high >= 1
    is_decided |= ratio.low > _OBVIOUS_GAIN
    spent = sum(map(sum, speedup.timings.samples.values()))
    return not is_decided and loads < _MOST_LOADS and spent <= _MOST_SECONDS_IN_ALL_LOADS
