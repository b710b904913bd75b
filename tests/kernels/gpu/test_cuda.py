"""As much of CUDA as can be checked without a GPU: what NVRTC makes, and the calls to a stand-in driver."""

import ctypes
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from layerlag.diagnose.bench.layers import dense
from layerlag.kernels import gpu
from layerlag.kernels.conv import backends, reference
from layerlag.kernels.conv.backends import Settings, Unavailable
from layerlag.kernels.conv.operands import BackwardFilter, Convolution
from layerlag.kernels.gpu import convolution, cuda, nvrtc, sources
from layerlag.kernels.gpu.device import DeviceError

from support.convolutions import DENSE, DEPTHWISE, device_of, filled, result
from support.cuda_driver import StandInDriver
from support.extras import require

KERNELS = [
    ("direct", {"FILTERS": 8, "PIXELS": 2}),
    ("depthwise", {"PIXELS": 4}),
    ("backward_filter", {"WORK_GROUP": 64, "REDUCE_EACH_STEP": 0}),
    ("backward_filter", {"WORK_GROUP": 64, "REDUCE_EACH_STEP": 1}),
    ("clamp_below", {}),
    ("multiply", {}),
    ("peak", {"CHAINS": 8}),
]


@pytest.fixture(autouse=True)
def extra():
    require("cuda")


@pytest.fixture
def driver(monkeypatch):
    device_of("opencl")
    driver = StandInDriver().install(monkeypatch.setattr)
    yield driver
    assert not driver.faults and not driver.contexts


def test_the_list_of_kernels_here_is_complete():
    files = {path.stem for path in Path(sources.__file__).parent.glob("*.cl")}
    assert files - {"dialect"} == {name for name, _ in KERNELS}


@pytest.mark.parametrize("flush", [False, True])
@pytest.mark.parametrize(("name", "constants"), KERNELS)
def test_every_kernel_compiles_to_ptx_in_the_mode_asked_for(name, constants, flush):
    ptx = nvrtc.compile_ptx(sources.source(name, **constants), nvrtc.architectures()[0], flush).decode()
    assert f".entry {name}(" in ptx
    arithmetic = re.findall(r"\b(?:fma|mul|add)\S*\.f32", ptx)
    assert bool(arithmetic) == (name != "clamp_below")
    assert all((".ftz" in instruction) == flush for instruction in arithmetic)


def test_known_gpus_get_machine_code_newer_ones_ptx_and_older_ones_an_error():
    text, known = sources.source("multiply"), nvrtc.architectures()
    assert nvrtc.compile_for(text, known[-1], False).startswith(b"\x7fELF")
    assert f".target sm_{known[-1]}".encode() in nvrtc.compile_for(text, known[-1] + 10, False)
    with pytest.raises(Unavailable, match="opencl"):
        nvrtc.compile_for(text, 35, False)
    with pytest.raises(DeviceError, match="undeclared_name"):
        nvrtc.compile_for("int x = undeclared_name;", known[0], False)


def test_a_gpus_depthwise_kernel_loads_each_value_once_and_never_divides(driver):
    text = convolution._source_for(gpu.open_device("cuda"), DEPTHWISE, "depthwise", PIXELS=4)
    ptx = nvrtc.compile_ptx(text, 90, False).decode()
    inputs, weights, bias = (4 + 2) * 3, 9, 1
    assert ptx.count("ld.global") == inputs + weights + bias
    assert not re.search(r"\b(div|rem)\.", ptx)


def test_the_host_code_computes_and_frees_all_that_it_took(driver):
    assert gpu.devices_by_engine()["cuda"] == ["GPU (CUDA: Stand-in)"]
    device, conv = gpu.open_device("cuda"), Convolution.random(DEPTHWISE)
    output = result(backends.prepare("cuda", conv, Settings(threshold=0.5)))
    assert reference.relative_error(output, reference.convolve(conv.clamp(0.5))) < 1e-4
    task = BackwardFilter.random(DEPTHWISE)
    output = result(convolution.prepare_backward_filter(device, task))
    assert reference.relative_error(output, reference.backward_filter(task)) < 1e-4
    assert not result(backends.prepare("cuda", filled(DENSE, 1e-20, 1e-20), Settings(flush=True))).any()
    with pytest.raises(DeviceError, match="OUT_OF_MEMORY"):
        device.upload(np.zeros(1 << 27, np.uint8))
    assert not driver.memory and not driver.graphs


