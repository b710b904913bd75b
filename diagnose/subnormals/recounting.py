"""Finds the causes of stalls by rerunning the real engine, when layerlag can't simulate its kernels.

A stall is an instruction that takes an Intel CPU's slow path on a subnormal, and a share is a fraction of the
stalls. A suspect is a tensor or input with tiny values, and to clean it is to set those to zero. In a trial,
the model is loaded with some suspects cleaned and the hardware counts again, with one trap for each stall. A
run recorded operator by operator also shows the path along which tiny values travel to a stall.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.engines.protocol import CannotRun, OperatorRun
from layerlag.diagnose.execution.walk import SMALL
from layerlag.diagnose.model.values import Feeds
from layerlag.diagnose.report.diagnosis import Cause
from layerlag.diagnose.subnormals.counted_model import CountedModel
from layerlag.diagnose.subnormals.suspects import Suspect, all_suspects, clean_suspects, decayed_channels
from layerlag.kernels.census import count_small, exponent_histogram

T = TypeVar("T")

_MOST_TRIALS, _MOST_TRAPS, _TRAPS_PER_TRIAL = 40, 4_000_000, 1_000_000
_MOST_REFINED, _MOST_PARTNERS = 12, 8
# A smaller share of the stalls is treated as none.
_LEAST_SHARE = 0.01
# If suspects tried one at a time explain less than this fraction of their estimated share, they act jointly.
_MOSTLY = 0.8
_STAGE = "Counting with suspects cleaned"

_Group = tuple[Suspect, ...]

# A cause with a smaller share of the stalls is not reported.
LEAST_REPORTED_SHARE = 0.002
_MOST_ORIGINS = 16

# The layers from a cause to an operator that it makes stall.
_Path = tuple[str, ...]


class Recounter:
    """Counts a model's stalls with chosen tensors cleaned. It caches the results, and tracks its budget.

    The count is summed over `inputs`, which by default hold only the input of `case.run`.
    """

    def __init__(
        self,
        case: CountedModel,
        stage: str,
        inputs: Sequence[Feeds] = (),
        most_trials: int = _MOST_TRIALS,
        most_traps: float = _MOST_TRAPS,
        traps_per_trial: int = _TRAPS_PER_TRIAL,
    ) -> None:
        self._case, self._stage, self._inputs = case, stage, inputs or [case.run.feeds]
        self._most_trials, self._traps_left, self._traps_per_trial = most_trials, most_traps, traps_per_trial
        self._counts: dict[tuple[frozenset, frozenset], float] = {}
        self.was_capped = False  # whether any count stopped early, and so is only a lower bound

    def has_budget(self) -> bool:
        return len(self._counts) < self._most_trials and self._traps_left > 0

    def stalls(self, thresholds: Mapping[str, float], suspects: Sequence[Suspect] = ()) -> float:
        """The count with `suspects`, and each tensor in `thresholds`, cleaned. Infinite if the run fails."""
        if (key := (frozenset(thresholds.items()), frozenset(suspects))) not in self._counts:
            announce(self._stage, len(self._counts), self._most_trials)
            try:
                self._counts[key] = self._count(thresholds, suspects)
            except CannotRun:  # some operators refuse a zero, as Resize does for its scale
                self._counts[key] = math.inf
        return self._counts[key]

    def _count(self, thresholds: Mapping[str, float], suspects: Sequence[Suspect]) -> int:
        case, total = self._case, 0
        cleaned = [clean_suspects(suspects, feeds) for feeds in self._inputs]
        with case.deployed(thresholds={**thresholds, **cleaned[0][0]}) as engine:
            for _, feeds in cleaned:
                count = case.analysis.recount(case.run, engine, feeds, self._traps_per_trial)
                self.was_capped |= count.capped
                total, self._traps_left = total + count.total, self._traps_left - count.total - count.free
        return total


def accept_by_bisection(
    items: Sequence[T],
    is_acceptable: Callable[[list[T]], bool],
    has_budget: Callable[[], bool] = lambda: True,
) -> list[T]:
    """As many of `items` as are acceptable together, found with few calls of `is_acceptable`.

    A group is tried along with everything accepted so far. If it fails, each of its halves is tried later.
    """
    accepted: list[T] = []
    groups = deque([items] if items else [])
    while groups and has_budget():
        if is_acceptable([*accepted, *(group := groups.popleft())]):
            accepted += group
        elif len(group) > 1:
            groups += _halves(group)
    return accepted


def _halves(group: Sequence[T]) -> tuple[tuple[T, ...], tuple[T, ...]]:
    return tuple(group[: len(group) // 2]), tuple(group[len(group) // 2 :])


class _Effect(NamedTuple):
    """What a group of suspects does, as shares of all the stalls."""

    group: _Group
    removed: float  # the stalls that go when only this group is cleaned
    caused: float  # the stalls that return when only this group is left uncleaned

    @property
    def joint(self) -> float:
        """The share of stalls that this group causes, but that other suspects would also cause."""
        return excess if (excess := self.caused - self.removed) > _LEAST_SHARE else 0.0


def recounted_causes(
    case: CountedModel, guesses: Sequence[Cause], likely: Container[str] | None = None
) -> list[Cause]:
    """Finds the suspects whose cleaning removes stalls. The remaining stalls are attributed to operators.

    A suspect's share is what cleaning it alone removes, plus its part of the stalls that go only when several
    are cleaned. `guesses` are estimated causes. They order the search, supply the shares that the trials did
    not settle, and name the operators. `likely` names the suspects whose tiny values reach a stall.
    """
    guessed = {cause.tensor: cause for cause in guesses if cause.kind != "operator"}
    search = _CauseSearch(case, defaultdict(float, {name: cause.share for name, cause in guessed.items()}))
    removable, effects = search.run(all_suspects(case.run), likely)
    # A stall that needs two tiny factors is in both suspects' `removed`, and in neither's `caused`. Taking
    # the mean of `removed` and `caused` puts it into this total only once.
    explained = sum(min(each.removed, (each.removed + each.caused) / 2) for each in effects)
    joint_part = max(removable - explained, 0) / (sum(each.joint for each in effects) or math.inf)
    joint = [suspect.name for each in effects if each.joint for suspect in each.group]
    causes = []
    for effect in effects:
        share = effect.removed + min(joint_part, 1) * effect.joint
        if effect.group[1:]:
            causes += _scaled_guesses([guessed[s.name] for s in effect.group if s.name in guessed], share)
        elif share > LEAST_REPORTED_SHARE:
            (suspect,) = effect.group
            partners = _partners(suspect.name, joint, guessed) if effect.removed < share / 2 else []
            cause = _describe_suspect(case, suspect, share, effect.removed, partners)
            guess = guessed.get(suspect.name, cause)
            causes.append(replace(cause, layers=guess.layers, path=guess.path))
    operators = [cause for cause in guesses if cause.kind == "operator"]
    total = sum(cause.share for cause in operators)
    if removable < 1 - _LEAST_SHARE:
        causes += [replace(cause, share=(1 - removable) * cause.share / total) for cause in operators]
    return sorted(causes, key=lambda cause: -cause.share)


def _scaled_guesses(guesses: Sequence[Cause], share: float) -> list[Cause]:
    """Scales the guessed shares of a group's members as little as it takes to fit the group's `share`.

    Shares can overlap, so a group's share lies between the largest of its members' and their sum.
    """
    shares = [guess.share for guess in guesses]
    factor = share / min(max(share, *shares), sum(shares)) if any(shares) else 0.0
    return [replace(guess, share=guess.share * factor, removed_alone=None) for guess in guesses if factor]


def _partners(name: str, joint: Sequence[str], guessed: Mapping[str, Cause]) -> list[str]:
    """The others among `joint` that may slow the same layers."""
    layers = {each: set(guessed[each].layers) for each in (name, *joint) if each in guessed}
    apart = {other for other in layers if name in layers and layers[name].isdisjoint(layers[other])}
    return [other for other in joint if other != name and other not in apart][:_MOST_PARTNERS]


class _CauseSearch:
    """Splits the suspects into ever smaller groups, and measures the effect of each."""

    def __init__(self, case: CountedModel, guessed_shares: Mapping[str, float]) -> None:
        self._recounter, self._guessed = Recounter(case, _STAGE), guessed_shares
        self._always_cleaned: _Group = ()
        counted = self._recounter.stalls({}) if case.run.subnormal_ops < _TRAPS_PER_TRIAL else math.inf
        # Two counts that both stopped early say nothing about what a trial removed.
        self._is_countable = counted < math.inf and not self._recounter.was_capped
        self._total = max(counted if self._is_countable else case.run.subnormal_ops, 1)

    def run(self, suspects: Sequence[Suspect], likely: Container[str] | None) -> tuple[float, list[_Effect]]:
        """The share that cleaning all `suspects` removes, and the smallest groups found to have an effect."""
        group = tuple(sorted(suspects, key=lambda suspect: -self._guessed[suspect.name]))
        others = tuple(suspect for suspect in group if likely is not None and suspect.name not in likely)
        if others and self._is_countable and abs(self._removed(others)) <= _LEAST_SHARE:
            self._always_cleaned = others  # they have no effect, and cleaning them saves traps
            group = tuple(suspect for suspect in group if suspect not in others)
        removable = self._removed(group) if group else 0.0
        waiting, done = [_Effect(group, removable, removable)] if removable > _LEAST_SHARE else [], []
        while waiting:
            waiting.remove(effect := max(waiting, key=lambda each: max(each.removed, each.caused)))
            can_split = effect.group[1:] and self._is_countable and self._recounter.has_budget()
            if parts := self._split(effect, group, removable) if can_split else []:
                waiting += parts
            else:
                done.append(effect)
        return removable, done

    def _removed(self, group: Sequence[Suspect]) -> float:
        """The share of the stalls that cleaning `group` removes."""
        left = self._recounter.stalls({}, (*self._always_cleaned, *group))
        return 1 - left / self._total if left < math.inf else 0.0

    def _split(self, whole: _Effect, everything: _Group, removable: float) -> list[_Effect]:
        """Splits a group into two parts of similar guessed share, and returns those that have an effect."""
        sums = np.cumsum([self._guessed[suspect.name] for suspect in whole.group])
        middle = min(int(np.searchsorted(sums, sums[-1] / 2)) + 1, len(sums) - 1)
        parts = (whole.group[:middle], whole.group[middle:]) if sums[-1] else _halves(whole.group)
        removed = [max(self._removed(part), 0.0) for part in parts]
        if whole.joint:
            caused = [removable - self._removed([s for s in everything if s not in part]) for part in parts]
        else:
            caused = [whole.caused - by_other_part for by_other_part in reversed(removed)]
        effects = map(_Effect, parts, removed, (max(each, 0.0) for each in caused))
        return [effect for effect in effects if max(effect.removed, effect.caused) > _LEAST_SHARE]


def refine_shares(case: CountedModel, estimates: Sequence[Cause]) -> list[Cause]:
    """Measures the shares of the largest estimated causes, by counting each with all other suspects cleaned.

    Together these trials take about as many traps as one run, far fewer than a bisection. They miss stalls
    that need two suspects at once. So if they explain less than _MOSTLY of these causes' estimated total,
    the rest is divided in proportion to the estimates.
    """
    suspects, total = all_suspects(case.run), max(case.run.subnormal_ops, 1)
    largest = [cause for cause in estimates if cause.kind != "operator"][:_MOST_REFINED]
    if len(largest) < 2:
        return list(estimates)
    recounter = Recounter(
        case, _STAGE, most_trials=len(largest) + 1, traps_per_trial=max(total, _TRAPS_PER_TRIAL)
    )
    floor = recounter.stalls({}, suspects)
    counts = {c.tensor: recounter.stalls({}, [s for s in suspects if s.name != c.tensor]) for c in largest}
    if math.inf in (floor, *counts.values()):
        return list(estimates)
    alone = {name: max(min(count, total) - floor, 0) / total for name, count in counts.items()}
    estimated, measured = sum(cause.share for cause in largest), sum(alone.values())
    joint = 1 - measured / estimated if measured < _MOSTLY * estimated else 0.0
    shares = {c.tensor: alone[c.tensor] / max(measured / estimated, 1) + joint * c.share for c in largest}
    causes = (replace(cause, share=shares.get(cause.tensor, cause.share)) for cause in estimates)
    kept = (cause for cause in causes if cause.tensor not in shares or cause.share > _LEAST_SHARE)
    return sorted(kept, key=lambda cause: -cause.share)


def _suspect_values(case: CountedModel, suspect: Suspect) -> np.ndarray:
    tensors = case.opened.model.checkpoint.tensors
    return case.run.feeds[suspect.name] if suspect.is_input else tensors[suspect.name].load()


def _describe_suspect(
    case: CountedModel, suspect: Suspect, share: float, removed_alone: float | None, partners: list[str]
) -> Cause:
    (name, is_input), plan, values = suspect, case.run.plan, _suspect_values(case, suspect)
    axis, channels = decayed_channels(values, (1,) if is_input else (0, 1))
    readers = [step.layer for step in plan.steps if name in (step.reads if is_input else plan.tensors(step))]
    return Cause(
        tensor=name,
        kind="input" if is_input else "weight",
        channels=channels,
        axis=axis,
        share=share,
        removed_alone=removed_alone,
        together_with=[other for other in partners if other != name],
        layers=list(dict.fromkeys(readers)) or [name],
        path=readers[:1],
        exponents=exponent_histogram(values),
    )


def ops_by_layer(operators: Sequence[OperatorRun]) -> Counter[str]:
    ops: Counter[str] = Counter()
    for item in operators:
        ops[item.layer] += item.stalls.ops
    return ops


def operator_causes(operators: Sequence[OperatorRun]) -> list[Cause]:
    """Attributes each stall to the layers that first produced its tiny inputs, or else to its own layer."""
    origins: list[dict[str, _Path]] = []
    blamed: defaultdict[str, Counter[str]] = defaultdict(Counter)
    paths: dict[tuple[str, str], _Path] = {}
    for item in operators:
        met = {name: path for at in item.tiny_from for name, path in origins[at].items()}
        met = dict([*met.items()][:_MOST_ORIGINS]) or {item.layer: ()}
        origins.append({name: _extend(path, item.layer) for name, path in met.items()})
        for name, path in origins[-1].items() if item.stalls.ops else ():
            blamed[name][item.layer] += -(-item.stalls.ops // len(met))
            paths.setdefault((name, item.layer), path)
    exponents = {item.layer: dict(item.exponents) for item in operators if item.exponents}
    total = sum(ops.total() for ops in blamed.values())
    causes = (
        Cause(
            tensor=f"{name}.output",
            kind="operator",
            channels=[],
            axis=None,
            share=ops.total() / total,
            removed_alone=None,
            together_with=[],
            layers=[layer for layer, _ in ops.most_common()],
            path=list(paths[name, ops.most_common(1)[0][0]]),
            exponents=exponents.get(name, {}),
        )
        for name, ops in blamed.items()
    )
    return sorted(causes, key=lambda cause: -cause.share)


def estimate_shares(
    case: CountedModel, before: Sequence[OperatorRun], left: Counter[str], remaining_causes: Sequence[Cause]
) -> list[Cause]:
    """Estimates the suspects' shares from two runs: `before`, and one with all of them cleaned.

    `left` has each layer's stalls in the second run. The stalls that a layer lost are divided among the
    suspects that reach it, in proportion to the fraction of each suspect's values that are small.
    """
    tensors = case.opened.model.checkpoint.tensors
    product_operands = defaultdict[str, set[str]](set)
    for item in before:
        product_operands[item.layer].update(item.stored if item.load.multiply_adds else ())
    weights: defaultdict[str, dict[Suspect, float]] = defaultdict(dict)
    sizes = Counter[str]()
    for suspect in all_suspects(case.run):
        values = _suspect_values(case, suspect)
        # The fraction is rounded, so that two tensors which differ only by a few zeros get equal shares.
        decayed = float(f"{count_small(values, SMALL) / values.size:.2g}")
        sizes[suspect.name] = values.size
        for layer in stalls_reached_by(suspect, before)[0]:
            # A product's smaller operand, such as its bias, takes part in proportionally fewer instructions.
            operands = product_operands[layer]
            largest = max((tensors[name].size for name in operands), default=1)
            weights[layer][suspect] = decayed * (values.size / largest if suspect.name in operands else 1)
    ops, shares = ops_by_layer(before), defaultdict[Suspect, float](float)
    total = max(ops.total(), 1)
    for layer, removed in (ops - left).items():
        for suspect, weight in weights[layer].items():
            shares[suspect] += removed / total * weight / sum(weights[layer].values())
    causes = [_describe_suspect(case, suspect, share, None, []) for suspect, share in shares.items()]
    causes += [replace(cause, share=cause.share * min(left.total() / total, 1)) for cause in remaining_causes]
    causes = [cause for cause in causes if cause.share > LEAST_REPORTED_SHARE]
    return sorted(causes, key=lambda cause: (-cause.share, -sizes[cause.tensor]))


def with_path(cause: Cause, operators: Sequence[OperatorRun]) -> Cause:
    """Adds the layers that a tensor or an input makes stall, and the path to the worst of them."""
    if cause.kind == "operator":
        return cause
    ops, paths = stalls_reached_by(Suspect(cause.tensor, cause.kind == "input"), operators)
    layers = [layer for layer, _ in ops.most_common()]
    return replace(cause, layers=layers, path=list(paths[layers[0]])) if layers else cause


def stalls_reached_by(
    suspect: Suspect, operators: Sequence[OperatorRun]
) -> tuple[Counter[str], dict[str, _Path]]:
    """The stalls of each layer that the suspect's tiny values reach, and the path to each of those layers."""
    ops = Counter[str]()
    reached: dict[int, _Path] = {}
    paths: dict[str, _Path] = {}
    for at, item in enumerate(operators):
        arriving = [reached[earlier] for earlier in item.tiny_from if earlier in reached]
        if arriving or suspect.name in (item.inputs if suspect.is_input else item.stored):
            reached[at] = _extend(arriving[0] if arriving else (), item.layer)
            ops[item.layer] += item.stalls.ops
            paths.setdefault(item.layer, reached[at])
    return +ops, paths


def upstream_of_stalls(operators: Sequence[OperatorRun]) -> set[str]:
    """The tensors and inputs read by an operator that stalls, or by one that passes tiny values to it."""
    wanted, names = {at for at, item in enumerate(operators) if item.stalls.ops}, set[str]()
    for at in reversed(range(len(operators))):
        if at in wanted:
            wanted.update(operators[at].tiny_from)
            names.update(operators[at].stored, operators[at].inputs)
    return names


def _extend(path: _Path, layer: str) -> _Path:
    return path if layer in path else (*path, layer)
