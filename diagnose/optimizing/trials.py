"""Writes a version as it would be delivered, checks it, and times it against the best one so far."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.formats.onnx.saving import checker_objection
from layerlag.diagnose.model.graph import Graph
from layerlag.diagnose.model.values import Feeds
from layerlag.diagnose.optimizing.drafts import Drafts
from layerlag.diagnose.optimizing.proving import change_between, described
from layerlag.diagnose.optimizing.racing import pooled, race, speedup
from layerlag.diagnose.optimizing.running import RunningFile
from layerlag.diagnose.optimizing.tolerance import Tolerance
from layerlag.diagnose.optimizing.versions import Version
from layerlag.probes.timing import Ratio

# Two loadings of one model often differ by this much.
_LUCK = 1.01


@dataclass(frozen=True)
class Setting:
    engine: str
    shell: onnx.ModelProto
    feeds: Feeds
    expected: Sequence[Any]  # the original's outputs on those
    tolerance: Tolerance
    drafts: Drafts
    checked: bool = True  # False where onnx's checker refuses even the unchanged graph

    def written(self, graph: Graph) -> Path:
        return self.drafts.write(graph, self.shell)


@dataclass(frozen=True)
class Trial:
    """A difference that is too small for the interval counts where two loadings both show it."""

    ratio: Ratio  # the best version's time over this one's
    heats: Sequence[float]  # the same for each loading

    @property
    def gains(self) -> bool:
        return self.ratio.low > 1 or (len(self.heats) > 1 and min(self.heats) > _LUCK)

    @property
    def loses(self) -> bool:
        return self.ratio.high < 1 or (len(self.heats) > 1 and max(self.heats) < 1 / _LUCK**2)

    @property
    def is_idle(self) -> bool:
        return 1 / _LUCK <= self.ratio.value <= _LUCK


class Trials(AbstractContextManager["Trials"]):
    def __init__(self, setting: Setting, best: Version) -> None:
        self.setting, self.best = setting, best
        self._running = RunningFile(setting.engine, setting.written(best.graph))

    def __exit__(self, *_: object) -> None:
        self._running.unload()

    def promote(self, version: Version) -> None:
        self._running.unload()
        self.best = version
        self._running = RunningFile(self.setting.engine, self.setting.written(version.graph))

    def run(self, version: Version, needs_gain: bool = True) -> Trial:
        """Raises CannotRun where the version is invalid, or gives other outputs."""
        setting = self.setting
        path = setting.written(version.graph)
        if setting.checked and (objection := checker_objection(path)):
            raise CannotRun(f"onnx's checker refuses it ({objection})")
        with RunningFile(setting.engine, path) as running:
            change = change_between(setting.expected, running.outputs(setting.feeds), version.is_lossy)
            if change > setting.tolerance.limit(version.is_lossy):
                raise CannotRun(described(change))
            first = race(self._running, running, setting.feeds)
            trial = Trial(ratio := speedup(first), [ratio.value])
            if ratio.measurable or trial.is_idle or (ratio.value > 1 and not needs_gain):
                return trial
            for each in (self._running, running):
                each.unload()
            second = race(self._running, running, setting.feeds)
        return Trial(speedup(pooled([first, second])), [ratio.value, speedup(second).value])
