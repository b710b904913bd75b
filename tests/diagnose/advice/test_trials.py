"""When a timing becomes advice, on a fake clock."""

import shlex
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from layerlag.diagnose import optimize
from layerlag.diagnose.advice import trials as trials_module
from layerlag.diagnose.advice.explanation import inefficient_layers
from layerlag.diagnose.advice.observations import Observation, Proposal, findings_of
from layerlag.diagnose.advice.proposals import propose
from layerlag.diagnose.advice.rewrite_trials import RewriteTrials
from layerlag.diagnose.advice.run_settings import thread_sweep
from layerlag.diagnose.advice.trials import AdviceTrials
from layerlag.diagnose.engines.protocol import EngineNode
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.experiments.model_time import fit_profile
from layerlag.diagnose.experiments.timing import Flushing
from layerlag.diagnose.inputs.caller import Caller
from layerlag.diagnose.optimizing.trials import Trials
from layerlag.diagnose.rewrites.editor import Site
from layerlag.diagnose.rewrites.registry import REWRITES

from support.clock import fake_clock, scripted_clock
from support.explained import MACHINE, Net, optimize_arguments, profiled, with_times
from support.priced import operators, price, swap

GAIN, SMALL_GAIN, SAME, LOSS, NOISY = 0.5, 0.9, 1.0, 2.0, [0.5, 1.4]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    net, x = Net(1, 8, 8, 8), "x"
    for index in range(8):
        x = net.conv(x, 8, 8, name=f"conv{index}")
    return net.save(tmp_path_factory.mktemp("trials") / "net.onnx")


@pytest.fixture(scope="module")
def model(path):
    return with_times(profiled(path), [EngineNode("", "Conv", 1e-3, f"conv{index}") for index in range(8)])


def proposal(model, edit=lambda editor: None, places=(2,), code="code", expected_saving=1e-3, **fields):
    sites = [Site([model.plan.steps[index]], edit) for index in places]
    fields |= {"change": "it", "fix": "Do it.", "sites": sites, "expected_saving": expected_saving}
    return Proposal(code, "Seen", "Seen.", **fields)


@pytest.fixture
def judge(tmp_path, monkeypatch):
    """Tries the proposals, with `script` as the times of the changed models. All of it must be used."""

    def call(model, script, *proposals, path=None, **fields):
        scripted_clock(monkeypatch, script)
        (folder := tmp_path / "trials").mkdir(exist_ok=True)
        trials = RewriteTrials(AdviceTrials(model, folder, False), path and optimize_arguments(path))
        results = trials.run(proposals or [proposal(model, **fields)])
        assert script == []
        return findings_of(results), results

    return call


@pytest.mark.parametrize(
    ("script", "measured", "advised"),
    [
        ([GAIN], 2, 2),
        ([SMALL_GAIN, SMALL_GAIN], 1 / 0.9, 1 / 0.9),
        ([SMALL_GAIN, SAME], None, None),
        ([0.95], 1 / 0.95, None),
        ([0.98], None, None),
        ([LOSS], 0.5, None),
    ],
)
def test_advice_needs_a_large_gain_or_a_repeated_one(judge, model, script, measured, advised):
    (finding,), (result,) = judge(model, list(script))
    assert (finding.severity, finding.speedup) == ("advice" if advised else "note", pytest.approx(advised))
    assert result.experiments[0].speedup == pytest.approx(measured)


def test_an_undecided_trial_gives_no_figure(judge, model):
    (finding,), (result,) = judge(model, [NOISY])
    assert result.undecided and finding.speedup is None and "×" not in finding.message


@pytest.mark.parametrize(("note_from", "ratio", "notes"), [(None, SAME, 0), (0.8, SAME, 1), (0.8, LOSS, 0)])
def test_what_healthy_models_have_too_is_dropped_without_a_gain(judge, model, note_from, ratio, notes):
    assert len(judge(model, [ratio], only_if_gain=True, note_from=note_from)[0]) == notes


def test_a_narrow_type_comes_first_with_its_ratio_where_no_rounds_decide_on_advice(judge, model):
    narrow = proposal(model, code="slow-dtype", expected_saving=8e-3, only_if_gain=True, note_from=0.8)
    (first, _), (result, _) = judge(model, [[0.85, 1.05], SAME], proposal(model), narrow)
    assert (first.code, first.severity, result.undecided) == ("slow-dtype", "note", True)
    assert 1 / 1.05 <= first.speedup <= 1 / 0.85 + 1e-9


