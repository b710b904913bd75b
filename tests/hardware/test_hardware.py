"""The runner of `make hardware` when parts go wrong, and the parts that CI's machine would otherwise skip."""

import getpass
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from layerlag.kernels.isa import available_isas

from hardware import parts, run, stall_rule
from support import count_cases, icelake
from support.skylake import INSTRUCTIONS

_START = """
import os, subprocess, sys, time
from pathlib import Path
from hardware.parts import Log, Skip
log = Log(Path(sys.argv[1]))
"""


def part(folder, code, seconds=60):
    rows = folder / "rows.jsonl"
    command = [sys.executable, "-c", _START + code, rows]
    return run.run_part(command, rows, seconds, os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])})


@pytest.mark.parametrize(
    ("code", "status", "text"),
    [
        ("log.add('a', error_bound=float('inf'))", "ok", '"Infinity"'),
        ("with log.attempt('a'): raise Skip('No abacus.')", "skipped", "No abacus."),
        ("with log.attempt('a'): 1 / 0\nlog.add('b')", "failed", "ZeroDivisionError"),
        ("import abacus", "failed", "No module named 'abacus'"),
        ("log.add('first'); open(sys.argv[1], 'a', 1).write('{'); os.abort()", "crashed", "first"),
    ],
)
def test_a_part_is_recorded_however_it_ends(tmp_path, code, status, text):
    result = part(tmp_path, code)
    assert result["status"] == status
    assert text in json.dumps(result, allow_nan=False)


def test_a_part_that_runs_out_of_time_is_stopped_with_its_workers(tmp_path, monkeypatch):
    def wait(process, seconds, real_wait=run.subprocess.Popen.wait):
        """The limit is reached as soon as the part has written its row."""
        while not (tmp_path / "rows.jsonl").read_text():
            run.time.sleep(0.01)
        return real_wait(process, 0.01)

    monkeypatch.setattr(run.subprocess.Popen, "wait", wait)
    result = part(tmp_path, "log.add('a', pid=subprocess.Popen(['sleep', '600']).pid); time.sleep(600)")
    assert result["status"] == "timed out"
    for worker in psutil.process_iter():
        if worker.pid == result["rows"][0]["pid"]:
            assert psutil.wait_procs([worker], 0.5)[0] or worker.status() == psutil.STATUS_ZOMBIE


def test_without_wheels_the_file_says_so_and_names_no_user(tmp_path):
    wheels = Path.home() / f"absent-wheels-of-{getpass.getuser()}"
    assert run.main(["--wheels", str(wheels), "--output", str(tmp_path / "out.json")]) == 1
    text = (tmp_path / "out.json").read_text()
    results = json.loads(text)
    assert results["version"] == 1 and "Run `make wheels`" in results["parts"]["install"]["rows"][0]["error"]
    assert {part["status"] for part in results["parts"].values()} == {"failed", "not run"}
    assert f"{Path.home()}/" not in text and str(run.CHECKOUT) not in text and wheels.name not in text


def test_names_are_removed_from_free_text_and_folders_from_everything():
    found = {
        "error": "/tmp/pytest-of-cuda/x, /home/cuda/a, cudaMalloc",
        "rows": [{"engine": "cuda"}, "/home/cuda"],
    }
    assert run.anonymous(found, {"/home/cuda": "~"}, {"cuda": "<user>"}) == {
        "error": "/tmp/pytest-of-<user>/x, ~/a, cudaMalloc",
        "rows": [{"engine": "cuda"}, "~"],
    }


def test_every_part_exists_and_all_fit_in_eight_minutes():
    assert all(callable(getattr(parts, name)) for name in run.SECONDS)
    names, total, spent = list(run.SECONDS), sum(run.SECONDS.values()), 0
    for index, name in enumerate(names):  # every part hangs, and takes 2 s to stop
        limit = run.time_limit(name, names[index + 1 :], total - spent)
        assert limit > run.SECONDS[name] / 2
        spent += limit + 2
    assert spent < 8 * 60
    assert all((run.CHECKOUT / "tests" / path).exists() for path in parts._GPU_TESTS + parts._AVX512_TESTS)


def test_the_timed_instructions_are_predicted_as_on_skylake():
    if "avx2" not in available_isas() or not shutil.which("cc"):
        pytest.skip("this needs AVX2 and a C compiler")
    time_cases = stall_rule._compiled()
    for operation in ("fma", "multiply", "add", "divide"):
        rows = [row for row in INSTRUCTIONS if row["operation"] == operation]
        operands = np.array([[int(row[name] or "0", 16) for name in "abc"] for row in rows], np.uint32)
        assert time_cases(operation, operands)[1].tolist() == [bool(int(row["stalls"])) for row in rows]
    for _, figures in stall_rule.compare_with_rule(2000):
        assert figures["stalled"] - figures["missed"] + figures["wrongly_predicted"] == figures["predicted"]
        assert figures["predicted"] < 2000


def test_slowdowns_are_projected_and_measured(tmp_path, monkeypatch):
    monkeypatch.setenv("HARDWARE_FORCE", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(
        parts, "_generated_models", lambda folder: {"a": count_cases.odd_depthwise(0).write(folder)}
    )
    parts.slowdowns(parts.Log(tmp_path / "rows"))
    row = json.loads((tmp_path / "rows").read_text())
    assert row["default_target"]["subnormal_ops"] == icelake.RECORD["counts"]["odd_depthwise"]["stalls"]
    assert row["host"]["measured_interval"]
