"""The GPU kernels, one to a file, in the C that OpenCL and CUDA share. `dialect.cl` bridges the rest."""

from functools import cache
from importlib.resources import files


@cache
def source(kernel: str, **constants: int) -> str:
    """The whole text of one kernel, with its compile-time constants."""
    defines = [f"#define {name} {value}" for name, value in constants.items()]
    parts = [files(__name__).joinpath(f"{name}.cl").read_text() for name in ("dialect", kernel)]
    return "\n".join(defines + parts)
