"""What the pytest plugin adds to an empty pytest run.

python tests/benchmarks/plugin.py
"""

import os
import resource
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from layerlag.probes.timing import time_paired


def run_pytest(folder: str, *arguments: str) -> float:
    """Returns the CPU seconds, which other work on the machine disturbs less than it does the clock."""
    # Other plugins would pad the baseline.
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    # Both arms get compiled bytecode, as installed packages have.
    environment |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(Path(folder, ".bytecode"))}
    command = [sys.executable, "-m", "pytest", *arguments]
    start = children_seconds()
    subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
    return children_seconds() - start


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_empty.py").write_text("def test_nothing():\n    pass\n")
        arms = {
            "without": partial(run_pytest, folder),
            "with": partial(run_pytest, folder, "-p", "layerlag.diagnose.pytest_plugin"),
        }
        timings = time_paired(arms, budget=30, max_rounds=60)
    for name in arms:
        print(f"{name} the plugin: {timings.seconds(name) * 1e3:.0f} ms")
    print(f"the plugin adds {timings.ratio('with', 'without').value - 1:.1%} (goal: under 5%)")


if __name__ == "__main__":
    main()
