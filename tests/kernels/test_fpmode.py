"""Modes and flags, against what Python's own float arithmetic then does."""

import operator
import struct
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from layerlag.kernels.fpmode import (
    OPERAND_FLAG_NEEDS_FLUSH,
    Flags,
    Flush,
    flags_raised_by,
    flush_mode,
    get_flags,
    get_flush,
    set_flags,
)

reads_one = partial(operator.mul, 1e-310, 1e300)
writes_one = partial(operator.mul, 1e-155, 1e-155)
meets_none = partial(operator.mul, 1e-3, 1e-3)


def is_zero(work):
    return struct.pack("d", work()) == bytes(8)


@pytest.mark.parametrize("mode", [Flush.OFF, Flush.RESULTS, Flush.OPERANDS, Flush.ON])
def test_each_mode_flushes_what_it_says(mode):
    expected = Flush.ON if mode and OPERAND_FLAG_NEEDS_FLUSH else mode
    with flush_mode(mode):
        assert get_flush() == expected
        assert is_zero(reads_one) == (Flush.OPERANDS in expected)
        assert is_zero(writes_one) == (Flush.RESULTS in expected)
    assert get_flush() == Flush.OFF


def test_the_mode_is_restored_after_an_exception():
    with pytest.raises(KeyError), flush_mode(Flush.ON):
        raise KeyError
    assert not is_zero(reads_one)


def test_the_mode_belongs_to_one_thread():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with flush_mode(Flush.ON):
            assert not pool.submit(is_zero, reads_one).result()


@pytest.mark.parametrize(
    ("work", "flags"), [(reads_one, Flags.OPERAND), (writes_one, Flags.UNDERFLOW), (meets_none, Flags.NONE)]
)
def test_flags_tell_operands_from_results(work, flags):
    set_flags(Flags.OPERAND | Flags.UNDERFLOW)
    assert flags_raised_by(work) == flags


@pytest.mark.parametrize("flags", [Flags(bits) for bits in range(4)])
def test_flags_are_sticky_and_apart_from_the_mode(flags):
    with flush_mode(Flush.ON):
        set_flags(flags)
        meets_none()
        assert get_flush() == Flush.ON
    assert get_flags() == flags
