"""Compares the stall rule of kernels/csrc/stall_rule.h with the times of single instructions on this CPU."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from layerlag.kernels.fpmode import Flush, flush_mode

from hardware.wheels import CHECKOUT

OPERATIONS = ("fma", "multiply", "add", "divide", "sqrt")
_ONE, _SUBNORMAL = 0x3F80_0000, 0x0000_1000
_EXAMPLES = 8


def compare_with_rule(cases=100_000):
    """Yield each operation with its figures. The examples of a disagreement give the operands' bits."""
    time_cases = _compiled()
    (free, stalled), _ = time_cases("multiply", np.array([[_ONE] * 3, [_SUBNORMAL, _ONE, _ONE]], np.uint32))
    # On a CPU with no penalty those two are equal, and then no instruction should count as stalled.
    threshold = max((free + stalled) / 2, 4 * free)
    for operation in OPERATIONS:
        operands = _operands(cases, signed=operation != "sqrt")
        ticks, predicted = time_cases(operation, operands)
        unexpected = (ticks > threshold) & ~predicted  # these are timed again, in case of an interrupt
        ticks[unexpected], _ = time_cases(operation, operands[unexpected])
        stalls = ticks > threshold
        figures = {"cases": cases, "threshold_ticks": threshold, "predicted": int(predicted.sum())}
        groups = {"stalled": stalls, "free": ~stalls}
        groups |= {"missed": stalls & ~predicted, "wrongly_predicted": predicted & ~stalls}
        for name, chosen in groups.items():
            figures[name] = int(chosen.sum())
            figures[f"{name}_median_ticks"] = float(np.median(ticks[chosen])) if chosen.any() else None
        for name in ("missed", "wrongly_predicted"):
            examples = operands[groups[name]][:_EXAMPLES]
            figures[f"{name}_examples"] = [" ".join(f"{bits:08x}" for bits in row) for row in examples]
        yield operation, figures


def _operands(cases, signed):
    """Three operands for each case. Each is zero, subnormal, barely normal, tiny or ordinary."""
    generator, shape = np.random.default_rng(0), (cases, 3)

    def below(limit):
        return generator.integers(limit, size=shape)

    fraction = below(1 << 23)
    subnormal = fraction >> below(23) | 1
    exponents = 1 + below(3), 1 + below(90), 1 + below(90), 90 + below(80), 90 + below(80)
    kinds = [0, subnormal, subnormal, *(exponent << 23 | fraction for exponent in exponents)]
    return (np.choose(below(len(kinds)), kinds) | below(1 + signed) << 31).astype(np.uint32)


def _compiled():
    with tempfile.TemporaryDirectory() as folder:
        source, path = Path(__file__).with_suffix(".c"), f"{folder}/stall_rule.so"
        options = "-O2", "-mavx", "-shared", "-fPIC", "-I", CHECKOUT / "kernels/csrc"
        subprocess.run(["cc", *options, source, "-o", path, "-lm"], check=True)
        library = ctypes.CDLL(path)

    def time_cases(operation, operands):
        ticks, predicted = np.zeros(len(operands)), np.zeros(len(operands), bool)
        arrays = operands.ctypes, ticks.ctypes, predicted.ctypes
        with flush_mode(Flush.OFF):
            library.time_cases(OPERATIONS.index(operation), len(operands), *arrays)
        return ticks, predicted

    return time_cases
