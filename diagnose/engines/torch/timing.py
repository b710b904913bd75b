"""A module's times in eager torch, on one thread: the whole pass, and each layer within a whole pass."""

import statistics
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import partial

from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.engines.torch.calling import tensors_of
from layerlag.diagnose.engines.torch.capture import Capture
from layerlag.diagnose.engines.torch.layers import Label, observing_layers
from layerlag.diagnose.engines.torch.state import evaluating
from layerlag.diagnose.model.values import Feeds
from layerlag.kernels.fpmode import Flags, Flush, flags_raised_by, flush_mode
from layerlag.probes.timing import Ratio, time_paired

_SECONDS = 0.3
_FEWEST_PASSES, _MOST_PASSES = 3, 15


@dataclass(frozen=True)
class ModuleTime:
    seconds: float
    slowdown: Ratio | None  # None where there was nothing for a flush to change
    layers: dict[str, float]


def time_module(capture: Capture, feeds: Feeds, affected: bool) -> ModuleTime:
    announce("Timing in torch")
    as_is, flushed = (partial(_timed_pass, capture, feeds, mode) for mode in (Flush.OFF, Flush.ON))
    with evaluating(capture.module):
        if affected or Flags.OPERAND in flags_raised_by(as_is):
            timings = time_paired({"as-is": as_is, "ftz": flushed}, budget=_SECONDS)
            slowdown = timings.ratio("as-is", "ftz")
        else:
            timings, slowdown = time_paired({"as-is": as_is}, budget=_SECONDS / 2, min_rounds=2), None
        seconds = timings.seconds("as-is")
        clock = _LayerClock()
        for _ in range(min(max(round(_SECONDS / seconds), _FEWEST_PASSES), _MOST_PASSES)):
            tensors = tensors_of(feeds)
            with observing_layers(capture.module, clock):
                capture.call(capture.module, tensors)
    return ModuleTime(seconds, slowdown, {name: statistics.median(runs) for name, runs in clock.runs.items()})


def _timed_pass(capture: Capture, feeds: Feeds, mode: Flush) -> float:
    tensors = tensors_of(feeds)
    with flush_mode(mode):
        start = time.perf_counter()
        capture.call(capture.module, tensors)
        return time.perf_counter() - start


class _LayerClock:
    def __init__(self) -> None:
        self.runs: defaultdict[str, list[float]] = defaultdict(list)
        self._start = self._seconds = 0.0

    def begin(self) -> None:
        self._start = time.perf_counter()

    def end(self) -> None:
        self._seconds = time.perf_counter() - self._start

    def name(self, label: Label) -> None:
        self.runs[label.layer].append(self._seconds)