@pytest.mark.parametrize("kernel_ms", [0.002, 0.03, 5.0])
def test_a_time_leaves_out_the_hosts_delay_and_the_slow_first_launch(driver, kernel_ms):
    driver.kernel_ms, driver.call_ms, driver.cold_ms = kernel_ms, 1.0, 0.1
    kernel = backends.prepare("cuda", Convolution.random(DEPTHWISE))
    assert kernel.run() == pytest.approx(kernel_ms / 1000, rel=0.02)


def test_an_untuned_launch_of_a_small_map_reaches_most_multiprocessors(driver):
    conv = Convolution.random(dense(4, 512, 7, 3))  # the output of ResNet's last layers
    assert reference.relative_error(result(backends.prepare("cuda", conv)), reference.convolve(conv)) < 1e-4
    blocks, threads = driver.launched
    assert blocks > 0.75 * driver.multiprocessors and threads % 32 == 0


def test_the_oldest_driver_of_nvrtcs_major_version_works(driver):
    driver.version = 1000 * nvrtc.major_version()
    assert result(backends.prepare("cuda", filled(DEPTHWISE, 1, 1))).max() == 9


@pytest.mark.parametrize(
    ("version", "words"),
    [
        (12040, r'CUDA 12\.4, .* NVRTC 13\. .* install "\.\[cuda12\]"'),
        (11080, r"CUDA 11\.8, .* 580 or later"),
    ],
)
def test_a_driver_that_is_too_old_is_named_as_the_cause(driver, monkeypatch, version, words):
    driver.version = version
    monkeypatch.setattr(nvrtc, "major_version", lambda: 13)
    with pytest.raises(DeviceError, match=words):
        gpu.open_device("cuda")


def test_the_stand_in_and_the_constants_agree_with_nvidias_header():
    folders = find_spec("nvidia").submodule_search_locations
    headers = [path for folder in folders for path in Path(folder).glob("*/include/cuda.h")]
    if not headers:
        pytest.skip("cuda.h is not installed. It comes with PyTorch's CUDA build")
    text = headers[0].read_text().replace("cuGraphInstantiate(", "cuGraphInstantiateWithFlags(")  # an alias
    for name in (name for name in dir(StandInDriver) if name.startswith("cu")):
        plain = name.removesuffix("_v2")
        assert name == plain or re.search(rf"#define {plain}\s.*\b{name}\b", text)
        parameters = re.search(rf"CUDAAPI\s+{plain}\s*\((.*?)\)", text)[1].split(",")
        narrow = [
            bool(re.fullmatch(r"\s*(int|unsigned int|CU(device\w*(?<!ptr)|result)) \w+", p))
            for p in parameters
        ]
        types = getattr(StandInDriver, name).prototype._argtypes_
        assert [ctypes.sizeof(kind) == 4 for kind in types] == narrow, name

    node = "CUDA_KERNEL_NODE_PARAMS_v2"
    equal = {
        f"sizeof({node})": ctypes.sizeof(cuda._KernelNode),
        f"offsetof({node}, blockDimX)": cuda._KernelNode.block.offset,
        f"offsetof({node}, kernelParams)": cuda._KernelNode.arguments.offset,
        "CUDA_ERROR_STUB_LIBRARY": cuda._STUB_LIBRARY,
        "CUDA_ERROR_NO_DEVICE": cuda._NO_DEVICE,
        "CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK": cuda._MAX_THREADS_PER_BLOCK,
        "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT": cuda._MULTIPROCESSOR_COUNT,
        "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": cuda._CAPABILITY_MAJOR,
        "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR": cuda._CAPABILITY_MINOR,
    }
    checks = "".join(f'_Static_assert({left} == {right}, "{left}");\n' for left, right in equal.items())
    source = f'#include <stddef.h>\n#include "{headers[0]}"\n{checks}'
    subprocess.run(["cc", "-fsyntax-only", "-x", "c", "-"], input=source, text=True, check=True)
