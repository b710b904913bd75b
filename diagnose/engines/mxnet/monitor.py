"""Watches a bound MXNet model kernel by kernel."""

import json
import time
from collections import defaultdict
from collections.abc import Callable
from statistics import median
from typing import Any

from layerlag.diagnose.engines.protocol import Profile


class Monitor:
    """It can't be taken off, so it needs an executor of its own. A fused kernel goes to its first layer."""

    def __init__(self, mx: Any, executor: Any) -> None:
        self._mx, self._executor = mx, executor
        nodes = json.loads(executor.get_optimized_symbol().tojson())["nodes"]
        self._layers = {node["name"]: _layers_of(node) for node in nodes if node["op"] != "null"}
        self._seconds: defaultdict[str, list[float]] = defaultdict(list)

    def rises(self, run: Callable[[], object], meter: Callable[[], float]) -> dict[str, float]:
        """How far `meter` rises in each layer of one run."""
        rises: defaultdict[str, float] = defaultdict(float)
        last = meter()

        def on_output(name: bytes, handle: int) -> None:
            nonlocal last
            rise, kernel = meter() - last, name.decode()
            while kernel and kernel not in self._layers:  # it has the name of the output after it
                kernel = kernel.rpartition("_")[0]
            if kernel:
                rises[self._layers[kernel][0]] += rise
            self._mx.nd.NDArray(self._mx.base.NDArrayHandle(handle))  # which frees the handle as it goes
            last = meter()

        self._executor.set_monitor_callback(on_output)
        run()
        return dict(rises)

    def time(self, run: Callable[[], object]) -> None:
        for layer, seconds in self.rises(run, time.perf_counter).items():
            self._seconds[layer].append(seconds)

    def profile(self) -> Profile:
        fused = {layer: first for first, *rest in self._layers.values() for layer in rest}
        return Profile({layer: median(runs) for layer, runs in self._seconds.items()}, fused)


def _layers_of(node: dict[str, Any]) -> list[str]:
    parts = [part for graph in node.get("subgraphs", []) for part in graph["nodes"] if part["op"] != "null"]
    return [part["name"] for part in (parts if node["op"].startswith("_sg_") else [node])]
