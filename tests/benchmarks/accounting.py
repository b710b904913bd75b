"""How close the layers and the listed overhead come to the whole model's time, before any rescaling.

    python tests/benchmarks/accounting.py [MODEL[=SHAPE]]...

The default is every model with weights and a graph in the folder that LAYERLAG_MODELS names.
"""

import os
import sys
from pathlib import Path

from layerlag.diagnose import diagnose

# For the real models whose files leave the size open.
SHAPES = {
    "mx-lffd-plate-small": "1,3,240,320",
    "mx-mobileface-v1": "1,1,100,100",
    "onnx-ppocr-cls": "1,3,48,192",
    "onnx-yunet-s-dynamic": "1,3,320,320",
}
TOLERANCE = 0.2


def main(given: list[str]) -> int:
    if not given:
        folders = sorted(Path(os.environ["LAYERLAG_MODELS"]).iterdir())
        kinds = ("caffe-", "mx-lffd", "mx-mobileface", "onnx-")
        given = [f"{each}={SHAPES.get(each.name, '')}" for each in folders if each.name.startswith(kinds)]
    print(f"{'model':28} {'ms':>8} {'layers':>7} {'overhead':>9} {'raw sum':>8}  basis")
    missed = 0
    for path, _, shape in (item.partition("=") for item in given):
        inputs = Path(path, "inputs.npz")
        report = diagnose(path, inputs) if inputs.exists() else diagnose(path, shape=shape or None)
        found = report.breakdown
        layers, overhead = (
            sum(x.seconds for x in part) / found.seconds for part in (report.layers, found.overhead)
        )
        raw = found.profiled_seconds / found.seconds
        missed += abs(raw - 1) > TOLERANCE
        shares = f"{layers:7.0%} {overhead:9.0%} {raw:8.0%}"
        print(f"{Path(path).name:28} {found.seconds * 1e3:8.2f} {shares}  {found.basis}")
    print(f"{len(given) - missed} of {len(given)} within {TOLERANCE:.0%} before any rescaling")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
