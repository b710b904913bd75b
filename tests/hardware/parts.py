"""The parts of `make hardware`. As a program, it takes one part's name and the file for that part's rows.

Each part imports its own libraries, because layerlag is not there before `install`, and so that one broken
library can't stop the other parts.
"""

import faulthandler
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager
from dataclasses import asdict, replace
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from hardware import wheels

_MOST_ERROR = 3000  # characters
_LIBRARIES = (
    "layerlag",
    "numpy",
    "onnx",
    "onnxruntime",
    "pyopencl",
    "torch",
    "nvidia-cuda-nvrtc",
    "nvidia-cudnn",
)
_GPU_TESTS = "kernels/conv", "diagnose/engines/test_kernels.py", "kernels/gpu/test_devices.py"
_AVX512_TESTS = "probes/trap", "probes/test_counting.py", "probes/test_machine.py", "kernels"


class Skip(Exception):
    """This machine lacks what a part needs."""


class Log:
    """Writes a part's rows as they come. A row has a name, and either figures, `error` or `skipped`."""

    def __init__(self, path):
        self._path = path

    def add(self, name, **fields):
        with self._path.open("a") as file:
            file.write(json.dumps({"name": name, **fields}, default=str) + "\n")

    @contextmanager
    def attempt(self, name):
        """Turn an exception into a row, so that the rest of the part still runs."""
        try:
            yield
        except Skip as reason:
            self.add(name, skipped=str(reason))
        except Exception:
            self.add(name, error=traceback.format_exc()[-_MOST_ERROR:])

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.add(report.nodeid, error=report.longreprtext[-_MOST_ERROR:])
        elif report.skipped:
            self.add(report.nodeid, skipped=report.longrepr[2].removeprefix("Skipped: "))
        elif report.when == "call":
            self.add(report.nodeid, seconds=round(report.duration, 2))


def install(log):
    wheels.install(log, Path(os.environ["HARDWARE_WHEELS"]), Path(os.environ["HARDWARE_SITE"]))


def machine(log):
    """The versions of the libraries and the driver, and the report of `layerlag machine`."""
    from layerlag.diagnose.bench.machine import machine

    installed = {
        (each.name or "").replace("_", "-"): each.version for each in list(metadata.distributions())[::-1]
    }
    names = [name for name in sorted(installed) if name.partition("-cu1")[0] in _LIBRARIES]
    log.add("libraries", versions={name: installed[name] for name in names})
    log.add("machine", report=machine().to_dict())
    with log.attempt("nvidia-smi"):
        if not shutil.which("nvidia-smi"):
            raise Skip("nvidia-smi is not installed.")
        fields = "--query-gpu=name,driver_version,memory.total,clocks.max.sm,utilization.gpu"
        gpus = subprocess.check_output(["nvidia-smi", fields, "--format=csv"], text=True)
        log.add("nvidia-smi", gpus=gpus.splitlines())


def stall_rule(log):
    """Time single instructions, and compare those that stall with layerlag's rule."""
    from hardware.stall_rule import compare_with_rule

    _require_intel()
    if not shutil.which("cc"):
        raise Skip("There is no C compiler.")
    for operation, figures in compare_with_rule():
        log.add(operation, **figures)


def slowdowns(log):
    """Compare the projected and measured slowdowns of generated models in onnxruntime."""
    from layerlag.diagnose import assert_fast, diagnose

    _require_intel()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # otherwise `diagnose` would also replay layers on the GPU
    with tempfile.TemporaryDirectory() as folder:
        for name, files in _generated_models(Path(folder)).items():
            with log.attempt(name):
                host = diagnose(*files, target="host").summary
                default = assert_fast(*files, max_slowdown=float("inf")).summary
                ratio = host.projected_slowdown / (host.measured_slowdown or 1)
                log.add(
                    name, projected_over_measured=ratio, host=asdict(host), default_target=asdict(default)
                )


