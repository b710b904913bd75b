"""Tries onnxruntime's own int8 quantiser once, and reports its measured gain and error in a note.

The quantised model is thrown away. It is made by running the lines that the note prints, in a child process.
Static quantisation, which suits convolutions, fixes the activations' scales from sample inputs. Dynamic
quantisation, which suits dense layers, computes them on every run.
"""

import math
import pickle
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.base.staging import scratch_folder
from layerlag.diagnose.base.wording import counted, duration, literal, times
from layerlag.diagnose.engines.protocol import CannotRun, RunSettings
from layerlag.diagnose.engines.registry import DEFAULT_ENGINE
from layerlag.diagnose.experiments.differences import arrays_in
from layerlag.diagnose.experiments.loaded_model import LoadedModel, OnnxModel
from layerlag.diagnose.experiments.timing import Budget, Speedup, compare_speed, on_threads
from layerlag.diagnose.model import operators
from layerlag.diagnose.model.graph import Graph
from layerlag.diagnose.model.values import Feeds
from layerlag.diagnose.optimizing.reporting import Attempt
from layerlag.diagnose.optimizing.trials import Candidate
from layerlag.diagnose.report.base import Finding
from layerlag.diagnose.rewrites.structure import Structure
from layerlag.kernels.errors import LayerlagError

# With fewer weights, int8 has nothing to save. With more, the quantiser takes minutes and gigabytes.
_FEWEST_WEIGHTS, _MOST_WEIGHTS = 1 << 16, 200_000_000
# The static quantiser's time grows with the square of the number of nodes.
_MOST_STATIC_NODES = 1000
_MOST_CPU_SECONDS = 30
# Calibration and the comparison of outputs take up to this many inputs, and about this long for each pass.
_MOST_INPUTS, _SECONDS_OF_A_PASS = 8, 0.5
_BUDGET = Budget(least_gain=1.05, least_seconds=0.2, most_seconds=0.6, seconds_for_three_rounds=1.5)

_IMPORT = "import onnx, onnxruntime.quantization as q"
# The child process starts with these lines, which define `model` and `inputs`.
_CHILD = f"""\
import pickle, resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_CPU, ({_MOST_CPU_SECONDS}, {2 * _MOST_CPU_SECONDS}))
model, inputs = pickle.load(sys.stdin.buffer)"""
# `quant_pre_process` fails on a file with external data, and on a loaded model that has a constant shape, as
# for a Reshape. So the model is first saved as one file.
_PREPARE = """\
onnx.save(onnx.load(model), "int8-prepared.onnx")
model = "int8-prepared.onnx"
q.quant_pre_process(model, model, skip_symbolic_shape=True)"""
_READER = """\
class Reader(q.CalibrationDataReader):
    def get_next(self, feeds=iter(inputs)):
        return next(feeds, None)
"""
# `reduce_range` keeps the weights to 7 bits. With 8, sums of products saturate on CPUs without VNNI.
_DYNAMIC = """\
q.quantize_dynamic(model, "int8.onnx", op_types_to_quantize=["MatMul", "LSTM"],
                   per_channel=True, reduce_range=True)"""
_STATIC = """\
q.quantize_static(model, "int8.onnx", Reader(), activation_type=q.QuantType.QUInt8,
                  per_channel={per_channel}, reduce_range=True)"""


def int8_note(attempt: Attempt, candidate: Candidate, file: Path) -> list[Finding]:
    """The note on quantising `candidate`, if int8 applies. `file` is the model path that the note prints."""
    trials, graph = attempt.trials, candidate.graph
    if trials.original.files.engine != DEFAULT_ENGINE or not _may_gain(graph, attempt):
        return []
    announce("Trying onnxruntime's int8 quantiser")
    try:
        work = _multiply_adds(trials.structure(candidate))
        is_static = work["Conv"] > work["MatMul"]
        if not work or (is_static and len(graph.nodes) > _MOST_STATIC_NODES):
            return []
        form = f"{'static' if is_static else 'dynamic'} int8"
        count = max(min(int(_SECONDS_OF_A_PASS / trials.seconds), _MOST_INPUTS), 1)
        inputs = [each.feeds for each in trials.given[:count]]
        lines = _quantiser_lines(graph, is_static, trials.original.is_export)
        speedup, error = _measure(attempt, graph, lines, inputs)
    except (CannotRun, LayerlagError, OSError, MemoryError) as failure:
        return [_note(f"onnxruntime's int8 quantiser was tried, and gave no result: {failure}.")]
    ratio, timings = speedup.ratio, speedup.timings
    gain = "no faster"
    if ratio.low > 1 or ratio.high < 1:
        gain = f"{times(ratio.value)} faster" if ratio.low > 1 else f"{times(1 / ratio.value)} slower"
    effect = (
        f"a relative L2 error of {error:.2g}" if math.isfinite(error) else "outputs that can't be compared"
    )
    message = (
        f"onnxruntime's {form} measured {gain} than float32 "
        f"({duration(timings.seconds('before'))} to {duration(timings.seconds('after'))}), with {effect}. "
        f"The error is that of the worst output, on {counted(len(inputs), 'input')}"
        f"{' that it was also calibrated on' if is_static else ''}. "
        "No int8 model was written, since it loses accuracy. Judge that on your own data."
    )
    start = [f"model = {literal(str(file))}", *([_inputs_lines(attempt, file, len(inputs))] * is_static)]
    code = "\n".join([_IMPORT, *start, lines])
    return [_note(message, f"These lines write it as int8.onnx:\n{code}", ratio.value)]


