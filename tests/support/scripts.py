"""Runs Python source in a fresh process, for whatever changes the process for good or may kill it."""

import os
import subprocess
import sys
import textwrap


def run_script(*parts, code=0, cwd=None, env=None):
    source = "\n".join(textwrap.dedent(part) for part in parts)
    done = subprocess.run(
        [sys.executable, "-c", source],
        capture_output=True,
        text=True,
        cwd=cwd,
        env={**os.environ, **(env or {})},
        timeout=300,
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done
