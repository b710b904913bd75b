import numpy as np
import pytest

from layerlag.kernels import counting
from layerlag.kernels.fpmode import Flags, Flush, flags_raised_by, flush_mode, get_flush
from layerlag.kernels.isa import available_isas, using_isa


def is_subnormal(value):
    return 2.0**-150 < abs(value) < 2.0**-126


def count_one_by_one(rows, columns, lanes, restart):
    total = 0
    for row in rows.tolist():
        for first in range(0, len(columns), lanes):
            block = columns[first : first + lanes].tolist()
            for k, x in enumerate(row):
                if k % restart == 0:
                    sums = [0.0] * len(block)
                if x == x:
                    after = [total + x * column[k] for total, column in zip(sums, block, strict=True)]
                    total += any(map(is_subnormal, [x, *sums, *after, *(column[k] for column in block)]))
                    sums = [value if abs(value) > 2.0**-150 else 0.0 for value in after]
    return total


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
    rows[generator.random(rows.shape) < 0.1] = np.nan
    lanes = (4, 8, 16)[seed % 3]
    with using_isa(isa):
        assert counting.count_fmas(rows, columns, lanes, restart) == count_one_by_one(
            rows, columns, lanes, restart
        )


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
