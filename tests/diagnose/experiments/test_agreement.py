"""The check that two models agree, on models that are plain functions."""

import ml_dtypes
import numpy as np
import pytest

from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.experiments.agreement import Reference, Tolerance
from layerlag.diagnose.experiments.check_inputs import CheckInput
from layerlag.diagnose.experiments.loaded_model import LoadedModel
from layerlag.kernels.floatbits import raw_bits, with_other_rounding

from support.networks import normal

X, W = normal(64, 256), normal(256, 64, seed=1)


class Function(LoadedModel):
    def __init__(self, function, weight=W):
        self.function, self.weight, self.runs = function, weight, 0

    def outputs(self, feeds):
        self.runs += 1
        with np.errstate(all="ignore"):
            return [np.asarray(self.function(feeds["x"], self.weight))]

    def with_other_rounding(self, seed):
        return Function(self.function, with_other_rounding(self.weight, seed))


def check(old, new, x=X, kind="given", tolerance=1e-4):
    return Reference(Function(old)).check(
        Function(new), [CheckInput("x", {"x": x}, kind)], Tolerance(tolerance)
    )


def reordered(x, w):
    return x[:, 128:] @ w[128:] + x[:, :128] @ w[:128]


@pytest.mark.parametrize(
    ("old", "new", "holds"),
    [
        ([600, 400, 0.90], [600, 400, 0.94], False),
        ([600, 400, 0.90], [600.001, 400, 0.90], True),
        ([-1e9, -1e9, -1e9, 0.1], [-1e9, -1e9, -1e9, 0.11], False),
        ([1, 1e-20, 2e-20, 3e-20], [1, 0, 0, 0], False),
        ([1, 2, 1e-39], [1, 2, 0], True),
        ([1, 2], [1, np.nan], False),
        ([1, -100], [1, -np.inf], False),
        ([1, -np.inf], [1, -np.inf], True),
        ([1, -np.inf], [1, 0], False),
        ([1, 2], [[1, 2]], False),
    ],
)
def test_fixed_outputs(old, new, holds):
    assert check(lambda *_: np.float32(old), lambda *_: np.float32(new)).holds == holds


def test_a_small_output_that_is_mostly_rounding_agrees_and_the_report_says_so():
    def background(product):
        """Near 1e-4, in steps of 6e-8, as a fast sigmoid gives for a picture with no text."""
        return lambda x, w: np.tanh(product(x, w) / 64 - 4.5) * np.float32(0.5) + np.float32(0.5)

    old, new = background(np.matmul), background(reordered)
    assert np.abs(new(X, W) / old(X, W) - 1).max() > 1e-4
    agreement = check(old, new)
    assert agreement.holds and 0 < agreement.difference.by_rounding < 2e-7
    assert "rounding" in agreement.summary()[0]
    assert not check(old, lambda x, w: new(x, w) * np.float32(1.05)).holds


def test_the_rounding_of_large_outputs_does_not_hide_a_change_in_small_ones():
    units = np.where(np.arange(64) < 48, 1, 1e-3).astype("f") * np.where(np.arange(64) < 8, 1e6, 1).astype(
        "f"
    )
    assert check(lambda x, w: x @ w * units, lambda x, w: reordered(x, w) * units).holds
    assert not check(lambda x, w: x @ w * units, lambda x, w: x @ w * units + np.float32(1e-3)).holds


def test_a_lower_tolerance_never_admits_more():
    def holds(error, tolerance):
        return check(np.matmul, lambda x, w: x @ w * np.float32(1 + error), tolerance=tolerance).holds

    table = [[holds(error, tolerance) for tolerance in (0, 1e-6, 2e-6, 1e-2)] for error in (0, 2e-7, 1e-3)]
    assert table == [[True] * 4, [False, True, True, True], [False, False, False, True]]


def test_what_was_finite_must_stay_finite_on_an_input_with_a_nan():
    holed = np.float32([1, np.nan, -1])
    guard, relu = (lambda x, _: np.where(x > 0, x, 0)), (lambda x, _: np.maximum(x, 0))
    assert not check(guard, relu, holed, "nan").holds
    assert check(relu, guard, holed, "nan").holds


def test_labels_must_match_unless_rounding_alone_changes_them():
    def tied(product):
        return lambda x, w: product(x, w) - x[:, ::-1] @ w[::-1] > 0

    assert check(tied(np.matmul), tied(reordered)).holds
    assert not check(lambda x, w: (x @ w).argmax(1), lambda x, w: (x @ w).argmin(1)).holds


def test_an_input_that_only_the_new_model_refuses_is_a_failure():
    def refuse(*_):
        raise CannotRun("no")

    assert not check(np.matmul, refuse).holds


def test_rounding_is_measured_only_when_the_tolerance_is_not_met():
    original = Function(np.matmul)
    original.with_other_rounding = None
    assert Reference(original).check(Function(reordered), [CheckInput("x", {"x": X})]).holds
    assert original.runs == 1


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_other_rounding_moves_one_bit_and_leaves_whole_numbers(dtype):
    fixed = np.array([0, 1, -3, np.inf, np.nan, ml_dtypes.finfo(dtype).smallest_subnormal], dtype)
    values = np.concatenate([fixed, np.linspace(0.1, 0.9, 50).astype(dtype)])
    steps = (raw_bits(with_other_rounding(values, 1)) - raw_bits(values)).view(f"i{values.itemsize}")
    assert not steps[:6].any() and set(steps[6:]) == {-1, 1}


def flipped(values):
    return np.concatenate([1 - values[:1], values[1:]])


MASK, BOXES = np.arange(1000) % 2, normal(100, 4)


@pytest.mark.parametrize(
    ("old", "rerun", "harmless", "harmful"),
    [
        (MASK, flipped(MASK), flipped(MASK[::-1])[::-1], 1 - MASK),
        (
            MASK.astype("f"),
            flipped(MASK).astype("f"),
            flipped(MASK[::-1])[::-1].astype("f"),
            1 - MASK.astype("f"),
        ),
        (BOXES, BOXES[1:], BOXES[:-1], BOXES[:0]),
    ],
)
def test_one_flip_by_rounding_excuses_only_a_few_flips(old, rerun, harmless, harmful):
    def agreement(new):
        original = Function(lambda _, w: old if w is W else rerun)
        return Reference(original).check(Function(lambda *_: new), [CheckInput("x", {"x": X})])

    assert agreement(harmless).holds and "values jump" in agreement(harmless).summary()[-1]
    assert not agreement(harmful).holds


def test_a_fill_value_that_cancels_exactly_is_not_taken_for_rounding():
    padded, mean = np.where(np.arange(64)[:, None] < 16, np.float32(0.45), X), np.float32(0.45)

    def unit(y):
        return y / (np.linalg.norm(y, axis=1, keepdims=True) + np.float32(1e-12))

    assert not check(
        lambda x, w: unit((x - mean) @ w), lambda x, w: unit(x @ w - mean * w.sum(0)), padded
    ).holds
