"""Decides which proposals to time, on how much of the model, and when a gain counts as advice.

A change is screened on its costliest sites. If that looks good, a second, independent measurement
decides: on the whole model where that is affordable, and otherwise on the same layers in new sessions.
"""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from layerlag.diagnose.advice.excerpts import excerpt_of, with_neighbours
from layerlag.diagnose.advice.outcome import WORTHWHILE, Outcome, Proposal, result_of, saving, worthwhile
from layerlag.diagnose.advice.stopwatch import Stopwatch, infer
from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.base.wording import counted
from layerlag.diagnose.engines.onnxruntime.sessions import session_options
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.report.explanation import Experiment
from layerlag.diagnose.rewrites.editor import Site

_SCREENED_SHARE, _SCREENED_SECONDS = 0.2, 3e-3
_PROMISING = 0.015
_MOST_SITES_ALONE = 24


@dataclass
class _Candidate:
    proposal: Proposal
    sites: list[Site]  # the costliest first
    screened: list[Site] = field(default_factory=list)
    steps: set[Step] = field(default_factory=set)  # the screened sites' and their neighbours
    trials: list[Experiment] = field(default_factory=list)
    confirmed: bool = False
    obstacle: str = "it needs --thorough"

    @property
    def promise(self) -> float:
        """The seconds that the screening saved, measurably or not. Only the second measurement decides."""
        if not self.trials:
            return 0.0
        trial = self.trials[0]
        pairs = zip(trial.before_samples, trial.after_samples, strict=True)
        saved = statistics.median(before - after for before, after in pairs)
        return saved if saved > _PROMISING * trial.before_seconds else 0.0


class Screening:
    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch, self._model = stopwatch, stopwatch.model

    def run(self, proposals: Sequence[Proposal]) -> list[Outcome]:
        candidates = [
            _Candidate(proposal, sorted(proposal.sites, key=lambda site: -self._at_stake([site])))
            for proposal in proposals
        ]
        for candidate in sorted(candidates, key=lambda c: (c.proposal.quiet, -self._at_stake(c.sites))):
            if candidate.sites and self._stopwatch.affords(0):
                self._screen(candidate)
        ranked = sorted(candidates, key=self._hope)
        promising = [each for each in ranked if self._hope(each) > WORTHWHILE * self._model.seconds]
        for candidate in reversed(promising):
            self._confirm(candidate, is_best=candidate is promising[-1])
        return [self._outcome(candidate) for candidate in candidates]

    def _screen(self, candidate: _Candidate) -> None:
        if self._stopwatch.thorough and len(candidate.sites) > 1:
            candidate.sites = self._without_losers(candidate)
        allowance = max(_SCREENED_SHARE * self._model.profile_seconds, _SCREENED_SECONDS)
        for site in candidate.sites:
            wider = candidate.steps | with_neighbours(self._model, site.steps)
            if self._stopwatch.fits(wider):
                if (
                    candidate.steps
                    and self._model.seconds_in(wider) > allowance
                    and not self._stopwatch.thorough
                ):
                    break
                candidate.steps = wider
                candidate.screened.append(site)
        if len(candidate.steps) == len(self._model.plan.steps):
            candidate.screened = candidate.sites
        if candidate.steps and (trial := self._try(candidate, candidate.steps, candidate.screened, 0.5)):
            candidate.trials.append(trial)
        elif not candidate.steps and self._stopwatch.thorough:
            candidate.obstacle = "its layers are too large to copy"

    def _without_losers(self, candidate: _Candidate) -> list[Site]:
        """One change can help in one place and hurt in another."""
        kept = []
        for rank, site in enumerate(candidate.sites):
            steps = with_neighbours(self._model, site.steps)
            affordable = self._stopwatch.fits(steps) and self._stopwatch.affords(self._model.seconds * 10)
            if rank < _MOST_SITES_ALONE and affordable:
                trial = self._try(candidate, steps, [site], effort=0)
                if trial is None or (trial.speedup or 1) < 1:
                    continue
            kept.append(site)
        return kept or candidate.sites

    def _confirm(self, candidate: _Candidate, is_best: bool) -> None:
        trial, model, stopwatch = None, self._model, self._stopwatch
        if stopwatch.fits(model.plan.steps) and (is_best or stopwatch.affords(model.seconds)):
            trial = self._try(candidate, model.plan.steps, candidate.sites)
        elif is_best or stopwatch.affords(candidate.trials[0].before_seconds):
            trial = self._try(candidate, candidate.steps, candidate.screened)
        else:
            candidate.obstacle = "--thorough checks this on the whole model"
        if trial:
            candidate.trials.append(trial)
            candidate.confirmed = True

    def _try(
        self, candidate: _Candidate, steps: Iterable[Step], sites: Sequence[Site], effort: float = 1
    ) -> Experiment | None:
        proposal, excerpt = candidate.proposal, excerpt_of(self._model, steps)
        announce(f"Trying a change for {proposal.code}")
        session, options = self._stopwatch.session, session_options(blocked=proposal.blocked)
        try:
            with session(excerpt) as before, session(excerpt, sites, options) as after:
                old, new = (partial(infer, each, excerpt.feeds) for each in (before, after))
                trial = self._stopwatch.compare(proposal.code, proposal.change, old, new, effort)
        except CannotRun as refusal:
            candidate.obstacle = str(refusal)
            return None
        layers = list(dict.fromkeys(step.layer for site in sites for step in site.steps))
        return replace(trial, layers=layers, scope="model" if excerpt.whole else "layers")

    def _outcome(self, candidate: _Candidate) -> Outcome:
        saved = saving(candidate.trials[-1]) if candidate.confirmed else 0.0
        if saved and candidate.trials[-1].scope != "model":
            saved = self._over_all_sites(candidate, saved)
        result, fix, saved = self._result(candidate), _fix(candidate), worthwhile(saved, self._model.seconds)
        return replace(candidate.proposal, result=result, fix=fix, saved=saved, experiments=candidate.trials)

    def _result(self, candidate: _Candidate) -> str:
        if not candidate.sites:
            return ""
        if not candidate.trials:
            return f"The gain from {candidate.proposal.change} is unknown: {candidate.obstacle}."
        trial = candidate.trials[-1]
        if trial.scope == "model":
            timed = "the whole model"
        elif len(candidate.screened) < len(candidate.sites):
            timed = f"the costliest {len(candidate.screened)} of {counted(len(candidate.sites), 'place')}"
        else:
            timed = "that part of the model"
        unconfirmed = saving(trial) and not candidate.confirmed
        return result_of(trial, timed) + (f" Not confirmed: {candidate.obstacle}." if unconfirmed else "")

    def _hope(self, candidate: _Candidate) -> float:
        return self._over_all_sites(candidate, candidate.promise)

    def _over_all_sites(self, candidate: _Candidate, saved: float) -> float:
        """A guess, from what the screened sites saved. It ranks changes, and is never reported."""
        screened = self._at_stake(candidate.screened)
        return saved * (self._at_stake(candidate.sites) / screened if screened else 1)

    def _at_stake(self, sites: Sequence[Site]) -> float:
        return self._model.seconds_in(step for site in sites for step in site.focus or site.steps)


def _fix(candidate: _Candidate) -> str | None:
    left_out = len(candidate.proposal.sites) - len(candidate.sites)
    if not left_out:
        return candidate.proposal.fix
    return (
        f"{candidate.proposal.fix} Leave out the {counted(left_out, 'place')} where that was slower: "
        "explanation.experiments in the JSON lists the layers that were changed."
    )
