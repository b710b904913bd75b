"""Which rewrites are kept, where a price list stands in for the stopwatch."""

import numpy as np
import pytest

from layerlag.diagnose import optimize
from layerlag.diagnose.engines.protocol import Profile
from layerlag.diagnose.optimizing import site_times
from layerlag.diagnose.render.terminal import render_text
from layerlag.diagnose.rewrites.editor import Site
from layerlag.diagnose.rewrites.registry import Rewrite

from support.networks import Net, normal
from support.priced import operators, price, run, saved, swap

ZERO, MINUS = np.float32(0), np.float32(-1)
RELU, NEG = swap("Relu", "Max", ZERO), swap("Neg", "Mul", MINUS)


def priced(**prices):
    return lambda model: 100 + sum(prices.get(op, 0) for op in operators(model))


@pytest.fixture
def optimized(tmp_path, monkeypatch):
    def call(rewrites, cost, net=None, profiles=None, **keywords):
        net = net or Net(normal(1, 4, 6)).add("relu", "Relu").add("neg", "Neg").add("flat", "Flatten")
        price(monkeypatch, cost, rewrites)
        if profiles:
            monkeypatch.setattr(site_times, "profiles", profiles)
        path = saved(net, tmp_path, ["n", *net.feeds["x"].shape[1:]])
        return optimize(path, tmp_path / "out.onnx", net.feeds, **keywords)

    return call


def kept(report):
    return [rewrite.name for rewrite in report.rewrites]


def dropped(report):
    return {rewrite.name: rewrite.reason for rewrite in report.dropped}


def test_the_faster_is_kept_and_the_slower_is_named(optimized):
    report = optimized({"relu": RELU, "neg": NEG}, priced(Relu=50, Mul=30))
    assert operators(report.output) == ["Max", "Neg", "Flatten"]
    assert [(each.name, each.layers, each.speedup) for each in report.rewrites] == [("relu", ["relu"], 1.5)]
    assert dropped(report) == {"neg": "it made the model 1.30× slower"}
    assert report.summary.interval[0] < report.summary.speedup == 1.5 < report.summary.interval[1]


@pytest.mark.parametrize("cost", [priced(), priced(Max=20), priced(Relu=2)])
def test_nothing_is_written_without_a_measurable_gain(optimized, tmp_path, cost):
    report = optimized({"relu": RELU}, cost)
    assert (report.output, report.rewrites, report.summary.speedup) == (None, [], None)
    assert [path.name for path in tmp_path.iterdir()] == ["net.onnx"]
    assert "relu" in dropped(report)


def test_a_kept_rewrite_brings_its_caution_and_names_only_a_few_layers(optimized):
    net = Net(normal(1, 4))
    for index in range(9):
        net.add(f"relu{index}", "Relu")
    report = optimized({"relu": swap("Relu", "Max", ZERO, caution="Take care.")}, priced(Relu=9), net)
    assert "Take care." in report.notes and len(report.rewrites[0].layers) == 9
    assert "relu5 and 3 more" in render_text(report, 200, full=True)


def test_gains_too_small_for_the_interval_add_up(optimized):
    report = optimized({"relu": RELU, "neg": NEG}, priced(Relu=2.5, Neg=2.5))
    assert kept(report) == ["relu", "neg"]


@pytest.mark.parametrize(("mul", "names"), [(0, ["neg", "relu"]), (10, ["relu"])])
def test_a_clean_up_stays_unless_it_hurts(optimized, mul, names):
    tidy = swap("Neg", "Mul", MINUS, only_removes_work=True)
    report = optimized({"neg": tidy, "relu": RELU}, priced(Relu=50, Mul=mul))
    assert kept(report) == names


def test_a_rewrite_that_was_kept_is_not_also_dropped_for_its_second_try(optimized):
    net = Net(normal(1, 4, 6)).add("relu", "Relu").add("abs", "Abs")
    back = swap("Abs", "Relu")
    report = optimized(
        {"relu": RELU, "abs": back},
        lambda m: 100 + 50 * ("Max" not in operators(m)) + 50 * ("Abs" in operators(m)),
        net,
    )
    assert (kept(report), report.dropped) == (["relu", "abs"], [])


