"""Runs and times kernels on an OpenCL device, through pyopencl."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from layerlag.kernels.conv.backends import AS_IS, Kernel, Settings, Unavailable
from layerlag.kernels.conv.operands import Convolution, round_up
from layerlag.kernels.gpu import convolution
from layerlag.kernels.gpu.device import Buffer, Device, DeviceError, Program, Run

_DEVICE_VARIABLE = "LAYERLAG_OPENCL_DEVICE"


def prepare(conv: Convolution, settings: Settings = AS_IS) -> Kernel:
    return convolution.prepare(open_device(), conv, settings)


def device_labels() -> list[str]:
    return [_label(device) for device in _devices()]


def open_device() -> Device:
    """Open the first device whose label contains $LAYERLAG_OPENCL_DEVICE, preferring a GPU."""
    return _open(os.environ.get(_DEVICE_VARIABLE, ""))


@cache
def _open(wanted: str) -> Device:
    devices = _devices()
    if not devices:
        raise Unavailable(
            "OpenCL has no device. Install your GPU's OpenCL driver, or one for the CPU: "
            "apt-get install pocl-opencl-icd"
        )
    chosen = [device for device in devices if wanted.lower() in _label(device).lower()]
    if not chosen:
        raise Unavailable(
            f"{_DEVICE_VARIABLE}={wanted} matches no device. Use part of: {'; '.join(device_labels())}"
        )
    return _OpenclDevice(max(chosen, key=_is_gpu))


def _pyopencl() -> Any:
    try:
        import pyopencl
    except ImportError:
        raise Unavailable(
            'The opencl engine needs pyopencl. In a clone of layerlag, run: pip install ".[opencl]"'
        ) from None
    return pyopencl


def _devices() -> list[Any]:
    cl = _pyopencl()

    def query_list(query: Any) -> list[Any]:
        try:
            return query()
        except cl.Error:  # OpenCL reports an empty list as an error
            return []

    devices = [
        device for platform in query_list(cl.get_platforms) for device in query_list(platform.get_devices)
    ]
    return [device for device in devices if device.available and device.compiler_available]


def _is_gpu(device: Any) -> bool:
    """Whether the device is a GPU and not also a CPU, since simulators claim to be of every type."""
    types = _pyopencl().device_type
    return bool(device.type & types.GPU) and not device.type & types.CPU


def _label(device: Any) -> str:
    return f"{'GPU' if _is_gpu(device) else 'CPU'} (OpenCL: {device.name.strip()})"


class _OpenclDevice:
    def __init__(self, device: Any) -> None:
        self._cl = cl = _pyopencl()
        self.label = _label(device)
        self.is_gpu = _is_gpu(device)
        self.compute_units = device.max_compute_units
        self.max_work_group = min(device.max_work_group_size, device.max_work_item_sizes[0])
        self._programs: dict[tuple[str, bool], Program] = {}
        with self._translate_errors("start"):
            self._context = cl.Context([device])
            self._queue = cl.CommandQueue(
                self._context, properties=cl.command_queue_properties.PROFILING_ENABLE
            )

    def upload(self, array: np.ndarray) -> Buffer:
        flags = self._cl.mem_flags.READ_WRITE | self._cl.mem_flags.COPY_HOST_PTR
        with self._translate_errors(f"hold {array.nbytes:,} bytes"):
            return self._cl.Buffer(self._context, flags, hostbuf=array)

    def download(self, buffer: Buffer, into: np.ndarray) -> None:
        with self._translate_errors("return a result"):
            self._cl.enqueue_copy(self._queue, into, buffer)

    def compile(self, source: str, kernel: str, flush: bool) -> Program:
        if (source, flush) not in self._programs:
            with self._translate_errors(f"compile the {kernel} kernel"), warnings.catch_warnings():
                warnings.simplefilter("ignore", self._cl.CompilerWarning)
                program = self._cl.Program(self._context, source).build(["-cl-denorms-are-zero"] * flush)
                self._programs[source, flush] = self._cl.Kernel(program, kernel)
        return self._programs[source, flush]

    def bind(self, program: Program, items: int, work_group: int, arguments: Sequence[Buffer | int]) -> Run:
        def run() -> float:
            with self._translate_errors("run a kernel"):
                # Another launch of the same program may have changed its arguments since the last run.
                for index, argument in enumerate(arguments):
                    program.set_arg(index, np.int32(argument) if isinstance(argument, int) else argument)
                sizes = (round_up(items, work_group),), (work_group,)
                event = self._cl.enqueue_nd_range_kernel(self._queue, program, *sizes)
                event.wait()
                return (event.profile.end - event.profile.start) * 1e-9

        return run

    @contextmanager
    def _translate_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except self._cl.Error as error:
            raise DeviceError(
                f"{self.label} could not {action}: {error}. Try a smaller layer, or choose another device "
                f"with {_DEVICE_VARIABLE}."
            ) from error
