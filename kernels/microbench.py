"""Loops of one kind of instruction, on the widest vectors of the active instruction set."""

from typing import Literal, get_args

import numpy as np

import layerlag.kernels._native as native
from layerlag.kernels.floatbits import bound_bits

Operation = Literal["add", "multiply", "fma", "divide", "sqrt", "max", "compare"]


def repeat_instruction(operation: Operation, operands: tuple[float, float, float], rounds: int) -> int:
    """Run independent copies of one instruction and return how many. Operands must not be negative."""
    # Converting by integer arithmetic keeps a subnormal operand whatever the FP mode.
    bits = [bound_bits(operand, np.dtype(np.float32)) for operand in operands]
    return native.repeat_instruction(get_args(Operation).index(operation), *bits, rounds)


def peak_fma(rounds: int) -> int:
    """Keep every FMA unit busy, and return the floating-point operations done."""
    return native.peak_fma(rounds)


def read_memory(words: np.ndarray) -> int:
    """Read a contiguous array once, and return the sum of its 32-bit words modulo 2**32."""
    return native.read_memory(words)
