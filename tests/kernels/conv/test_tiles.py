"""The loops of the native kernels: on this CPU's instruction sets, and with other CPUs' register tiles."""

import os
import shutil
import subprocess
import sysconfig
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from layerlag.diagnose.bench.layers import parse_layer
from layerlag.kernels.conv import native, reference
from layerlag.kernels.conv.backends import Settings
from layerlag.kernels.conv.operands import Convolution, ConvShape
from layerlag.kernels.fpmode import Flags
from layerlag.kernels.isa import available_isas

from support.convolutions import filled, result
from support.isa import using_isa

HERE = Path(__file__).parent
LAYERS = [
    parse_layer(text)
    for text in (
        # Several slabs, with a full last plane, a narrow one in a wider slab, and a narrow one alone.
        "channels=80,filters=70,size=7",
        "channels=700,filters=40,size=3x5,kernel=1",
        "channels=24,filters=24,size=5x7,kernel=1",
        "channels=35,filters=17,size=9x6,kernel=5x4,stride=2x1",
        # Several chunks along the width, the height and the batch.
        "channels=2,filters=5,size=2x1700,kernel=1x7,dilation=1x3",
        "channels=3,filters=20,size=70x61,kernel=7,stride=2",
        "channels=17,filters=3,size=6x5,batch=29",
        # Groups that are wider and narrower than a plane, and windows that lie wholly in the padding.
        "channels=40,filters=66,groups=2,size=8x9,dilation=2,batch=2",
        "channels=12,filters=12,groups=3,size=5,stride=3,pad=6,batch=2",
        "channels=2,filters=64,groups=2,size=6",
        # Each depthwise window that has its own code, with rows that end in tiles of every size.
        *(
            f"channels=21,groups=21,size=3x{16 * stride + extra},kernel={kernel},stride={stride}"
            for kernel, stride in ((3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (4, 3))
            for extra in (kernel, kernel + 3 * stride)
        ),
        "channels=9,groups=9,size=4x30,dilation=2,pad=7",
        # Depthwise, with a multiplier.
        "channels=40,filters=120,groups=40,size=5x12,batch=2",
        "channels=16,filters=32,groups=16,size=9,kernel=5,stride=2",
    )
]


def compile_sanitized(program, **macros):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    command = ["cc", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-o", program]
    if subprocess.run([*command, "-xc", "-"], input=b"int main() {}", capture_output=True).returncode:
        pytest.skip("the C compiler has no sanitizers")
    command += [f"-D{name}={value}" for name, value in macros.items()]
    command += [f"-I{HERE.parents[2] / 'kernels/csrc'}", f"-I{sysconfig.get_path('include')}"]
    subprocess.run([*command, HERE / "run_kernel.c"], check=True)


def run_parts(program, conv, count):
    """Split the work as for three threads, and run `count` of the parts. Unwritten outputs are NaN."""
    kernel = native.prepare(conv)
    unwritten = np.full_like(kernel.result, np.nan)
    arrays = np.array(conv.shape.fields()), kernel.input, kernel.weight, kernel.bias, unwritten
    done = subprocess.run(
        [program, kernel.name, "3", str(count)],
        input=b"".join(np.int64(array.nbytes).tobytes() + array.tobytes() for array in arrays),
        env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"},  # it fails where ptrace is forbidden
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr.decode()
    return kernel.unpack(np.frombuffer(done.stdout, np.float32).reshape(unwritten.shape))


def assert_matches_float64(output, conv):
    assert reference.relative_error(output, reference.convolve(conv)) <= 1e-5, conv.shape


@pytest.mark.parametrize("isa", available_isas())
@pytest.mark.parametrize("threads", [1, 3])
def test_every_loop_matches_float64(isa, threads):
    for conv in map(Convolution.random, LAYERS):
        with using_isa(isa):
            assert_matches_float64(result(native.prepare(conv, Settings(threads=threads))), conv)


@pytest.mark.parametrize("lanes", [16, 4], ids=["avx512", "neon"])
def test_other_cpus_tiles_match_float64_and_stay_inside_their_arrays(tmp_path, monkeypatch, lanes):
    program = tmp_path / "run_kernel"
    compile_sanitized(program, LANES=lanes, VECTORS=4, REGISTERS=32, L1_BYTES=48 << 10, L2_BYTES=1 << 20)
    blocking = native.active_blocking()._replace(lanes=lanes, filters=4 * lanes)
    monkeypatch.setattr(native, "active_blocking", lambda: blocking)
    for conv in map(Convolution.random, LAYERS):
        assert_matches_float64(run_parts(program, conv, 3), conv)
    # This layer fits in one chunk and one block of filters, and each thread must still get a third of it.
    small = Convolution.random(parse_layer("channels=2,filters=16,size=24"))
    assert np.isfinite(run_parts(program, small, 1)).mean() == pytest.approx(1 / 3, abs=0.1)


@pytest.mark.parametrize("isa", available_isas())
@pytest.mark.parametrize("groups", [1, 16], ids=["dense", "depthwise"])
def test_the_padding_is_not_multiplied(isa, groups):
    """On an image of one pixel, only the centre of the window is in the image."""
    shape = ConvShape(channels=16, filters=16, groups=groups, size=(1, 1), kernel=(3, 3), pads=(1, 1, 1, 1))
    conv = filled(shape, 1, 1e-40)
    conv.weight[..., 1, 1] = 1
    larger = replace(filled(replace(shape, size=(2, 2)), 1, 1), weight=conv.weight)
    with using_isa(isa):
        assert native.prepare(conv).flags() == Flags.NONE
        assert Flags.OPERAND in native.prepare(larger).flags()
