"""Runs and times kernels on an NVIDIA GPU, by calling the CUDA driver API through ctypes.

It calls only functions that CUDA 12.0 has.
"""

import ctypes
import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import byref, c_char_p, c_float, c_int, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

import numpy as np

from layerlag.kernels.conv.backends import AS_IS, Kernel, Settings, Unavailable
from layerlag.kernels.conv.operands import Convolution
from layerlag.kernels.gpu import convolution, nvrtc
from layerlag.kernels.gpu.device import Buffer, Device, DeviceError, Program, Run
from layerlag.kernels.text import decode

# Values of CUresult and CUdevice_attribute, from cuda.h.
_STUB_LIBRARY, _NO_DEVICE = 34, 100
_MAX_THREADS_PER_BLOCK, _MULTIPROCESSOR_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 1, 16, 75, 76
_DEFAULT_STREAM = None
_NO_GPU = (
    "The cuda engine found no NVIDIA GPU with a working driver. Install the driver, and check it with "
    "nvidia-smi."
)
# The two events that time a kernel add microseconds themselves. So a quick kernel is launched several times
# between them, for about this many seconds in all.
_TIMED_SECONDS = 2e-4
_MOST_REPEATS = 32


def prepare(conv: Convolution, settings: Settings = AS_IS) -> Kernel:
    return convolution.prepare(open_device(), conv, settings)


def device_labels() -> list[str]:
    return [_label(device) for device in _devices()]


@cache
def open_device() -> Device:
    """Open the first GPU that $CUDA_VISIBLE_DEVICES leaves visible."""
    device = _devices()[0]
    version = _result(c_int, "cuDriverGetVersion")
    major, minor = version // 1000, version % 1000 // 10
    if major < nvrtc.major_version():
        step = nvrtc.INSTALL_12 if major >= 12 else "Update it to 580 or later, or use the opencl engine."
        raise DeviceError(
            f"The NVIDIA driver supports CUDA {major}.{minor}, so it can't run code from NVRTC "
            f"{nvrtc.major_version()}. {step}"
        )
    return _CudaDevice(device)


@cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise Unavailable(_NO_GPU) from None


def _call(function: str, *arguments: Any) -> None:
    """Call a driver function. Each int is passed in 64 bits, since it may be a size or an address."""
    widened = (c_uint64(argument) if isinstance(argument, int) else argument for argument in arguments)
    if status := getattr(_driver(), function)(*widened):
        name = c_char_p()
        _driver().cuGetErrorName(status, byref(name))
        cause = decode(name.value) if name.value else f"error {status}"
        raise DeviceError(f"CUDA's {function} failed with {cause}. Check the GPU with nvidia-smi.")


def _result(kind: Any, function: str, *arguments: Any) -> Any:
    """Call a driver function whose first parameter receives a result of the C type `kind`."""
    result = kind()
    _call(function, byref(result), *arguments)
    return result.value


def _devices() -> list[int]:
    nvrtc.library_path()  # raises if NVRTC is not installed, which is reported before a missing driver
    if _driver().cuInit(0) in (_NO_DEVICE, _STUB_LIBRARY):
        raise Unavailable(_NO_GPU)
    _call("cuInit", 0)  # reports any other error
    if not (count := _result(c_int, "cuDeviceGetCount")):
        raise Unavailable(_NO_GPU)
    return [_result(c_int, "cuDeviceGet", ordinal) for ordinal in range(count)]


def _label(device: int) -> str:
    return f"GPU (CUDA: {decode(_result(ctypes.c_char * 256, 'cuDeviceGetName', 256, device)).strip()})"


@contextmanager
def _current(context: int) -> Iterator[None]:
    """Make `context` current on the calling thread, and restore the previous context afterwards."""
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        _result(c_void_p, "cuCtxPopCurrent_v2")


class _Resource:
    """Owns a driver handle. The driver function named `release` frees it when this object is collected."""

    def __init__(self, context: int, handle: int, release: str) -> None:
        self.handle = handle
        weakref.finalize(self, _release, context, handle, release).atexit = False


def _release(context: int, handle: int, function: str) -> None:
    with suppress(DeviceError), _current(context):
        _call(function, handle)


