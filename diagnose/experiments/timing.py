"""Times models against each other on one input, in rounds in which each model runs once.

A load is one loading of the models into their runtime. A comparison may pool the rounds of several loads.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial

from layerlag.diagnose.experiments.loaded_model import LoadedModel
from layerlag.diagnose.model.values import Feeds
from layerlag.probes.timing import RESOLUTION, Arm, Ratio, Timings, time_paired, time_until_decided

# A model that takes less time than this is slowed noticeably when the other model has just filled the caches.
_CACHE_SENSITIVE_SECONDS = 3e-3
# One run of a model that takes longer than this is a fair sample of its time.
_STEADY_SECONDS = 0.02
# With at least this many loads, the two with the highest and the lowest speedup don't widen the interval.
_LOADS_TO_DROP_OUTLIERS = 5


class Flushing(Enum):
    """Whether flush-to-zero is on while a suggested change is timed."""

    OFF = auto()
    ON = auto()
    # Timed with it off and then on. If subnormals slow the model on this CPU, they may hide part of the gain.
    BOTH = auto()


@dataclass(frozen=True)
class Budget:
    """Limits the timing of one load. `least_gain` is the smallest speedup that is worth detecting."""

    least_gain: float
    least_seconds: float
    most_seconds: float
    most_rounds: int = 200
    # Three rounds are enough if they take this long. Their range then serves as the confidence interval.
    seconds_for_three_rounds: float = math.inf


@dataclass(frozen=True)
class Speedup:
    """The times of the models "before" and "after" a change, for each time that they were loaded.

    Buffer addresses differ from load to load, and shift a model's time by a few percent.
    """

    loads: Sequence[Timings]
    flushed: bool = False  # whether flush-to-zero was on
    ratio_if_flushed: Ratio | None = None  # from a second timing, if flush-to-zero was off

    @property
    def timings(self) -> Timings:
        samples = {arm: [x for load in self.loads for x in load.samples[arm]] for arm in ("before", "after")}
        return Timings(samples, ())

    @property
    def by_load(self) -> list[float]:
        return [load.ratio("before", "after").value for load in self.loads]

    @property
    def ratio(self) -> Ratio:
        """The speedup over all rounds. Its interval is widened to include the speedup of each load."""
        pooled, each = self.timings.ratio("before", "after"), sorted(self.by_load)
        each = each[1:-1] if len(each) >= _LOADS_TO_DROP_OUTLIERS else each
        return Ratio(pooled.value, min(pooled.low, each[0]), max(pooled.high, each[-1]))


def compare_speed(
    before: LoadedModel,
    after: LoadedModel,
    feeds: Feeds,
    budget: Budget,
    flush: bool = True,
    reload_if: Callable[[Speedup], bool] = lambda _: False,
) -> Speedup:
    """Times two models, and reloads and times them again while `reload_if` holds for the result so far.

    With `flush`, they run with flush-to-zero, so that subnormals can't affect the result. Raises CannotRun.
    """
    loads: list[Timings] = []
    while not loads or reload_if(Speedup(loads)):
        for model in (before, after) if loads else ():
            model.unload()
        old, new = (timer(model, feeds, flush) for model in (before, after))
        old()  # the first run after a load is slow
        if is_quick := new() < _STEADY_SECONDS and new() < _CACHE_SENSITIVE_SECONDS:
            old, new = partial(_second_run, old), partial(_second_run, new)
        timings = time_until_decided(
            old,
            new,
            least=budget.least_gain,
            budget=budget.least_seconds,
            most_seconds=budget.most_seconds,
            max_rounds=budget.most_rounds,
            warm_up=is_quick,
            seconds_for_three_rounds=budget.seconds_for_three_rounds,
        )
        loads.append(timings)
    return Speedup(loads, flush)


def is_clearly_no_slower(before: LoadedModel, after: LoadedModel, feeds: Feeds) -> bool:
    """Whether `after` keeps up with `before` in one of two rounds, which rules out a measurable loss.

    It is always false for a quick model, whose single runs are too noisy.
    """
    old, new = (timer(model, feeds, flush=True) for model in (before, after))
    return old() > _STEADY_SECONDS and any(new() <= old() * (1 + RESOLUTION) for _ in range(2))


def seconds_of_a_run(model: LoadedModel, feeds: Feeds) -> float:
    """A rough time, with flush-to-zero on, for planning how much to time."""
    run = timer(model, feeds, flush=True)
    return max(first if (first := run()) > _STEADY_SECONDS else min(run(), run()), 1e-9)


def compare_for_advice(
    before: LoadedModel,
    after: LoadedModel,
    feeds: Feeds,
    budget: Budget,
    flushing: Flushing,
    reload_if: Callable[[Speedup], bool] = lambda _: False,
    threads: int = 1,
) -> Speedup:
    """The gain that the user would see on this CPU, in the FP mode that the user runs the model in."""
    flush = flushing is Flushing.ON
    with on_threads([before, after], threads, flush) as (old, new):
        speedup = compare_speed(old, new, feeds, budget, flush, reload_if)
        if flushing is not Flushing.BOTH:
            return speedup
        return replace(speedup, ratio_if_flushed=compare_speed(old, new, feeds, budget).ratio)


@contextmanager
def on_threads(models: Sequence[LoadedModel], threads: int, flush: bool) -> Iterator[Sequence[LoadedModel]]:
    """Yields the models themselves for one thread, and for more, copies that last until the block ends."""
    with ExitStack() as stack:
        copies = (stack.enter_context(model.with_threads(threads, flush)) for model in models)
        yield [*copies] if threads > 1 else models


def time_several(
    models: Mapping[str, LoadedModel], feeds: Feeds, seconds: float, flush: bool = True
) -> Timings:
    """Times several models in alternating rounds, for about `seconds` in all."""
    return time_paired({name: timer(model, feeds, flush) for name, model in models.items()}, budget=seconds)


def timer(model: LoadedModel, feeds: Feeds, flush: bool) -> Arm:
    return partial(model.seconds, feeds, flush)


def _second_run(arm: Arm) -> float:
    arm()
    return arm()
