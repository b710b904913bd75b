"""Runs the kernels in Oclgrind, an OpenCL simulator that reports data races and accesses out of bounds.

The tests start this file as a program under Oclgrind. It runs every kernel, and then each seeded fault.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from layerlag.kernels import gpu
from layerlag.kernels.conv import reference
from layerlag.kernels.conv.backends import Settings
from layerlag.kernels.conv.operands import BackwardFilter, Convolution, ConvShape
from layerlag.kernels.gpu import convolution, sources
from layerlag.kernels.gpu.tunings import UNTUNED, Launch

from support.convolutions import result
from support.extras import require, unavailable

# No size is a multiple of a tile or of a work-group, and some windows lie wholly in the padding.
GROUPED = ConvShape(
    batch=2, channels=4, filters=10, groups=2, size=(9, 5), kernel=(3, 2), stride=(2, 1), pads=(3, 0, 1, 2)
)
DEPTHWISE = replace(GROUPED, channels=3, filters=3, groups=3, dilation=(2, 1))
# Each fault replaces some text in the kernels' source. The last string is in Oclgrind's report of it.
FAULTS = {
    "no barrier": ("        BARRIER();\n", "", "data race at local memory"),
    "two writers": ("output[p * s.out_width] =", "output[0 - x] =", "data race at global memory"),
    "read past the end": ("(unsigned)row < (unsigned)s.height", "row >= 0", "Invalid read"),
    "write past the end": ("if (top + p < s.out_height) output", "output", "Invalid write"),
}


def forward_error(device, shape, launch, threshold=None):
    conv = Convolution.random(shape)
    kernel = convolution.prepare(device, conv, Settings(threshold=threshold), launch)
    return reference.relative_error(result(kernel), reference.convolve(conv.clamp(threshold)))


def backward_error(device, reduction):
    task = BackwardFilter.random(replace(DEPTHWISE, channels=2, filters=2, groups=2, kernel=(2, 1), batch=11))
    kernel = convolution.prepare_backward_filter(device, task, reduction=reduction)
    return reference.relative_error(result(kernel), reference.backward_filter(task))


def main():
    device, errors, kernels = gpu.open_device("opencl"), [], set()
    assert "Oclgrind" in device.label
    compile = device.compile
    device.compile = lambda text, name, flush: kernels.add(name) or compile(text, name, flush)
    for device.is_gpu in (True, False):  # a GPU gets its own build of each kernel, and other work-groups
        for shape in (GROUPED, DEPTHWISE):
            errors.append(forward_error(device, shape, UNTUNED, threshold=0.5))
            errors.append(forward_error(device, shape, Launch(work_group=16, filters=8, pixels=8)))
        errors += [backward_error(device, reduction) for reduction in ("barrier", "private")]
    seeds, sums = (device.upload(Convolution.random(shape).input) for shape in (DEPTHWISE, GROUPED))
    device.bind(device.compile(sources.source("peak", CHAINS=4), "peak", False), 70, 7, [seeds, sums, 2])()
    print(json.dumps({"errors": errors, "kernels": sorted(kernels)}))

    for name, (old, new, _) in FAULTS.items():
        print(f"\nFAULT {name}", file=sys.stderr, flush=True)
        device.compile = lambda text, *rest, old=old, new=new: compile(text.replace(old, new), *rest)
        if name == "no barrier":
            backward_error(device, "private")
        else:
            forward_error(device, DEPTHWISE, Launch(pixels=4))


@pytest.fixture(scope="module")
def simulation():
    """The program's output, and Oclgrind's reports: on the real kernels, and on each fault by its name."""
    require("opencl")
    if not shutil.which("oclgrind"):
        unavailable("oclgrind", "oclgrind is not installed")
    checks = "--data-races", "--uniform-writes", "--max-errors", "1000000"
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    environment = {"PYTHONPATH": path, "PYOPENCL_NO_CACHE": "1", "LAYERLAG_OPENCL_DEVICE": "Oclgrind"}
    command = ["oclgrind", *checks, sys.executable, __file__]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr[-3000:]
    real, *rest = re.split(r"\nFAULT (.*)\n", done.stderr)
    return json.loads(done.stdout), real, dict(zip(rest[::2], rest[1::2], strict=True))


def test_no_kernel_has_a_race_or_an_access_out_of_bounds(simulation):
    output, reports, _ = simulation
    assert reports == ""
    assert max(output["errors"]) < reference.TOLERANCE
    files = {path.stem for path in Path(sources.__file__).parent.glob("*.cl")}
    assert set(output["kernels"]) == files - {"dialect"}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_seeded_fault_is_caught(simulation, fault):
    assert FAULTS[fault][-1] in simulation[-1][fault]


if __name__ == "__main__":
    main()