def test_the_command_allows_for_how_far_a_change_of_precision_moved_the_outputs(judge, model, path):
    def edit(editor):
        editor.transform(model.plan.steps[-1], 1, lambda weight: weight * 1.15)

    (finding,), _ = judge(model, [GAIN], path=path, edit=edit, rewrite="dequantize")
    assert finding.command.endswith("--change-precision --tolerance 0.25")


def test_a_change_with_other_outputs_is_never_timed(judge, model):
    def spoil(editor):
        editor.transform(model.plan.steps[2], 1, lambda weight: weight * 1.01)

    (finding,), (result,) = judge(model, [], edit=spoil)
    assert (finding.severity, result.experiments) == ("note", ())


def test_a_model_too_large_to_copy_is_timed_in_part(judge, model, monkeypatch):
    three_layers = 3 * 4 * (8 * 8 * 9 + 8)
    monkeypatch.setattr(trials_module, "_QUICK", replace(trials_module._QUICK, weight_bytes=three_layers))
    (finding,), (result,) = judge(model, [GAIN], places=(2, 6))
    assert [(trial.scope, trial.layers) for trial in result.experiments] == [("layers", ["conv2"])]
    assert (finding.severity, finding.speedup) == ("advice", None)


def test_with_no_time_left_only_large_expected_savings_are_timed(judge, model, monkeypatch):
    monkeypatch.setattr(AdviceTrials, "has_time", lambda *_: False)
    savings = {"small": 1e-3, "large": 2e-3, "largest": 4e-3}
    proposals = [proposal(model, code=code, expected_saving=saving) for code, saving in savings.items()]
    findings, results = judge(model, [GAIN, 0.25], *proposals)
    assert [(f.code, f.speedup) for f in findings] == [("large", 4), ("largest", 2), ("small", None)]
    assert [result.code for result in results if result.undecided] == ["small"]


def only_rewrite(monkeypatch, rewrite):
    for name in [*reversed(REWRITES)]:  # monkeypatch restores the last first, and their order matters
        monkeypatch.delitem(REWRITES, name)
    monkeypatch.setitem(REWRITES, "new", rewrite)


def clipped(folder):
    net = Net(1, 8, 8, 8)
    net.add("Neg", net.add("Clip", "x", np.array(-50, "f"), np.array(50, "f")), name="neg")
    path = net.save(folder / "net.onnx")
    return path, with_times(profiled(path), [EngineNode("", "Op", 4e-3, name) for name in ("clip0", "neg")])


@pytest.mark.parametrize(
    ("rewrite", "delivers"),
    [
        (swap("Neg", "Mul", np.float32(-1)), True),
        (swap("Neg", "Mul", np.float32(-1.01), changes_precision=True), True),
        (swap("Clip", "Identity"), False),  # right on the sample, and wrong on larger values
    ],
)
def test_advice_promises_a_new_rewrite_only_if_optimize_delivers_it(
    judge, tmp_path, monkeypatch, rewrite, delivers
):
    only_rewrite(monkeypatch, rewrite)
    path, model = clipped(tmp_path)
    findings, _ = judge(model, [GAIN], *propose(model), path=path)
    assert [(each.severity, each.speedup) for each in findings] == [("advice", 2)] * delivers
    price(monkeypatch, lambda model: 1 + ({"Neg", "Clip"} <= set(operators(model))))
    flags = shlex.split(findings[0].command) if delivers else []
    report = optimize(path, tmp_path / "out.onnx", change_precision="--change-precision" in flags)
    assert report.summary.speedup == (2 if delivers else None)


@pytest.mark.parametrize(("seconds", "is_brief"), [(1e-3, False), (0.1, True)])
def test_advice_says_if_a_slow_model_was_checked_on_one_input(
    judge, tmp_path, monkeypatch, seconds, is_brief
):
    only_rewrite(monkeypatch, swap("Neg", "Mul", np.float32(-1)))
    path, model = clipped(tmp_path)
    model = with_times(model, [EngineNode("", "Op", seconds, name) for name in ("clip0", "neg")])
    (finding,), (result,) = judge(model, [GAIN], *propose(model), path=path)
    assert finding.command and result.experiments[0].checked_briefly == is_brief
    assert ("agreed on this input" in finding.message) == is_brief


