"""`layerlag --help` against importing typer, as whole processes in paired rounds."""

import subprocess
import sys
from functools import partial

from processes import PROGRAM

from layerlag.probes.timing import stopwatch, time_paired

COMMANDS = {
    "import typer": [sys.executable, "-P", "-c", "import typer"],
    "layerlag --help": [PROGRAM, "--help"],
    "layerlag diagnose --help": [PROGRAM, "diagnose", "--help"],
}

if __name__ == "__main__":
    run = partial(subprocess.run, stdout=subprocess.DEVNULL, check=True)
    timings = time_paired(
        {name: stopwatch(partial(run, words)) for name, words in COMMANDS.items()}, budget=8
    )
    for name in COMMANDS:
        print(f"{name:26}{timings.seconds(name):.3f} s  {timings.ratio(name, 'import typer').value:.2f}×")