def _note(message: str, fix: str | None = None, speedup: float | None = None) -> Finding:
    return Finding(kind="runtime", code="int8", severity="note", message=message, fix=fix, speedup=speedup)


def _may_gain(graph: Graph, attempt: Attempt) -> bool:
    kinds = {node.proto.op_type for node in graph.nodes}
    is_quantised = "MatMulNBits" in kinds or any(map(operators.INTEGER_ARITHMETIC.search, kinds))
    weights = attempt.original.files.weights.size(graph) // 4
    return not (is_quantised or graph.random_nodes) and _FEWEST_WEIGHTS <= weights <= _MOST_WEIGHTS


def _multiply_adds(model: Structure) -> Counter[str]:
    """The multiply-adds with float32 weights, in convolutions ("Conv") and in dense layers ("MatMul")."""
    work = Counter[str]()
    for step in model.steps("Conv", "Gemm", "MatMul", "LSTM"):
        data, name = step.proto.input[:2]
        if (
            name in step.constants
            and model.dtype(name) == np.float32
            and len(weight := model.shape(name)) > 1
        ):
            if step.op_type == "Conv":
                work["Conv"] += math.prod(model.shape(step.writes[0])) * math.prod(weight[1:])
            else:
                work["MatMul"] += math.prod(model.shape(data)[:-1]) * math.prod(weight)
    return +work


def _quantiser_lines(graph: Graph, is_static: bool, is_folded: bool) -> str:
    """The lines that quantise the file `model`. The static form is calibrated on the list `inputs`."""
    if not is_static:
        return _DYNAMIC if is_folded else f"{_PREPARE}\n{_DYNAMIC}"
    # DequantizeLinear takes a scale for each channel from opset 13 on.
    return "\n".join([_PREPARE, _READER, _STATIC.format(per_channel=graph.opsets.get("", 0) >= 13)])


def _inputs_lines(attempt: Attempt, file: Path, count: int) -> str:
    """The lines that load the user's inputs. They call objects passed from Python `module` and `inputs`."""
    step = attempt.options.optimize_step(attempt.source, DEFAULT_ENGINE)
    keywords = {name: value for name, value in step.options.items() if value}
    model = str(file) if attempt.options.drop_in else step.model
    arguments = [literal(model) if model else "module"]
    if paths := keywords.pop("inputs", None):
        arguments.append(literal(paths))
    elif not (attempt.synthetic_inputs or "text" in keywords):
        arguments.append("inputs")
    for name, value in keywords.items():
        if name not in ("output", "threads", "target", *(["module"] * attempt.options.drop_in)):
            arguments.append(f"{name}={str(value) if isinstance(value, Path) else value!r}")
    return (
        f"from layerlag.diagnose import load_inputs\ninputs = load_inputs({', '.join(arguments)})[:{count}]"
    )


def _measure(attempt: Attempt, graph: Graph, lines: str, inputs: Sequence[Feeds]) -> tuple[Speedup, float]:
    """Runs the lines, and returns the speed-up and the error of their result. Raises CannotRun."""
    files = attempt.original.files
    with scratch_folder() as folder, files.load(graph) as before:
        command = [sys.executable, "-c", "\n".join([_CHILD, _IMPORT, lines])]
        given = pickle.dumps((str(before.path), inputs))
        done = subprocess.run(command, input=given, capture_output=True, cwd=folder)
        if done.returncode == -signal.SIGXCPU:
            raise CannotRun(f"it was stopped after {_MOST_CPU_SECONDS} s of CPU time")
        if done.returncode:
            reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200].rstrip(".")
            raise CannotRun(reason or "it crashed")
        with OnnxModel(files, folder / "int8.onnx", graph, RunSettings()) as after:
            error = max(_relative_error(before, after, feeds) for feeds in inputs)
            with on_threads([before, after], attempt.trials.threads, flush=False) as (old, new):
                return compare_speed(old, new, inputs[0], _BUDGET, flush=False), error


def _relative_error(before: LoadedModel, after: LoadedModel, feeds: Feeds) -> float:
    """The largest ‖new - old‖ ÷ ‖old‖ of any output. It is infinite if the outputs can't be compared."""
    errors = [0.0]
    for old, new in zip(arrays_in(before.outputs(feeds)), arrays_in(after.outputs(feeds)), strict=False):
        if old.shape != new.shape:
            return math.inf
        if old.dtype.kind in "fiub":
            finite = np.isfinite(old)
            old, new = old[finite].astype(np.float64), new[finite].astype(np.float64)
            errors.append(float(np.linalg.norm(new - old) / (np.linalg.norm(old) or 1)))
    return math.inf if any(map(math.isnan, errors)) else max(errors)
