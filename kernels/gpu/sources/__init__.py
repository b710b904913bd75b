"""The GPU kernels, one to a file. Each compiles as OpenCL and as CUDA, through the macros in dialect.cl."""

from importlib.resources import files


def source(kernel: str, **constants: int | str) -> str:
    """Return a #define for each of `constants`, followed by dialect.cl and the file of `kernel`."""
    defines = [f"#define {name} {value}" for name, value in constants.items()]
    parts = [files(__name__).joinpath(f"{name}.cl").read_text() for name in ("dialect", kernel)]
    return "\n".join(defines + parts)
