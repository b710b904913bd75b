"""Whether `diagnose` gives the same top advice again and again while another process keeps a core busy.

    python tests/benchmarks/steadiness.py [MODEL [INPUTS]] [--runs 20] [--burners 1]

The default model is the OCR recogniser in the folder that LAYERLAG_MODELS names. It also shows how far the
layers and the overhead are from the model's time, and which layers were ever called inefficient.
"""

import argparse
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

from layerlag.diagnose import diagnose

# It takes the cache away too, and ends with its parent.
BURNER = """
import os, numpy
parent, block = os.getppid(), numpy.ones(4 << 20)
while os.getppid() == parent:
    block *= 1.0
"""


def spread(values: list[float], unit: str = "") -> str:
    return f"{min(values):.2f} to {max(values):.2f}{unit}" if values else "none"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("inputs", nargs="?")
    parser.add_argument("--shape")
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--burners", type=int, default=1)
    asked = parser.parse_args()
    if not asked.model:
        asked.model = Path(os.environ["LAYERLAG_MODELS"], "onnx-ppocr-v4-rec")
        asked.inputs = asked.model / "inputs.npz"
    burners = [subprocess.Popen([sys.executable, "-c", BURNER]) for _ in range(asked.burners)]
    try:
        reports = [diagnose(asked.model, asked.inputs, shape=asked.shape) for _ in range(asked.runs)]
    finally:
        for burner in burners:
            burner.kill()
            burner.wait()
    tops = [next((f for f in report.findings if f.severity == "advice"), None) for report in reports]
    codes = Counter(top.code if top else "no advice" for top in tops)
    blamed = Counter(x for r in reports for f in r.findings if f.code == "low-efficiency" for x in f.layers)
    parts = [report.breakdown for report in reports]
    print(f"top advice in {asked.runs} runs: {dict(codes)}")
    print(f"its speedup: {spread([top.speedup for top in tops if top and top.speedup], '×')}")
    print(f"the model: {spread([part.seconds * 1e3 for part in parts], ' ms')}")
    print(
        f"the profile over the model: {spread([part.profiled_seconds / part.seconds for part in parts])}, "
        f"rescaled in {sum(part.basis == 'rescaled' for part in parts)} runs"
    )
    print(f"called inefficient: {dict(blamed) or 'no layer'}")
    return int(len(codes) > 1)


if __name__ == "__main__":
    sys.exit(main())
