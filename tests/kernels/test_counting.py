import math

import numpy as np
import pytest

from layerlag.kernels import counting
from layerlag.kernels.fpmode import Flags, Flush, flags_raised_by, flush_mode, get_flush
from layerlag.kernels.isa import available_isas

from support.isa import using_isa
from support.skylake import INSTRUCTIONS


def stalls_by_the_table(a, b, c):
    """Float32 values, as Python floats."""

    def tiny(value):
        return 0 < abs(value) < 2.0**-126

    def field(value):
        return max(math.frexp(value)[1] + 126, 0)

    if not a or not b or (not c and field(a) + field(b) <= 94):
        return False
    return tiny(a) or tiny(b) or tiny(c) or tiny(a * b + c)


def count_one_by_one(rows, columns, lanes, restart):
    total = 0
    for row in rows.tolist():
        for first in range(0, len(columns), lanes):
            block = columns[first : first + lanes].tolist()
            for k, x in enumerate(row):
                if k % restart == 0:
                    sums = [0.0] * len(block)
                lanes_now = [(x, column[k], before) for column, before in zip(block, sums, strict=True)]
                total += any(stalls_by_the_table(*lane) for lane in lanes_now)
                sums = [float(np.float32(a * b + c)) for a, b, c in lanes_now]
    return total


OPERATIONS = {"fma": "FMA", "multiply": "FMA", "add": "ADD", "divide": "DIVIDE"}


@pytest.mark.parametrize("isa", available_isas())
@pytest.mark.parametrize("name", OPERATIONS)
def test_every_instruction_that_was_timed_on_skylake(name, isa):
    rows = [row for row in INSTRUCTIONS if row["operation"] == name]
    a, b, c = (np.uint32([int(row[key] or "0", 16) for row in rows]).view(np.float32) for key in "abc")
    with using_isa(isa):
        found = counting.stalls(counting.Operation[OPERATIONS[name]], a, b, c if name == "fma" else 0.0)
    assert found.tolist() == [row["stalls"] == "1" for row in rows]
    assert 0 < found.sum() < len(rows)


def test_float64_has_its_own_range():
    a = np.ldexp(1.0, [-600, -600, -600, -1030, -140])
    b = np.ldexp(1.0, [-430, -487, -488, 0, 0])
    assert counting.stalls(counting.Operation.FMA, a, b, dtype=np.float64).tolist() == [1, 1, 0, 1, 0]


@pytest.mark.parametrize("shape", [(), (3,), (0, 4), (5, 7000), (2, 40000)])
def test_operands_broadcast(shape):
    x = np.full(shape, 1e-40, np.float32)
    found = counting.stalls(counting.Operation.FMA, np.array(0.5, np.float32), x)
    assert found.shape == shape and found.all()


def mixed_magnitudes(generator, shape):
    scales = generator.choice([0, 1e-41, 1e-30, 1e-20, 1], shape, p=[0.4, 0.05, 0.1, 0.35, 0.1])
    return (generator.standard_normal(shape) * scales).astype(np.float32)


@pytest.mark.parametrize("isa", available_isas())
@pytest.mark.parametrize("seed", range(8))
def test_fma_count_matches_a_scalar_replay(isa, seed):
    generator = np.random.default_rng(seed)
    row_count, column_count, depth, restart = generator.integers(1, 36, 4).tolist()
    rows, columns = (
        mixed_magnitudes(generator, (row_count, depth)),
        mixed_magnitudes(generator, (column_count, depth)),
    )
    lanes = (4, 8, 16)[seed % 3]
    with using_isa(isa):
        assert counting.count_fmas(rows, columns, lanes, restart) == count_one_by_one(
            rows, columns, lanes, restart
        )


@pytest.mark.parametrize("isa", available_isas())
def test_subnormal_factors_are_counted_after_the_sums_have_grown_large(isa):
    generator = np.random.default_rng(0)
    rows, columns = (mixed_magnitudes(generator, (count, 30)) for count in (19, 6))
    rows[:, 0], columns[1:, 0] = 1, 1
    with using_isa(isa):
        assert counting.count_fmas(rows, columns, 4, 30) == count_one_by_one(rows, columns, 4, 30)


def test_nothing_stalls_once_a_sum_is_infinite():
    row = np.float32([[1, *[1e-40] * 8, np.inf, *[1e-40] * 8]])
    assert counting.count_fmas(row, np.ones_like(row), 8, 128) == 8


def test_counting_ignores_and_keeps_the_callers_mode():
    rows, columns = np.full((3, 5), 1e-40, np.float32), np.ones((9, 5), np.float32)
    with flush_mode(Flush.ON):
        assert counting.count_fmas(rows, columns, 8, 128) == 3 * 5 * 2
        assert get_flush() == Flush.ON
    assert flags_raised_by(lambda: counting.count_fmas(rows, columns, 8, 128)) == Flags.NONE


@pytest.mark.parametrize("lanes", [1, 2, 4, 8, 16])
def test_vectors_never_span_two_rows(lanes):
    mask = np.random.default_rng(0).random((5, 37)) < 0.1
    expected = sum(row[start : start + lanes].any() for row in mask for start in range(0, 37, lanes))
    assert counting.count_vectors(mask, lanes) == expected


def test_least_magnitudes_skip_zeros():
    values = np.array([[0, -1e-40, 2], [0, 3, -0.5]], np.float32)
    assert counting.least_magnitudes(values, 1).tolist() == [np.inf, float(np.float32(1e-40)), 0.5]
    assert counting.least_magnitudes(values[1]) == 0.5


@pytest.mark.parametrize("isa", available_isas())
@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize(("x", "w"), [(1, 0.3), (0.3, 2), (6, 0.625), (0.3, 0.7)])
@pytest.mark.parametrize("later", [1e-20, 1e-40])
def test_a_large_sum_may_cancel_before_the_tiny_products(isa, lanes, x, w, later):
    """0.3 × 0.7 is inexact and leaves its rounding error. Products of 1e-40 are free only on a zero sum."""
    rows = np.float32([[x, x, *[later] * 12]] * 17 + [[0, 0, *[later] * 12]] + [[1, 1, *[later] * 12]])
    columns = np.float32([[w, -w, *[later] * 12]] * 17)
    with using_isa(isa):
        assert counting.count_fmas(rows, columns, lanes, 128) == count_one_by_one(rows, columns, lanes, 128)


@pytest.mark.parametrize(("first", "expected"), [(1, 5), (0.3, 0)])
def test_a_lanewise_sum_cancels_only_if_its_products_are_exact(first, expected):
    x, w = np.float32([first, first, *[1e-20] * 5]), np.float32([0.7, -0.7, *[1e-20] * 5])
    assert counting.count_lanewise(x[:, None], w[:, None], 8) == expected
