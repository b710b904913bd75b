"""Whole-process time and peak memory of `scan` and `clean` on large files, which it writes and removes.

python tests/benchmarks/scan.py [FOLDER]     (needs 9 GB there, and the safetensors package)
"""

import json
import os
import statistics
import struct
import sys
import tempfile
from pathlib import Path

import numpy as np
from processes import PROGRAM, run

SHAPE = (2500, 4000)  # 40 MB
SCRIPT = """
import sys, numpy as np
from safetensors import safe_open
tiny = np.finfo(np.float32).tiny
with safe_open(sys.argv[1], "np") as file:
    print(sum(np.count_nonzero((abs(a) < tiny) & (a != 0)) for a in map(file.get_tensor, file.keys())))
"""


def write_safetensors(path: Path, tensors: int) -> Path:
    row = np.random.default_rng(0).standard_normal(SHAPE[1], np.float32)
    row[0], size = 1e-40, row.nbytes * SHAPE[0]
    header = {
        f"layer{n}.weight": {"dtype": "F32", "shape": SHAPE, "data_offsets": [n * size, (n + 1) * size]}
        for n in range(tensors)
    }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.writelines([row.tobytes() * (SHAPE[0] // 10)] * (10 * tensors))
        file.flush()
        os.fsync(file.fileno())
    return path


def measure(folder: Path, tensors: int) -> dict[str, float]:
    path, out = write_safetensors(folder / "model.safetensors", tensors), folder / "clean.safetensors"
    rounds = [(run(PROGRAM, "scan", path), run(sys.executable, "-c", SCRIPT, path)) for _ in range(3)]
    scans, ratios = [scan for scan, _ in rounds], [script[0] / scan[0] for scan, script in rounds]
    results = {"scan": sorted(scans)[1], "clean": run(PROGRAM, "clean", path, "-o", out)}
    print(f"{path.stat().st_size / 1e9:.1f} GB: scan is {statistics.median(ratios):.1f}x the NumPy script")
    for name, (seconds, megabytes) in results.items():
        print(f"  {name}: {seconds:.2f} s, {megabytes:.0f} MB (goal: under 300 MB)")
    out.unlink()
    return {name: seconds for name, (seconds, _) in results.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as scratch:
        small, large = measure(Path(scratch), 10), measure(Path(scratch), 100)
    for name in small:
        print(f"{name}: 10x the size takes {large[name] / small[name]:.1f}x the time (linear: 10x or less)")
    print("goal at 4 GB: scan is at least 3x the script")
