"""Real model folders, as they are and with decayed channels planted in a copy. Needs the hub and `[hf]`.

    python tests/benchmarks/folders.py [CASE...|all] [--photo FILE]

For each it runs `diagnose` on the original and on the copy, and then the printed `clean` command, and
compares the two folders' outputs in their own library. All the cases take some minutes.
"""

import argparse
import json
import os
import resource
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from layerlag.diagnose.formats import open_checkpoint
from layerlag.diagnose.formats.hub_download import fetch

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
TEXTS = ["The weather in the mountains changes quickly", "Hello there"]
TEXT = [word for text in TEXTS for word in ("--text", text)]
# The repository, the flags, the tensor to plant in (by name or by shape) and the axis of its channels.
CASES = {
    "distilgpt2": (
        "distilbert/distilgpt2",
        [*TEXT[:2], "--generate", "16"],
        "transformer.h.2.mlp.c_fc.weight",
        1,
    ),
    "minilm": (
        "sentence-transformers/all-MiniLM-L6-v2",
        TEXT,
        "encoder.layer.3.intermediate.dense.weight",
        0,
    ),
    "minilm-onnx": ("Xenova/all-MiniLM-L6-v2", TEXT, (384, 1536), 1),
    "resnet18": ("timm/resnet18.a1_in1k", ["--input", "photo.png"], "layer2.0.conv2.weight", 0),
    "whisper": ("openai/whisper-tiny", ["--input", "voice.wav"], "model.encoder.layers.1.fc1.weight", 0),
    "t5": (
        "google-t5/t5-small",
        [*TEXT, "--generate", "4"],
        "decoder.block.1.layer.2.DenseReluDense.wi.weight",
        0,
    ),
    "dinov2": (
        "facebook/dinov2-small",
        ["--input", "photo.png"],
        "encoder.layer.4.attention.attention.value.weight",
        0,
    ),
    "wav2vec2": (
        "facebook/wav2vec2-base-960h",
        ["--input", "voice.wav"],
        "wav2vec2.encoder.layers.5.feed_forward.intermediate_dense.weight",
        0,
    ),
    "classifier": (
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        TEXT,
        "bert.encoder.layer.0.output.dense.weight",
        0,
    ),
}


def layerlag(*words):
    """The report, and the seconds on the clock and on the CPU."""
    start, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    program = Path(sys.executable).with_name("layerlag")
    done = subprocess.run([program, *words, "--json"], capture_output=True, text=True)
    assert done.returncode < 2, done.stderr
    cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used
    return json.loads(done.stdout), f"{time.perf_counter() - start:.0f} s ({cpu:.0f} s of CPU)"


def plant(folder, which, axis):
    """Every eighth channel decays into the subnormal range."""
    file = next(path for name in ("model.safetensors", "onnx/model.onnx") if (path := folder / name).exists())
    tensor = next(t for t in open_checkpoint(file).tensors.values() if which in (t.name, t.shape))
    values = np.memmap(file, tensor.dtype, "r+", tensor.extents[0].offset, tensor.shape)
    np.moveaxis(values, axis, 0)[::8] *= np.float32(1e-38)
    values.flush()
    return tensor.name


def outputs(folder):
    """Loads the folder with its own library, and runs it on inputs that `clean` never saw."""
    import torch
    import transformers

    torch.manual_seed(0)
    ids = torch.randint(1000, 2000, (2, 12))
    if (folder / "onnx").exists():
        import onnxruntime

        feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        session = onnxruntime.InferenceSession(folder / "onnx/model.onnx")
        return session.run(None, {name: value.numpy() for name, value in feeds.items()})[0]
    config = json.loads((folder / "config.json").read_text())
    if "architecture" in config:
        import timm

        model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        return model(torch.randn(1, 3, 224, 224)).detach().numpy()
    model = getattr(transformers, config["architectures"][0]).from_pretrained(folder, use_kernels=False)
    shapes = {"input_features": (1, 80, 3000), "pixel_values": (1, 3, 224, 224), "input_values": (1, 16000)}
    x = torch.randn(shapes[model.main_input_name]) if model.main_input_name in shapes else ids
    decoder = {"decoder_input_ids": ids[: len(x)]} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(x, **decoder)[0].numpy()


def write_inputs(photo):
    import soundfile
    from PIL import Image

    random, times = np.random.default_rng(0), np.arange(2 * 44100) / 44100
    voice = sum(np.sin(2 * np.pi * 120 * n * times) / n for n in range(1, 12)) * np.sin(9 * times) ** 2 / 8
    soundfile.write("voice.wav", voice[:, None] + random.normal(0, 0.01, (times.size, 2)), 44100)
    picture = (
        Image.open(photo) if photo else Image.fromarray(random.integers(0, 256, (300, 400, 3), np.uint8))
    )
    picture.save("photo.png")


def run(case):
    repo, flags, which, axis = CASES[case]
    report, took = layerlag("diagnose", f"hf:{repo}", *flags)
    summary = report["summary"]
    print(f"{case}: {summary['subnormal_ops']:,} operations, {summary['projected_slowdown']:.2f}×; {took}")
    folder = Path(shutil.copytree(fetch(f"hf:{repo}"), case, copy_function=shutil.copyfile)).absolute()
    planted = plant(folder, which, axis)
    report, took = layerlag("diagnose", case, *flags)
    summary, first = report["summary"], report["causes"][0]
    print(
        f"  planted: {summary['subnormal_ops']:,} operations, {summary['projected_slowdown']:.2f}×, "
        f"{len(report['steps'])} steps; first cause {first['tensor']} in {first['layers'][0]}; {took}"
    )
    assert first["tensor"] == planted
    report, took = layerlag(*shlex.split(report["next_command"])[1:])
    summary, cleaned = report["summary"], Path(report["output"]).absolute()
    before = outputs(folder)
    change = np.abs(before - outputs(cleaned)).max() / np.abs(before).max()
    print(
        f"  cleaned: {summary['subnormal_ops_before']:,} → {summary['subnormal_ops_after']:,}, in "
        f"{[item['tensor'] for item in report['changes']]}; "
        f"reloaded, outputs move by {change:.2g} of the largest; {took}",
        flush=True,
    )
    assert change < 1e-5
    for path in (folder, cleaned):
        shutil.rmtree(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["distilgpt2"], help=", ".join(CASES))
    parser.add_argument("--photo", type=lambda text: Path(text).absolute())
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write_inputs(arguments.photo)
        for name in CASES if arguments.cases == ["all"] else arguments.cases:
            run(name)
