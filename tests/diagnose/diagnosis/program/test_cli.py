"""`layerlag run`: exit codes, streams, signals and the saved report."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from layerlag.diagnose.diagnosis.program import run
from layerlag.diagnose.report.targets import BUILT_IN
from layerlag.probes.trap import program as counting
from layerlag.probes.trap.counter import why_cannot_trap

from support.cli import PROGRAM, layerlag, layerlag_json, refusal
from support.programs import program
from support.saved_reports import with_hostile_text, write

needs_traps = pytest.mark.skipif(why_cannot_trap() is not None, reason=str(why_cannot_trap()))


@pytest.fixture
def stalls(tmp_path):
    body = 'stall(atol(words[1])); puts("out"); fputs("err\\n", stderr); return count - 2;'
    return program(tmp_path / "stalls", body)


@needs_traps
def test_exit_codes_and_streams(stalls):
    done = layerlag("run", "--max-ops", 40, "--", stalls, 40)
    assert (done.returncode, done.stderr) == (0, "err\n")
    assert done.stdout.startswith("out\n40 ")
    done = layerlag("run", "--json", "--max-ops", 39, "--", stalls, 40)
    assert (done.returncode, sorted(done.stderr.split())) == (1, ["err", "out"])
    assert json.loads(done.stdout)["places"] == [
        {"library": stalls, "symbol": "stall", "line": None, "subnormal_ops": 40}
    ]
    done = layerlag("run", "--json", "--max-ops", 39, "--", stalls, 40, "--json")
    assert (done.returncode, json.loads(done.stdout)["summary"]["exit_code"]) == (2, 1)
    done = layerlag("run", "--json", "--", "env", "-i", stalls, 40)
    assert (done.returncode, json.loads(done.stdout)["summary"]["subnormal_ops"]) == (2, None)


@needs_traps
def test_an_estimate_is_never_called_a_count(stalls, tmp_path):
    done = layerlag("run", "--budget", 5, "--html", tmp_path / "page.html", "--", stalls, 9000)
    for text in (done.stdout, (tmp_path / "page.html").read_text().partition("</style>")[2]):
        assert "estimated from a sample" in text
        assert "counted" not in text


@needs_traps
def test_a_saved_report_opens_and_its_names_stay_text(stalls, tmp_path):
    report = json.loads(layerlag("run", "--json", "--", stalls, 4).stdout)
    assert layerlag_json("report", write(report, tmp_path)) == report
    done = layerlag("report", write(with_hostile_text(report), tmp_path), "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert (page.count("<script>"), page.count("<img")) == (1, 0)
    for text in (page, done.stdout):
        assert "bold]" in text
        assert "\x1b" not in text


@needs_traps
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_program_is_reported_up_to_then(number, tmp_path):
    path = program(tmp_path / "waits", "stall(12); fputc(getchar(), stderr); sleep(60);")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([PROGRAM, "run", "--json", "--", path], start_new_session=True, **pipes) as process:
        process.stdin.write(b"!")
        process.stdin.flush()
        assert process.stderr.read(1) == b"!"
        process.send_signal(number)
        summary = json.loads(process.communicate()[0])["summary"]
    assert (process.returncode, summary["exit_code"], summary["subnormal_ops"]) == (2, -number, 12)


@needs_traps
def test_it_may_be_installed_in_a_folder_with_a_space(stalls, tmp_path, monkeypatch):
    moved = shutil.copy(find_spec("layerlag.kernels._preload").origin, tmp_path / "a b:c.so")
    monkeypatch.setattr(counting, "find_spec", lambda name: SimpleNamespace(origin=str(moved)))
    assert run(["sh", "-c", '"$0" 3; "$0" 4', stalls]).summary.subnormal_ops == 7


@needs_traps
def test_the_cost_is_projected_for_the_target(stalls):
    target = BUILT_IN["intel-skylake"]
    few = json.loads(layerlag("run", "--json", "--target", target.name, "--", stalls, 40).stdout)
    assert few["summary"]["projected_seconds"] == pytest.approx(40 * target.ns_per_op / 1e9)
    assert few["summary"]["cpu_seconds"] > 0
    assert [finding["code"] for finding in few["findings"]] == ["program-subnormals"]
    done = layerlag("run", "--target", target.name, "--budget", 100, "--", stalls, 30_000_000)
    assert done.returncode == 0  # only --max-ops makes it exit 1
    assert re.search(r"projected +[\d.]+ s added on intel-skylake", done.stdout)
    assert "flush-to-zero" in done.stdout


@pytest.mark.parametrize(
    ("count", "severities"),
    [
        ({"total": 10**7, "traps": 10**4}, ["problem"]),
        ({"total": 5 * 10**5, "traps": 10**4}, ["suspect"]),  # a few percent of the CPU time
        ({"total": 10**4, "traps": 10**4}, ["note"]),
        ({"total": 10**5, "traps": 10**5}, ["suspect"]),  # the CPU time is mostly that of the traps
        ({"total": 10**4, "gaps": ["a thread was missed"]}, []),
        ({"total": 0}, []),
    ],
)
def test_the_verdict_for_a_program_of_one_second(count, severities, monkeypatch):
    counted = counting.ProgramCount(exit_code=0, cpu_seconds=1.0, watched=True, **count)
    monkeypatch.setattr("layerlag.diagnose.diagnosis.program.count_program", lambda *arguments: counted)
    findings = run(["any"], target="intel-skylake").findings
    assert [finding.severity for finding in findings if finding.code == "program-subnormals"] == severities


@pytest.mark.parametrize("locale", [{"LANG": "C"}, {"LC_CTYPE": "C"}, {"LC_CTYPE": "C.UTF-8"}])
@needs_traps
def test_the_program_gets_the_users_environment(locale):
    given = {"PATH": os.environ["PATH"], **locale}
    done = subprocess.run([PROGRAM, "run", "--json", "--", "env"], env=given, capture_output=True, text=True)
    received = dict(line.split("=", 1) for line in done.stderr.splitlines())
    assert received.keys() - given.keys() == {"LD_PRELOAD", "LAYERLAG_COUNTS"}
    assert received.items() >= given.items()


@needs_traps
@pytest.mark.parametrize("name", ["INT", "TERM"])
def test_a_signal_that_the_caller_ignores_stays_ignored(name, tmp_path):
    path = program(tmp_path / "signals", f"kill(0, SIG{name}); stall(12);")
    command = ["sh", "-c", f'trap "" {name}; exec "$@"', "sh", PROGRAM, "run", "--json", "--", path]
    done = subprocess.run(command, start_new_session=True, capture_output=True)
    assert (done.returncode, json.loads(done.stdout)["summary"]["subnormal_ops"]) == (0, 12)


def test_where_nothing_traps_the_program_runs_and_has_no_count(monkeypatch, capfd):
    monkeypatch.setattr(counting, "why_cannot_trap", lambda: "this is not x86-64 Linux")
    report = run([sys.executable, "-c", "print(6 * 7)"], max_ops=0)
    assert (report.summary.subnormal_ops, report.summary.basis) == (None, "unwatched")
    assert [finding.code for finding in report.findings] == ["unwatched"]
    assert capfd.readouterr().out == "42\n"


def test_bad_input_is_refused(tmp_path):
    assert "absent: can't be run: No such file" in refusal("run", "--", tmp_path / "absent")
    assert "can't be run" in refusal("run", "--", tmp_path)
    assert "--max-ops" in refusal("run", "--max-ops", -1, "--", "true")
    assert "no such target" in refusal("run", "--target", "absent", "--", "true")
    assert "COMMAND" in refusal("run")
