"""Models on which a rewrite that is right for ordinary numbers would go wrong on some input."""

import numpy as np
import pytest

from layerlag.diagnose.rewrites.registry import REWRITES

from support.rewritten import OpenNet, run

ALL = " ".join(REWRITES)


@pytest.fixture
def check(after):
    """Applies every rewrite, and compares each output element on `x`, relative to its own size."""

    def compare(net, x, rtol=1e-4):
        outcome, feeds = after(net, ALL), {"x": np.float32(x)}
        (old,), (new,) = run(net.model(), feeds), run(outcome.model, feeds)
        assert np.isfinite(old).all()
        np.testing.assert_allclose(new, old, rtol=rtol, atol=0)
        return outcome

    return compare


def pointwise(net, x, weight, *bias):
    return net.add("Conv", x, np.float32(weight)[:, :, None, None], *map(np.float32, bias))


EYE, MEAN = np.eye(8), np.full((8, 8), 1 / 8)
COMPLEMENTS = {
    "two shifts": lambda n: n.add("Add", n.add("Sub", 1.0, "x"), 1e-8),
    "with a scale": lambda n: n.add("Add", n.add("Mul", n.add("Sub", "x", 1.0), -0.3), 1e-8),
    "after a bias": lambda n: n.add("Add", pointwise(n, "x", -EYE, [1] * 8), 1e-8),
    "before a bias": lambda n: pointwise(n, n.add("Sub", 1.0, "x"), MEAN, [1e-8] * 8),
    "two biases": lambda n: pointwise(n, pointwise(n, "x", -EYE, [1] * 8), MEAN, [1e-8] * 8),
    "two branches": lambda n: n.add(
        "Add", pointwise(n, "x", -EYE, [1] * 8), pointwise(n, "x", EYE * 0, [1e-8] * 8)
    ),
}


@pytest.mark.parametrize("then", ["Log", "Reciprocal", "Relu"])
@pytest.mark.parametrize("spelling", COMPLEMENTS)
def test_an_epsilon_survives_where_the_rest_cancels(check, spelling, then):
    net = OpenNet("n", 8, "h", "w")
    net.add("Conv", net.add(then, COMPLEMENTS[spelling](net)), np.abs(net.normal(8, 8, 1, 1)))
    net.feeds = lambda sizes: {"x": np.float32(net.random.uniform(0, 0.9, (sizes["n"], 8, sizes["h"], 3)))}
    check(net, np.ones((1, 8, 2, 2)))


@pytest.mark.parametrize("mean", [0.7, 3.3, 49.0])
def test_an_exact_zero_stays_exact_before_a_square_root(check, mean):
    net = OpenNet("n", 8, "h", "w")
    net.add("Sqrt", pointwise(net, net.add("Div", net.add("Sub", "x", mean), 7.0), MEAN))
    check(net, np.full((1, 8, 2, 2), mean))


@pytest.mark.parametrize("mean", [0.7, 3.3, 49.0])
def test_an_exact_zero_stays_exact_before_the_root_of_a_sum_of_cubes(check, mean):
    net = OpenNet("n", 8, "h", "w")
    cubes = net.add("Pow", pointwise(net, net.add("Div", net.add("Sub", "x", mean), 7.0), MEAN), 3.0)
    net.add("Sqrt", net.add("ReduceSum", cubes))
    check(net, np.full((1, 8, 2, 2), mean))


def test_rounding_by_a_large_shift_is_kept(check):
    net = OpenNet("n", 8, "h", "w")
    pointwise(net, net.relu(net.add("Sub", net.add("Add", "x", 12582912.0), 12582912.0)), MEAN)
    check(net, np.full((1, 8, 2, 2), 1.3))


@pytest.mark.parametrize("layers", ["scale, weight", "weight, scale", "weight, weight"])
@pytest.mark.parametrize(("first", "second", "x"), [(1e-25, 1e-25, 1e30), (1e30, 1e11, 1e-30)])
def test_a_product_of_constants_neither_underflows_nor_overflows(check, layers, first, second, x):
    net, value = OpenNet("n", 8, "h", "w"), "x"
    factors = sorted([first, second], reverse=layers.startswith("weight"))
    for kind, factor in zip(layers.split(", "), factors, strict=True):
        value = net.add("Mul", value, factor) if kind == "scale" else pointwise(net, value, MEAN * factor)
    check(net, np.full((1, 8, 2, 2), x))


GUARDS = {
    "where": lambda n: n.add("Where", n.add("Greater", "x", 0.0), "x", 0.0),
    "ceiling": lambda n: n.add("Where", n.add("LessOrEqual", "x", 6.0), n.relu("x"), 6.0),
    "ramp": lambda n: n.add("Where", n.add("Greater", "x", -3.0), n.add("HardSwish", "x"), 0.0),
    "finite clip": lambda n: n.add("Where", n.add("Less", "x", 0.0), 0.0, n.add("Clip", "x", 0.0)),
}


@pytest.mark.parametrize("guard", GUARDS)
def test_a_guard_still_removes_what_it_removed(after, guard):
    net, feeds = OpenNet("n", 3), {"x": np.float32([[np.nan, np.inf, -np.inf]])}
    GUARDS[guard](net)
    np.testing.assert_array_equal(run(after(net, ALL).model, feeds), run(net.model(), feeds))


