"""The census and the integer view of floats, against exact arithmetic on the bit fields."""

import math
from collections import Counter

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layerlag.kernels import floatbits
from layerlag.kernels.census import Census, census, census_of_file, exponent_histogram
from layerlag.kernels.fpmode import Flags, Flush, flags_raised_by, flush_mode
from layerlag.kernels.isa import available_isas

from support.isa import using_isa

DTYPES = [np.dtype(kind) for kind in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
each_isa = pytest.mark.parametrize("isa", available_isas())


def awkward(dtype, size):
    """Random bits, mixed with the values on either side of every class's edge."""
    generator, unsigned = np.random.default_rng(size), np.dtype(f"u{dtype.itemsize}")
    marks = np.array([0, ml_dtypes.finfo(dtype).tiny, 2.0**-63, np.inf], dtype).view(unsigned)
    one = unsigned.type(1)
    edges = np.concatenate([marks, marks + one, marks - one])
    bits = generator.integers(0, np.iinfo(unsigned).max, size, unsigned, endpoint=True)
    signs = generator.integers(0, 2, size, unsigned) << unsigned.type(8 * dtype.itemsize - 1)
    return np.where(generator.random(size) < 0.6, generator.choice(edges, size) ^ signs, bits).view(dtype)


def magnitudes(array):
    with np.errstate(invalid="ignore"):
        return np.abs(array.astype(np.float64))


def by_float_comparison(array):
    values, normal = magnitudes(array), float(ml_dtypes.finfo(array.dtype.type).tiny)
    return Census(
        size=array.size,
        subnormal=int(((values > 0) & (values < normal)).sum()),
        tiny=int(((values >= normal) & (values < 2.0**-63)).sum()),
        zero=int((values == 0).sum()),
        nonfinite=int((~np.isfinite(values)).sum()),
    )


@each_isa
@each_dtype
def test_counts_at_every_length_around_the_vector_and_stream_edges(isa, dtype):
    array = awkward(dtype, 150_001)
    with using_isa(isa):
        for size in (*range(70), 511, 512, 1023, 1024, 1025, 2047, 2048, 2049, 10_240, 65_536, array.size):
            assert census(array[:size]) == by_float_comparison(array[:size]), size


@each_isa
def test_narrow_counters_do_not_overflow(isa):
    with using_isa(isa):
        assert census(np.zeros(3_000_000, np.float16)).zero == 3_000_000


@each_dtype
def test_flushing_hides_nothing_and_counting_raises_no_flag(dtype):
    array = awkward(dtype, 5000)
    expected = by_float_comparison(array)
    with flush_mode(Flush.ON):
        assert census(array) == expected
    assert flags_raised_by(lambda: census(array)) == Flags.NONE


@pytest.mark.parametrize(
    "arrange",
    [
        lambda a: a[::3, 1::2],
        lambda a: a[::-1],
        np.asfortranarray,
        lambda a: a.byteswap().view(">f4"),
        lambda a: np.frombuffer(b"x" + a.tobytes(), a.dtype, offset=1),
        lambda a: np.broadcast_to(a[0], (7, 50)),
        lambda a: a[0, 0, ...],
    ],
)
def test_any_storage(arrange):
    array = arrange(awkward(np.dtype(np.float32), 2000).reshape(40, 50))
    assert census(array) == by_float_comparison(array)


def test_other_types():
    assert census(np.array([0, 1, 0], np.int8)) == Census(3, zero=2)
    assert census(np.array([0, -0.0, 2**-9, np.nan], ml_dtypes.float8_e4m3fn)) == Census(
        4, zero=2, nonfinite=1
    )
    assert census(np.array([1e-12j, 1e-3], np.complex64), 1e-10).tiny == 1
    spectrum = np.array([1e-40j, 0, 1 + 1e-40j], np.complex64)
    with flush_mode(Flush.ON):
        assert census(spectrum) == Census(3, subnormal=1, zero=1)


@each_dtype
def test_exponent_histogram(dtype):
    array = awkward(dtype, 3000)
    expected = Counter(math.frexp(value)[1] - 1 for value in magnitudes(array) if 0 < value < math.inf)
    assert exponent_histogram(array) == expected


@each_dtype
@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(threshold=st.floats(0, allow_infinity=False) | st.sampled_from([2.0**-126, 2.0**-63, 2.0**-14, 1e-30]))
def test_clamp_zeroes_exactly_what_is_below_and_keeps_signs(dtype, threshold):
    array = awkward(dtype, 500)
    small, bits = magnitudes(array) < threshold, floatbits.raw_bits(array).copy()
    with flush_mode(Flush.ON):
        clamped = floatbits.raw_bits(floatbits.clamp(array, threshold))
    sign = bits.dtype.type(1 << (8 * dtype.itemsize - 1))
    np.testing.assert_array_equal(clamped, np.where(small, bits & sign, bits))
    np.testing.assert_array_equal(floatbits.raw_bits(array), bits)


@each_dtype
@pytest.mark.parametrize("offset", [0, 3, 4090, 8200])
def test_a_file_is_counted_from_any_byte_and_never_past_its_end(dtype, offset, tmp_path):
    array = awkward(dtype, 300_001)
    (tmp_path / "values").write_bytes(bytes(offset) + array.tobytes())
    with (tmp_path / "values").open("rb") as file:
        for size in (0, 1, 1000, array.size):
            assert census_of_file(file.fileno(), offset, size, dtype) == by_float_comparison(array[:size])
        with pytest.raises(EOFError):
            census_of_file(file.fileno(), offset, array.size + 1, dtype)
    with pytest.raises(OSError, match="descriptor"):
        census_of_file(-1, offset, 1, dtype)