def test_two_that_pay_only_together(optimized):
    def cost(model):
        return {0: 100, 1: 130, 2: 50}[len({"Max", "Mul"} & set(operators(model)))]

    report = optimized({"relu": RELU, "neg": NEG}, cost)
    assert (kept(report), report.dropped, report.summary.speedup) == (["relu", "neg"], [], 2)
    assert report.rewrites[-1].timed_with == ["relu"]


def test_a_loser_that_opens_the_way_for_a_winner(optimized):
    rewrites = {"relu": RELU, "clip": swap("Max", "Clip", ZERO)}
    report = optimized(rewrites, priced(Relu=20, Max=60))
    assert operators(report.output)[0] == "Clip"


def test_a_rewrite_is_tried_again_on_the_sites_that_a_later_one_opens(optimized):
    net = Net(normal(1, 8)).add("max", "Max", 0.0).add("neg", "Neg").add("relu", "Relu")
    report = optimized({"clip": swap("Max", "Clip", ZERO), "relu": RELU}, priced(Relu=60, Max=30), net)
    assert operators(report.output) == ["Clip", "Neg", "Clip"]
    assert [(each.name, each.layers) for each in report.rewrites] == [
        ("clip", ["max", "relu"]),
        ("relu", ["relu"]),
    ]


def test_the_sites_where_it_hurts_are_left(optimized):
    def seconds(names, ops):
        prices = {("good", "Relu"): 40, ("bad", "Max"): 60}
        return {name: 10 + prices.get((name, op), 0) for name, op in zip(names, ops, strict=True)}

    def profiles(_, graphs):
        return [
            Profile(seconds([n.layer for n in g.nodes], [n.proto.op_type for n in g.nodes])) for g in graphs
        ]

    def cost(model):
        return sum(seconds([node.name for node in model.graph.node], operators(model)).values())

    net = Net(normal(1, 8)).add("good", "Relu").add("sin", "Sin").add("bad", "Relu")
    report = optimized({"relu": RELU}, cost, net, profiles)
    assert operators(report.output) == ["Max", "Sin", "Relu"]
    assert (report.rewrites[0].layers, report.rewrites[0].sites_left) == (["good"], 1)


@pytest.mark.parametrize(
    ("wrong", "seen_on"),
    [
        (swap("Flatten", "Reshape", [1, 24]), "3×4×6"),
        (swap("Clip", "Identity"), "255× larger"),
        (swap("Clip", "Abs"), "moves an output"),
        (swap("Clip", "NoSuchOperator"), "checker"),
        (Rewrite(lambda model: [][0], "failing"), "IndexError"),
    ],
)
def test_a_wrong_rewrite_is_dropped_and_the_others_stay(optimized, tmp_path, wrong, seen_on):
    net = Net(normal(1, 4, 6)).add("clip", "Clip", -50.0, 50.0).add("neg", "Neg").add("relu", "Relu")
    net.add("flat", "Flatten")
    cost = priced(Relu=50, Neg=50, Clip=50, Flatten=50)
    report = optimized({"relu": RELU, "wrong": wrong, "neg": NEG}, cost, net)
    assert kept(report) == ["relu", "neg"]
    assert seen_on in dropped(report)["wrong"]
    feeds = {"x": normal(5, 4, 6, seed=9, scale=100)}
    assert np.array_equal(run(report.output, feeds), run(tmp_path / "net.onnx", feeds))


@pytest.mark.parametrize(
    ("lossy", "keywords", "written"),
    [
        (False, {}, False),
        (False, {"tolerance": 1e-2}, False),
        (False, {"tolerance": 0.25, "change_precision": True}, False),
        (False, {"change_precision": True}, False),
        (True, {"tolerance": 1e-2}, False),
        (True, {"change_precision": True}, True),
        (True, {"change_precision": True, "tolerance": 1e-4}, False),
    ],
)
def test_what_may_move_an_output_by_a_thousandth(optimized, lossy, keywords, written):
    rough = swap("Neg", "Mul", np.float32(-1.001), changes_precision=lossy)
    report = optimized({"rough": rough}, priced(Neg=50), **keywords)
    assert (report.output is not None) == written
    assert not written or report.summary.max_output_change == pytest.approx(1e-3, rel=0.01)