def test_an_infinity_that_became_nan_is_still_skipped_by_a_max_pool(after):
    net = OpenNet("n", 8, "h", "w")
    net.add("GlobalMaxPool", net.conv(net.conv("x", 8, 16), 16, 8, 1))
    assert not after(net, "merge-series").made


def test_a_nan_in_a_dead_channel_still_reaches_the_test_for_it(check):
    net = OpenNet("n", 8, "h", "w")
    y = net.conv("x", 8, 32, dead=range(24))
    net.add("Where", net.add("IsNaN", y), 0.0, y)
    check(net, np.full((1, 8, 2, 2), np.nan))


def test_an_overflow_in_a_live_channel_stays_out_of_the_pruned_ones(after):
    net, feeds = OpenNet("n", 8, "h", "w"), {"x": np.full((1, 8, 2, 2), 100, np.float32)}
    net.add("Exp", pointwise(net, "x", np.repeat([[1] * 8, [0] * 8], [8, 24], axis=0)))
    outcome = after(net, "prune-channels")
    assert outcome.widths() == [(8, 8)]
    np.testing.assert_array_equal(run(outcome.model, feeds), run(net.model(), feeds))


@pytest.mark.parametrize("slopes", [[-0.5, 0, 0.25, 0.9], [0.1, 1, 0.25, 3], [0.1, 0.2, 0.3, 0.9]])
def test_an_infinity_still_passes_a_prelu_before_a_step_that_saturates(check, slopes):
    net = OpenNet("n", 4, "h", "w")
    net.add("Tanh", net.add("PRelu", "x", np.float32(slopes).reshape(4, 1, 1)))
    assert check(net, np.full((1, 4, 2, 2), np.inf)).made == ["expand-prelu"]


@pytest.mark.parametrize("exponent", [-0.5, -1.5, -2.0, -0.75, 0.5, 1.5])
def test_a_power_keeps_its_limits(after, exponent):
    net, feeds = OpenNet("n", 7), {"x": np.float32([[-np.inf, np.inf, -0.0, -1, 1e-40, 1e20, 1e27]])}
    net.add("Pow", "x", exponent)
    new = run(after(net, "expand-powers").model, feeds)
    np.testing.assert_allclose(new, run(net.model(), feeds), rtol=1e-3)


@pytest.mark.parametrize(("rank", "ops"), [(3, "MatMul Relu"), (4, "Transpose MatMul Relu Transpose")])
def test_a_length_of_zero_is_still_accepted_between_transposes(check, rank, ops):
    net, order = OpenNet("n", 16, *"hw"[: rank - 2]), [0, *range(2, rank), 1]
    hidden = net.relu(net.add("MatMul", net.add("Transpose", "x", perm=order), net.normal(16, 16)))
    net.add("Transpose", hidden, perm=np.argsort(order).tolist())
    assert check(net, np.zeros((1, 16, *[0] * (rank - 2)))).ops == ops


SMALL_OUTPUTS = {
    "output": lambda n, y: y,
    "sliced": lambda n, y: n.add("MatMul", n.sliced(y, 1, 8, 32), np.abs(n.normal(24, 8))),
    "read by one filter": lambda n, y: n.add(
        "MatMul", n.relu(y), np.abs(n.normal(32, 8)) * ((np.arange(32) >= 8)[:, None] | (np.arange(8) > 0))
    ),
}


@pytest.mark.parametrize("use", SMALL_OUTPUTS)
def test_outputs_in_small_units_are_not_taken_for_dead(check, use):
    net, units = OpenNet("n", 8), np.repeat(np.float32([1, 1e-20]), [8, 24])
    SMALL_OUTPUTS[use](net, net.add("Mul", net.add("MatMul", "x", np.abs(net.normal(8, 32))), units))
    check(net, np.ones((2, 8)))


def test_inputs_in_large_units_are_not_taken_for_unread(check):
    net, units = OpenNet("n", 32), np.repeat(np.float32([1, 1e-20]), [8, 24])
    net.add("MatMul", "x", np.abs(net.normal(32, 8)) * units[:, None])
    check(net, [1 / units])


@pytest.mark.parametrize("then", ["Log", "Reciprocal", "Sqrt"])
def test_a_softmax_stays_where_its_subnormal_results_matter(after, then):
    """Whether Softmax gives a subnormal or 0 depends on the CPU, so this asserts on the graph."""
    net = OpenNet("n", "rows", 2)
    net.add(then, net.add("Mul", net.sliced(net.add("Softmax", "x"), 2, 1, 2), 0.5))
    assert "Softmax" in after(net, ALL).ops


def test_an_epsilon_outside_a_norm_is_not_taken_for_one_inside(check):
    net = OpenNet("n", 12)
    size = net.add("Sqrt", net.with_axes("ReduceMean", net.add("Mul", "x", "x"), [-1]))
    net.add("Div", "x", net.add("Add", size, 1e-30))
    check(net, np.full((1, 12), 1e-17))


@pytest.mark.parametrize("then", ["Log", "Reciprocal"])
def test_a_fill_value_still_gives_exactly_no_energy(check, then):
    net = OpenNet("n", 8, "h", "w")
    x = pointwise(net, net.add("Div", net.add("Sub", "x", 0.45), 0.225), net.normal(8, 8))
    net.add(then, net.add("Add", net.add("ReduceMean", net.add("Mul", x, x), axes=[1]), 1e-20))
    check(net, np.full((1, 8, 2, 2), 0.45))
