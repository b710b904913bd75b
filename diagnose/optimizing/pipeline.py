"""The stages of `optimize`: zero the tiny weights (clean), search for rewrites, write, time and check.

This code runs in the worker process of the chosen engine.
"""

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
from layerlag.diagnose.experiments.loaded_model import ModelFiles
from layerlag.diagnose.experiments.timing import Budget, Speedup, compare_speed
from layerlag.diagnose.formats.onnx.saving import SideFile, save
from layerlag.diagnose.formats.source import FileSource, Source
from layerlag.diagnose.model.graph import Graph
from layerlag.diagnose.optimizing.cleaning_step import CleaningResult, find_cleaning
from layerlag.diagnose.optimizing.original import prepare
from layerlag.diagnose.optimizing.reporting import Attempt, Draft, Speedups, Written, report_of
from layerlag.diagnose.optimizing.search import BUDGET, Search
from layerlag.diagnose.optimizing.trials import Candidate, Trials
from layerlag.diagnose.report.optimization import Optimization
from layerlag.diagnose.report.targets import PROBLEM_SLOWDOWN
from layerlag.diagnose.rewrites.structure import tidied
from layerlag.kernels.errors import LayerlagError

# One protobuf message holds less than 2 GiB.
_LARGEST_IN_ONE_FILE = 2_000_000_000
_FIRST_BUDGET = replace(BUDGET, least_seconds=0.2, most_seconds=1.2)
# Each timing round with a torch module calls the user's process, and the budget's seconds leave that out.
_ROUNDS_WITH_A_MODULE = 8
_FEWEST_LOADS, _MOST_LOADS, _MOST_SECONDS_IN_ALL_LOADS = 3, 6, 4.0
# A gain above this is far more than the difference between two loads of a model, so one load shows it.
_OBVIOUS_GAIN = 1.2


