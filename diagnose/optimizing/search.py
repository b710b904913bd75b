"""Chooses the rewrites, and the sites (places in the graph) to apply them, that make the whole model faster.

Each rewrite is timed alone, in the registry's order, unless a profile shows that its layers take too little
time to matter. A rewrite that may help at one site and hurt at another is timed again at only the sites where
a profile says that it helps. Rewrites that gain nothing alone are then timed in groups, and together with the
later rewrites that they make possible. A timed rewrite is kept only if it is slower at none of the input
sizes. A candidate is the model's graph with some rewrites applied.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import combinations

from layerlag.diagnose.base.progress import announce, listening
from layerlag.diagnose.base.staging import NoRoom
from layerlag.diagnose.base.wording import percent, times
from layerlag.diagnose.engines.protocol import CannotRun, Profile
from layerlag.diagnose.experiments.loaded_model import LoadedModel
from layerlag.diagnose.experiments.timing import Budget, Speedup, compare_speed, is_clearly_no_slower
from layerlag.diagnose.optimizing import site_times
from layerlag.diagnose.optimizing.site_times import helpful_sites, layers_of, share_of_time
from layerlag.diagnose.optimizing.trials import Candidate, Trials
from layerlag.diagnose.rewrites.editor import Site
from layerlag.diagnose.rewrites.registry import REWRITES
from layerlag.probes.timing import RESOLUTION

BUDGET = Budget(least_gain=1.02 + RESOLUTION, least_seconds=0.07, most_seconds=0.4)
_SHORT_BUDGET = replace(BUDGET, seconds_for_three_rounds=1.5)
# The times of two loads of the same model often differ by this factor.
_LOAD_NOISE = 1.01
# A rewrite is not timed if its layers take less than this fraction of the model's time. A slow model gets too
# few rounds to show a small gain, so its limit is higher.
_LEAST_SHARE, _LEAST_SHARE_IF_SLOW = 0.02, 0.05
# About this many seconds are spent on groups of rewrites. The number of groups to try is computed from it in
# advance, since a deadline would let a busy machine change the result.
_SECONDS_FOR_GROUPS = 1.5
_RUNS_IN_A_TIMING, _SECONDS_TO_LOAD_A_NODE = 12, 1e-3
# A rewrite may leave the time unchanged because it gains at some sites and loses at others. That is looked
# into only if it has more than this many sites.
_FEW_SITES = 4


class Search:
    """Tries each rewrite that is not `banned`. `dropped` says why any that had sites was not kept."""

    def __init__(
        self,
        trials: Trials,
        start: Candidate,
        banned: Collection[str],
        tolerance: float | None,
        change_precision: bool,
    ) -> None:
        self._trials, self._tolerance, self._change_precision = trials, tolerance, change_precision
        self._start = self._best = start
        self._best_model = self._on_threads(trials.original.files.load(start.graph))
        self._in_trial: list[LoadedModel] = []  # the candidates that the current trial has loaded
        self._names = [name for name in REWRITES if name not in banned]
        # For each rewrite that gained nothing: the candidate that it was timed against, and the timing.
        self._rejected: dict[str, tuple[Candidate, Speedup]] = {}
        self._ruled_out: set[str] = set()  # rewrites that are not tried in groups either
        self.dropped: dict[str, str] = {}

    def run(self) -> Candidate:
        for index, name in enumerate(self._names):
            announce(f"Trying {name}", index, len(self._names))
            self._try_alone(name)
        for name in self._names:  # a later rewrite may have made new sites for an earlier one
            if name not in self.dropped:
                announce(f"Trying {name} again")
                self._try_alone(name)
        self._try_groups()
        self._best_model.unload()
        return self._best

    def _try_alone(self, name: str) -> None:
        best, rewrite, trials = self._best, REWRITES[name], self._trials
        with self._trial([name]):
            if not (sites := trials.sites(best, name)):
                return
            if rewrite.changes_precision and not self._change_precision:
                raise CannotRun("it changes precision, which --change-precision allows")
            if self._share(sites) < (least := _LEAST_SHARE_IF_SLOW if self._is_slow else _LEAST_SHARE):
                if rewrite.only_removes_work:
                    candidate = trials.apply(best, name, sites)
                    self._keep(candidate, self._load(candidate), None)
                else:
                    self.dropped[name] = f"not timed: its layers take under {percent(least)} of the time"
                return
            model = self._load(candidate := trials.apply(best, name, sites))
            speedup = self._time(model, needs_gain=not rewrite.only_removes_work)
            may_hurt_somewhere = len(sites) > (_FEW_SITES if _is_unchanged(speedup) else 1)
            # Choosing sites takes two profiles and another timing. A slow model that gained skips that.
            may_hurt_somewhere &= not (_is_faster(speedup) and self._is_slow)
            if may_hurt_somewhere and (_is_slower(speedup) or not rewrite.only_removes_work):
                some = helpful_sites(trials, trials.structure(best), sites, candidate.graph)
                if 0 < len(some) < len(sites):
                    fewer = trials.apply(best, name, some, len(sites) - len(some))
                    other = self._time(its_model := self._load(fewer))
                    if _is_faster(other) and other.ratio.value > speedup.ratio.value:
                        speedup, candidate, model = other, fewer, its_model
            # A rewrite that only removes work stays unless it measurably hurts, since small gains add up.
            if _is_faster(speedup) or (rewrite.only_removes_work and not _is_slower(speedup)):
                self._require_no_loss(model)
                self._keep(candidate, model, speedup)
                return
            self._rejected[name], ratio = (best, speedup), speedup.ratio
            self.dropped[name] = (
                f"it made the model {times(1 / ratio.value)} slower"
                if ratio.high < 1
                else f"it gave no measurable gain ({times(ratio.value)})"
            )

    def _try_groups(self) -> None:
        rejected = [*self._rejected]
        neutral = tuple(name for name in rejected if not _is_slower(self._rejected[name][1]))
        slower = [(name,) for name in rejected if name not in neutral]
        groups = [neutral, *slower, tuple(rejected), *combinations(rejected, 2), *combinations(neutral, 1)]
        left = math.ceil(_SECONDS_FOR_GROUPS / self._trial_seconds)
        for names in dict.fromkeys(groups):
            if left and names and self._rejected.keys() >= set(names):
                announce(f"Trying {' with '.join(names)}")
                with self._trial([]):
                    left -= self._try_together(names)

    def _try_together(self, names: Sequence[str]) -> bool:
        """Applies these rewrites, and each later one at the sites that they create. True if it was timed."""
        candidate = best = self._best
        known = {name: set(map(layers_of, self._sites(best, name))) for name in self._names}
        for name in self._names:
            if name in names or candidate is not best:
                sites = self._sites(candidate, name)
                if sites := [site for site in sites if name in names or layers_of(site) not in known[name]]:
                    candidate = self._trials.apply(candidate, name, sites)
        applied = candidate.rewrites_since(best)
        is_new = len(applied) > 1 or any(self._rejected[each.name][0] is not best for each in applied)
        if is_new and _is_faster(speedup := self._time(model := self._load(candidate))):
            self._require_no_loss(model)
            self._keep(candidate, model, speedup)
        return is_new

    def _sites(self, candidate: Candidate, name: str) -> list[Site]:
        is_allowed = name not in self._ruled_out and (
            self._change_precision or not REWRITES[name].changes_precision
        )
        return self._trials.sites(candidate, name) if is_allowed else []

    @property
    def _trial_seconds(self) -> float:
        """An estimate of the time that it takes to load and time one candidate."""
        loading = _SECONDS_TO_LOAD_A_NODE * len(self._best.graph.nodes)
        return loading + _RUNS_IN_A_TIMING * self._trials.seconds

    @property
    def _is_slow(self) -> bool:
        return self._trial_seconds > _SECONDS_FOR_GROUPS

    @cached_property
    def _first_profile(self) -> Profile:
        return site_times.profiles(self._trials, [self._start.graph])[0]

    def _share(self, sites: Sequence[Site]) -> float:
        """The sites' fraction of the best candidate's time. It grows as other rewrites shorten that time."""
        gain = math.prod(rewrite.speedup or 1 for rewrite in self._best.rewrites_since(self._start))
        return gain * share_of_time(self._first_profile, self._trials.structure(self._best), sites)

    def _on_threads(self, model: LoadedModel) -> LoadedModel:
        return model.with_threads(self._trials.threads, flush=True)

    def _load(self, candidate: Candidate) -> LoadedModel:
        """Raises CannotRun if the candidate is invalid, or wrong on the first input."""
        model = self._on_threads(self._trials.load(candidate))
        self._in_trial.append(model)
        # This check only has to catch a gross error, and the full check follows later. Errors relative to an
        # output's largest value rarely need the slow reruns that measure the original's rounding noise.
        coarse = replace(candidate.tolerance(self._tolerance), relative_to_largest=True)
        self._trials.check_first_input(model, coarse).required()
        return model

    def _time(self, model: LoadedModel, needs_gain: bool = True) -> Speedup:
        """Times a candidate against the best so far, on the first input."""

        def is_unclear(speedup: Speedup) -> bool:
            ratio = speedup.ratio
            if len(speedup.loads) > 1 or ratio.measurable or _is_unchanged(speedup):
                return False
            if self._is_slow:  # a second load is worth its time only for a clear hint of a gain or a loss
                return (
                    not 1 / BUDGET.least_gain < ratio.value < (BUDGET.least_gain if needs_gain else math.inf)
                )
            return needs_gain or ratio.value <= 1

        return compare_speed(self._best_model, model, self._trials.feeds, _SHORT_BUDGET, reload_if=is_unclear)

    def _require_no_loss(self, model: LoadedModel) -> None:
        """Raises CannotRun if a candidate is measurably slower than the best so far at another input size."""
        for size in self._trials.workloads[1:]:
            if not is_clearly_no_slower(self._best_model, model, size.feeds):
                ratio = compare_speed(self._best_model, model, size.feeds, BUDGET).ratio
                if ratio.high < 1:
                    raise CannotRun(f"it made the model {times(1 / ratio.value)} slower at {size.size}")

    def _keep(self, candidate: Candidate, model: LoadedModel, speedup: Speedup | None) -> None:
        *others, last = candidate.rewrites_since(self._best)
        for rewrite in (*others, last):
            self._rejected.pop(rewrite.name, None)
            self.dropped.pop(rewrite.name, None)
        gain = speedup.ratio.value if speedup and _is_faster(speedup) else None
        timed = replace(last, speedup=gain, timed_with=[rewrite.name for rewrite in others])
        self._trials.structures.clear()
        self._best_model.unload()
        self._best, self._best_model = replace(candidate, rewrite=timed), model

    @contextmanager
    def _trial(self, names: Sequence[str]) -> Iterator[None]:
        """Drops the named rewrites if the block raises, so that one fault doesn't lose the other gains.

        MemoryError, OSError and NoRoom are raised again instead.
        """
        try:
            with listening(lambda *_: None):  # mutes progress messages, so the rewrite's name stays shown
                yield
        except (MemoryError, OSError, NoRoom):
            raise
        except Exception as error:
            cause = str(error) if isinstance(error, CannotRun) else f"it failed ({error!r:.200})"
            self._ruled_out.update(names)
            self.dropped.update(dict.fromkeys(names, cause))
        finally:
            while self._in_trial:
                if (model := self._in_trial.pop()) is not self._best_model:
                    model.unload()


def _is_faster(speedup: Speedup) -> bool:
    """A gain that is too small for the confidence interval still counts if two loads both show it."""
    return speedup.ratio.low > 1 or (len(speedup.loads) > 1 and min(speedup.by_load) > _LOAD_NOISE)


def _is_slower(speedup: Speedup) -> bool:
    return speedup.ratio.high < 1 or (len(speedup.loads) > 1 and max(speedup.by_load) < 1 / _LOAD_NOISE**2)


def _is_unchanged(speedup: Speedup) -> bool:
    return 1 / _LOAD_NOISE <= speedup.ratio.value <= _LOAD_NOISE
