"""Loops of one kind of instruction, on the widest vectors of the active instruction set."""

from typing import Literal, get_args

import numpy as np

import layerlag.kernels._native as native
from layerlag.kernels.floatbits import bound_bits

Operation = Literal[
    "add", "subtract", "multiply", "fma", "divide", "sqrt", "scalef", "max", "compare", "round", "convert",
    "rcp14", "multiply float64", "divide float64",
]  # fmt: skip


def repeat_instruction(operation: Operation, operands: tuple[float, float, float], rounds: int) -> int:
    """Run independent copies of one instruction and return how many: 0 if this instruction set lacks it."""
    dtype = np.dtype(np.float64 if operation.endswith("float64") else np.float32)
    bits = [_pattern(operand, dtype) for operand in operands]
    return native.repeat_instruction(get_args(Operation).index(operation), *bits, rounds)


def _pattern(value: float, dtype: np.dtype) -> int:
    """64 bits of a vector full of `value`. Integer arithmetic keeps a subnormal whatever the FP mode."""
    bits = bound_bits(value, dtype) | (value < 0) << (8 * dtype.itemsize - 1)
    return bits if dtype.itemsize == 8 else bits << 32 | bits


def peak_fma(rounds: int) -> int:
    """Keep every FMA unit busy, and return the floating-point operations done."""
    return native.peak_fma(rounds)


def read_memory(words: np.ndarray) -> int:
    """Read a contiguous array once, and return the sum of its 32-bit words modulo 2**32."""
    return native.read_memory(words)
