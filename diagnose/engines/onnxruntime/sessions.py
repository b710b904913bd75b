"""Opens ONNX Runtime sessions without changing the calling thread's floating-point mode."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from layerlag.diagnose.base.staging import scratch_folder
from layerlag.diagnose.engines.onnx_models import describe_value
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.engines.worker import means_no_memory
from layerlag.diagnose.model.graph import Graph, to_onnx
from layerlag.kernels.floatbits import BFLOAT16
from layerlag.kernels.fpmode import flush_mode, get_flush

Session = Any
_LARGEST_INLINE = 4096
# Passes that `optimised` skips. The fusions don't change the arithmetic. ConstantSharing would merge equal
# weights, so that a report could not name each one.
_NEEDLESS_PASSES = ("ConvActivationFusion", "GemmActivationFusion", "ConstantSharing")


def session_options(
    optimise: bool = True, threads: int = 1, memory_pool: bool = True, blocked: bool = True
) -> Any:
    """With `memory_pool`, a session keeps its activations' memory from one run to the next.

    With `blocked`, it may store channels in blocks of the CPU's vector size (the NCHWc layout).
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = options.enable_mem_pattern = memory_pool
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    elif not blocked:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    return options


def stop_spinning_after_runs(options: Any) -> None:
    """By default a session's threads busy-wait between runs, which slows whatever is timed next."""
    options.add_session_config_entry("session.force_spinning_stop", "1")


def open_session(model: onnx.ModelProto | Path, options: Any = None, without: Sequence[str] = ()) -> Session:
    """`without` names optimisation passes to skip. Raises CannotRun where the runtime rejects the model."""
    source = str(model) if isinstance(model, Path) else model.SerializeToString()
    with flush_mode(get_flush()):  # restores the FP mode, which a process's first session overwrites
        try:
            return onnxruntime.InferenceSession(
                source,
                options or session_options(),
                providers=["CPUExecutionProvider"],
                enable_fallback=0,
                disabled_optimizers=list(without),
            )
        except Exception as error:
            raise CannotRun(runtime_message(error)) from None


def optimised(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model after those optimisations of the runtime that don't depend on the CPU. Raises CannotRun."""
    options = session_options(memory_pool=False, blocked=False)
    with scratch_folder() as folder:
        options.optimized_model_filepath = str(folder / "optimised.onnx")
        open_session(model, options, _NEEDLESS_PASSES)
        return onnx.load(options.optimized_model_filepath)


def runtime_message(error: Exception) -> str:
    """The runtime's message without its status codes, source paths and C++ signatures.

    Raises MemoryError if the message means that memory ran out, since the model is then not at fault.
    """
    if isinstance(error, MemoryError) or means_no_memory(str(error)):
        raise MemoryError from None
    text = " ".join(str(error).split()).rpartition("Status Message: ")[2]
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", text)
    text = re.sub(
        r"\S+\.(?:cc|h):\d+ (?:.*? was false\. |.*onnxruntime::\S+\(.*?\)(?: const)? |\w+ )?", "", text
    )
    return text[:300].rstrip(". ")


def as_feed(value: Any) -> Any:
    """Wraps a bfloat16 array, which the runtime takes only as raw bits with a type. Other values pass."""
    if isinstance(value, np.ndarray) and value.dtype == BFLOAT16:
        bits = value.view(np.uint16)
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    return value


def write_model(graph: Graph, folder: Path, overridable: bool = False) -> Path:
    """Save the graph with its large weights in a side file, written one at a time, to avoid the 2 GB limit.

    With `overridable`, the weights that the user's file lists as inputs are listed here too.
    """
    model = to_onnx(Graph(graph.nodes, {}, graph.inputs, graph.outputs, graph.opsets, graph.functions))
    read = {name for node in graph.nodes for name in node.reads} | set(graph.outputs)
    with (folder / "weights").open("wb") as weights:
        for name in (name for name in graph.constants if name in read):
            value = graph.constants[name].load()
            if overridable and name in graph.overridable:
                model.graph.input.append(describe_value(name, value, with_shape=True))
            if value.nbytes <= _LARGEST_INLINE or value.dtype.kind not in "fiu":
                model.graph.initializer.append(numpy_helper.from_array(value, name))
                continue
            tensor = model.graph.initializer.add(
                name=name,
                dims=value.shape,
                data_type=helper.np_dtype_to_tensor_dtype(value.dtype),
                data_location=onnx.TensorProto.EXTERNAL,
            )
            offset = weights.seek(-weights.tell() % 64, 1)
            for key, entry in (("location", "weights"), ("offset", offset), ("length", value.nbytes)):
                tensor.external_data.add(key=key, value=str(entry))
            weights.write(np.ascontiguousarray(value).data)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"