def optimize_into(
    source: Source,
    options: Options,
    engine: str,
    tolerance: float | None,
    change_precision: bool,
    out: Path,
    always_write: bool = False,
) -> tuple[list[Path], Optimization]:
    """Returns the files written at `out`, and the report. Without a gain, only `always_write` writes any."""
    with scratch_folder() as folder:
        try:
            pipeline = _Pipeline(OpenedModel(source, engine), options, tolerance, change_precision, folder)
            return pipeline.run(out, always_write)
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
        # With --state, `samples` already holds the inputs of the later calls. A torch export lacks only
        # layers whose results the module discards, so cleaning may leave those layers out.
        in_part = options.allow_partial or self._original.is_export
        self._cleaning_options = replace(
            options, inputs=samples, state=None, steps=None, allow_partial=in_part
        )
        notes = [*opened.model.notes, *samples.notes]
        cleaning = self._clean(self._original.graph, source)
        self._attempt = Attempt(source, options, self._trials, samples.synthetic, cleaning, notes)

    def run(self, out: Path, always_write: bool) -> tuple[list[Path], Optimization]:
        attempt, cleaning = self._attempt, self._attempt.cleaning
        start = Candidate(tidied(self._original.graph.cleaned(cleaning.thresholds)))
        best, banned, written = start, dict[str, str](), None
        while not written:
            search = Search(self._trials, best, banned, self._tolerance, self._change_precision)
            best = search.run()
            attempt.dropped = {**search.dropped, **banned}
            if not (draft := self._write_if_better(best, start, out, always_write)):
                break
            timed = [size for size, _ in draft.speedups]
            agreement = self._check(draft.candidate, draft.graph, out, bool(draft.cleaning.changes), timed)
            if agreement.holds:
                written = Written(draft, agreement)
            else:  # the search resumes without the rewrite that is at fault
                culprit, agreement = self._first_to_fail(draft.candidate, agreement, timed)
                if not (culprit.rewrite and culprit.parent):
                    step = "Converting it to ONNX" if self._original.is_converted else "Saving it again"
                    raise LayerlagError(
                        f"{attempt.source.name} was not optimized. "
                        f"{step}, before any rewrite, {agreement.failure()}."
                    )
                banned[culprit.rewrite.name], best = f"it {agreement.failure()}", culprit.parent
        return (written.draft.files if written else []), report_of(attempt, written)

    def _write_if_better(
        self, best: Candidate, start: Candidate, out: Path, always_write: bool
    ) -> Draft | None:
        """Writes and times the rewritten model. If it gains nothing, `start` may be written instead."""
        attempt, is_export = self._attempt, self._original.is_export
        was_problem = attempt.cleaning.before.slowdown >= PROBLEM_SLOWDOWN and bool(attempt.cleaning.changes)
        if not (best.rewrites or attempt.cleaning.changes or is_export):
            return None
        for candidate in dict.fromkeys([best, start] if was_problem else [best]):
            draft = self._write(candidate, out)
            first = draft.speedups[0][1].ratio
            # This CPU may have no subnormal penalty, so a model that cleaning fixed need only be no slower.
            is_fixed = was_problem and candidate is start and first.high >= 1
            if first.low > 1 or is_fixed or is_export:  # an export may gain only at another size
                draft = replace(draft, speedups=[*draft.speedups, *self._time_other_sizes(draft)])
            if always_write or is_fixed or any(speedup.ratio.low > 1 for _, speedup in draft.speedups):
                return draft
            reason = "the whole model, timed again from its file, was not measurably faster"
            attempt.dropped.update({rewrite.name: reason for rewrite in candidate.rewrites})
            attempt.rejected = draft.speedups
        return None

    def _first_to_fail(
        self, last: Candidate, its_agreement: Agreement, timed: Sequence[CheckInput]
    ) -> tuple[Candidate, Agreement]:
        for candidate in [*last.history()][:-1]:
            if not (agreement := self._check(candidate, candidate.graph, timed=timed)).holds:
                return candidate, agreement
        return last, its_agreement

    def _write(self, candidate: Candidate, out: Path) -> Draft:
        """Writes the file, and times it on the first input."""
        announce("Writing the model")
        files, cleaning = self._original.files, self._attempt.cleaning
        if candidate.rewrites or cleaning.changes:  # folding weights together can make new subnormals
            cleaning = self._clean(candidate.graph, known_ops=cleaning.after.ops)
        named = {name: replace(constant, tensor=name) for name, constant in candidate.graph.constants.items()}
        graph = replace(candidate.graph, constants=named).cleaned(cleaning.thresholds)
        side, stored = SideFile(out.with_name(f"{out.name}.data")), self._opened.model.checkpoint
        side.path.unlink(missing_ok=True)
        had_side_files = stored.format == "onnx" and bool(stored.companions)
        needs_side_file = had_side_files or files.weights.size(candidate.graph) > _LARGEST_IN_ONE_FILE
        save(graph, files.interface, out, side if needs_side_file else None)
        paths = [out, side.path] if side.path.exists() else [out]
        speedups = self._time(graph, out, self._trials.given_sizes[:1], _FIRST_BUDGET, _needs_another_load)
        return Draft(candidate, graph, paths, cleaning, speedups)

    def _time_other_sizes(self, draft: Draft) -> Speedups:
        return self._time(draft.graph, draft.files[0], self._trials.workloads[1:], BUDGET)

    def _time(
        self,
        graph: Graph,
        path: Path,
        sizes: Sequence[CheckInput],
        budget: Budget,
        reload_if: Callable[[Speedup], bool] = lambda _: False,
    ) -> Speedups:
        """Times the written file against the original as a user runs them, without flush-to-zero."""
        budget = replace(budget, most_rounds=_ROUNDS_WITH_A_MODULE) if self._original.is_export else budget
        models = self._original.model, self._original.files.load(graph, path=path)
        old, new = (model.with_threads(self._trials.threads, flush=False) for model in models)
        speedups = []
        with old, new:
            for size in sizes:
                announce(f"Timing it against the original at {size.size}")
                speedups.append((size, compare_speed(old, new, size.feeds, budget, False, reload_if)))
        return speedups

    def _check(
        self,
        candidate: Candidate,
        graph: Graph,
        path: Path | None = None,
        cleaned_again: bool = False,
        timed: Sequence[CheckInput] = (),
    ) -> Agreement:
        is_cleaned, tolerance = cleaned_again or bool(self._attempt.cleaning.changes), self._tolerance
        with self._original.model, self._original.files.load(graph, path=path) as model:
            return self._trials.check(candidate, model, candidate.tolerance(tolerance), is_cleaned, timed)

    def _clean(self, graph: Graph, source: Source | None = None, known_ops: int = 0) -> CleaningResult:
        """The thresholds name the tensors of `source`, or else the constants of `graph`."""
        path, engine = self._original.files.write(graph), self._opened.engine
        arguments = path, self._cleaning_options, engine, self._tolerance, known_ops
        return call_in_engine(DEFAULT_ENGINE, find_cleaning, source or FileSource(path), *arguments)


def _needs_another_load(speedup: Speedup) -> bool:
    """Whether to load and time again. A slowdown keeps even a cleaned model unwritten, so it is retimed."""
    loads, ratio = len(speedup.loads), speedup.ratio
    is_decided = loads >= _FEWEST_LOADS and ratio.decides(BUDGET.least_gain) and ratio.high >= 1
    is_decided |= ratio.low > _OBVIOUS_GAIN
    spent = sum(map(sum, speedup.timings.samples.values()))
    return not is_decided and loads < _MOST_LOADS and spent <= _MOST_SECONDS_IN_ALL_LOADS
