"""When a timing becomes advice, on a scripted clock."""

from dataclasses import replace

import pytest

from layerlag.diagnose.advice import stopwatch as stopwatch_module
from layerlag.diagnose.advice.outcome import Outcome, Proposal, findings_of
from layerlag.diagnose.advice.roofline import low_efficiency, roofline
from layerlag.diagnose.advice.screening import Screening
from layerlag.diagnose.advice.stopwatch import Stopwatch
from layerlag.diagnose.advice.threads import busy_machine, thread_sweep
from layerlag.diagnose.inputs.caller import Caller
from layerlag.diagnose.rewrites.editor import Site
from layerlag.probes.timing import Timings

from support.explained import MACHINE, Net, profiled

GAIN, SAME, LOSS = [0.5] * 6, [1.0] * 6, [2.0] * 6
NOISY = [0.5, 0.6, 0.5, 1.4, 0.7, 0.5]


class ScriptedStopwatch(Stopwatch):
    """Builds and checks for real. Each timing is the next of `script`: `after`, in units of `before`."""

    def __init__(self, model, script, thorough=False):
        super().__init__(model, thorough)
        self.script = list(script)

    def time(self, arms, effort=1):
        before = [self.model.seconds] * 6
        after = [self.model.seconds * ratio for ratio in self.script.pop(0)]
        return Timings(dict(zip(arms, (before, after), strict=True)), before)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    net, x = Net(1, 8, 8, 8), "x"
    for index in range(8):
        x = net.conv(x, 8, 8, name=f"conv{index}")
    model = profiled(net.save(tmp_path_factory.mktemp("trials") / "net.onnx"))
    nodes = [replace(node, seconds=1e-3 * (node.op_type == "Conv")) for node in model.profile.nodes]
    seconds = {f"conv{index}": 1e-3 for index in range(8)}
    return replace(model, profile=replace(model.profile, nodes=nodes, seconds=seconds), seconds=8e-3)


def judge(stopwatch, edit=lambda editor: None, places=(2,), **fields):
    sites = [Site([stopwatch.model.plan.steps[index]], edit) for index in places]
    proposal = Proposal(
        code="code",
        observation="Seen.",
        layers=[],
        change="it",
        fix="Do it.",
        sites=sites,
        **fields,
    )
    (outcome,) = Screening(stopwatch).run([proposal])
    assert stopwatch.script == []
    return findings_of([outcome]), outcome.experiments


@pytest.mark.parametrize(
    ("script", "severity", "words"),
    [
        ([GAIN, GAIN], "advice", "made the whole model 2.00× faster"),
        ([GAIN, SAME], "note", "no measurable difference to the whole model"),
        ([GAIN, NOISY], "note", "no measurable difference"),
        ([GAIN, [0.98] * 6], "note", "no measurable difference"),
        ([GAIN, LOSS], "note", "2.00× slower"),
        ([SAME], "note", "no measurable difference to that part"),
    ],
)
def test_only_a_second_measurable_gain_is_advice(model, script, severity, words):
    (finding,), _ = judge(ScriptedStopwatch(model, script))
    assert finding.severity == severity
    assert words in finding.message


def test_a_quiet_proposal_is_dropped_without_a_gain(model):
    assert judge(ScriptedStopwatch(model, [SAME]), quiet=True)[0] == []


def test_a_change_with_other_outputs_is_never_timed(model):
    def spoil(editor):
        editor.transform(model.plan.steps[2], 1, lambda weight: weight * 1.01)

    (finding,), experiments = judge(ScriptedStopwatch(model, []), spoil)
    assert (finding.severity, experiments) == ("note", [])
    assert "did not give the same outputs" in finding.message


