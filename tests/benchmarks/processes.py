"""Runs a command for the other benchmarks, and measures it. Needs Linux."""

import contextlib
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Literal

import psutil

PROGRAM = Path(sys.executable).with_name("layerlag")


def run(
    *command: object, folder: Path | None = None, memory: Literal["VmHWM", "VmRSS"] = "VmHWM"
) -> tuple[float, float]:
    """Seconds, and megabytes over all its processes: the sum of their peaks, or the peak of their sum."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([str(word) for word in command], cwd=folder, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error, OSError):
            peak = max(peak, sum(_bytes(p.pid, memory) for p in [process, *process.children(recursive=True)]))
        time.sleep(0.02)
    if process.returncode not in (0, 1):
        sys.exit(f"{command[:2]} failed")
    return time.perf_counter() - start, peak / 1e6


def _bytes(pid: int, field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0
