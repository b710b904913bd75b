"""`optimize` beside onnxslim and onnxsim, in onnxruntime on one thread at its default optimisation.

    LAYERLAG_MODELS=FOLDER python tests/benchmarks/optimize.py [NAME]...

A NAME is an ONNX file, or part of the name of a model in that folder.
An inputs.npz beside the file is its input. A Piper voice needs none:
it speaks one sentence, with the noise scales in its .onnx.json.
`all` runs every model, and the default is the four that have a target.
Speed-ups are over the original, in one run of paired rounds.
For MXNet and Caffe that is the plain conversion, which the peers get too.
The error is the largest difference over each output's largest value, on fresh inputs at up to four sizes.
"""

import contextlib
import io
import json
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
import onnxsim
import onnxslim
from onnx import helper, numpy_helper

from layerlag.diagnose import optimize
from layerlag.diagnose.formats.source import open_model
from layerlag.diagnose.model.graph import to_onnx
from layerlag.probes.timing import cpu_stopwatch, time_paired

MODELS = Path(os.environ.get("LAYERLAG_MODELS", Path(__file__).parents[3] / "shared" / "models"))
GENERATED = "generated-mobilefacenet"
# Where neither the model nor an inputs.npz gives the shape.
SHAPES = {
    "onnx-ppocr-cls": (1, 3, 48, 192),
    "onnx-yunet-s-dynamic": (1, 3, 320, 320),
    "ch_PP-OCRv4_det_infer": (1, 3, 640, 640),
    "mx-lffd-plate-small": (1, 3, 240, 320),
}
LOADINGS, RANDOM_RUNS = 3, 15
PHONEMES = "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ."


