"""OpenVINO's CPU plugin in float32. Where the CPU has bfloat16 it would use that, and meet other values."""

import gc
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

from layerlag.diagnose.base.scratch import scratch_folder
from layerlag.diagnose.engines.exporting import Export
from layerlag.diagnose.engines.libraries import imported
from layerlag.diagnose.engines.protocol import CannotRun, Engine, Instance, Job, Profile
from layerlag.diagnose.engines.runner import is_trapped, trapped
from layerlag.diagnose.engines.worker import means_no_memory
from layerlag.diagnose.model.values import Feeds
from layerlag.kernels.fpmode import Flush, get_flush

_FIRST_TRAPS = 10_000


@cache
def _load() -> Any:
    # Importing its converter, which nothing here needs, reports to its maker.
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    return imported("openvino", "OpenVINO", "openvino")


class _Request(Instance):
    """Its tasks keep the FP mode that they start with, traps included, even on the calling thread.

    One that starts `armed` may run only under a tally, and any other counts 0.
    """

    def __init__(self, export: Export, compile_model: Callable[[], Any], feeds: Feeds, armed: bool) -> None:
        self._export = export
        # A full tally masks the traps, so each stage gets one that lasts until the tasks have started.
        with _refusals(export), trapped(sys.maxsize) if armed else nullcontext():
            self._request = compile_model().create_infer_request()
        self._inputs = {name for port in self._request.model_inputs for name in port.names}
        with trapped(_FIRST_TRAPS) if armed else nullcontext():
            self.infer(feeds)

    def infer(self, feeds: Feeds) -> Sequence[Any]:
        with _refusals(self._export):
            return self._request.infer({name: feeds[name] for name in feeds.keys() & self._inputs}).to_tuple()

    def profile(self) -> Profile:
        kernels = self._request.get_compiled_model().get_runtime_model().get_ordered_ops()
        seconds = {item.node_name: item.real_time.total_seconds() for item in self._request.profiling_info}
        timed = []
        for op in kernels:
            kind, parts = (op.rt_info[key].astype(str) for key in ("layerType", "originalLayersNames"))
            if kind not in ("Const", "Input", "Output"):
                timed.append(
                    ([op.friendly_name, *parts.split(",")], kind, seconds.get(op.friendly_name, 0.0))
                )
        return self._export.profile(timed)


class _InEachMode(Instance):
    """Follows the caller's FP mode, with a request for each. All are kept: a new one reuses idle tasks."""

    def __init__(self, job: Job) -> None:
        self._job, self._export = job, Export(job)
        self._observed = Flush.OFF, False
        self.requests: dict[tuple[Flush, bool], _Request] = {}

    def infer(self, feeds: Feeds) -> Sequence[Any]:
        if (mode := (get_flush(), is_trapped())) not in self.requests:
            self.requests[mode] = _Request(self._export, self._compile, feeds, armed=mode[1])
        return self.requests[mode].infer(feeds)

    def observe(self, feeds: Feeds) -> None:
        self._observed = get_flush(), is_trapped()
        self.infer(feeds)

    def profile(self) -> Profile:
        return self.requests[self._observed].profile()

    def _compile(self) -> Any:
        core = _core(self._job)
        return core.compile_model(core.read_model(self._export.model.SerializeToString()), "CPU")


class OpenVino(Engine):
    recipe = """\
import openvino
core = openvino.Core()
# On the first model that the process compiles: tasks keep the mode that they started with.
# It leaves the calling thread flushed too.
model = core.compile_model("model.onnx", "CPU", {"CPU_DENORMALS_OPTIMIZATION": True})"""

    def device(self) -> str:
        return f"CPU, OpenVINO {_load().__version__.partition('-')[0]}"

    @contextmanager
    def load(self, job: Job) -> Iterator[Instance]:
        gc.collect()  # the tasks of an earlier model end only with the last thing that refers to it
        instance = _InEachMode(job)
        try:
            yield instance
        finally:
            instance.requests.clear()

    @contextmanager
    def load_by_recipe(self, job: Job) -> Iterator[Instance]:
        from unittest.mock import patch

        export = Export(job)

        def follow() -> Any:
            # The recipe leaves the threads and the precision to the program.
            with patch.object(_load(), "Core", return_value=_core(job)), scratch_folder() as folder:
                (folder / "model.onnx").write_bytes(export.model.SerializeToString())
                return self.follow_recipe(folder)["model"]

        yield _Request(export, follow, job.feeds, armed=True)


def _core(job: Job) -> Any:
    core = _load().Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": job.threads}
    pools = {"ENABLE_CPU_PINNING": False, "ENABLE_HYPER_THREADING": True}
    core.set_property("CPU", {**settings, **pools, "PERF_COUNT": job.timed})
    return core


@contextmanager
def _refusals(export: Export) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each of its readers has an error class of its own
        if isinstance(error, MemoryError) or means_no_memory(str(error)):
            raise MemoryError from None
        lines = [line.strip("- ") for line in str(error).splitlines() if " src/" not in line and line.strip()]
        causes = [line for line in lines if "No conversion rule" in line] or lines[-2:]
        raise CannotRun(export.in_users_words(" ".join(causes))[:300].rstrip(". ")) from None


ENGINE = OpenVino()
