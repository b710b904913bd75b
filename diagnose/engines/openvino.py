"""Runs a model in OpenVINO's CPU plugin, from ONNX or from OpenVINO's IR format (an .xml and a .bin file).

OpenVINO is forced to float32, since by default it would use bfloat16 on a CPU that has it.

The FP mode is two settings: flush-to-zero, and whether subnormals trap (raise SIGFPE), which is how layerlag
counts them. Each compiled model runs in an executor, which is OpenVINO's wrapper of a thread pool. An
executor saves the FP mode when it starts, and applies it to all of its later work, even work on the calling
thread. So a model is compiled once for each FP mode that it runs in.
"""

import gc
import os
import shutil
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from layerlag.diagnose.base.libraries import import_optional
from layerlag.diagnose.base.staging import scratch_folder
from layerlag.diagnose.engines.native_files import (
    CapturedRun,
    EngineOverhead,
    NativeFileInstance,
    model_files,
)
from layerlag.diagnose.engines.onnx_models import Export
from layerlag.diagnose.engines.protocol import CannotRun, Engine, EngineNode, Instance, Job, Profile
from layerlag.diagnose.engines.runner import is_trapped, trapped
from layerlag.diagnose.engines.worker import means_no_memory
from layerlag.diagnose.formats.names import Names
from layerlag.diagnose.model.network import WorkingLayer
from layerlag.diagnose.model.values import Feeds
from layerlag.kernels.fpmode import Flush, get_flush
from layerlag.probes.cpu import allowed_cpus

_FIRST_RUN_TRAPS = 10_000

# A profiled kernel: its own name followed by those of the layers in it, its type, and its time in seconds.
Kernel = tuple[Sequence[str], str, float]
_PRODUCTS = ("Conv", "ConvTranspose", "MatMul", "RNN", "Attention")


@cache
def library() -> Any:
    # Block the import of OpenVINO's model converter, which sends telemetry and which layerlag doesn't need.
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    return import_optional("openvino", "OpenVINO", "openvino")


def _core_for(job: Job) -> Any:
    core = library().Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": job.threads}
    if min(job.threads, allowed_cpus()) == 1:
        # With one stream of one thread, `infer` hides any error and returns the previous outputs. With no
        # stream it computes on the calling thread too, and raises the error.
        settings["NUM_STREAMS"] = 0
    pools = {"ENABLE_CPU_PINNING": False, "ENABLE_HYPER_THREADING": True}
    core.set_property("CPU", {**settings, **pools, "PERF_COUNT": job.timed})
    return core


class ModeRequest(Instance):
    """A compiled model and its inference request, for one FP mode.

    A request made with `traps` may be run only while traps are being counted. Any other request never traps,
    so its count is always 0. `restore_names` puts the user's layer names into an error message.
    """

    def __init__(
        self, compile_model: Callable[[], Any], feeds: Feeds, traps: bool, restore_names: Callable[[str], str]
    ) -> None:
        self._restore_names = restore_names
        # The executor starts during compilation or the first run, and traps must still be on then.
        # `trapped(n)` turns them off after n traps, so both calls pass a high n.
        with _refusals(restore_names), trapped(sys.maxsize) if traps else nullcontext():
            self._request = compile_model().create_infer_request()
        ports = list(enumerate(self._request.model_inputs))
        self._inputs = {port.get_node().friendly_name: at for at, port in ports}
        self._inputs |= {name: at for at, port in ports for name in port.names}
        with trapped(_FIRST_RUN_TRAPS) if traps else nullcontext():
            self.infer(feeds)
        self.reset()

    def infer(self, feeds: Feeds) -> Sequence[Any]:
        with _refusals(self._restore_names):
            given = {self._inputs[name]: feeds[name] for name in feeds.keys() & self._inputs}
            return self._request.infer(given).to_tuple()

    def reset(self) -> None:
        self._request.reset_state()

    def kernels(self) -> Iterator[Kernel]:
        seconds = {item.node_name: item.real_time.total_seconds() for item in self._request.profiling_info}
        for op in self._request.get_compiled_model().get_runtime_model().get_ordered_ops():
            kind, parts = (op.rt_info[key].astype(str) for key in ("layerType", "originalLayersNames"))
            if kind not in ("Const", "Input", "Output"):
                yield [op.friendly_name, *parts.split(",")], kind, seconds.get(op.friendly_name, 0.0)


