"""Real MXNet as the reference. It runs in a child process, since importing it alters NumPy."""

import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from layerlag.diagnose.engines.mxnet import ENGINE
from layerlag.diagnose.engines.protocol import CannotRun, Job
from layerlag.diagnose.engines.runner import CpuRunner
from layerlag.diagnose.formats.source import FileSource

from support.extras import require
from support.mxnet_cases import CASES

# MXNet's own graph fusion gives wrong outputs on some models.
ENVIRONMENT = {"MXNET_SUBGRAPH_BACKEND": "NONE", "MXNET_ENGINE_TYPE": "NaiveEngine", "OMP_NUM_THREADS": "1"}


def in_mxnet(function, *arguments):
    """The result of `function(mxnet, *arguments)`, for a function of this module."""
    require("mxnet")
    with tempfile.TemporaryDirectory() as folder:
        job = Path(folder, "job")
        job.write_bytes(pickle.dumps((function.__name__, arguments)))
        command = [sys.executable, "-m", __name__, job]
        tests = Path(__file__).parents[1]
        done = subprocess.run(
            command, cwd=tests, env=os.environ | ENVIRONMENT, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-2000:]
        return pickle.loads(job.read_bytes())


def run_pairs(mx, pairs):
    """The outputs of each (symbol file, weights file, input)."""
    results = []
    for symbol_file, weights_file, data in pairs:
        stored = mx.nd.load(str(weights_file))
        weights = {name[4:]: array for name, array in stored.items()}
        weights |= {name.replace("running_", "moving_"): array for name, array in weights.items()}
        results.append(_forward(mx, mx.sym.load(str(symbol_file)), weights, data))
    return results


def run_checkpoint(mx, prefix, data):
    symbol, arguments, statistics = mx.model.load_checkpoint(str(prefix), 0)
    return _forward(mx, symbol, arguments | statistics, data)


def write_cases(mx, folder):
    """Saves each case as a pair, and returns its symbol file, weights file, input and outputs by name."""
    random, written = np.random.default_rng(0), {}
    for index, (name, (build, shape)) in enumerate(CASES.items()):
        symbol = build(mx.sym, mx.sym.var("data"))
        arguments, _, statistics = symbol.infer_shape(data=shape)
        variables = symbol.list_arguments() + symbol.list_auxiliary_states()
        weights = {
            variable: mx.nd.array(_random_weight(random, variable, dims))
            for variable, dims in zip(variables, arguments + statistics, strict=True)
            if variable != "data" and not _is_implied(variable)
        }
        data = random.standard_normal(shape, np.float32)
        files = folder / f"{index}-symbol.json", folder / f"{index}-0000.params"
        symbol.save(str(files[0]))
        mx.nd.save(str(files[1]), {f"arg:{variable}": array for variable, array in weights.items()})
        written[name] = *files, data, _forward(mx, symbol, weights, data)
    return written


def write_arrays(mx, folder, dense):
    """Saves `dense` in each way that MXNet can, and returns what every file holds."""
    array = mx.nd.array(dense)
    dtypes = "float16", "float64", "uint8", "int8", "int32", "int64"
    typed = {f"arg:{dtype}": array.astype(dtype) for dtype in dtypes}
    sparse = {kind: array.tostype(kind) for kind in ("csr", "row_sparse")}
    sparse |= {f"empty-{kind}": mx.nd.zeros_like(array).tostype(kind) for kind in sparse}
    mx.nd.save(str(folder / "typed"), typed)
    mx.nd.save(str(folder / "sparse"), sparse | {"dense": array})
    mx.nd.save(str(folder / "list"), [array, array[0]])
    with mx.np_shape():
        mx.nd.save(
            str(folder / "scalar"), {"scalar": mx.nd.ones(()), "none": mx.nd.ones((2, 0)), "dense": array}
        )
        scalar = load_arrays(mx, folder / "scalar")
    return {name: load_arrays(mx, folder / name) for name in ("typed", "sparse", "list")} | {"scalar": scalar}


def load_arrays(mx, path):
    stored = mx.nd.load(str(path))
    named = stored.items() if isinstance(stored, dict) else enumerate(stored)
    return {str(name).removeprefix("arg:").removeprefix("aux:"): array.asnumpy() for name, array in named}


def run_engine_on_layers(mx, cases):
    """For each case, what layerlag's engine gives as it is and flushed, or its reason for refusing."""
    return [_in_both_modes(ENGINE.prepare, case) for case in cases]


def run_engine_on_model(mx, path, data):
    def prepare(flush):
        instance = loaded.enter_context(ENGINE.load(Job(FileSource(path), {"data": data})))
        return CpuRunner.of(instance, {"data": data}, flush)

    with ExitStack() as loaded:
        return _in_both_modes(prepare)


def _in_both_modes(prepare, *arguments):
    try:
        runners = [prepare(*arguments, flush) for flush in (False, True)]
    except CannotRun as refusal:
        return str(refusal)
    assert all(runner.run() > 0 for runner in runners)
    return [SimpleNamespace(outputs=runner.outputs(), flags=runner.flags()) for runner in runners]


def _is_implied(variable):
    return variable.endswith(("_label", "_state", "_state_cell"))


def _random_weight(random, name, shape):
    if name.endswith(("_var", "_gamma")):
        return random.uniform(0.5, 1.5, shape)
    return random.standard_normal(shape) * (np.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.3)


def _forward(mx, symbol, weights, data):
    executor = symbol.simple_bind(mx.cpu(), grad_req="null", data=data.shape)
    for name, array in (executor.arg_dict | executor.aux_dict).items():
        array[:] = data if name == "data" else 0 if _is_implied(name) else weights[name]
    return [output.asnumpy() for output in executor.forward(is_train=False)]


if __name__ == "__main__":
    np.bool = bool
    import mxnet

    job = Path(sys.argv[1])
    name, arguments = pickle.loads(job.read_bytes())
    job.write_bytes(pickle.dumps(globals()[name](mxnet, *arguments)))