@pytest.mark.parametrize("by_optimizer", [False, True])
def test_a_rewrite_is_timed_on_the_users_threads(tmp_path, monkeypatch, by_optimizer):
    only_rewrite(monkeypatch, swap("Neg", "Mul", np.float32(-1)))
    path, model = clipped(tmp_path)

    def seconds(timed, _):  # the rewrite gains only on three threads
        is_rewritten = all(node.proto.op_type != "Neg" for node in timed.graph.nodes)
        return 0.004 if is_rewritten and timed.settings.threads == 3 else 0.008

    fake_clock(monkeypatch, seconds)
    model = replace(model, threads=3)
    arguments = replace(optimize_arguments(path), options=Options(threads=3)) if by_optimizer else None
    (finding,) = findings_of(
        RewriteTrials(AdviceTrials(model, tmp_path, False), arguments).run(propose(model))
    )
    assert finding.speedup == 2 and "on 3 threads" in finding.message
    assert not by_optimizer or finding.command.endswith("--threads 3")


def test_a_gain_too_small_for_advice_is_not_timed_twice(judge, model, monkeypatch):
    monkeypatch.setattr(trials_module, "_QUICK", replace(trials_module._QUICK, weight_bytes=7008))
    (finding,), (result,) = judge(replace(model, seconds=1.0), [SMALL_GAIN])
    assert (finding.severity, result.experiments[0].scope) == ("note", "layers")


def test_a_rewrite_inside_a_branch_gets_no_command(judge, tmp_path, monkeypatch):
    """The profile sees the branch that the sample takes, but `optimize` doesn't rewrite branches."""
    only_rewrite(monkeypatch, swap("Neg", "Mul", np.float32(-1)))

    def branch(op):
        node = onnx.helper.make_node(op, ["x"], [op], op)
        return onnx.helper.make_graph([node], op, [], [onnx.helper.make_tensor_value_info(op, 1, None)])

    net = Net(1, 8, 8, 8)
    positive = net.add("Greater", net.add("ReduceMax", "x", keepdims=0), np.array(0, "f"))
    net.add("If", positive, then_branch=branch("Neg"), else_branch=branch("Abs"))
    model = profiled(path := net.save(tmp_path / "net.onnx"))
    proposals = [replace(each, expected_saving=model.seconds) for each in propose(model)]
    (finding,), _ = judge(model, [GAIN], *proposals, path=path)
    assert (finding.severity, finding.command) == ("advice", None)


@pytest.mark.parametrize("by_optimizer", [False, True])
@pytest.mark.parametrize("listed", [False, True], ids=["apart", "overlapping"])
def test_rewrites_that_only_remove_work_are_timed_together(
    judge, tmp_path, monkeypatch, listed, by_optimizer
):
    monkeypatch.setattr(AdviceTrials, "has_time", lambda *_: False)
    net = Net(1, 16, 28, 28)
    x = net.add("Transpose", net.conv("x", 16, 16, 1), perm=[0, 2, 3, 1])
    net.conv(net.batchnorm(net.add("Transpose", net.relu(x), perm=[0, 3, 1, 2]), 16), 16, 16, 1)
    model = profiled(path := net.save(tmp_path / "net.onnx", listed=listed))
    proposals = [replace(each, expected_saving=model.seconds / 10) for each in propose(model) if each.rewrite]
    (finding, *_), _ = judge(model, [GAIN], *proposals, path=path if by_optimizer else None)
    assert (finding.speedup, bool(finding.command)) == (2, by_optimizer)
    assert "more rewrite" in finding.message


def test_findings_are_one_for_each_code_and_ranked_by_time_saved(judge, model):
    _, (timed,) = judge(model, [GAIN])

    def seen(code, word, saved):
        return Observation(
            code, word, f"{word}.", [word], result=f"{saved}.", saved=saved, experiments=timed.experiments
        )

    rows = [("a", "A", 0), ("b", "B", 1), ("c", "C", 2), ("c", "C", 3), ("c", "D", 0)]
    assert [(f.code, f.severity, f.message) for f in findings_of([seen(*row) for row in rows])] == [
        ("c", "advice", "C. 3. Also: D."),
        ("b", "advice", "B. 1."),
        ("a", "note", "A. 0."),
    ]


@pytest.mark.parametrize(
    ("cpus", "limit"), [({"cpu_quota": 0.5, "allowed_cpus": 4}, "quota"), ({}, "affinity")]
)
def test_the_default_thread_count_is_checked_against_the_limits(model, tmp_path, monkeypatch, cpus, limit):
    fake_clock(monkeypatch, lambda timed, _: model.seconds * (1 + (timed.model.settings.threads > 1)))
    crowded = replace(model, machine=replace(MACHINE, cores=4, **cpus))
    sweep, (result,) = thread_sweep(AdviceTrials(crowded, tmp_path, thorough=True), Caller())
    assert [timing.threads for timing in sweep] == [1, 4]
    assert limit in result.description
    assert result.saved == pytest.approx(model.seconds / 2)