class InEachMode(Instance):
    """A model with one request for each FP mode.

    No request is released early, because the next one would reuse its executor, in the wrong FP mode.
    """

    def __init__(self, compile_model: Callable[[], Any], restore_names: Callable[[str], str] = str) -> None:
        self._compile, self._restore_names = compile_model, restore_names
        self._observed_mode = Flush.OFF, False
        self.requests: dict[tuple[Flush, bool], ModeRequest] = {}

    def infer(self, feeds: Feeds) -> Sequence[Any]:
        if (mode := (get_flush(), is_trapped())) not in self.requests:
            self.requests[mode] = ModeRequest(self._compile, feeds, mode[1], self._restore_names)
        return self.requests[mode].infer(feeds)

    def reset(self) -> None:
        for request in self.requests.values():
            request.reset()

    def observe(self, feeds: Feeds) -> None:
        self._observed_mode = get_flush(), is_trapped()
        self.infer(feeds)

    def kernels(self) -> Iterator[Kernel]:
        return self.requests[self._observed_mode].kernels()


@contextmanager
def _refusals(restore_names: Callable[[str], str] = str) -> Iterator[None]:
    """Turns OpenVINO's errors into CannotRun, or into MemoryError if it ran out of memory."""
    try:
        yield
    except Exception as error:  # each of OpenVINO's file readers has its own error class
        if isinstance(error, MemoryError) or means_no_memory(str(error)):
            raise MemoryError from None
        lines = [line.strip("- ") for line in str(error).splitlines() if " src/" not in line and line.strip()]
        causes = [line for line in lines if "No conversion rule" in line] or lines[-2:]
        raise CannotRun(restore_names(" ".join(causes))[:300].rstrip(". ")) from None


class IrModel(NativeFileInstance):
    overhead = EngineOverhead(0.2)

    def __init__(self, job: Job, files: Sequence[Path]) -> None:
        super().__init__(job)
        self._files, self._core = files, _core_for(job)
        self.compiled: list[InEachMode] = []
        self._whole = self._in_each_mode(self._read())

    def infer(self, feeds: Feeds) -> Sequence[Any]:
        return self._whole.infer(feeds)

    def reset(self) -> None:
        self._whole.reset()

    def observe(self, feeds: Feeds) -> None:
        self._whole.observe(feeds)

    def profile(self) -> Profile:
        layers = {layer.operation.name: layer.operation for layer in self.layers}
        seconds: defaultdict[str, float] = defaultdict(float)
        fused, kernels, owner = {}, [], next(reversed(layers), "")
        # Go backwards, so that a kernel with no layer (a reorder, say) is charged to the layer run after it.
        for names, kind, time in reversed([*self._whole.kernels()]):
            parts = [name for name in (*names[1:], names[0]) if name in layers]
            products = (name for name in parts if layers[name].onnx_op in _PRODUCTS)
            owner = next(products, next(iter(parts), owner))
            seconds[owner] += time
            kernels.append(EngineNode(names[0], kind, time, owner, inserted=not parts))
            fused.update(dict.fromkeys(parts, owner))
        return Profile(dict(seconds), {k: v for k, v in fused.items() if k not in seconds}, kernels[::-1])

    def capture_run(self, feeds: Feeds) -> CapturedRun:
        model = self._read()
        nodes, shown = _nodes(model), dict[str, Any]()
        for operation in (layer.operation for layer in self.layers if layer.operation.name in nodes):
            ports = zip(operation.writes, nodes[operation.name].outputs(), strict=False)
            shown |= {name: port for name, port in ports if operation.op != "Assign"}
        with _refusals():
            results = [library().op.Result(port) for port in shown.values()]
            model.add_results(results)
        outputs = self._in_each_mode(model).infer(feeds)[len(model.outputs) - len(results) :]
        values = {**feeds, **dict(zip(shown, outputs, strict=True))}
        return CapturedRun(values, partial(self._prepare_layer, values))

    @cached_property
    def _scratch_copy(self) -> tuple[Any, dict[str, Any]]:
        """A copy of the model that `_prepare_layer` cuts single layers out of, and its nodes by name."""
        return (model := self._read()), _nodes(model)

    def _prepare_layer(self, values: Mapping[str, np.ndarray], layer: WorkingLayer) -> Callable[[], object]:
        ov, node, feeds = library(), self._scratch_copy[1].get(layer.operation.name), {}
        if node is None or any(name not in values for name in layer.activations):
            raise CannotRun("it is not in the graph that OpenVINO reads")
        with _refusals():
            parameters = []
            for port, name in zip(node.inputs(), layer.operation.reads, strict=False):
                # An integer input may determine the output's shape, so give it as a constant.
                if name in values and not port.get_element_type().is_real():
                    port.replace_source_output(ov.op.Constant(values[name].copy()).output(0))
                elif name in values:
                    parameters.append(ov.op.Parameter(port.get_element_type(), ov.Shape(values[name].shape)))
                    feeds[parameters[-1].friendly_name] = values[name]
                    port.replace_source_output(parameters[-1].output(0))
            model = ov.Model(node.outputs(), parameters)
        # This model need not be kept in `self.compiled`. Single layers always run with traps on, so the next
        # layer can safely reuse its executor.
        return partial(InEachMode(partial(self._core.compile_model, model, "CPU")).infer, feeds)

    def _read(self) -> Any:
        with _refusals():
            return self._core.read_model(*map(str, self._files))

    def _in_each_mode(self, model: Any) -> InEachMode:
        self.compiled.append(InEachMode(partial(self._core.compile_model, model, "CPU")))
        return self.compiled[-1]


