"""The ONNX Runtime engine. By default it uses one thread and the default optimisation level."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from layerlag.diagnose.base.memory import unfragmented_heap
from layerlag.diagnose.base.staging import scratch_folder
from layerlag.diagnose.engines.onnx_models import case_model, numbered
from layerlag.diagnose.engines.onnxruntime import profiler, sessions
from layerlag.diagnose.engines.onnxruntime.conv_kernel import OnnxruntimeConv
from layerlag.diagnose.engines.onnxruntime.profiler import Attribution
from layerlag.diagnose.engines.protocol import (
    CannotRun,
    Engine,
    Instance,
    Job,
    LayerCase,
    Profile,
    RunSettings,
)
from layerlag.diagnose.engines.runner import CpuRunner
from layerlag.diagnose.model.values import Feeds
from layerlag.kernels.conv.operands import Convolution


def _options(job: Job, memory_pool: bool) -> Any:
    options = sessions.session_options(threads=job.threads, memory_pool=memory_pool)
    # The memory pattern allocates an extra buffer for all the activations, so avoid it if memory is short.
    options.enable_mem_pattern = memory_pool and not job.low_memory
    if job.for_timing:
        sessions.stop_spinning_after_runs(options)
    return options


class SessionInstance(Instance):
    def __init__(self, session: sessions.Session) -> None:
        self._session, self._inputs = session, [spec.name for spec in session.get_inputs()]

    def infer(self, feeds: Feeds) -> Sequence[Any]:
        try:
            return self._session.run(None, {name: sessions.as_feed(feeds[name]) for name in self._inputs})
        except Exception as error:
            raise CannotRun(sessions.runtime_message(error)) from None


class _FileInstance(SessionInstance):
    """A session on the user's file. Feeds such as `x[0]` and `x[1]` are joined into the sequence `x`."""

    def infer(self, feeds: Feeds) -> Sequence[Any]:
        given = defaultdict[str, Any](list, feeds)
        for name, value in feeds.items():
            if name.endswith("]") and (whole := name.rpartition("[")[0]) not in feeds:
                given[whole].append(value)
        return super().infer(given)


class _BoundInstance(SessionInstance):
    """Runs on one fixed input, and writes its outputs into the same arrays each time."""

    def __init__(self, session: sessions.Session, feeds: Feeds) -> None:
        super().__init__(session)
        self._outputs, self._binding = [*map(np.empty_like, super().infer(feeds))], session.io_binding()
        for name in self._inputs:
            self._binding.bind_cpu_input(name, feeds[name])
        for spec, array in zip(session.get_outputs(), self._outputs, strict=True):
            self._binding.bind_output(spec.name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)

    def infer(self, feeds: Feeds) -> Sequence[Any]:
        try:
            self._session.run_with_iobinding(self._binding)
        except Exception as error:
            raise CannotRun(sessions.runtime_message(error)) from None
        return self._outputs


class _ProfiledInstance(SessionInstance):
    """A session that profiles its optimised graph, and credits the times to the user's layers."""

    def __init__(self, job: Job, folder: Path) -> None:
        self._graph, self._optimised = numbered(job.graph()), folder / "optimised.onnx"
        options = _options(job, memory_pool=True)
        profiler.start_profiling(options, folder)
        options.optimized_model_filepath = str(self._optimised)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "unread")
        (folder / "unread").symlink_to(os.devnull)  # discards the optimised graph's weights
        path = sessions.write_model(self._graph, folder, True)
        with unfragmented_heap((folder / "weights").stat().st_size):
            super().__init__(sessions.open_session(path, options))
        self._observed = 0

    def observe(self, feeds: Feeds) -> None:
        self.infer(feeds)
        self._observed += 1

    def profile(self) -> Profile:
        nodes = onnx.load(self._optimised, load_external_data=False).graph.node
        # Use only the runs made by `observe`. Earlier runs counted subnormal operations, which slowed them.
        seconds = profiler.node_seconds(self._session, nodes, self._observed)
        dispatch = profiler.profiler_overhead().call + len(nodes) * profiler.profiler_overhead().dispatch
        return replace(Attribution(self._graph, nodes).profile(seconds), dispatch=dispatch)


class OnnxRuntime(Engine):
    simulated = True
    takes_any_shape = True
    is_thread_safe = True
    recipe = """\
import onnxruntime
options = onnxruntime.SessionOptions()
options.add_session_config_entry("session.set_denormal_as_zero", "1")
# Make this the first session in the process, and run it from the thread that made it:
# on any later session the option reaches the worker threads but not the caller.
session = onnxruntime.InferenceSession("model.onnx", options)"""

    def device(self) -> str:
        return f"CPU, onnxruntime {onnxruntime.__version__}"

    @contextmanager
    def load(self, job: Job) -> Iterator[Instance]:
        with scratch_folder() as folder:
            if job.timed:
                yield _ProfiledInstance(job, folder)
            else:
                path = sessions.write_model(job.graph(), folder, overridable=True)
                yield SessionInstance(sessions.open_session(path, _options(job, job.for_timing)))

    @contextmanager
    def load_file(self, path: Path, feeds: Feeds, settings: RunSettings) -> Iterator[Instance]:
        """Loads the file unchanged, since its declared types and axis names affect which fusions are made."""
        options = sessions.session_options(threads=settings.threads, blocked=settings.blocked_layout)
        options.enable_cpu_mem_arena = options.enable_mem_pattern = settings.memory_pool
        options.enable_mem_reuse = settings.memory_pool
        if settings.threads > 1:
            options.add_session_config_entry("session.set_denormal_as_zero", f"{settings.flush_workers:d}")
            sessions.stop_spinning_after_runs(options)
        session = sessions.open_session(path, options)
        instance = _BoundInstance(session, feeds) if settings.reuse_outputs else _FileInstance(session)
        instance.threads = settings.threads
        yield instance

    @contextmanager
    def load_by_recipe(self, job: Job) -> Iterator[Instance]:
        from unittest.mock import patch

        # `recipe`, the code that we show users, makes its own SessionOptions. Swap in ours, to set threads.
        options = _options(job, memory_pool=True)
        with scratch_folder() as folder, patch.object(onnxruntime, "SessionOptions", wraps=lambda: options):
            sessions.write_model(job.graph(), folder, overridable=True)
            yield SessionInstance(self.follow_recipe(folder)["session"])

    def convolution_timer(self, conv: Convolution, threads: int, repeats: int) -> Callable[[], float]:
        return OnnxruntimeConv(conv, threads, repeats).run

    def prepare(self, case: LayerCase, flush: bool) -> CpuRunner:
        return CpuRunner.of(SessionInstance(sessions.open_session(case_model(case))), case.feeds, flush)


ENGINE = OnnxRuntime()
