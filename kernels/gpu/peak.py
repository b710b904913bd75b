"""A device's measured peak of float32 multiply-adds."""

from functools import cache

import numpy as np

from layerlag.kernels.gpu.device import Device
from layerlag.kernels.gpu.sources import source

_CHAINS = 96
_WORK_GROUP = 64
_GROUPS_PER_UNIT = 32
_LONG_ENOUGH = 0.005  # seconds, beside which a launch costs nothing
_MOST_STEPS = 1 << 20


@cache
def peak_gflops(device: Device) -> float:
    """Of the whole device."""
    work_group = min(_WORK_GROUP, device.max_work_group)
    items = device.compute_units * _GROUPS_PER_UNIT * work_group
    program = device.compile(source("peak", CHAINS=_CHAINS), "peak", False)
    # Every chain settles at 1, far from the subnormals.
    seeds = device.upload(np.array([*range(_CHAINS), 0.5, 0.5], np.float32))
    output = device.upload(np.zeros(items * _CHAINS, np.float32))

    def seconds(steps: int, runs: int) -> float:
        return min(device.launch(program, items, work_group, [seeds, output, steps]) for _ in range(runs))

    steps = 256
    while seconds(steps, 2) < _LONG_ENOUGH and steps < _MOST_STEPS:
        steps *= 2
    return 2 * items * _CHAINS * steps / seconds(steps, 10) / 1e9
