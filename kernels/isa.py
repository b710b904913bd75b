"""The instruction set that the C kernels use."""

import layerlag.kernels._native as native

_LANES = {"sse2": 4, "neon": 4, "avx2": 8, "avx512": 16}


def available_isas() -> tuple[str, ...]:
    """What this CPU can run, narrowest first."""
    return native.isa_names()


def active_isa() -> str:
    return available_isas()[native.get_isa()]


def host_lanes() -> int:
    """The float32 lanes in this CPU's widest vector."""
    return _LANES[available_isas()[-1]]
