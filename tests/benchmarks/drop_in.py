"""Model folders that `optimize` writes, beside the usual export. Needs the hub and `[hf]`.

    python tests/benchmarks/drop_in.py [CASE...] [--keep DIR] [--step write|time]

`write` optimizes each folder, runs the lines that the report prints, and makes the usual export. That is
Xenova's for MiniLM, and otherwise `torch.onnx.export` with dynamic axes. It counts the layers that
`quantize_dynamic` quantises in each file. `time` times the two files at batch 1 and 16, and sets each
speed-up in the report beside a plain stopwatch. With --keep, the two steps can run separately.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic

from layerlag.diagnose.formats.hub_download import fetch

TOKENS, IMAGE = {0: "batch", 1: "length"}, {0: "batch", 2: "height", 3: "width"}
# The repository, its published export if any, and the shape of one item at which the exports are timed.
CASES = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2/onnx/model.onnx", (122,)),
    "distilbert": ("distilbert/distilbert-base-uncased", None, (32,)),
    "dinov2": ("facebook/dinov2-small", None, (3, 224, 224)),
}


def feeds_of(shapes):
    random = np.random.default_rng(0)
    makers = {
        "input_ids": partial(random.integers, 1000, 2000),
        "attention_mask": partial(np.ones, dtype=np.int64),
        "token_type_ids": partial(np.zeros, dtype=np.int64),
        "pixel_values": partial(random.standard_normal, dtype=np.float32),
    }
    return {name: makers[name](tuple(shape)) for name, shape in shapes.items()}


def in_torch(case):
    """The model as its users load it, and a function that runs it on a dict of tensors."""
    folder = fetch(f"hf:{CASES[case][0]}")
    if (folder / "modules.json").exists():
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(str(folder), device="cpu").eval()
        return model, lambda tensors: model(dict(tensors))["sentence_embedding"]
    kind = json.loads((folder / "config.json").read_text())["architectures"][0]
    model = getattr(transformers, kind).from_pretrained(folder).eval()
    return model, lambda tensors: model(**tensors)[0]


def usual_export(case):
    return fetch(f"hf:{CASES[case][1]}") if CASES[case][1] else Path(f"{case}-usual.onnx")


def write(case):
    program, start = Path(sys.executable).with_name("layerlag"), sum(os.times()[2:4])
    command = [program, "optimize", f"hf:{CASES[case][0]}", "-o", case, "--force", "--json"]
    Path(f"{case}.json").write_bytes(subprocess.check_output(command))
    print(f"{case}: optimize took {sum(os.times()[2:4]) - start:.0f} s of CPU")
    exec(json.loads(Path(f"{case}.json").read_text())["usage"], made := {})
    model, call = in_torch(case)
    tensors = {name: torch.from_numpy(x) for name, x in made["feeds"].items()}
    expected = call(tensors).numpy()
    output = made["output"] if "output" in made else made["outputs"]["last_hidden_state"]
    error = np.abs(output - expected).max() / np.abs(expected).max()
    print(f"  the printed lines differ from torch by {error:.1e} of the largest value")
    assert error < 1e-4
    if not CASES[case][1]:
        axes = {name: IMAGE if x.dim() == 4 else TOKENS for name, x in tensors.items()}
        options = {"input_names": [*tensors], "dynamic_axes": axes, "opset_version": 17, "dynamo": False}
        torch.onnx.export(ByKeyword(model, [*tensors]), (*tensors.values(),), usual_export(case), **options)
    ours, usual = (counts(file) for file in (Path(case, "onnx/model.onnx"), usual_export(case)))
    print(f"  quantised layers and Transposes: {ours} in ours, {usual} in the usual export", flush=True)
    assert ours[0] >= usual[0] > 0 and ours[1] <= usual[1]


class ByKeyword(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names, self.training = model, names, False

    def forward(self, *tensors):
        return self.model(**dict(zip(self.names, tensors, strict=True))).to_tuple()


def counts(file):
    model = onnx.load(file)
    transposes = sum(node.op_type == "Transpose" for node in model.graph.node)
    quantize_dynamic(model, "int8.onnx")
    kinds = Counter(node.op_type for node in onnx.load("int8.onnx").graph.node)
    Path("int8.onnx").unlink()
    return kinds["MatMulInteger"] + kinds["ConvInteger"], transposes


def session(file):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(file, options)


def stopwatch(first, second, seconds):
    """The median ratio of the two times, over alternating runs that follow a run of each."""

    def timed(call):
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    rounds = max(3, int(seconds / (timed(first) + timed(second))))
    return statistics.median(timed(first) / timed(second) for _ in range(rounds))


def time_case(case):
    ours, usual = session(Path(case, "onnx/model.onnx")), session(usual_export(case))
    for batch in (1, 16):
        feeds = feeds_of({value.name: (batch, *CASES[case][2]) for value in ours.get_inputs()})
        ratio = stopwatch(partial(usual.run, None, feeds), partial(ours.run, None, feeds), 2 + batch)
        print(f"{case}: at batch {batch}, {ratio:.2f}× as fast as the usual export", flush=True)
    _, call = in_torch(case)
    for size in json.loads(Path(f"{case}.json").read_text())["sizes"]:
        feeds = feeds_of(size["shapes"])
        tensors = {name: torch.from_numpy(x) for name, x in feeds.items()}
        ratio = stopwatch(partial(call, tensors), partial(ours.run, None, feeds), 1.5)
        shape, reported = "×".join(map(str, next(iter(feeds.values())).shape)), size["speedup"]
        print(
            f"  at {shape}, reported {reported:.2f}× against torch, and the stopwatch says {ratio:.2f}×: "
            f"{max(ratio / reported, reported / ratio):.2f}× apart",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*CASES], help=", ".join(CASES))
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--step", choices=["write", "time"])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        os.chdir(arguments.keep or scratch)
        for name in arguments.cases:
            for step, work in (("write", write), ("time", time_case)):
                if arguments.step in (None, step):
                    work(name)
