"""The vector instruction sets (ISAs) that this CPU has, and the one that the C kernels are using."""

import layerlag.kernels._native as native

_LANES = {"sse2": 4, "neon": 4, "avx2": 8, "avx512": 16}


def available_isas() -> tuple[str, ...]:
    """Return the names of the instruction sets that this CPU can run, narrowest first."""
    return native.isa_names()


def active_isa() -> str:
    return available_isas()[native.get_isa()]


def host_lanes() -> int:
    """Return how many float32 values fit in this CPU's widest vector."""
    return _LANES[available_isas()[-1]]
