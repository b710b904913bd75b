"""Times the proposed graph rewrites, the most promising first, within a time budget.

Where possible, a rewrite is applied and checked by the code of the `optimize` command, so that the command
which a finding prints delivers the stated gain. A site is a place in the graph where a rewrite applies. If a
model is too large to load twice, only the layers around some sites are timed.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from layerlag.diagnose.advice.observations import (
    WORTHWHILE,
    Observation,
    Proposal,
    affords_full_check,
    checking_remark,
    describe_result,
    experiment_of,
    where_timed,
)
from layerlag.diagnose.advice.profiled_model import affected_steps
from layerlag.diagnose.advice.trials import AdviceTrials, excerpt_of, with_neighbours
from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.base.wording import counted, times
from layerlag.diagnose.engines.protocol import CannotRun, RunSettings
from layerlag.diagnose.engines.registry import DEFAULT_ENGINE
from layerlag.diagnose.execution.opened_model import OpenedModel
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.experiments.agreement import SAME_ARITHMETIC, Agreement, require_agreement
from layerlag.diagnose.experiments.timing import Speedup
from layerlag.diagnose.inputs import Sample
from layerlag.diagnose.optimizing.original import prepare
from layerlag.diagnose.optimizing.trials import OTHER_PRECISION, Candidate, Trials
from layerlag.diagnose.report.explanation import LEAST_SPEEDUP, Experiment
from layerlag.diagnose.rewrites.editor import Site, rewritten
from layerlag.diagnose.rewrites.registry import REWRITES
from layerlag.diagnose.rewrites.registry import rewrite as apply_everywhere
from layerlag.kernels.errors import LayerlagError

# An `only_if_gain` proposal (one that is reported only if it gains) is not timed alone if it is expected to
# save under 2% of the time. A group of proposals must also reach this share.
_SMALL_SHARE = 0.02
# Up to three rewrites that are expected to save 15% or more are timed even after the time budget is spent.
_LARGE_SHARE, _MOST_LARGE = 0.15, 3
# An `only_if_gain` proposal that is expected to save under 1% is not timed in a group either.
_NEGLIGIBLE_SHARE = 0.01
# A change of precision is checked at this tolerance. The printed command gets it as --tolerance if the
# outputs moved by over 90% of OTHER_PRECISION's limit, which is what `optimize` allows by default.
_LOOSEST = replace(OTHER_PRECISION, limit=0.25)


@dataclass(frozen=True)
class OptimizeArguments:
    """What `optimize` would be given for the model that is being diagnosed."""

    opened: OpenedModel
    samples: Sequence[Sample]  # with the profiled input first
    options: Options


class RewriteTrials:
    """Tries rewrites. If `optimize` is None, it uses the profiled graph, and findings get no command."""

    def __init__(self, trials: AdviceTrials, optimize: OptimizeArguments | None) -> None:
        self._trials, self._model, self._optimize = trials, trials.model, optimize

    def run(self, proposals: Sequence[Proposal]) -> list[Observation]:
        model, trials = self._model, self._trials
        results: list[Observation] = [each for each in proposals if not each.sites]
        waiting = sorted((each for each in proposals if each.sites), key=lambda each: -each.expected_saving)
        covered = self._removals(waiting)
        if covered and (together := self._try_together(covered)).experiments:
            results.append(together)
            waiting = [each for each in waiting if each is not covered[0]]
        else:
            covered = []
        large = [x for x in waiting if model.share(x.expected_saving) >= _LARGE_SHARE and x not in covered]
        for proposal in waiting:
            share, is_covered = model.share(proposal.expected_saving), proposal in covered
            matters = not proposal.only_if_gain or (share >= _SMALL_SHARE and not is_covered)
            is_due = proposal in large[:_MOST_LARGE] or not any(each.experiments for each in results)
            if matters and (is_due or trials.has_time(model.seconds)):
                results.append(self._try(proposal, [proposal]))
            elif is_covered:
                shared = f"The fix for the {covered[0].code} finding covers this too."
                results.append(replace(proposal, result=shared))
            else:
                untimed = "To time a fix for it, add --thorough."
                results.append(replace(proposal, result=untimed, undecided=share >= WORTHWHILE, untried=True))
        return results

    def _removals(self, proposals: Sequence[Proposal]) -> list[Proposal]:
        """The proposals that only remove work, if they are worth timing as one change."""
        model = self._model
        removals = [
            each
            for each in proposals
            if each.rewrite and REWRITES[each.rewrite].only_removes_work
            if model.share(each.expected_saving) >= _NEGLIGIBLE_SHARE or not each.only_if_gain
        ]
        share = model.share(sum(each.expected_saving for each in removals))
        if len(removals) < 2 or share < _SMALL_SHARE or not self._trials.whole_model_fits:
            return []
        # The first one names the finding. Order by memory traffic, which unlike time is the same every run.
        return sorted(removals, key=lambda each: (-model.traffic_in(affected_steps(each.sites)), each.code))

    def _try_together(self, proposals: Sequence[Proposal]) -> Observation:
        first, others = proposals[0], counted(len(proposals) - 1, "more rewrite")
        return self._try(
            replace(first, change=f"{REWRITES[str(first.rewrite)].phrase}, with {others},"), proposals
        )

    def _try(self, proposal: Proposal, parts: Sequence[Proposal]) -> Observation:
        """Applies the rewrites of `parts`, and reports the result under `proposal`."""
        rewrite, is_whole = REWRITES.get(proposal.rewrite or ""), self._trials.whole_model_fits
        change = proposal.change or (rewrite.phrase if rewrite else "")
        changes_precision = bool(rewrite and rewrite.changes_precision)
        announce(f"Trying a change for {proposal.code}")
        try:
            sites = (
                [site for each in parts for site in each.sites]
                if is_whole
                else self._sites_that_fit(proposal)
            )
            by_optimizer = self._by_optimizer(parts) if is_whole and rewrite else None
            speedup, agreement, is_brief = by_optimizer or self._on_profiled_graph(proposal, parts, sites)
        except CannotRun as refusal:
            result = f"The gain from {change.rstrip(',')} is unknown: {refusal}."
            return replace(proposal, result=result, undecided=not is_whole)
        trial = replace(
            experiment_of(proposal.code, change, speedup, agreement.change, threads=self._model.threads),
            checked_briefly=is_brief,
            layers=list(dict.fromkeys(step.layer for step in affected_steps(sites))),
            scope="model" if is_whole else "layers",
            by_optimize=bool(rewrite and self._optimize),
        )
        places = f"{len(sites)} of {counted(len(proposal.sites), 'place')}"
        timed = "the whole model" if is_whole else f"that part of the model ({places})"
        # A speed-up of `note_from` or more gets a note. A noisy timing is judged by its interval's low end.
        ratio = speedup.ratio
        is_note = (ratio.value if trial.decided else ratio.low) >= (proposal.note_from or math.inf)
        result = _describe_ratio(trial, ratio.value, timed) if is_note else describe_result(trial, timed)
        if changes_precision and agreement.change:
            result += f" Outputs moved by {agreement.change:.1e} of their largest value."
        result += checking_remark(trial)
        step = None
        # A model that was timed only in part gets the command too, since `optimize` rewrites all of it.
        if (by_optimizer or (rewrite and not is_whole)) and (optimize := self._optimize):
            step = optimize.options.optimize_step(optimize.opened.source, DEFAULT_ENGINE).with_options(
                change_precision=changes_precision,
                tolerance=_LOOSEST.limit if agreement.change > 0.9 * OTHER_PRECISION.limit else None,
                allow_partial=bool(self._model.plan.graph.skipped),
            )
        return replace(
            proposal,
            result=result,
            step=step,
            saved=self._trials.saving(trial),
            ratio=ratio.value if is_note and is_whole else None,
            only_if_gain=proposal.only_if_gain and not is_note,
            undecided=not trial.decided,
            experiments=[trial],
        )

    @cached_property
    def _optimizer(self) -> tuple[Trials, Candidate] | None:
        """What `optimize` starts from: its `Trials` and the unchanged graph. None if it refuses the model."""
        if not (arguments := self._optimize):
            return None
        with suppress(LayerlagError, CannotRun):
            original = prepare(arguments.opened, arguments.samples[0], self._trials.files, allow_partial=True)
            trials, start = Trials(original, arguments.samples, arguments.options), Candidate(original.graph)
            ours, theirs = self._model.plan.graph, original.graph
            is_same = (list(ours.nodes), ours.inputs) == (list(theirs.nodes), theirs.inputs)
            if is_same and not ours.optional_inputs:
                trials.structures[start] = self._model  # avoids running the graph layer by layer again
            return trials, start
        return None

    def _by_optimizer(self, parts: Sequence[Proposal]) -> tuple[Speedup, Agreement, bool] | None:
        """Times and checks the rewrites as `optimize` would.

        None if `optimize` can't be used on this model or finds no site, as for layers in an ONNX If node.
        The last item is true if the rewrites gain but their outputs were compared on only one input.
        """
        if not self._optimizer:
            return None
        trials, start = self._optimizer
        if (candidate := self._apply(trials, start, parts)) is start:
            return None
        tolerance = _LOOSEST if candidate.changes_precision else SAME_ARITHMETIC
        with trials.original.model, trials.load(candidate) as model:
            agreement = trials.check_first_input(model, tolerance).required()
            speedup = self._trials.time(
                trials.original.model, model, trials.feeds, threads=self._model.threads
            )
            gains = speedup.ratio.value >= LEAST_SPEEDUP  # only a gain is worth the time of the full check
            # A change of precision gets the full check however long that takes, since its worst error decides
            # whether the printed command needs --tolerance.
            is_full = candidate.changes_precision or affords_full_check(
                self._model.seconds, self._trials.thorough
            )
            if gains and is_full:
                with self._trials.waiting_for_own_threads():
                    agreement = trials.check(candidate, model, tolerance).required()
        trials.structures = {start: trials.structure(start)}
        return speedup, agreement, gains and not is_full

    def _apply(self, trials: Trials, candidate: Candidate, parts: Sequence[Proposal]) -> Candidate:
        """Applies rewrites in registry order.

        Each edit forces a slow new search for sites, so sites that don't overlap are applied in one edit.
        """
        by_name, pending, last = {each.rewrite: each for each in parts}, list[Site](), ""

        def sites_of(name: str) -> Sequence[Site]:
            if trials.structure(candidate) is self._model:
                return by_name[name].sites
            layers = {step.layer for step in _steps(by_name[name].sites)}
            return [site for site in trials.sites(candidate, name) if layers & {s.layer for s in site.steps}]

        for name in filter(by_name.__contains__, REWRITES):
            if not _steps(pending).isdisjoint(_steps(sites := sites_of(name))):
                candidate, pending = trials.apply(candidate, last, pending), []
                sites = sites_of(name)
            pending, last = [*pending, *sites], name
        return trials.apply(candidate, last, pending) if pending else candidate

    def _on_profiled_graph(
        self, proposal: Proposal, parts: Sequence[Proposal], sites: Sequence[Site]
    ) -> tuple[Speedup, Agreement, bool]:
        """Times and checks a change on the profiled graph, or on part of it. The last item is false."""
        model, trials = self._model, self._trials
        old, feeds = model.plan.graph, trials.feeds
        if len(parts) > 1:
            new = old
            for name in (name for name in REWRITES if any(each.rewrite == name for each in parts)):
                new = apply_everywhere(name, new, feeds, model.lanes)
        else:
            new = rewritten(model, sites)
        if not trials.whole_model_fits:
            excerpt = excerpt_of(model, with_neighbours(model, _steps(sites)))
            old, new, feeds = excerpt.cut_from(old), excerpt.cut_from(new), excerpt.feeds
        is_lossy = proposal.rewrite and REWRITES[proposal.rewrite].changes_precision
        with (
            trials.load_threaded(old) as before,
            trials.load_threaded(new, RunSettings(blocked_layout=proposal.blocked_layout)) as after,
        ):
            agreement = require_agreement(before, after, feeds, _LOOSEST if is_lossy else SAME_ARITHMETIC)
            return trials.time(before, after, feeds, trials.whole_model_fits), agreement, False

    def _sites_that_fit(self, proposal: Proposal) -> list[Site]:
        """The costliest sites that, with their neighbours, are small enough to load twice."""
        model, steps, chosen = self._model, set[Step](), []
        for site in sorted(proposal.sites, key=lambda site: -model.seconds_in(affected_steps([site]))):
            if self._trials.fits(wider := steps | with_neighbours(model, site.steps)):
                steps = wider
                chosen.append(site)
        if not chosen:
            raise CannotRun(
                "its layers are too large to copy" if self._trials.thorough else "it needs --thorough"
            )
        return chosen


def _describe_ratio(trial: Experiment, ratio: float, timed: str) -> str:
    if trial.speedup:
        return describe_result(trial, timed)
    low, high = trial.interval
    return (
        f"After {trial.change}, {timed} ran {times(ratio)} as fast "
        f"({times(low)} to {times(high)}, measured {where_timed(trial)})."
    )


def _steps(sites: Sequence[Site]) -> set[Step]:
    return {step for site in sites for step in site.steps}
