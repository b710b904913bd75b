"""Compiles CUDA source with NVIDIA's NVRTC library, which needs no GPU.

A driver runs machine code from an NVRTC of its own major version or of an older one. So of the NVRTC packages
that pip has installed, for layerlag or for PyTorch, the oldest is used. It is called through ctypes, which
can load any version. NVIDIA's cuda-bindings package could load only the major version that PyTorch pins.
"""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from layerlag.kernels.conv.backends import Unavailable
from layerlag.kernels.gpu.device import DeviceError
from layerlag.kernels.text import decode

INSTALL_12 = 'In a clone of layerlag, run: pip install ".[cuda12]"'


def library_path() -> Path:
    """Find the oldest NVRTC among NVIDIA's Python packages. Raises Unavailable if there is none."""
    package = find_spec("nvidia")
    folders = package.submodule_search_locations or [] if package else []
    found = [path for folder in folders for path in Path(folder).glob("*/lib/libnvrtc.so.1[2-9]")]
    if not found:
        raise Unavailable('The cuda engine needs NVRTC. In a clone of layerlag, run: pip install ".[cuda]"')
    return min(found, key=lambda path: path.name)


@cache
def _library() -> ctypes.CDLL:
    path = library_path()
    # NVRTC later opens its builtins library by name, which fails unless that is already loaded.
    for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    library = ctypes.CDLL(str(path))
    library.nvrtcGetErrorString.restype = c_char_p
    return library


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_library(), function)(*arguments):
        raise DeviceError(f"{function} failed with {decode(_library().nvrtcGetErrorString(status))}.")


def major_version() -> int:
    major, minor = c_int(), c_int()
    _call("nvrtcVersion", byref(major), byref(minor))
    return major.value


def architectures() -> list[int]:
    """The compute capabilities that this NVRTC can compile for, such as 90 for 9.0."""
    count = c_int()
    _call("nvrtcGetNumSupportedArchs", byref(count))
    capabilities = (c_int * count.value)()
    _call("nvrtcGetSupportedArchs", capabilities)
    return sorted(capabilities)


def compile_for(source: str, capability: int, flush: bool) -> bytes:
    """Compile to machine code if NVRTC supports `capability`, or else to PTX for the nearest lower one.

    Machine code is preferred because a driver refuses PTX from an NVRTC that is newer than itself.
    """
    known = architectures()
    if capability in known:
        return _compile(source, f"sm_{capability}", flush, "CUBIN")
    if capability < known[0]:
        step = INSTALL_12 if major_version() > 12 and capability >= 50 else "Use the opencl engine."
        raise Unavailable(
            f"This GPU has compute capability {capability / 10}, and NVRTC {major_version()} needs "
            f"{known[0] / 10} or more. {step}"
        )
    return compile_ptx(source, max(older for older in known if older < capability), flush)


def compile_ptx(source: str, capability: int, flush: bool) -> bytes:
    return _compile(source, f"compute_{capability}", flush, "PTX")


def _compile(source: str, architecture: str, flush: bool, form: str) -> bytes:
    options = [f"--gpu-architecture={architecture}".encode(), b"--ftz=true" if flush else b"--ftz=false"]
    program = c_void_p()
    _call("nvrtcCreateProgram", byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        try:
            _call("nvrtcCompileProgram", program, len(options), (c_char_p * len(options))(*options))
        except DeviceError as error:
            log = decode(_fetch(program, "ProgramLog").rstrip(b"\0"))
            raise DeviceError(f"{error}\n{log}") from None
        return _fetch(program, form)
    finally:
        _call("nvrtcDestroyProgram", byref(program))


def _fetch(program: c_void_p, what: str) -> bytes:
    size = c_size_t()
    _call(f"nvrtcGet{what}Size", program, byref(size))
    content = ctypes.create_string_buffer(size.value)
    _call(f"nvrtcGet{what}", program, content)
    return content.raw
