"""Diagnoses slow torch modules, follows the first advice as printed, and times the gain independently.

    python tests/benchmarks/module_advice.py [--repeat N] [HUGGING_FACE_LANGUAGE_MODEL]

`layers` is the profile's sum over the whole model's time, before any rescaling. `same` counts the runs whose
first advice is the one shown.
"""

import argparse
import time
from collections import Counter

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from layerlag.diagnose import diagnose
from layerlag.probes.timing import cpu_stopwatch, time_paired


def repeated(block, *shape, dtype=torch.float32):
    torch.manual_seed(0)
    module = nn.Sequential(*(layer for _ in range(3) for layer in block()))
    return module.to(dtype).eval(), {"input": torch.randn(shape).to(dtype)}


def convolutions(dtype):
    return repeated(lambda: (nn.Conv2d(32, 32, 3, padding=1), nn.ReLU()), 1, 32, 28, 28, dtype=dtype)


CASES = {
    "healthy": lambda: convolutions(torch.float32),
    "float16": lambda: convolutions(torch.float16),
    "bfloat16": lambda: convolutions(torch.bfloat16),
    "pooling": lambda: repeated(lambda: (nn.Conv2d(64, 64, 1), nn.MaxPool2d(3, 1, 1)), 1, 64, 56, 56),
    "pruned": lambda: repeated(
        lambda: [prune.random_unstructured(nn.Linear(1024, 1024), "weight", 0.5)], 1, 1024
    ),
    "weight norm": lambda: repeated(lambda: [parametrizations.weight_norm(nn.Linear(1024, 1024))], 1, 1024),
}


def language_model(name):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name), {"input_ids": torch.arange(100, 132)[None]}


def gain_of(command, build):
    """On two fresh modules, with none of layerlag's copying."""
    (before, inputs), (after, _) = build(), build()
    variables = {"torch": torch, "module": after, **inputs}
    exec(command, variables)
    converted = {name: variables[name] for name in inputs}
    arms = {"before": lambda: before(**inputs), "after": lambda: after(**converted)}
    with torch.no_grad():
        return time_paired({name: cpu_stopwatch(run) for name, run in arms.items()}).ratio(*arms).value


def row(name, build, repeat):
    start, firsts = time.perf_counter(), Counter()
    for _ in range(repeat):
        report = diagnose(*build())
        advice = [finding for finding in report.findings if finding.severity == "advice"]
        firsts[advice[0].code if advice else None] += 1
    seconds = (time.perf_counter() - start) / repeat
    first = advice[0] if advice else None
    followed = f"{gain_of(first.command, build):.2f}×" if first and first.code != "faster-engine" else ""
    layers = report.breakdown.profiled_seconds / report.breakdown.seconds
    listed = ", ".join(f"{finding.code} {finding.speedup:.2f}×" for finding in advice) or "none"
    same = f"{firsts[first and first.code]}/{repeat}"
    print(f"{name:24}{seconds:7.1f} s{layers:8.2f}{same:>7}{followed:>10}  {listed}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--repeat", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{'module':24}{'diagnose':>9}{'layers':>8}{'same':>7}{'followed':>10}  advice")
    for name, build in CASES.items():
        row(name, build, arguments.repeat)
    if arguments.model:
        row(arguments.model, lambda: language_model(arguments.model), 1)


if __name__ == "__main__":
    main()
