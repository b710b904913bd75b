"""Runs each `optimize` command that `diagnose` prints, and compares its gain with the one printed beside it.

    LAYERLAG_MODELS=FOLDER python tests/benchmarks/printed_gains.py [MODEL]...

The default is every model in that folder. Each command is pasted as printed. `optimize` tries every rewrite,
so it may deliver more than one finding promises. The exit code is 1 if a command falls short.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from processes import PROGRAM

MODELS = Path(os.environ.get("LAYERLAG_MODELS", Path(__file__).parents[3] / "shared" / "models"))
# Two timings of one pair of models differ by up to this factor.
NOISE = 1.15


def report_of(*words):
    """The command's JSON report, or None if it refused the model."""
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run([PROGRAM, *words, "--json"], cwd=folder, capture_output=True, text=True)
    return json.loads(done.stdout) if done.returncode < 2 else None


def main(models):
    short = 0
    print(f"{'model':30} {'finding':22} printed  delivered")
    for model in models:
        promised = {}
        for finding in (report_of("diagnose", model.resolve()) or {}).get("findings", []):
            if finding["speedup"] and (finding["command"] or "").startswith("layerlag optimize"):
                promised.setdefault(finding["command"], []).append(finding)
        for command, findings in promised.items():
            result = report_of(*shlex.split(command)[1:])
            delivered = result["summary"]["speedup"] if result and result["output"] else None
            for finding in findings:
                is_short = not delivered or delivered * NOISE < finding["speedup"]
                short += is_short
                print(
                    f"{model.name[:30]:30} {finding['code']:22} {finding['speedup']:6.2f}× "
                    f"{f'{delivered:9.2f}×' if delivered else '   nothing'}{'  SHORT' * is_short}",
                    flush=True,
                )
    return short


if __name__ == "__main__":
    sys.exit(bool(main([*map(Path, sys.argv[1:])] or sorted(MODELS.glob("*-*")))))