def test_a_model_too_large_to_copy_is_timed_in_part(model, monkeypatch):
    three_layers = 3 * 4 * (8 * 8 * 9 + 8)
    monkeypatch.setattr(
        stopwatch_module, "_QUICK", replace(stopwatch_module._QUICK, weight_bytes=three_layers)
    )
    (finding,), experiments = judge(ScriptedStopwatch(model, [GAIN, GAIN]), places=(2, 6))
    assert [(trial.scope, trial.layers) for trial in experiments] == [("layers", ["conv2"])] * 2
    assert finding.severity == "advice"
    assert "the costliest 1 of 2 places 2.00× faster" in finding.message


def test_with_no_time_left_the_finding_stays_and_says_so(model, monkeypatch):
    monkeypatch.setattr(
        stopwatch_module, "_QUICK", replace(stopwatch_module._QUICK, inferences=0, least_seconds=0)
    )
    (finding,), _ = judge(ScriptedStopwatch(model, []))
    assert finding.message == "Seen. The gain from it is unknown: it needs --thorough."


def test_thorough_leaves_out_a_place_that_loses(model):
    (finding,), experiments = judge(
        ScriptedStopwatch(model, [LOSS, GAIN, GAIN, GAIN], thorough=True), places=(2, 6)
    )
    assert experiments[-1].layers == ["conv6"]
    assert "Leave out the 1 place" in finding.fix


def test_findings_are_grouped_by_code_and_ranked_by_time_saved():
    def outcome(code, observation, saved):
        return Outcome(code=code, observation=observation, result=f"{saved}.", saved=saved)

    findings = findings_of(
        [
            outcome("a", "A.", 0),
            outcome("b", "B.", 1),
            outcome("c", "C.", 2),
            outcome("c", "C.", 3),
            outcome("c", "D.", 0),
        ]
    )
    assert [(f.code, f.severity, f.message) for f in findings] == [
        ("c", "advice", "C. 3. D. 0."),
        ("b", "advice", "B. 1."),
        ("a", "note", "A. 0."),
    ]


@pytest.mark.parametrize(
    ("cpus", "limit"), [({"cpu_quota": 0.5, "allowed_cpus": 4}, "quota"), ({}, "affinity")]
)
def test_the_default_thread_count_is_checked_against_the_limits(model, cpus, limit):
    crowded = replace(model, machine=replace(MACHINE, cores=4, **cpus))
    sweep, (outcome,) = thread_sweep(ScriptedStopwatch(crowded, [LOSS], thorough=True), Caller())
    assert [timing.threads for timing in sweep] == [1, 4]
    assert f"{limit} lets this process use 1 CPU" in outcome.observation
    assert outcome.saved == pytest.approx(sweep[1].seconds / 2)


def test_a_trial_of_far_too_many_threads_is_left_to_thorough(model):
    crowded = replace(model, machine=replace(MACHINE, cores=64, allowed_cpus=128, cpu_quota=2.0))
    sweep, (outcome,) = thread_sweep(ScriptedStopwatch(crowded, []), Caller())
    assert (sweep, outcome.saved, outcome.result) == ([], 0, "--thorough measures the cost.")


@pytest.mark.parametrize(("wall_step", "busy"), [(1.0, False), (2.0, True)])
def test_waiting_for_a_cpu_marks_the_machine_busy(model, monkeypatch, wall_step, busy):
    cpu, wall = iter([0.0, 1.0]), iter([0.0, wall_step])
    monkeypatch.setattr(stopwatch_module, "_cpu_clock", lambda: cpu.__next__)
    stopwatch = Stopwatch(model, thorough=False)
    with monkeypatch.context() as patch:
        patch.setattr(stopwatch_module.time, "perf_counter", wall.__next__)
        stopwatch.arm(lambda: None)()
    assert [outcome.code for outcome in busy_machine(stopwatch)] == ["busy-machine"] * busy


@pytest.mark.parametrize(("gflops", "named"), [(0.1, False), (10.0, True)])
def test_a_layer_far_below_its_bound_is_named(model, gflops, named):
    slow = replace(model, machine=replace(MACHINE, gflops=gflops))
    assert [len(outcome.layers) for outcome in low_efficiency(slow, roofline(slow), busy=False)] == [
        8
    ] * named