def mobilefacenet(path):
    """With PReLU, and a third of the channels inside each block dead."""
    rng, nodes, weights = np.random.default_rng(0), [], []

    def op(kind, *inputs, **attributes):
        names = [each if isinstance(each, str) else f"w{len(nodes)}_{i}" for i, each in enumerate(inputs)]
        stored = [(each, name) for each, name in zip(inputs, names, strict=True) if not isinstance(each, str)]
        weights.extend(numpy_helper.from_array(each.astype("f"), name) for each, name in stored)
        nodes.append(helper.make_node(kind, names, [f"t{len(nodes)}"], f"{kind}{len(nodes)}", **attributes))
        return nodes[-1].output[0]

    def unit(x, cin, cout, k=1, stride=1, group=1, alive=1.0, pad=None, linear=False):
        weight = rng.normal(0, (cin // group * k * k) ** -0.5, (cout, cin // group, k, k))
        pads = [k // 2 if pad is None else pad] * 4
        x = op("Conv", x, weight, kernel_shape=[k, k], strides=[stride] * 2, pads=pads, group=group)
        gamma, variance = rng.uniform(0.7, 1.3, (2, cout))
        beta, mean = rng.normal(0, 0.1, (2, cout))
        x = op("BatchNormalization", x, gamma * alive, beta * alive, mean, variance)
        return x if linear else op("PRelu", x, rng.uniform(0.1, 0.3, (cout, 1, 1)))

    x, width = unit(unit("x", 3, 64, 3, 2), 64, 64, 3, group=64), 64
    for factor, out, repeats, first in (
        (2, 64, 5, 2),
        (4, 128, 1, 2),
        (2, 128, 6, 1),
        (4, 128, 1, 2),
        (2, 128, 2, 1),
    ):
        for stride in (first, *[1] * (repeats - 1)):
            hidden = width * factor
            alive = rng.permutation(hidden) >= hidden // 3
            y = unit(unit(x, width, hidden, alive=alive), hidden, hidden, 3, stride, hidden, alive)
            y = unit(y, hidden, out, linear=True)
            x, width = op("Add", x, y) if stride == 1 else y, out
    x = unit(unit(x, width, 512), 512, 512, 7, group=512, pad=0, linear=True)
    x = op("Flatten", unit(x, 512, 128, linear=True))
    value = partial(helper.make_tensor_value_info, elem_type=onnx.TensorProto.FLOAT)
    graph = helper.make_graph(
        nodes, "net", [value("x", shape=["batch", 3, 112, 112])], [value(x, shape=["batch", 128])], weights
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


def random_nodes(model):
    return [node for node in model.graph.node if node.op_type.startswith("Random")]


def session(path):
    """Random operators get a seed, so the n-th runs of any two sessions draw the same numbers."""
    source = str(path)
    if random_nodes(onnx.load(path, load_external_data=False)):
        for node in random_nodes(model := onnx.load(path)):
            if all(entry.name != "seed" for entry in node.attribute):
                node.attribute.append(helper.make_attribute("seed", 1.0))
        source = model.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def as_onnx(path, feeds, out):
    if path.suffix == ".onnx":
        return path
    graph = open_model(path, None).network.lower({name: value.shape for name, value in feeds.items()})
    onnx.save(onnx.shape_inference.infer_shapes(to_onnx(graph)), out)
    return out


def inputs_for(path):
    if (given := path.with_name("inputs.npz")).exists():
        return dict(np.load(given))
    if (config := Path(f"{path}.json")).exists():
        voice = json.loads(config.read_text())
        symbols = "_".join(f"^{PHONEMES}$")
        ids = np.array([[voice["phoneme_id_map"][symbol][0] for symbol in symbols]])
        scales = [voice["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]
        return {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.array(scales, "f")}
    rng = np.random.default_rng(0)
    if "silero" in path.name:
        audio, state = rng.normal(0, 0.1, (1, 512)).astype("f"), np.zeros((2, 1, 128), "f")
        return {"input": audio, "state": state, "sr": np.array(16000)}
    (spec,) = open_model(path, None).network.inputs
    shape = SHAPES.get(path.parent.name) or SHAPES.get(path.stem) or spec.usual_shape or spec.shape
    return {spec.name: rng.uniform(-1, 1, (1, *shape[1:])).astype(spec.dtype)}


def unseen(feeds, declared):
    """Fresh values at the same size, and at another batch size, height and width where those are open."""
    rng, (name, value) = np.random.default_rng(7), next(iter(feeds.items()))
    growths = [(0, 0), (0, 1), (2, 64), (3, 96)] if len(feeds) == 1 else [(0, 0)]
    for axis, more in growths:
        if not more or not declared[axis].dim_value > 0:
            shape = [n + more * (at == axis) for at, n in enumerate(value.shape)]
            yield {**feeds, name: rng.uniform(value.min(), value.max(), shape).astype(value.dtype)}


def largest_error(path, written, feeds, folder):
    errors = []
    for fresh in unseen(feeds, onnx.load(written).graph.input[0].type.tensor_type.shape.dim):
        try:
            expected = session(as_onnx(path, fresh, folder / "resized.onnx")).run(None, fresh)
        except Exception:  # the original doesn't take this size
            continue
        pairs = zip(expected, session(written).run(None, fresh), strict=True)
        errors.append(max(float(np.abs(a.astype("d") - b).max() / np.abs(a).max()) for a, b in pairs))
    return f"{max(errors):.0e} ({len(errors)})"


def peers(original, folder):
    for name, simplify in (("onnxslim", onnxslim.slim), ("onnxsim", lambda m: onnxsim.simplify(m)[0])):
        with contextlib.suppress(Exception), contextlib.redirect_stdout(io.StringIO()):
            onnx.save(simplify(onnx.load(original)), folder / f"{name}.onnx")
            session(folder / f"{name}.onnx")
            yield name, folder / f"{name}.onnx"


def warm_arm(run):
    """The other models evict this one's weights from the cache, which a deployed one doesn't meet."""
    timed = cpu_stopwatch(run)
    return lambda: (run(), timed())[1]


def speedups(files, feeds):
    """Buffer addresses differ between loads and shift the times, so take the median of several."""
    ratios = {name: [] for name in files}
    for _ in range(LOADINGS):
        # The first arm runs twice in a round, which keeps it warmer, so it is a control that is not reported.
        loaded = {"control": files["original"], **files}
        arms = {name: warm_arm(partial(session(file).run, None, feeds)) for name, file in loaded.items()}
        timings = time_paired(arms, budget=0.15)
        for name in files:
            ratios[name].append(timings.ratio("original", name).value)
    return timings.seconds("original"), {name: f"{statistics.median(r):.2f}" for name, r in ratios.items()}


def random_speedups(files, feeds):
    """An output's length may depend on the draws, so each run is compared with the original's same run."""
    arms = {name: cpu_stopwatch(partial(session(file).run, None, feeds)) for name, file in files.items()}
    rounds = [{name: arm() for name, arm in arms.items()} for _ in range(1 + RANDOM_RUNS)][1:]
    ratios = {name: statistics.median(each["original"] / each[name] for each in rounds) for name in files}
    seconds = statistics.median(each["original"] for each in rounds)
    return seconds, {name: f"{ratio:.2f}" for name, ratio in ratios.items()}


def measure(name, path, folder):
    feeds, written = inputs_for(path), folder / "optimized.onnx"
    start = time.perf_counter()
    report = optimize(path, written, feeds, allow_partial=True)
    took = time.perf_counter() - start
    original = as_onnx(path, feeds, folder / "plain.onnx")
    files = {"original": original, **dict(peers(original, folder))}
    claimed = checker = error = "-"
    if report.output:
        onnx.checker.check_model(written, full_check=True)
        files["layerlag"], claimed, checker = written, f"{report.summary.speedup:.2f}", "passes"
        error = largest_error(path, written, feeds, folder)
    is_random = random_nodes(onnx.load(original, load_external_data=False))
    seconds, ratios = (random_speedups if is_random else speedups)(files, feeds)
    figures = [ratios.get(peer, "fails") for peer in ("onnxslim", "onnxsim")]
    figures += [ratios.get("layerlag", "no gain"), claimed, f"{took:.1f}", checker, error]
    row(name, f"{seconds * 1e3:.2f}", *figures)


def row(name, *cells):
    print(f"{name:24}", *(f"{cell:>9}" for cell in cells), flush=True)


def main(wanted):
    suffixes = (".onnx", ".params", ".caffemodel")
    paths = {path.parent.name: path for path in sorted(MODELS.glob("*/*")) if path.suffix in suffixes}
    paths |= {name: Path(name) for name in wanted if name.endswith(".onnx")}
    row("model", "ms", "onnxslim", "onnxsim", "layerlag", "reported", "seconds", "checker", "error")
    for name in (*paths, GENERATED):
        if "all" in wanted or any(part in name for part in wanted):
            with tempfile.TemporaryDirectory() as folder:
                measure(name, paths.get(name) or mobilefacenet(Path(folder, "net.onnx")), Path(folder))


if __name__ == "__main__":
    main(sys.argv[1:] or ["ppocr", "onnx-ultraface", GENERATED])
