"""Convolutions on OpenCL and CUDA devices, and their autotuner. No driver loads until it is asked for."""

from importlib import import_module

from layerlag.kernels.gpu.device import Device, Driver

DRIVERS = ("opencl", "cuda")


def open_device(driver: str) -> Device:
    """The device that `driver` computes on. Raises Unavailable, with the next step."""
    return _driver(driver).open_device()


def devices_by_engine() -> dict[str, list[str]]:
    """The labels of each driver's devices. Never raises: a missing or broken driver has none."""
    return {name: _labels(name) for name in DRIVERS}


def _driver(name: str) -> Driver:
    return import_module(f"{__name__}.{name}")


def _labels(driver: str) -> list[str]:
    try:
        return _driver(driver).device_labels()
    except Exception:
        return []
