"""A whole model's time on this host, in any engine: as it is, flushed, and layer by layer."""

from collections.abc import Sequence
from dataclasses import dataclass

from layerlag.diagnose.engines.protocol import Instance, Profile
from layerlag.diagnose.engines.runner import CpuRunner
from layerlag.diagnose.model.values import Feeds
from layerlag.kernels.fpmode import Flags, Flush, flush_mode
from layerlag.probes.timing import Ratio, time_paired

_SECONDS, _PROFILE_SECONDS = 0.3, 0.25
_FEWEST_RUNS, _MOST_RUNS = 3, 15


@dataclass(frozen=True)
class ModelTime:
    seconds: float
    profile: Profile | None
    slowdown: Ratio | None = None  # None where there was nothing for a flush to change
    read_a_subnormal: bool = False


def time_model(instance: Instance, feeds: Feeds, affected: bool) -> ModelTime:
    (profile,) = _profiles([(instance, feeds)])
    as_is, flushed = (CpuRunner.of(instance, feeds, flush) for flush in (False, True))
    read_a_subnormal = Flags.OPERAND in as_is.flags()
    if not (affected or read_a_subnormal):
        timings = time_paired({"as-is": as_is.run}, budget=_SECONDS / 2, min_rounds=2)
        return ModelTime(timings.seconds("as-is"), profile)
    timings = time_paired({"as-is": as_is.run, "ftz": flushed.run}, budget=_SECONDS)
    return ModelTime(timings.seconds("as-is"), profile, timings.ratio("as-is", "ftz"), read_a_subnormal)


def time_flushed(instance: Instance, feeds: Feeds) -> ModelTime:
    (profile,) = _profiles([(instance, feeds)], flush=True)
    timings = time_paired({"ftz": CpuRunner.of(instance, feeds, True).run}, budget=_SECONDS / 2, min_rounds=2)
    return ModelTime(timings.seconds("ftz"), profile)


def time_side_by_side(
    first: tuple[Instance, Feeds], second: tuple[Instance, Feeds], flush: bool = False
) -> tuple[ModelTime, ModelTime, Ratio]:
    """Both in the same rounds, and the time of the first over that of the second."""
    profiles = _profiles([first, second], flush)
    timings = time_paired(
        {"0": CpuRunner.of(*first, flush).run, "1": CpuRunner.of(*second, flush).run}, budget=_SECONDS
    )
    a, b = (ModelTime(timings.seconds(str(index)), profile) for index, profile in enumerate(profiles))
    return a, b, timings.ratio("0", "1")


def _profiles(models: Sequence[tuple[Instance, Feeds]], flush: bool = False) -> list[Profile | None]:
    """Several models take turns, so that a change in the machine's load reaches them all."""
    cold = max(CpuRunner.of(*model, flush).run() for model in models)
    for _ in range(min(max(round(_PROFILE_SECONDS / cold), _FEWEST_RUNS), _MOST_RUNS)):
        for instance, feeds in models:
            with flush_mode(Flush.ON if flush else Flush.OFF):
                instance.observe(feeds)
    return [instance.profile() for instance, _ in models]
