"""Times two models in paired rounds, over several loadings of each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from layerlag.diagnose.model.values import Feeds
from layerlag.diagnose.optimizing.running import Running, RunningModule
from layerlag.probes.timing import RESOLUTION, Ratio, Timings, time_until_decided

# The rounds go on until they show a gain, or rule out one of 2% beyond the resolution.
_LEAST_GAIN = 1.02 + RESOLUTION
_LEAST_SECONDS, _MOST_SECONDS = 0.1, 0.6
# A round of a module costs a trip to the caller's process, which its time leaves out.
_MOST_ROUNDS, _MOST_ROUNDS_OF_A_MODULE = 200, 8
_FINAL_LOADINGS, _MOST_FINAL_LOADINGS = 3, 6
_MOST_FINAL_SECONDS = 8.0


def race(before: Running, after: Running, feeds: Feeds, flush: bool = True, effort: float = 1) -> Timings:
    """Flushing keeps a subnormal penalty, which cleaning deals with, out of the choice of rewrites."""
    return time_until_decided(
        before.arm(feeds, flush),
        after.arm(feeds, flush),
        least=_LEAST_GAIN,
        budget=_LEAST_SECONDS * effort,
        most_seconds=_MOST_SECONDS * effort,
        max_rounds=_MOST_ROUNDS_OF_A_MODULE if isinstance(before, RunningModule) else _MOST_ROUNDS,
    )


@dataclass(frozen=True)
class Measurement:
    timings: Timings
    ratio: Ratio


def final_race(before: Callable[[], Running], after: Callable[[], Running], feeds: Feeds) -> Measurement:
    """In the ordinary FP mode. Each loading has a luck of its own, from the addresses of its buffers."""
    heats: list[Timings] = []
    while len(heats) < _MOST_FINAL_LOADINGS:
        with before() as old, after() as new:
            heats.append(race(old, new, feeds, flush=False, effort=2))
        timings, each = pooled(heats), sorted(speedup(heat).value for heat in heats)
        ratio, odd = speedup(timings), int(len(heats) > _FINAL_LOADINGS + 1)
        ratio = Ratio(ratio.value, min(ratio.low, each[odd]), max(ratio.high, each[-1 - odd]))
        # A loss is believed only after every loading, since it also withholds a cleaned model.
        decided = len(heats) >= _FINAL_LOADINGS and ratio.decides(_LEAST_GAIN) and ratio.high >= 1
        if decided or sum(map(sum, timings.samples.values())) > _MOST_FINAL_SECONDS:
            break
    return Measurement(timings, ratio)


def pooled(heats: Sequence[Timings]) -> Timings:
    return Timings({arm: [x for heat in heats for x in heat.samples[arm]] for arm in heats[0].samples}, ())


def speedup(timings: Timings) -> Ratio:
    return timings.ratio("before", "after")
