"""Writes a version as it would be delivered, checks it, and times it against the best one so far."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from layerlag.diagnose.base.scratch import scratch_folder
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.formats.onnx.saving import checker_objection, save
from layerlag.diagnose.model.graph import Graph
from layerlag.diagnose.model.values import Feeds
from layerlag.diagnose.optimizing.proving import change_between, described
from layerlag.diagnose.optimizing.racing import pooled, race, speedup
from layerlag.diagnose.optimizing.running import RunningFile
from layerlag.diagnose.optimizing.tolerance import Tolerance
from layerlag.diagnose.optimizing.versions import Version
from layerlag.probes.timing import Ratio

# Two loadings of one model often differ by this much.
LUCK = 1.01


@dataclass(frozen=True)
class Setting:
    engine: str
    shell: onnx.ModelProto
    feeds: Feeds
    expected: Sequence[Any]  # the original's outputs on those
    tolerance: Tolerance
    checked: bool = True  # False where onnx's checker refuses even the unchanged graph

    @contextmanager
    def written(self, graph: Graph) -> Iterator[Path]:
        with scratch_folder() as folder:
            yield save(graph, self.shell, folder / "model.onnx", apart=True)[0]


@dataclass(frozen=True)
class Trial:
    ratio: Ratio  # the best version's time over this one's
    steady: bool  # whether it was faster in each of two loadings, if by too little for the interval

    @property
    def gains(self) -> bool:
        return self.ratio.low > 1 or self.steady

    @property
    def loses(self) -> bool:
        return self.ratio.value < 1 / LUCK


class Trials(AbstractContextManager["Trials"]):
    def __init__(self, setting: Setting, best: Version) -> None:
        self.setting, self._stack = setting, ExitStack()
        self.promote(best)

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def promote(self, version: Version) -> None:
        self._stack.close()
        self.best, self._path = version, self._stack.enter_context(self.setting.written(version.graph))
        self._running = self._stack.enter_context(RunningFile(self.setting.engine, self._path))

    def run(self, version: Version) -> Trial:
        """Raises CannotRun where the version is invalid, or gives other outputs."""
        setting = self.setting
        with setting.written(version.graph) as path, RunningFile(setting.engine, path) as running:
            if setting.checked and (objection := checker_objection(path)):
                raise CannotRun(f"onnx's checker refuses it ({objection})")
            change = change_between(setting.expected, running.outputs(setting.feeds), version.is_lossy)
            if change > setting.tolerance.limit(version.is_lossy):
                raise CannotRun(described(change))
            first = race(self._running, running, setting.feeds)
            if (ratio := speedup(first)).measurable or 1 / LUCK <= ratio.value <= LUCK:
                return Trial(ratio, steady=False)
            for each in (self._running, running):
                each.unload()
            second = race(self._running, running, setting.feeds)
        return Trial(speedup(pooled([first, second])), min(ratio.value, speedup(second).value) > LUCK)
