"""Times the layers of one run of a module, by the thread's CPU clock."""

from collections import defaultdict

from layerlag.diagnose.engines.torch.layers import Label
from layerlag.probes.timing import cpu_clock


class LayerClock:
    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._clock = cpu_clock()
        self._start = self._last = 0.0
        # Reading a CPU clock is a system call, which takes as long as a small operator.
        self._reading = min(-self._clock() + self._clock() for _ in range(10))

    def begin(self) -> None:
        self._start = self._clock()

    def end(self) -> None:
        self._last = max(self._clock() - self._start - self._reading, 0.0)

    def name(self, label: Label) -> None:
        self.seconds[label.layer] += self._last
