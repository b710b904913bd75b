"""A GPU that is there and doesn't work is a note, unless its engine was asked for."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

from support.cli import layerlag_json, refusal
from support.convolutions import device_of
from support.extras import require
from support.networks import SUBNORMAL, Net, normal

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA's driver is a Linux library")

# Python runs this as it starts, which is the only way into an engine's worker.
STARTUP = """
import os, sys
if "serve('{engine}'" in sys.orig_argv[-1]:
    from layerlag.kernels.gpu import opencl
    from support import cuda_driver
    Driver = cuda_driver.StandInDriver

    def failing(name, code):
        takes = cuda_driver.takes(*getattr(Driver, name).prototype._argtypes_)
        setattr(Driver, name, takes(lambda *_: code))

    def refuse(*_, **__):
        raise opencl._pyopencl().MemoryError("OUT_OF_RESOURCES")

    {fault}
    if "{engine}" == "cuda":
        Driver().install()
    else:
        opencl._is_gpu = lambda device: True
"""
FAULTS = {
    "too old": ("cuda", "Driver.capability = 3, 5", "compute capability 3.5"),
    "mismatched driver": ("cuda", "failing('cuInit', 803)", "SYSTEM_DRIVER_MISMATCH"),
    "old driver": ("cuda", "Driver.version = 11040", "supports CUDA 11.4"),
    "no room for a context": ("cuda", "failing('cuDevicePrimaryCtxRetain', 2)", "OUT_OF_MEMORY"),
    "no room for the layer": ("cuda", "Driver.largest_allocation = 1024", "OUT_OF_MEMORY"),
    "crash": ("cuda", "Driver.cuGraphLaunch = cuda_driver.takes()(lambda _: os.abort())", "SIGABRT"),
    "opencl launch": (
        "opencl",
        "opencl._pyopencl().enqueue_nd_range_kernel = refuse",
        "could not run a kernel",
    ),
}


def broken(folder, engine, fault):
    require("cuda")
    device_of("opencl")
    (folder / "sitecustomize.py").write_text(STARTUP.format(engine=engine, fault=fault))
    paths = [folder, Path(__file__).parents[2], *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"cwd": folder, "env": {"PYTHONPATH": os.pathsep.join(map(str, paths))}}


@pytest.mark.parametrize(("engine", "fault", "cause"), FAULTS.values(), ids=FAULTS)
def test_replay_goes_on_without_it(engine, fault, cause, tmp_path):
    np.save(tmp_path / "w.npy", normal(16, 16, 3, 3, scale=SUBNORMAL))
    np.save(tmp_path / "x.npy", normal(1, 16, 8, 8))
    arguments = "replay", "--weight", "w.npy", "--activation", "x.npy"
    report = layerlag_json(*arguments, code=1, **broken(tmp_path, engine, fault))
    assert any(f"The {engine} engine was left out" in note and cause in note for note in report["notes"])
    assert "onnxruntime" in {replay["engine"] for replay in report["replays"]} - {engine}


def test_diagnose_needs_it_only_if_asked(tmp_path):
    net = Net(normal(1, 16, 8, 8)).add("conv", "Conv", normal(16, 16, 3, 3, scale=SUBNORMAL))
    (tmp_path / "net.onnx").write_bytes(net.proto().SerializeToString())
    engine, fault, cause = FAULTS["too old"]
    options = broken(tmp_path, engine, fault)
    assert cause in " ".join(layerlag_json("diagnose", "net.onnx", code=1, **options)["notes"])
    assert cause in refusal("diagnose", "net.onnx", "--engine", "cuda", **options)