def replays(log):
    """Replay layers whose products are all subnormal. `ftz` and `clamp` must zero the whole output."""
    import numpy as np

    for driver in _devices(log):
        for groups in (1, 64):
            with log.attempt(name := f"{driver}, groups={groups}"), tempfile.TemporaryDirectory() as folder:
                np.save(f"{folder}/w.npy", np.full((64, 64 // groups, 3, 3), 1e-21, np.float32))
                np.save(f"{folder}/x.npy", np.full((1, 64, 14, 14), 1e-20, np.float32))
                options = (
                    f"--weight w.npy --activation x.npy --pad 1 --groups {groups} --engine {driver} --json"
                )
                command = [os.environ["LAYERLAG_PROGRAM"], "replay", *options.split()]
                done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
                assert done.stdout and done.returncode in (0, 1), done.stderr
                report = json.loads(done.stdout)
                log.add(name, replays=report["replays"], notes=report["notes"])
                changes = {replay["mode"]: replay["max_error"] for replay in report["replays"]}
                assert changes == {"as-is": 0, "ftz": 1, "clamp": 1}, f"The outputs changed by {changes}."


def gpu_tests(log):
    if drivers := _devices(log):
        _pytest(log, _GPU_TESTS, " or ".join([*drivers, *["test_devices"] * ("opencl" in drivers)]))


def tuner(log):
    """Run the suites `tune` and `backward-filter` of `layerlag bench`."""
    from layerlag.diagnose.bench import layers

    for driver, device in _devices(log).items():
        # A CPU's driver compiles too slowly to tune the suite's own layers in time.
        shapes = () if device.is_gpu else [layers.depthwise(16, 14)]
        for suite in ("tune", "backward-filter"):
            _bench(log, f"{driver}, {suite}", suite, engines=[driver], layers=shapes)


def cudnn(log):
    """Time the forward and backward-filter kernels beside cuDNN's."""
    from layerlag.diagnose.bench import layers

    device = _device("cuda")
    if not find_spec("torch"):
        raise Skip("PyTorch is not installed.")
    from hardware import cudnn

    if not cudnn.is_available():
        raise Skip("This PyTorch can't use the GPU, or has no cuDNN.")
    depthwise = layers.MOBILENET_DEPTHWISE
    batched = [replace(shape, batch=16) for shape in depthwise[::2]]
    dense = layers.FACE_LAYER, layers.dense(512, 512, 14, 1), layers.dense(512, 512, 7, 3)
    # The most important groups come first, in case the time runs out.
    groups = {
        "forward, depthwise": (cudnn.forward, depthwise),
        "backward-filter": (cudnn.backward_filter, batched),
        "forward, depthwise, batch of 16": (cudnn.forward, batched),
        "forward, dense": (cudnn.forward, dense),
    }
    for group, (compare, shapes) in groups.items():
        measured = []
        for shape in shapes:
            with log.attempt(name := f"{group}: {shape}"):
                measured.append(compare(device, shape))
                log.add(name, **measured[-1])
        if measured:
            log.add(group, layers=len(measured), mean_speed_over_cudnn=cudnn.mean_speeds(measured))


def avx512_tests(log):
    _require_avx512()
    _pytest(log, _AVX512_TESTS, "avx512 or test_hidden_stalls or test_stall_rule")


def avx512_kernels(log):
    """Run the suite `conv` of `layerlag bench`, which times the C kernels against onnxruntime's."""
    _require_avx512()
    _bench(log, "conv", "conv")


def _generated_models(folder):
    """Write the models, and return each one's file and inputs by its name."""
    from layerlag.diagnose.diagnosis.demo_models import write_demo_pair

    from support.count_cases import CASES

    cases = {build.__name__: build(0).write(folder / build.__name__) for build in CASES}
    return {"demo": (write_demo_pair(folder)[0], None)} | cases


def _require_intel():
    from layerlag.probes.machine import host_machine

    host = host_machine()
    if not ("Intel" in host.cpu or host.has_penalty or os.environ.get("HARDWARE_FORCE")):
        raise Skip("This is not an Intel CPU, and it has no subnormal penalty.")


def _require_avx512():
    from layerlag.kernels.isa import available_isas

    if not ("avx512" in available_isas() or os.environ.get("HARDWARE_FORCE")):
        raise Skip("This CPU has no AVX-512.")


def _device(driver):
    from layerlag.kernels import gpu
    from layerlag.kernels.conv.backends import Unavailable

    try:
        return gpu.open_device(driver)
    except Unavailable as error:
        raise Skip(str(error)) from None


def _devices(log):
    """Open each driver's device. An OpenCL device that is a CPU is used only if there is no GPU."""
    devices = {}
    for driver in ("cuda", "opencl"):
        with log.attempt(driver):
            device = _device(driver)
            if devices and not device.is_gpu:
                raise Skip(f"OpenCL has no GPU, only {device.label}.")
            devices[driver] = device
    return devices


def _pytest(log, paths, keywords):
    import pytest

    options = "-q", "--tb=short", "-p", "no:cacheprovider", "--continue-on-collection-errors", "-k", keywords
    code = pytest.main([*options, *(str(wheels.CHECKOUT / "tests" / path) for path in paths)], plugins=[log])
    if code:
        log.add("pytest", error=f"pytest exited with {code!r}.")


def _bench(log, name, suite, **options):
    from layerlag.diagnose.bench.reporting import bench

    with log.attempt(name):
        report = bench([suite], **options).to_dict()
        cases = [{key: case[key] for key in case if not key.endswith("samples")} for case in report["cases"]]
        log.add(name, conclusions=report["conclusions"][suite], notes=report["notes"], cases=cases)
        assert not any("WRONG OUTPUT" in note for note in report["notes"]), report["notes"]


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    part_log = Log(Path(sys.argv[2]))
    with part_log.attempt(sys.argv[1]):
        globals()[sys.argv[1]](part_log)