def _nodes(model: Any) -> dict[str, Any]:
    names = Names()
    return {names.fresh(node.friendly_name): node for node in model.get_ordered_ops()}


class _OnnxModel(InEachMode):
    def __init__(self, job: Job) -> None:
        self._export = Export(job)
        super().__init__(partial(_compile_onnx, job, self._export), self._export.restore_layer_names)

    def profile(self) -> Profile:
        return self._export.profile(self.kernels())


def _compile_onnx(job: Job, export: Export) -> Any:
    core = _core_for(job)
    return core.compile_model(core.read_model(export.model.SerializeToString()), "CPU")


class OpenVino(Engine):
    native_format = "openvino"
    recipe = """\
import openvino
core = openvino.Core()
# Set this on the first model that the process compiles, since later models may inherit its mode.
# It also leaves flush-to-zero on in the calling thread.
model = core.compile_model("model.onnx", "CPU", {"CPU_DENORMALS_OPTIMIZATION": True})"""

    def device(self) -> str:
        return f"CPU, OpenVINO {library().__version__.partition('-')[0]}"

    def recipe_for(self, file_format: str) -> str:
        return self.recipe.replace(".onnx", ".xml") if file_format == self.native_format else self.recipe

    @contextmanager
    def load(self, job: Job) -> Iterator[Instance]:
        gc.collect()  # frees earlier models, whose executors would be reused in their old FP mode
        if self._is_ir(job):
            with model_files(job) as files, _releasing_at_exit((model := IrModel(job, files)).compiled):
                yield model
        else:
            with _releasing_at_exit([exported := _OnnxModel(job)]):
                yield exported

    @contextmanager
    def load_by_recipe(self, job: Job) -> Iterator[Instance]:
        from unittest.mock import patch

        with scratch_folder() as folder:
            if export := None if self._is_ir(job) else Export(job):
                (folder / "model.onnx").write_bytes(export.model.SerializeToString())
            else:
                with model_files(job) as files:
                    for file, name in zip(files, ("model.xml", "model.bin"), strict=False):
                        shutil.copyfile(file, folder / name)

            def follow() -> Any:
                # `recipe`, the flush-to-zero snippet that users are shown, makes its own Core. Substitute
                # ours, which sets the thread count and the precision.
                with patch.object(library(), "Core", return_value=_core_for(job)):
                    return self.follow_recipe(folder, "onnx" if export else "openvino")["model"]

            yield ModeRequest(follow, job.feeds, True, export.restore_layer_names if export else str)

    def _is_ir(self, job: Job) -> bool:
        return not job.lowered and job.model.checkpoint.format == self.native_format


@contextmanager
def _releasing_at_exit(models: list[InEachMode]) -> Iterator[None]:
    try:
        yield
    finally:
        for model in models:
            model.requests.clear()
        models.clear()


ENGINE = OpenVino()
