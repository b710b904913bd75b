"""Each layer's own time, from ONNX Runtime's profile of the whole optimised graph."""

import json
import tempfile
from collections import defaultdict
from pathlib import Path

import onnx

from layerlag.diagnose.base.scratch import scratch_folder
from layerlag.diagnose.engines.onnxruntime.attribution import Attribution, Profile, numbered
from layerlag.diagnose.engines.onnxruntime.engine import SessionRunner
from layerlag.diagnose.engines.onnxruntime.sessions import Session, open_session, session_options, write_model
from layerlag.diagnose.model.graph import Graph
from layerlag.diagnose.model.values import Feeds
from layerlag.kernels.text import decode

_PROFILE_SECONDS = 0.25
_FEWEST_RUNS, _MOST_RUNS = 3, 15


def profile(*models: tuple[Graph, Feeds], wide: bool = False) -> list[tuple[Profile, Session]]:
    """Each model's profile, and its session, which no longer profiles. Raises CannotRun.

    Several models take turns, so that a change in the machine's load reaches them all.
    """
    with scratch_folder() as folder:
        profilers = [
            _Profiler(graph, feeds, Path(tempfile.mkdtemp(dir=folder)), wide) for graph, feeds in models
        ]
        first = max(profiler.runner.run() for profiler in profilers)
        for _ in range(min(max(round(_PROFILE_SECONDS / first), _FEWEST_RUNS), _MOST_RUNS)):
            for profiler in profilers:
                profiler.runner.run()
        return [(profiler.finish(), profiler.session) for profiler in profilers]


class _Profiler:
    def __init__(self, graph: Graph, feeds: Feeds, folder: Path, wide: bool) -> None:
        self._graph, self._optimised = numbered(graph), folder / "optimised.onnx"
        options = session_options()
        # The pattern's one block comes on top of the first run's, and saves nothing on large values.
        options.enable_mem_pattern = not wide
        options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
        options.optimized_model_filepath = str(self._optimised)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "unread")
        self.session = open_session(write_model(self._graph, folder, overridable=True), options)
        self.runner = SessionRunner(self.session, feeds, flush=False)

    def finish(self) -> Profile:
        seconds = _node_seconds(Path(self.session.end_profiling()))
        optimised = onnx.load(self._optimised, load_external_data=False).graph.node
        return Attribution(self._graph, optimised).profile(seconds)


def _node_seconds(path: Path) -> dict[str, float]:
    durations = defaultdict(list)
    for event in json.loads(decode(path.read_bytes()), strict=False):
        if event.get("cat") == "Node" and event["name"].endswith("_kernel_time"):
            durations[event["name"].removesuffix("_kernel_time")].append(event["dur"] / 1e6)
    # Noise only ever adds time, and the first run is cold.
    return {name: sorted(runs)[len(runs) // 4] for name, runs in durations.items()}