class _KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2. The fields after `arguments` stay zero."""

    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("arguments", ctypes.POINTER(c_void_p)),
        ("extra", c_void_p),
        ("kernel", c_void_p),
        ("context", c_void_p),
    )


class _CudaDevice:
    is_gpu = True

    def __init__(self, device: int) -> None:
        def attribute(number: int) -> int:
            return _result(c_int, "cuDeviceGetAttribute", number, device)

        self.label = _label(device)
        self.compute_units = attribute(_MULTIPROCESSOR_COUNT)
        self.max_work_group = attribute(_MAX_THREADS_PER_BLOCK)
        self._capability = 10 * attribute(_CAPABILITY_MAJOR) + attribute(_CAPABILITY_MINOR)
        self._programs: dict[tuple[str, bool], Program] = {}
        self._context = _result(c_void_p, "cuDevicePrimaryCtxRetain", device)
        with _current(self._context):
            self._start, self._end = (_result(c_void_p, "cuEventCreate", 0) for _ in range(2))

    def upload(self, array: np.ndarray) -> Buffer:
        with _current(self._context):
            address = _result(c_uint64, "cuMemAlloc_v2", array.nbytes)
            buffer = _Resource(self._context, address, "cuMemFree_v2")
            _call("cuMemcpyHtoD_v2", address, array.ctypes.data, array.nbytes)
        return buffer

    def download(self, buffer: Buffer, into: np.ndarray) -> None:
        with _current(self._context):
            _call("cuMemcpyDtoH_v2", into.ctypes.data, buffer.handle, into.nbytes)

    def compile(self, source: str, kernel: str, flush: bool) -> Program:
        if (source, flush) not in self._programs:
            image = nvrtc.compile_for(source, self._capability, flush)
            with _current(self._context):
                module = _result(c_void_p, "cuModuleLoadData", image)
                function = _result(c_void_p, "cuModuleGetFunction", module, kernel.encode())
            self._programs[source, flush] = function
        return self._programs[source, flush]

    def bind(self, program: Program, items: int, work_group: int, arguments: Sequence[Buffer | int]) -> Run:
        """The timing events and the launches are one CUDA graph, so Python's delays are not in the time."""

        @cache
        def graph(repeats: int) -> _Resource:
            values = [c_int(each) if isinstance(each, int) else c_uint64(each.handle) for each in arguments]
            addresses = (c_void_p * len(values))(*map(ctypes.addressof, values))
            node = _KernelNode(program, (-(-items // work_group), 1, 1), (work_group, 1, 1), 0, addresses)
            return self._timed_graph(node, repeats)

        @cache
        def repeats() -> int:
            # A kernel's first launch is slow, because the GPU's caches are cold.
            seconds = min(self._seconds(graph(1)) for _ in range(2))
            return min(math.ceil(_TIMED_SECONDS / max(seconds, 1e-9)), _MOST_REPEATS)

        return lambda: self._seconds(graph(repeats())) / repeats()

    def _timed_graph(self, kernel: _KernelNode, repeats: int) -> _Resource:
        """Build a chain of the start event, `repeats` launches and the end event."""
        steps = [
            ("cuGraphAddEventRecordNode", self._start),
            *[("cuGraphAddKernelNode_v2", byref(kernel))] * repeats,
            ("cuGraphAddEventRecordNode", self._end),
        ]
        with _current(self._context):
            graph = _Resource(self._context, _result(c_void_p, "cuGraphCreate", 0), "cuGraphDestroy")
            after: tuple[Any, int] = None, 0
            for function, operand in steps:
                after = byref(c_void_p(_result(c_void_p, function, graph.handle, *after, operand))), 1
            executable = _result(c_void_p, "cuGraphInstantiateWithFlags", graph.handle, 0)
        return _Resource(self._context, executable, "cuGraphExecDestroy")

    def _seconds(self, graph: _Resource) -> float:
        with _current(self._context):
            _call("cuGraphLaunch", graph.handle, _DEFAULT_STREAM)
            _call("cuStreamSynchronize", _DEFAULT_STREAM)
            return _result(c_float, "cuEventElapsedTime", self._start, self._end) * 1e-3
