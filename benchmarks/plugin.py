"""What the pytest plugin adds to an empty pytest run.

python benchmarks/plugin.py
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from layerlag.probes.timing import stopwatch, time_paired


def run_pytest(folder: str, *arguments: str) -> None:
    # Other plugins would pad the baseline.
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", *arguments]
    subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_empty.py").write_text("def test_nothing():\n    pass\n")
        arms = {
            "without": partial(run_pytest, folder),
            "with": partial(run_pytest, folder, "-p", "layerlag.diagnose.pytest_plugin"),
        }
        timings = time_paired(
            {name: stopwatch(work) for name, work in arms.items()}, budget=40, max_rounds=60
        )
    for name in arms:
        print(f"{name} the plugin: {timings.seconds(name) * 1e3:.0f} ms")
    print(f"the plugin adds {timings.ratio('with', 'without').value - 1:.1%} (goal: under 5%)")


if __name__ == "__main__":
    main()