def test_an_error_that_grows_through_the_state_is_seen(optimized, tmp_path):
    drifting = {"drift": swap("Neg", "Mul", np.float32(-1.00003))}
    net = Net(normal(1, 8) + 3).add("neg", "Neg")
    assert optimized(drifting, priced(Neg=50), net).output
    report = optimized(drifting, priced(Neg=50), net, state="neg=x", force=True)
    assert report.output is None
    assert "with the state fed back" in dropped(report)["drift"]


def _on_first_input(new, *operands, **attributes):
    """A rewrite that replaces the last layer by one operator on the model's input."""

    def sites(model):
        step = model.plan.steps[-1]
        values = [np.asarray(operand) for operand in operands]
        return [Site([step], lambda editor: editor.replace(step, new, "x", *values, **attributes))]

    return Rewrite(lambda model: sites(model) if model.plan.steps[-1].op_type != new else [], "replacing it")


PROBABILITIES = np.random.default_rng(0).uniform(0.1, 0.9, (1, 4, 6)).astype("f")


@pytest.mark.parametrize(
    ("net", "wrong", "seen_on"),
    [
        (
            Net(normal(1, 4, 6)).add("positive", "Greater", 0.0).add("y", "Where", "x", 0.0),
            _on_first_input("Relu"),
            "NaN in x",
        ),
        (Net(normal(1, 4, 6)).add("y", "Clip", -1e9, 1e9), swap("Clip", "Identity"), "infinity in x"),
        (
            Net(PROBABILITIES).add("one", "Equal", 1.0).add("y", "Where", 0.5, "x"),
            _on_first_input("Mul", np.float32(1)),
            "zeros and ones",
        ),
        (Net(normal(1, 4, 6)).add("y", "Flatten"), swap("Flatten", "Reshape", [0, -1]), "0×4×6"),
    ],
)
def test_a_rewrite_that_is_wrong_only_on_unusual_data_is_dropped(optimized, net, wrong, seen_on):
    last = net.nodes[-1].op_type
    report = optimized({"wrong": wrong}, priced(**{last: 50}), net)
    assert report.output is None and seen_on in dropped(report)["wrong"]


def test_a_rewrite_that_is_wrong_only_far_beyond_the_sample_is_dropped(tmp_path, monkeypatch):
    net = Net(normal(1, 12)).add("y", "Slice", np.array([0]), np.array([500]), np.array([1]))
    price(
        monkeypatch, lambda model: 1 + operators(model).count("Slice"), {"wrong": swap("Slice", "Identity")}
    )
    report = optimize(saved(net, tmp_path, [1, "n"]), tmp_path / "out.onnx", net.feeds)
    assert report.output is None and "1×1024" in dropped(report)["wrong"]


def test_a_change_of_precision_does_not_loosen_the_exact_rewrites(optimized):
    rewrites = {
        "narrow": swap("Neg", "Mul", np.float32(-1.1), changes_precision=True),
        "rough": swap("Relu", "Max", np.float32(1e-2)),
    }
    report = optimized(rewrites, priced(Neg=50, Relu=50), change_precision=True, tolerance=0.25)
    assert (kept(report), list(dropped(report))) == (["narrow"], ["rough"])


def test_an_engine_that_aborts_on_an_empty_input_does_not_stop_optimize(tmp_path, monkeypatch):
    net = (
        Net(normal(5, 2, 8))
        .add("relu", "Relu")
        .add("y", "GRU", normal(1, 12, 8), normal(1, 12, 4), hidden_size=4)
    )
    price(monkeypatch, priced(Relu=50), {"relu": RELU})
    assert optimize(saved(net, tmp_path, ["t", "n", 8]), tmp_path / "out.onnx", net.feeds).output


def test_a_rewrite_of_layers_that_take_no_time_is_not_timed(optimized):
    timed = set()

    def cost(model):
        timed.update(operators(model))
        return priced(Relu=50, Neg=50)(model)

    def profiles(_, graphs):
        return [Profile({"relu": 1.0, "neg": 0.001, "flat": 0.001})] * len(graphs)

    tidy = swap("Flatten", "Reshape", [-1, 24], only_removes_work=True)
    report = optimized(
        {"tidy": tidy, "neg": NEG, "relu": RELU, "abs": swap("Abs", "Relu")}, cost, None, profiles
    )
    assert [(each.name, each.speedup) for each in report.rewrites] == [("tidy", None), ("relu", 200 / 150)]
    assert (list(dropped(report)), report.inapplicable) == (["neg"], ["abs"])
    assert "Mul" not in timed
