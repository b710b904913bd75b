"""A layer against the machine's peaks."""

from layerlag.diagnose.report.explanation import Bound, RooflinePoint
from layerlag.probes.machine import Machine

# About what it takes an engine to start any layer.
_OVERHEAD_SECONDS = 3e-6


def point_of(machine: Machine, layer: str, flops: int, traffic: int, seconds: float) -> RooflinePoint:
    floors: dict[Bound, float] = {
        "compute": flops / machine.gflops / 1e9,
        "memory": traffic / machine.gb_per_second / 1e9,
        "overhead": _OVERHEAD_SECONDS,
    }
    bound = max(floors, key=floors.__getitem__)
    return RooflinePoint(
        layer=layer,
        flops=flops,
        bytes=traffic,
        seconds=seconds,
        gflops=flops / seconds / 1e9,
        bound=bound,
        efficiency=floors[bound] / seconds,
    )