def test_a_trial_of_far_too_many_threads_is_left_to_thorough(model, tmp_path):
    crowded = replace(model, machine=replace(MACHINE, cores=64, allowed_cpus=128, cpu_quota=2.0))
    sweep, (result,) = thread_sweep(AdviceTrials(crowded, tmp_path, thorough=False), Caller())
    assert (sweep, result.saved) == ([], 0) and "--thorough" in result.result


@pytest.mark.parametrize(("wall_seconds", "busy"), [(1.0, False), (2.0, True)])
def test_waiting_for_a_cpu_marks_the_machine_busy(model, tmp_path, monkeypatch, wall_seconds, busy):
    cpu, wall = iter([0.0, 1.0]), iter([0.0, wall_seconds])
    monkeypatch.setattr(trials_module, "cpu_clock", lambda: cpu.__next__)
    with monkeypatch.context() as patch:
        patch.setattr(trials_module.time, "perf_counter", wall.__next__)
        assert AdviceTrials(model, tmp_path, thorough=False).was_busy() == busy


def test_waiting_for_the_threads_of_a_check_is_not_a_busy_machine(tmp_path, monkeypatch):
    only_rewrite(monkeypatch, swap("Neg", "Mul", np.float32(-1)))
    net = Net(1, 8, 8, 8)
    net.add("Neg", "x")
    model, waited = profiled(path := net.save(tmp_path / "net.onnx")), []
    check = Trials.check

    def check_on_threads(*arguments):
        waited.append(100.0)
        return check(*arguments)

    monkeypatch.setattr(Trials, "check", check_on_threads)
    monkeypatch.setattr(trials_module, "cpu_clock", lambda: lambda: 0.0)
    clock = SimpleNamespace(perf_counter=lambda: sum(waited), process_time=lambda: 0.0)
    monkeypatch.setattr(trials_module, "time", clock)
    scripted_clock(monkeypatch, [GAIN])
    trials = AdviceTrials(model, tmp_path, thorough=False)
    proposals = [replace(each, expected_saving=model.seconds) for each in propose(model)]
    RewriteTrials(trials, optimize_arguments(path)).run(proposals)
    assert waited and not trials.was_busy()


@pytest.mark.parametrize("flushing", [Flushing.OFF, Flushing.ON])
def test_a_sweep_runs_worker_threads_in_the_users_fp_mode(model, tmp_path, monkeypatch, flushing):
    modes = set()

    def seconds(timed, _):
        modes.add(timed.model.settings.flush_workers)
        return model.seconds

    fake_clock(monkeypatch, seconds)
    swept = replace(model, flushing=flushing, machine=replace(MACHINE, allowed_cpus=2))
    thread_sweep(AdviceTrials(swept, tmp_path, thorough=True), Caller())
    assert modes == {flushing is Flushing.ON}


@pytest.mark.parametrize(("gflops", "named"), [(0.1, False), (10.0, True)])
def test_a_layer_far_below_its_bound_is_named(model, gflops, named):
    slow = replace(model, machine=replace(MACHINE, gflops=gflops))
    assert [(each.code, len(each.layers)) for each in inefficient_layers(slow, ())] == [
        ("low-efficiency", 8)
    ] * named


def test_a_layer_that_only_waited_for_a_cpu_is_not_called_inefficient(model):
    nodes = [replace(node, seconds=0.1) if node.layer == "conv3" else node for node in model.profile.nodes]
    profile = with_times(model, nodes).profile

    def named(cpu_seconds):
        slow = replace(model, machine=replace(MACHINE, gflops=0.1), seconds=cpu_seconds)
        return [
            x.layers
            for x in inefficient_layers(replace(slow, profile=fit_profile(profile, *[cpu_seconds] * 2)), ())
        ]

    assert (named(0.107), named(0.008)) == ([["conv3"]], [])


def test_a_dominant_slow_operator_is_named_although_no_pass_applies(tmp_path):
    net = Net(1, 8, 8, 8)
    net.add("LRN", net.conv("x", 8, 8, name="conv"), size=3, name="norm")
    nodes = [EngineNode("", "Conv", 1e-5, "conv"), EngineNode("", "LRN", 1e-3, "norm")]
    (outcome,) = inefficient_layers(with_times(profiled(net.save(tmp_path / "net.onnx")), nodes), ())
    assert (outcome.code, outcome.layers, outcome.headline) == (
        "slow-operator",
        ["norm"],
        "LRN runs on a slow kernel",
    )
