"""Runs the installed program, as a user would."""

import contextlib
import io
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

from layerlag.diagnose.cli.verbs import VERBS, run_verb

# `make hardware` installs layerlag in a folder of its own, and names the program in this variable.
PROGRAM = Path(os.environ.get("LAYERLAG_PROGRAM") or Path(sys.executable).with_name("layerlag"))


def layerlag(*arguments, cwd=None, env=None):
    done = subprocess.run(
        [PROGRAM, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env={**os.environ, **(env or {})},
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert "Unexpected" not in done.stderr, done.stderr
    return done


def layerlag_json(*arguments, code=0, **options):
    done = layerlag(*arguments, "--json", **options)
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout)


def refusal(*arguments, **options):
    """The message of a command that must exit 2."""
    done = layerlag(*arguments, **options)
    assert done.returncode == 2, done.stdout + done.stderr
    return done.stderr


def commands_in(screen, opening):
    """As a shell reads them, with continued lines joined."""
    lines = [line.strip() for line in screen.replace("\\\n", "").splitlines()]
    sentence = re.compile(rf"layerlag (?!({'|'.join(VERBS)})\b)")  # such as "layerlag could not check ..."
    return [line for line in lines if line.startswith(opening) and not sentence.match(line)]


def run_here(command):
    """Runs a command line in this process, which keeps its workers. Returns the exit code and the output."""
    with mock.patch("sys.argv", shlex.split(command)), contextlib.redirect_stdout(io.StringIO()) as screen:
        try:
            run_verb()
        except SystemExit as ending:
            return ending.code, screen.getvalue()
