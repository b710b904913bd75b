"""Convolutions on OpenCL and CUDA devices, and their autotuner. A driver is loaded only when it is used."""

from importlib import import_module

from layerlag.kernels.gpu.device import Device

# Each name is a module of this package, with the functions `open_device()` and `device_labels()`.
DRIVERS = ("opencl", "cuda")


def open_device(driver: str) -> Device:
    """Open the device of `driver`, which is one of DRIVERS. Raises Unavailable if there is no device."""
    return import_module(f"{__name__}.{driver}").open_device()


def devices_by_engine() -> dict[str, list[str]]:
    """Map each name in DRIVERS to its devices' labels. A missing or broken driver has an empty list."""
    return {name: _labels(name) for name in DRIVERS}


def _labels(driver: str) -> list[str]:
    try:
        return import_module(f"{__name__}.{driver}").device_labels()
    except Exception:
        return []
