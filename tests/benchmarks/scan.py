"""Whole-process time and peak memory of `scan` and `clean` on large files, which it writes and removes.

python tests/benchmarks/scan.py [FOLDER]     (needs 9 GB there, and the gguf extra)
"""

import json
import os
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gguf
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


def write_gguf(path: Path, tensors: int) -> Path:
    """As a quantised language model is: a vocabulary of 150,000 with its merges, blocks, and small norms."""
    random, writer = np.random.default_rng(0), gguf.GGUFWriter(path, "llama")
    words = ["t" * length for length in random.integers(1, 14, 150_000)]
    writer.add_token_list(words)
    writer.add_token_types([1] * len(words))
    writer.add_token_merges([f"{word} x" for word in words])
    kinds = [gguf.GGMLQuantizationType[name] for name in ("Q4_K", "Q4_K", "Q6_K", "Q8_0", "F16")]
    size, blocks = 4 * SHAPE[0] * SHAPE[1], {}
    for kind in kinds:
        values, width = gguf.GGML_QUANT_SIZES[kind]
        row = 4096 // values * width
        blocks[kind] = random.integers(1, 0x3C, (size // row, row), np.uint8)
    for n in range(tensors):
        writer.add_tensor(f"blk.{n}.norm.weight", np.full(4096, 1e-40, np.float32))
        writer.add_tensor(f"blk.{n}.weight", blocks[kinds[n % 5]], raw_dtype=kinds[n % 5])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    os.sync()
    return path


def seconds(*command: object) -> float:
    """Unwatched, since polling a process for its memory takes a part of a core from it."""
    start = time.perf_counter()
    if subprocess.run([*map(str, command)], stdout=subprocess.DEVNULL).returncode not in (0, 1):
        sys.exit(f"{command[:2]} failed")
    return time.perf_counter() - start


def measure(folder: Path, tensors: int) -> dict[str, float]:
    path, out = write_safetensors(folder / "model.safetensors", tensors), folder / "clean.safetensors"
    other = write_gguf(folder / "model.gguf", tensors)
    megabytes = [run(PROGRAM, "scan", file)[1] for file in (path, other)]
    commands = (PROGRAM, "scan", path), (PROGRAM, "scan", other), (sys.executable, "-c", SCRIPT, path)
    scan, scan_gguf, script = np.array([[seconds(*command) for command in commands] for _ in range(5)]).T
    other.unlink()
    clean = run(PROGRAM, "clean", path, "-o", out)
    out.unlink()
    print(f"{path.stat().st_size / 1e9:.1f} GB: scan is {np.median(script / scan):.1f}x the NumPy script")
    print(f"  script: {np.median(script):.2f} s")
    print(f"  scan: {np.median(scan):.2f} s, {megabytes[0]:.0f} MB")
    print(f"  scan of GGUF: {np.median(scan_gguf / scan):.2f}x that time, {megabytes[1]:.0f} MB")
    print(f"  clean: {clean[0]:.2f} s, {clean[1]:.0f} MB")
    return {"scan": np.median(scan), "clean": clean[0]}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as scratch:
        small, large = measure(Path(scratch), 10), measure(Path(scratch), 100)
    for name in small:
        print(f"{name}: 10x the size takes {large[name] / small[name]:.1f}x the time (linear: 10x or less)")
    print("goal at 4 GB: scan is at least 8x the script, GGUF takes no longer, and all stay under 300 MB")
