"""Devices and their flush modes."""

import re
import subprocess
import sys

import pytest

from layerlag.kernels import gpu
from layerlag.kernels.conv.backends import Settings, Unavailable
from layerlag.kernels.gpu import convolution

from support.convolutions import DENSE, device_of, filled


class StubbornDevice:
    """A driver that compiles in one mode, whatever it is asked."""

    def __init__(self, flush):
        self._device, self._flush = device_of("opencl"), flush

    def __getattr__(self, name):
        return getattr(self._device, name)

    def compile(self, source, kernel, flush):
        return self._device.compile(source, kernel, self._flush)


def test_a_cpu_is_never_labelled_as_a_gpu():
    device = device_of("opencl")
    import pyopencl

    real = [each for platform in pyopencl.get_platforms() for each in platform.get_devices()]
    is_cpu = next(each for each in real if each.name.strip() in device.label).type & pyopencl.device_type.CPU
    assert (device.label[:3], device.is_gpu) == (("CPU", False) if is_cpu else ("GPU", True))
    assert device.label in gpu.devices_by_engine()["opencl"]


def test_a_driver_that_ignores_flushing_is_caught():
    with pytest.raises(Unavailable, match="can't turn on flush-to-zero"):
        convolution.prepare(StubbornDevice(flush=False), filled(DENSE, 1, 1), Settings(flush=True))


def test_a_device_that_always_flushes_says_so():
    assert convolution.prepare(StubbornDevice(flush=True), filled(DENSE, 1, 1)).device.endswith(
        "always flushes"
    )


def test_a_device_that_is_not_there_is_refused_with_those_that_are(monkeypatch):
    label = device_of("opencl").label
    monkeypatch.setenv("LAYERLAG_OPENCL_DEVICE", "abacus")
    with pytest.raises(Unavailable, match=re.escape(label)):
        gpu.open_device("opencl")


def test_without_the_extras_there_are_no_devices_and_the_error_has_the_install_command():
    script = """
import sys
sys.modules["pyopencl"] = sys.modules["nvidia"] = None
from layerlag.kernels import gpu
from layerlag.kernels.errors import LayerlagError
print(gpu.devices_by_engine())
for driver in gpu.DRIVERS:
    try:
        gpu.open_device(driver)
    except LayerlagError as error:
        print(error)
"""
    devices, opencl, cuda = subprocess.check_output(
        [sys.executable, "-P", "-c", script], text=True
    ).splitlines()
    assert devices == str({"opencl": [], "cuda": []})
    assert opencl.endswith('pip install ".[opencl]"')
    assert cuda.endswith('pip install ".[cuda]"')
