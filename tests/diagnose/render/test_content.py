"""What a diagnosis says first, and what it leaves for --all."""

import re
from dataclasses import replace

import pytest

from layerlag.diagnose.render.blocks import Actions, Code, Gain, Notes, Prose, Table, flatten, verdict_in
from layerlag.diagnose.render.content import report_blocks
from layerlag.diagnose.render.html import render_page
from layerlag.diagnose.render.markdown import render_markdown
from layerlag.diagnose.render.terminal import render_text
from layerlag.diagnose.render.trace import render_trace
from layerlag.diagnose.report.diagnosis import UNSETTLED, StepCount

from support.crowded_reports import breakdown, finding, naming, scanned, stored

NAME = naming("short")


def shown(report, full=False):
    return render_text(report, 200, full)


def blocks(report, kind):
    return [block for block in flatten(report_blocks(report, full=False)) if isinstance(block, kind)]


def verdict(report):
    return verdict_in(report_blocks(report, full=False))


def actions(report):
    return blocks(report, Actions)[0].rows


def codes(report):
    return [action.note.code for action in actions(report)]


def advice(speedup, command="layerlag optimize m.onnx -o fast.onnx"):
    return finding(f"x{speedup}", headline=f"Flaw {speedup}", speedup=speedup, command=command)


def stalled(slowdown, *findings):
    report = stored("diagnose")
    summary = replace(report.summary, projected_slowdown=slowdown)
    return replace(report, summary=summary, findings=[report.findings[0], *findings])


def healthy(*findings, **fields):
    report = stored("diagnose")
    summary = replace(report.summary, verdict="No arithmetic meets a subnormal.", subnormal_ops=0)
    return replace(report, summary=summary, findings=list(findings), causes=[], next_command=None, **fields)


def test_three_actions_are_ranked_by_gain_and_a_projection_says_so():
    report = stalled(1.5, advice(1.1), advice(2.5), advice(1.2))
    first, second, third = actions(report)
    assert codes(report) == ["x2.5", "subnormal-weight", "x1.2"]
    assert (first.gain, third.gain) == (Gain(2.5, "measured"), Gain(1.2, "measured"))
    assert second.gain == Gain(1.5, "projected", "intel-avx512")
    assert (first.steps, second.steps) == ([Code(advice(2.5).command)], [Code(report.next_command)])
    assert [type(step) for step in third.steps] == [Prose]  # it refers to the first action's command
    assert "x1.1" in [note.code for note in blocks(report, Notes)[0].remarks]
    assert all(gain in shown(report) for gain in ("measured 2.50×", "projected 1.50×", "measured 1.10×"))
    bases = re.findall(r'class="tag (\w+)">gain', render_page(report))
    assert bases == ["measured", "projected", "measured", "measured"]


def test_another_engine_comes_after_the_causes():
    report = healthy(replace(advice(3), code="faster-engine"), advice(2))
    assert codes(report) == ["x2", "faster-engine"] and "3.00×" in verdict(report).text


def test_cleaning_is_not_credited_with_the_stalls_that_it_leaves():
    report = stalled(5.0)
    weight = replace(report.causes[0], share=0.75)
    report = replace(report, causes=[weight, replace(weight, kind="input", share=0.25)])
    gain = actions(report)[0].gain
    assert (gain.ratio, gain.is_upper_bound) == (2.5, True)  # from 5 to 1 + 4 × 0.25
    assert "up to" in str(gain)


@pytest.mark.parametrize(
    ("ns_per_op", "measured", "gain"),
    [
        (40, 1.06, "measured 1.06×"),
        (0, 3, "measured 3.00×"),
        (0, 1.06, "projected 5"),
        (40, None, "projected 5"),
    ],
)
def test_a_slowdown_that_was_measured_here_is_the_gain_of_the_fix(ns_per_op, measured, gain):
    report = stalled(5.0)
    summary = replace(report.summary, measured_slowdown=measured)
    report = replace(report, summary=summary, machine=replace(report.machine, ns_per_op=ns_per_op))
    assert f"Gain: a {gain}" in shown(report)


def test_advice_from_an_earlier_release_gets_its_gain_from_the_experiment():
    report = healthy(finding("old", fix="Do it by hand."))
    trial = replace(report.explanation.experiments[0], code="old", scope="model", speedup=1.75)
    trials = [trial, replace(trial, scope="layers", speedup=9.0)]
    (action,) = actions(replace(report, explanation=replace(report.explanation, experiments=trials)))
    assert (action.gain, action.steps) == (Gain(1.75, "measured"), [Prose("Do it by hand.")])


def test_a_doubt_comes_before_any_gain():
    doubt = finding(UNSETTLED, "suspect", kind="subnormal", fix="Flush:\nimport x\nx.flush()")
    report = healthy(advice(3), advice(4), advice(5), doubt)
    assert codes(report) == [UNSETTLED, "x5", "x4"]
    assert "   Flush:\n     import x\n     x.flush()\n" in shown(report)


