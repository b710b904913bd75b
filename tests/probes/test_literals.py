"""A .pyc keeps the constants that its compiler computed, in whatever FP mode that process had."""

import struct
from pathlib import Path
from types import CodeType

from layerlag.kernels.fpmode import Flush, flush_mode

ROOT = Path(__file__).parents[2]


def floats_in(constant):
    if isinstance(constant, CodeType):
        constant = constant.co_consts
    if isinstance(constant, tuple | frozenset):
        return sorted(bits for part in constant for bits in floats_in(part))
    return [struct.pack("dd", constant.real, constant.imag)] if isinstance(constant, float | complex) else []


def depends_on_the_mode(source):
    with flush_mode(Flush.ON):
        flushed = compile(source, "source", "exec")
    return floats_in(flushed) != floats_in(compile(source, "source", "exec"))


def test_the_check_sees_literals_and_folded_expressions():
    assert depends_on_the_mode("def f(x=(1, 1e-310)): pass")
    assert depends_on_the_mode("class A:\n    x = 1e-160 * 1e-160")
    assert not depends_on_the_mode("x = 1e-40")


def test_no_source_file_compiles_differently_under_flush_to_zero():
    files = [
        path for top in ("kernels", "probes", "diagnose", "examples") for path in ROOT.glob(f"{top}/**/*.py")
    ]
    assert len(files) > 100
    assert [path for path in files if depends_on_the_mode(path.read_bytes())] == []
