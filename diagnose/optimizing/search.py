"""Chooses the rewrites, and their sites, that make the whole model faster.

Each is tried alone, in the registry's order. One that can help here and hurt there is tried again on its
better sites. Those that lose are then tried with what they open the way for, and with each other.
"""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import combinations

from layerlag.diagnose.base.progress import announce, listening
from layerlag.diagnose.base.scratch import NoRoom
from layerlag.diagnose.base.wording import times
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.optimizing.placing import helpful_sites
from layerlag.diagnose.optimizing.trials import Trial, Trials
from layerlag.diagnose.optimizing.versions import Version
from layerlag.diagnose.report.optimization import KeptRewrite
from layerlag.diagnose.rewrites.editor import Site, rewritten
from layerlag.diagnose.rewrites.registry import REWRITES
from layerlag.diagnose.rewrites.structure import Structure, structure_of
from layerlag.diagnose.rewrites.tidying import tidied
from layerlag.kernels.isa import host_lanes

# For trying losers together, in CPU time, so that the machine's load doesn't change what is tried.
_LEAST_SECONDS_TOGETHER, _SHARE_TOGETHER = 2.0, 0.2
_FEW_SITES = 4


class Search:
    """`barred` names rewrites that must not be tried. `dropped` then has the reason for each loser."""

    def __init__(self, trials: Trials, barred: Collection[str]) -> None:
        self._trials, self._setting = trials, trials.setting
        self._names = [name for name in REWRITES if name not in barred]
        self._structures: dict[Version, Structure] = {}
        self._losers: dict[str, tuple[Version, Trial]] = {}  # each with the version that it lost to
        self._broken: set[str] = set()
        self.dropped: dict[str, str] = {}

    def run(self) -> Version:
        start = time.process_time()
        for index, name in enumerate(self._names):
            announce(f"Trying {name}", index, len(self._names))
            self._try_alone(name)
        for name in self._names:  # a later rewrite may have opened sites for an earlier one
            if name not in self.dropped:
                announce(f"Trying {name} again")
                self._try_alone(name)
        now = time.process_time()
        deadline = now + max(_LEAST_SECONDS_TOGETHER, _SHARE_TOGETHER * (now - start))
        losers = [*self._losers]
        idle = tuple(name for name in losers if not self._losers[name][1].loses)
        slower = [(name,) for name in losers if name not in idle]
        groups = [idle, *slower, tuple(losers), *combinations(losers, 2), *combinations(idle, 1)]
        for names in dict.fromkeys(groups):
            if names and self._losers.keys() >= set(names) and time.process_time() < deadline:
                announce(f"Trying {' with '.join(names)}")
                with self._guarded([]):
                    self._try_together(names)
        return self._trials.best

    def _try_alone(self, name: str) -> None:
        best, rewrite = self._trials.best, REWRITES[name]
        with self._guarded([name]):
            if not (sites := rewrite(self._structure(best))):
                return
            if rewrite.changes_precision and self._setting.tolerance.lossy is None:
                raise CannotRun("it changes precision, which --change-precision allows")
            trial = self._trials.run(
                version := self._applied(best, name, sites), not rewrite.only_removes_work
            )
            # Among a few sites, gains and losses seldom cancel exactly.
            is_mixed = len(sites) > (_FEW_SITES if trial.is_idle else 1)
            if is_mixed and (trial.loses or not rewrite.only_removes_work):
                some = helpful_sites(self._setting, self._structure(best), sites, version.graph)
                if 0 < len(some) < len(sites):
                    other = self._trials.run(fewer := self._applied(best, name, some, len(sites) - len(some)))
                    if other.gains and other.ratio.value > trial.ratio.value:
                        trial, version = other, fewer
            # What only removes work is kept unless it is seen to hurt: such gains add up, and open sites.
            if trial.gains or (rewrite.only_removes_work and not trial.loses):
                self._keep(version, trial)
            else:
                self._losers[name], self.dropped[name] = (best, trial), _why_not(trial)

    def _try_together(self, names: Sequence[str]) -> None:
        version = best = self._trials.best
        known = {name: _places(self._sites(best, name)) for name in self._names}
        for name in self._names:
            if name in names or version is not best:
                sites = self._sites(version, name)
                if sites := [site for site in sites if name in names or _place(site) not in known[name]]:
                    version = self._applied(version, name, sites)
        made = version.since(best)
        is_new = len(made) > 1 or any(self._losers[each.name][0] is not best for each in made)
        if is_new and (trial := self._trials.run(version)).gains:
            self._keep(version, trial)

    def _sites(self, version: Version, name: str) -> list[Site]:
        return [] if name in self._broken else REWRITES[name](self._structure(version))

    def _applied(self, version: Version, name: str, sites: Sequence[Site], left: int = 0) -> Version:
        layers = list(dict.fromkeys(step.layer for site in sites for step in site.focus or site.steps))
        lossy = REWRITES[name].changes_precision
        made = KeptRewrite(
            name=name, layers=layers, sites=len(sites), sites_left=left, changes_precision=lossy
        )
        return Version(tidied(rewritten(self._structure(version), sites)), version, made)

    def _keep(self, version: Version, trial: Trial) -> None:
        names = [rewrite.name for rewrite in version.since(self._trials.best)]
        for name in names:
            self._losers.pop(name, None)
            self.dropped.pop(name, None)
        self._structures.clear()
        self._trials.promote(version.credited(trial.ratio.value if trial.gains else None, names[:-1]))

    def _structure(self, version: Version) -> Structure:
        if version not in self._structures:
            with listening(lambda *_: None):  # the rewrite's name says more than its layers' progress
                self._structures[version] = structure_of(version.graph, self._setting.feeds, host_lanes())
        return self._structures[version]

    @contextmanager
    def _guarded(self, names: Sequence[str]) -> Iterator[None]:
        """One rewrite's fault must not cost the user the gains of the others."""
        try:
            yield
        except (MemoryError, OSError, NoRoom):
            raise
        except Exception as error:
            cause = str(error) if isinstance(error, CannotRun) else f"it failed ({error!r:.200})"
            self._broken.update(names)
            self.dropped.update(dict.fromkeys(names, cause))


def _why_not(trial: Trial) -> str:
    if trial.ratio.high < 1:
        return f"it made the model {times(1 / trial.ratio.value)} slower"
    return "it gave no measurable gain"


def _place(site: Site) -> frozenset[str]:
    return frozenset(step.layer for step in site.focus or site.steps)


def _places(sites: Sequence[Site]) -> set[frozenset[str]]:
    return set(map(_place, sites))
