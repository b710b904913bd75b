"""Runs each part of `make hardware` in a process of its own, and gathers their results in one JSON file.

It imports only the standard library, so that it can report a failed installation. The file is rewritten after
each part. A part that crashes or runs out of time keeps the rows that it had finished.
"""

import argparse
import contextlib
import getpass
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hardware.wheels import CHECKOUT

# Increase this when a key of the file is removed or changes its meaning.
VERSION = 1
# Each part is a function in parts.py. These seconds are set aside for it: see `time_limit`.
SECONDS = {
    "install": 20,
    "machine": 20,
    "stall_rule": 15,
    "slowdowns": 35,
    "replays": 35,
    "gpu_tests": 85,
    "tuner": 35,
    "cudnn": 120,
    "avx512_tests": 60,
    "avx512_kernels": 30,
}
_MOST_INSTALL_SECONDS = 120  # every other part needs it, so it may take from their time
_MOST_OUTPUT = 6000  # characters
_FREE_TEXT = ("error", "output", "skipped")


def time_limit(name, later, seconds_left):
    """A part may use all the time that `later` parts don't need. If time is short, each gives up a share."""
    if name == "install":
        return _MOST_INSTALL_SECONDS
    own, others = SECONDS[name], sum(SECONDS[each] for each in later)
    return max(seconds_left - others, seconds_left * own / (own + others))


def run_part(command, rows_file, seconds, environment):
    """Run `command`, which appends JSON lines to `rows_file`, and return that part of the results."""
    start = time.monotonic()
    rows_file.touch()
    with tempfile.TemporaryFile() as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen(
            command, cwd=rows_file.parent, env=environment, start_new_session=True, **streams
        )
        try:
            code = process.wait(seconds)
        except subprocess.TimeoutExpired:
            code = None
            process.send_signal(signal.SIGUSR1)  # parts.py then prints where each thread is
            time.sleep(0.2)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers too
            with contextlib.suppress(subprocess.TimeoutExpired):  # a hung driver can outlast SIGKILL
                process.wait(1)
        output.seek(0)
        text = output.read().decode(errors="replace")[-_MOST_OUTPUT:]
    # What follows the last newline is a row that was cut short.
    rows = [json.loads(line, parse_constant=str) for line in rows_file.read_text().split("\n")[:-1]]
    part = {"status": _status(code, rows), "seconds": round(time.monotonic() - start, 1), "exit_code": code}
    return part | {"rows": rows, "output": text}


def _status(code, rows):
    if code is None:
        return "timed out"
    if code < 0:
        return "crashed"
    if code or any("error" in row for row in rows):
        return "failed"
    return "skipped" if all("skipped" in row for row in rows) else "ok"


def anonymous(value, folders, names, key=None):
    """Replace each of `folders` with its label. In free text, also replace each of `names` with its label."""
    if isinstance(value, dict):
        return {key: anonymous(item, folders, names, key) for key, item in value.items()}
    if isinstance(value, list):
        return [anonymous(item, folders, names, key) for item in value]
    if isinstance(value, str):
        for folder in sorted(folders, key=len, reverse=True):
            value = re.sub(rf"{re.escape(folder)}(?![\w-])", folders[folder], value)
        for name in names if key in _FREE_TEXT else ():
            value = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", names[name], value)
    return value


def _private_texts(scratch, wheels):
    labels = {Path.home(): "~", sys.base_prefix: "<python>", sys.prefix: "<python>", CHECKOUT: "<checkout>"}
    labels |= {wheels: "<wheels>", scratch: "<scratch>"}
    folders = {
        str(form): label
        for path, label in labels.items()
        for form in (path, Path(path).resolve())
        if str(form) != "/"
    }
    names = {platform.node(): "<host>"}
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    return folders, {name: label for name, label in names.items() if name}


def _commit():
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "-C", CHECKOUT, "describe", "--always", "--dirty"]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    return None


def _environment(scratch, arguments):
    paths = (
        scratch / "site",
        CHECKOUT / "tests",
        *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)),
    )
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(str(Path(path).absolute()) for path in paths),
        "PYTHONUNBUFFERED": "1",
        "PYTHONDONTWRITEBYTECODE": "",  # or each process would compile the installed packages again
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "ORT_DISABLE_TELEMETRY": "1",
        "LAYERLAG_CACHE": str(scratch / "cache"),
        "LAYERLAG_PROGRAM": str(scratch / "site/bin/layerlag"),
        "HARDWARE_WHEELS": str(arguments.wheels.resolve()),
        "HARDWARE_SITE": str(scratch / "site"),
        "HARDWARE_FORCE": "1" * arguments.force,
    }


def _describe(name, part):
    """One line for the part, and one for each different failure or reason to skip, up to five."""
    remarks = [row[key] for row in part["rows"] for key in ("error", "skipped") if key in row]
    if part["exit_code"]:
        remarks.insert(0, part["output"])
    last_lines = dict.fromkeys(remark.strip().rpartition("\n")[2][:200] for remark in remarks)
    heading = f"{name}: {part['status']}, {part['seconds']} s"
    return "\n    ".join([heading, *list(last_lines)[:5]])


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"the parts to run, all by default: {', '.join(SECONDS)}")
    parser.add_argument("--wheels", type=Path, required=True, help="the folder that `make wheels` filled")
    parser.add_argument("--output", type=Path, required=True, help="the JSON file to write")
    parser.add_argument("--force", action="store_true", help="run the Intel and AVX-512 parts on any x86 CPU")
    arguments = parser.parse_intermixed_args(words)
    if unknown := set(arguments.parts) - set(SECONDS):
        parser.error(f"there is no part {min(unknown)}. Choose from: {', '.join(SECONDS)}")

    parts = {name: {"status": "not run"} for name in SECONDS}
    results = {"version": VERSION, "commit": _commit(), "forced": arguments.force, "parts": parts}
    results |= {"python": platform.python_version(), "system": platform.platform()}
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="hardware-", ignore_cleanup_errors=True) as folder:
        scratch, deadline = Path(folder), time.monotonic() + sum(SECONDS.values())
        private = _private_texts(scratch, arguments.wheels.absolute())

        def save():
            text = json.dumps(anonymous(results, *private), indent=1, ensure_ascii=False)
            arguments.output.write_text(text + "\n", encoding="utf-8")

        save()
        chosen = [name for name in SECONDS if name in ("install", *(arguments.parts or SECONDS))]
        for index, name in enumerate(chosen):
            rows_file = scratch / f"{name}.jsonl"
            command = [sys.executable, "-P", "-m", "hardware.parts", name, rows_file]
            limit = time_limit(name, chosen[index + 1 :], deadline - time.monotonic())
            parts[name] = run_part(command, rows_file, limit, _environment(scratch, arguments))
            save()
            print(_describe(name, parts[name]), flush=True)
            if not (scratch / "site/layerlag").exists():
                break
    print(f"The results are in {arguments.output}.")
    return int(any(part["status"] not in ("ok", "skipped", "not run") for part in parts.values()))


if __name__ == "__main__":
    sys.exit(main())
