"""A live module as a loaded model. It runs in the caller's process, and is left as it was found."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from layerlag.diagnose.engines.protocol import CannotRun, Instance, Job, Profile
from layerlag.diagnose.engines.torch.calling import Arguments, tensors_of
from layerlag.diagnose.engines.torch.capture import LIVE, summarise
from layerlag.diagnose.engines.torch.layers import Label, observing_layers
from layerlag.diagnose.engines.torch.source import ModuleSource
from layerlag.diagnose.engines.torch.state import evaluating, holding
from layerlag.diagnose.engines.torch.tensors import stored_tensors, tensors_in
from layerlag.diagnose.model.values import Feeds
from layerlag.probes.arrays import as_array


@contextmanager
def loaded(job: Job, source: ModuleSource) -> Iterator[Instance]:
    module, arguments = LIVE[source.captured]
    with holding(module, _replaced(job, source, stored_tensors(module))), evaluating(module):
        yield _ModuleInstance(module, arguments)


def _replaced(job: Job, source: ModuleSource, own: Mapping[str, Any]) -> dict[str, np.ndarray]:
    names = job.thresholds if source.weights == source.captured else job.model.checkpoint.tensors
    values = ((name, job.tensor(name)) for name in names)
    return {name: value for name, value in values if value.tobytes() != as_array(own[name]).tobytes()}


class _ModuleInstance(Instance):
    def __init__(self, module: Any, arguments: Arguments) -> None:
        self._module, self._arguments, self._clock = module, arguments, _LayerClock()

    def infer(self, feeds: Feeds) -> Sequence[Any]:
        try:
            return tensors_in(self._arguments(self._module, tensors_of(feeds)))
        except Exception as error:  # a module may check its input's range
            raise CannotRun(summarise(error)) from None

    def observe(self, feeds: Feeds) -> None:
        tensors = tensors_of(feeds)
        with observing_layers(self._module, self._clock):
            self._arguments(self._module, tensors)

    def profile(self) -> Profile:
        return Profile({name: statistics.median(runs) for name, runs in self._clock.runs.items()})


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