def test_a_suspect_keeps_the_first_line_from_being_an_all_clear():
    other = finding(
        "elsewhere", "suspect", kind="subnormal", headline="Another engine stalls", fix="Clean it."
    )
    opening = verdict(healthy(other))
    assert opening.tone == "warning" and other.headline in opening.text


def test_the_page_shows_quoted_commands_as_code():
    quoting = finding("elsewhere", "suspect", kind="subnormal", fix="Run `layerlag clean <b>` on it.")
    assert "Run <code>layerlag clean &lt;b&gt;</code> on it." in render_page(healthy(quoting))


def test_a_regression_opens_every_form():
    grown = finding(
        "regression", "problem", kind="runtime", headline="Counted work has grown", fix="Undo it."
    )
    report = healthy(grown, breakdown=replace(breakdown(NAME), at_limit=True))
    opening = "onnxruntime: Counted work has grown. No arithmetic meets a subnormal."
    assert shown(report).splitlines()[0] == opening
    assert f"**{opening}**" in render_markdown(report) and f"<h1>{opening}</h1>" in render_page(report)


def test_a_healthy_model_gets_the_breakdown():
    report = healthy(breakdown=breakdown(NAME))
    text = shown(report)
    rows = [line.split() for line in text.partition("time by block")[2].splitlines()[1:3]]
    assert rows[0] == [NAME(1), "100", "ms", "20%", "Op0", "100", "ms", "20%"] and "reorders)" in rows[1]
    assert all(figure in text for figure in ("100 of 400", "25%", "projected 125 ms"))
    assert blocks(report, Table)[-1].rows[0][0] == report.breakdown.laggards[0].layer
    assert report.breakdown.conclusion in text.partition("\n")[2] and 'id="blocks"' in render_page(report)

    done = replace(report.breakdown, at_limit=True, conclusion="It is as fast as it will get.")
    first, _, rest = shown(replace(report, breakdown=done)).partition("\n")
    assert first.endswith(done.conclusion) and done.conclusion not in rest


def test_rescaled_times_are_never_called_measured():
    report = healthy(breakdown=replace(breakdown(NAME), basis="rescaled"))
    headings = [line for line in shown(report).splitlines() if line.startswith(("time by", "furthest"))]
    assert len(headings) == 2 and all("rescaled" in line and "measured" not in line for line in headings)
    assert "rescaled: layers in" in render_trace(report) and "rescaled on" in render_page(report)


def without_penalty(report, replays):
    return replace(report, machine=replace(report.machine, ns_per_op=0.0)), [
        replace(replay, speedup=None) for replay in replays
    ]


def test_no_measurable_difference_is_said_once():
    report, replays = without_penalty(report := stored("replay"), report.replays)
    for text in (shown(report := replace(report, replays=replays)), render_page(report)):
        assert text.count("no measurable difference") == 1 and len(replays) > 2


def test_one_checked_run_is_no_timing():
    report, replays = without_penalty(report := stored("diagnose"), stored("replay").replays)
    once = [replace(replay, engine="mxnet", seconds=777.0, samples=[777.0]) for replay in replays]
    report = replace(report, layers=[replace(report.layers[0], replays=once)])
    assert "777 s" not in shown(report, full=True) + (page := render_page(report))
    assert "replays in" not in render_trace(report) and "were not timed" in page


def test_a_host_with_a_penalty_shows_what_flushing_gained():
    report = stalled(3.0)
    replays = [replace(replay, speedup=4.0, samples=[1, 2]) for replay in stored("replay").replays]
    layers = [replace(report.layers[0], subnormal_ops=9, replays=replays)]
    text = shown(replace(report, machine=replace(report.machine, ns_per_op=50.0), layers=layers))
    assert text.count("4.00× faster") == 2 and "penalty" not in text


def test_the_prompt_and_the_cached_steps_are_told_apart():
    costs = [(900, 1.1), (10, 1.5), (70, 4.0), (20, 2.0)]
    steps = [StepCount(step=i, subnormal_ops=ops, projected_slowdown=x) for i, (ops, x) in enumerate(costs)]
    for text in (shown(report := replace(stalled(2.0), steps=steps)), render_page(report)):
        assert re.search(r"prompt.*\b900 .*projected 1\.10×", text)
        assert re.search(r"cached.*\b70 .* 3 .*projected 4\.00×", text)


@pytest.mark.parametrize("files", [1, 8])
def test_a_scan_spends_one_line_on_a_suspect(files):
    lines = shown(replace(scanned(NAME, files), skipped=[])).splitlines()
    assert sum(NAME(7) in line for line in lines) == 1


@pytest.mark.parametrize(("basis", "is_shown"), [("measured", True), ("rescaled", False)])
def test_a_rescaled_time_gives_no_rate_above_the_peak(basis, is_shown):
    report = stored("diagnose")
    point = replace(report.explanation.roofline[0], gflops=98765.0)
    explanation = replace(report.explanation, roofline=[point])
    report = replace(report, explanation=explanation, breakdown=replace(breakdown(NAME), basis=basis))
    assert ("98,765" in shown(report, full=True)) == is_shown and render_page(report)
