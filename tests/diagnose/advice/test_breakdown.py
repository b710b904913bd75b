"""Blocks, shares, laggards and the conclusion, from made-up layer times."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from layerlag.diagnose import diagnose
from layerlag.diagnose.advice.breakdown import blocks_of, breakdown_of
from layerlag.diagnose.advice.profiled_model import roofline_point
from layerlag.diagnose.engines.protocol import EngineNode, Profile
from layerlag.diagnose.experiments.model_time import ModelTime, fit_profile
from layerlag.diagnose.report.base import Finding
from layerlag.diagnose.report.diagnosis import Layer
from layerlag.diagnose.report.explanation import Explanation

from support.explained import MACHINE, Net


def layer(name, op="Conv", shape=(1, 8, 14, 14), ms=1.0, efficiency=0.9, traffic=0):
    flops = round(efficiency * ms * MACHINE.gflops * 1e6)
    counts = dict.fromkeys(("subnormal_ops", "output_subnormal", "output_tiny", "output_zero"), 0)
    rest = {"fused_into": None, "basis": "simulated", "projected_seconds": 0.0, "flags": [], **counts}
    return Layer(
        name=name, op=op, seconds=ms / 1e3, output_shape=[*shape], flops=flops, bytes=traffic, **rest
    )


def breakdown(layers, nodes=(), findings=(), explanation=None, partial=False, waited=0.0):
    profile = Profile({each.name: each.seconds for each in layers}, {}, nodes, 1e-4)
    seconds = sum(each.seconds for each in (*layers, *nodes)) + 1e-4 - waited
    ledger = fit_profile(profile, seconds, seconds)
    layers = [replace(each, seconds=ledger.seconds[each.name]) for each in layers]
    time = ModelTime(seconds, ledger)
    return breakdown_of("engine", layers, time, MACHINE, findings, explanation, None, partial)


@pytest.mark.parametrize(
    ("pattern", "block"),
    [
        ("encoder.layer.{0}.{1}.dense", "encoder.layer.{0}"),
        ("/model/layers.{0}/{1}/MatMul", "model/layers.{0}"),
        ("fire{0}/{1}", "fire{0}"),
        ("unit{0}_conv_embed.{1}", "unit{0}_conv_embed"),
        ("stage{0}_{1}_fwd", "stage{0}"),
    ],
)
def test_blocks_follow_the_users_names(pattern, block):
    places = [(index, part) for index in range(11) for part in ("in", "mid", "out")]
    layers = [layer("stem"), *(layer(pattern.format(*place)) for place in places)]
    assert blocks_of(layers) == (["stem", *(block.format(*place) for place in places)], "names")


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("pattern", ["{op}_{at}", "p2o.{op}.{at}", "{at}"])
def test_without_a_hierarchy_blocks_are_stages_of_one_resolution(pattern, channels_last):
    rows = [("Conv", 8, 28), ("Relu", 8, 28), ("Conv", 16, 28), ("Relu", 16, 28), ("Conv", 16, 14)]
    rows += [
        ("AveragePool", 16, 1),
        ("Mul", 16, 14),
        ("Conv", 32, 14),
        ("Relu", 32, 14),
        ("AveragePool", 32, 1),
    ]
    layers = [
        layer(pattern.format(op=op, at=at), op, (1, size, size, c) if channels_last else (1, c, size, size))
        for at, (op, c, size) in enumerate(rows)
    ]
    assert blocks_of(layers, channels_last) == (
        ["28×28 maps"] * 4 + ["14×14 maps"] * 5 + ["head"],
        "structure",
    )


def test_a_stage_is_never_named_after_its_channels():
    layers = [layer(f"Conv_{at}", shape=(1, 16, length)) for at, length in enumerate((192, 40))]
    assert blocks_of(layers)[0] == ["maps of length 192", "maps of length 40"]


def test_a_flat_model_has_no_blocks():
    assert blocks_of([layer(f"Gemm_{at}", "Gemm", (1, 8)) for at in range(6)])[0] == []


def test_shares_and_overhead_add_up_and_laggards_rank_by_time_lost():
    layers = [layer("a", ms=10), layer("b", ms=4, efficiency=0.5), layer("c", "Gemm", ms=0.5, efficiency=0.1)]
    layers.append(layer("d", "Gemm", ms=1.4, efficiency=0.95))
    inserted = [
        EngineNode("", op, 1e-3, "a", True) for op in ("Cast", "ReorderInput", "ReorderOutput", "Transpose")
    ]
    found = breakdown(layers, inserted)
    assert [(x.name, x.layers, x.share) for x in found.operators] == [
        ("Conv", 2, pytest.approx(0.7)),
        ("Gemm", 2, pytest.approx(0.095)),
    ]
    assert [(x.kind, x.nodes) for x in found.overhead] == [("reorders", 3), ("casts", 1), ("dispatch", 0)]
    assert sum(x.share for x in (*found.operators, *found.overhead)) == pytest.approx(1)
    assert [x.layer for x in found.laggards] == ["b", "a", "c"]
    assert [x.lost_seconds * 1e3 for x in found.laggards] == pytest.approx([2, 1, 0.45])


def test_a_layer_that_loses_a_negligible_share_is_no_laggard():
    assert not breakdown([layer("a", ms=100, efficiency=1), layer("b", ms=1, efficiency=0.5)]).laggards


def test_a_kernel_that_beats_the_peak_leaves_the_limit_unknown():
    found = breakdown([layer("winograd", ms=10, efficiency=1.6), layer("b", ms=4, efficiency=0.3)])
    assert (found.efficiency, found.at_limit) == (None, False)


def test_a_model_that_is_mostly_dispatch_is_not_compared_with_the_peak():
    assert breakdown([layer("a", ms=0.01)]).conclusion.startswith("Most of its time is the fixed cost")


def test_time_spent_waiting_makes_no_laggard_and_is_marked():
    found = breakdown([layer("a", ms=50, efficiency=0.04), layer("b", ms=2, efficiency=1)], waited=0.048)
    assert (found.basis, found.laggards) == ("rescaled", [])


ADVICE = Finding(kind="layout", code="dead-channels", severity="advice", message="")
UNSETTLED = Explanation(engine="", account=None, unsettled=["dead-channels"])


@pytest.mark.parametrize(
    ("only", "facts", "at_limit"),
    [
        (layer("a"), {}, True),
        (layer("a", "Gemm", (1, 1000), efficiency=0.1, traffic=19_000_000), {}, True),
        (layer("a", "Loop", (1, 1000), efficiency=0.1, traffic=60_000_000), {}, False),
        (layer("a", efficiency=0.5), {}, False),
        (layer("a", "Add", (1, 1_600_000), efficiency=0.016, traffic=19_000_000), {}, False),
        (layer("a", "ConvInteger"), {}, False),
        (layer("a"), {"findings": [ADVICE]}, False),
        (layer("a"), {"explanation": UNSETTLED}, False),
        (layer("a"), {"partial": True}, False),
    ],
)
def test_a_model_is_as_fast_as_it_will_get_only_near_the_peak_with_nothing_open(only, facts, at_limit):
    found = breakdown([replace(only, flops=only.flops * 10, bytes=only.bytes * 10, seconds=0.01)], **facts)
    assert (found.at_limit, "close to the limit" in found.conclusion) == (at_limit, at_limit)


def test_no_efficiency_is_above_the_peak_or_below_the_share_of_its_arithmetic():
    assert roofline_point(MACHINE, "quick", 10, 10, seconds=1e-7).efficiency == 1
    memory_bound = layer("a", ms=1, efficiency=0.25, traffic=19_000_000)
    assert breakdown([replace(memory_bound, output_shape=[1, 4_000_000])]).efficiency > 0.2


def test_the_conclusion_says_what_was_not_tried_and_promises_only_what_optimize_can_do():
    def conclusion(**fields):
        explanation = Explanation(engine=breakdown([layer("a")]).engine, account=None, **fields)
        return breakdown([layer("a", efficiency=0.5)], explanation=explanation).conclusion

    def gain(by_optimize):
        return [SimpleNamespace(speedup=1.05, max_error=0.0, by_optimize=by_optimize)]

    assert "No rewrite was tried" in breakdown([layer("a", efficiency=0.5)]).conclusion
    assert "Not timed, to save time: fuse-norms" in conclusion(untried=["fuse-norms"])
    assert "optimize" in conclusion(experiments=gain(True))
    assert "optimize" not in conclusion(experiments=gain(False))


def test_a_diagnosis_has_a_breakdown_that_adds_up(tmp_path):
    net, x = Net(1, 16, 14, 14), "x"
    for name in ("a/1", "a/2", "b/1", "b/2"):
        x = net.conv(x, 16, 16, name=name)
    report = diagnose(net.save(tmp_path / "net.onnx"))
    found = report.breakdown
    assert sorted((x.name, x.flops) for x in found.blocks) == [(x, 2 * 2 * 16 * 16 * 9 * 196) for x in "ab"]
    parts = sum(each.seconds for each in (*report.layers, *found.overhead))
    assert parts == pytest.approx(report.summary.seconds, rel=0.2)
