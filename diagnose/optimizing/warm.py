"""What runs beside a live module, in the caller's process. It imports no engine."""

from layerlag.diagnose.engines.protocol import Instance
from layerlag.diagnose.engines.runner import CpuRunner
from layerlag.diagnose.model.values import Feeds


def warm_seconds(instance: Instance, feeds: Feeds, flush: bool) -> float:
    runner = CpuRunner.of(instance, feeds, flush)
    runner.run()
    return runner.run()
