"""The suites of `layerlag bench`. Each is a function `run_NAME(plan)`, and is listed in reporting.SUITES.

An engine is one of layerlag's convolution back ends, such as `native` (its C kernels) or `cuda`.
"""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from layerlag.diagnose.base.progress import tracked
from layerlag.diagnose.base.wording import counted, times
from layerlag.diagnose.bench import layers
from layerlag.diagnose.bench.comparison import (
    BenchPlan,
    NothingToMeasure,
    Results,
    Variant,
    compare,
    mean_speedup,
)
from layerlag.diagnose.engines.registry import DEFAULT_ENGINE, load_engine
from layerlag.diagnose.report.machine import Case
from layerlag.kernels import floatbits
from layerlag.kernels.census import census
from layerlag.kernels.conv import backends, native, reference
from layerlag.kernels.conv.operands import BackwardFilter, Convolution, ConvShape
from layerlag.kernels.gpu import convolution
from layerlag.kernels.gpu.device import Device, peak_gflops
from layerlag.kernels.gpu.tunings import UNTUNED, Tuning, cache_file, save_tunings
from layerlag.kernels.isa import active_isa
from layerlag.probes.timing import stopwatch

_CONV_LAYERS = (layers.FACE_LAYER, *layers.RESNET_50, *layers.MOBILENET_DENSE, *layers.MOBILENET_DEPTHWISE)
# Each call to onnxruntime repeats the layer until it has done this many FLOPs, or _MOST_REPEATS times, so
# that the cost of the call itself matters little.
_FLOPS_PER_CALL = 100_000_000
_MOST_REPEATS = 64
# Dense 3×3 layers. MobileNet replaces each with a separable pair: a depthwise 3×3 layer and a 1×1 layer.
_SEPARABLE_LAYERS = (
    layers.dense(32, 64, 112, 3),
    layers.dense(128, 128, 56, 3),
    layers.dense(256, 512, 28, 3, stride=2),
    layers.dense(512, 512, 14, 3),
)
_BACKWARD_LAYERS = tuple(
    replace(layers.depthwise(channels, size), batch=4) for channels, size in ((32, 112), (128, 56), (512, 14))
)
_SPARSE_LAYERS = (layers.dense(128, 128, 28, 3), layers.dense(512, 512, 14, 1))
_PERCENT_ZEROS = (0, 30, 50, 70, 80, 90, 95, 99)
_TUNE_LAYERS = (layers.FACE_LAYER, layers.dense(512, 512, 14, 1), layers.depthwise(128, 56))
# The dtype and bytes of each array whose subnormals are counted. The sizes are chosen to exceed the caches,
# but the float16 array is smaller, because NumPy would take too long on a large one.
_CENSUS_ARRAYS = (("float32", 256 << 20), ("float64", 256 << 20), ("float16", 16 << 20))
_CENSUS_PATTERN = 1 << 20


def run_conv(plan: BenchPlan) -> Results:
    """Time layerlag's convolution kernels against onnxruntime's."""
    engines = plan.engines or ["native"]
    shapes = plan.layers or _CONV_LAYERS
    cases = {shape: _conv_cases(shape, engines, plan) for shape in tracked(shapes, "conv")}
    conclusions = [
        _conv_conclusion(engine, {shape: row[index] for shape, row in cases.items()})
        for index, engine in enumerate(engines)
    ]
    return Results([case for row in cases.values() for case in row], conclusions)


def _conv_cases(shape: ConvShape, engines: Sequence[str], plan: BenchPlan) -> list[Case]:
    conv = Convolution.random(shape)
    repeats = min(-(-_FLOPS_PER_CALL // shape.flops), _MOST_REPEATS)
    runtime = load_engine(DEFAULT_ENGINE).convolution_timer(conv, plan.settings.threads, repeats)
    variants = [_repeat_variant(Variant.on_engine(engine, conv, plan), repeats) for engine in engines]
    return compare("conv", str(shape), ("onnxruntime", runtime), variants, repeats)


def _repeat_variant(variant: Variant, repeats: int) -> Variant:
    """Repeat the variant as often as the baseline repeats, so that both run with equally warm caches."""
    return replace(variant, arm=lambda: sum(variant.arm() for _ in range(repeats)))


def _conv_conclusion(engine: str, cases: dict[ConvShape, Case]) -> str:
    overall = (
        f"{engine} has {times(mean_speedup(cases.values()))} the speed of onnxruntime, in the geometric mean "
        f"of {counted(len(cases), 'layer')}"
    )
    depthwise = [case for shape, case in cases.items() if shape.depthwise]
    dense = [case for shape, case in cases.items() if not shape.depthwise]
    if not (depthwise and dense):
        return f"{overall}."
    parts = f"{times(mean_speedup(depthwise))} on depthwise ones, {times(mean_speedup(dense))} on the others"
    return f"{overall}: {parts}."


def run_depthwise(plan: BenchPlan) -> Results:
    """Time depthwise separable layers against dense ones, and compare the gain with the saving in FLOPs."""
    shapes = list(
        dict.fromkeys(replace(s, groups=1) for s in plan.layers or _SEPARABLE_LAYERS if s.kernel != (1, 1))
    )
    if not shapes:
        raise NothingToMeasure("The depthwise suite needs a layer with a kernel larger than 1×1.")
    gpus = [name for name, device in plan.devices().items() if device.is_gpu]
    cases, conclusions = [], []
    for engine in plan.engines or ["native", "im2col", *gpus]:
        separable = [_separable_case(each, engine, plan) for each in tracked(shapes, f"depthwise, {engine}")]
        theory = statistics.geometric_mean(case.theoretical_speedup or 1 for case in separable)
        cases += separable
        conclusions.append(
            f"On {engine}, separable layers have {times(mean_speedup(separable))} the speed of dense ones, "
            f"where their FLOPs would predict {times(theory)}."
        )
    direct = [_direct_case(shape, plan) for shape in dict.fromkeys(map(_depthwise_half, shapes))]
    conclusions.append(f"A direct depthwise kernel has {times(mean_speedup(direct))} the speed of im2col.")
    return Results(cases + direct, conclusions)


def _separable_case(shape: ConvShape, engine: str, plan: BenchPlan) -> Case:
    pointwise = ConvShape(
        batch=shape.batch, channels=shape.channels, filters=shape.filters, size=shape.out_size, kernel=(1, 1)
    )
    first, second = (
        Variant.on_engine(engine, Convolution.random(half), plan)
        for half in (_depthwise_half(shape), pointwise)
    )
    flops = _depthwise_half(shape).flops + pointwise.flops
    both = replace(
        first,
        name="separable",
        arm=lambda: first.arm() + second.arm(),
        max_error=max(first.max_error, second.max_error),
        flops=flops,
        theoretical_speedup=shape.flops / flops,
    )
    dense = backends.prepare(engine, Convolution.random(shape), plan.settings)
    return compare("depthwise", f"{shape}, {engine}", ("dense", dense.run), [both])[0]


def _direct_case(shape: ConvShape, plan: BenchPlan) -> Case:
    conv = Convolution.random(shape)
    im2col = backends.prepare("im2col", conv, plan.settings)
    direct = replace(Variant.on_engine("native", conv, plan), name="direct")
    return compare("depthwise", str(shape), ("im2col", im2col.run), [direct])[0]


def _depthwise_half(shape: ConvShape) -> ConvShape:
    return replace(shape, filters=shape.channels, groups=shape.channels)


def run_backward_filter(plan: BenchPlan) -> Results:
    """Time the gradient of a depthwise filter.

    On a GPU, a kernel whose threads combine their sums once at the end is compared with one whose threads
    combine them at a barrier in every iteration. On the CPU, the C kernel is compared with NumPy.
    """
    tasks = [BackwardFilter.random(shape) for shape in plan.layers or _BACKWARD_LAYERS if shape.depthwise]
    if not tasks:
        raise NothingToMeasure(
            "The backward-filter suite needs a depthwise layer: --layer channels=64,groups=64,size=56."
        )
    cases, conclusions = [], []
    for device in plan.devices().values():
        measured = [_backward_device_case(task, device) for task in tracked(tasks, "backward-filter")]
        cases += measured
        conclusions.append(
            f"On {device.label}, the kernel in which each thread keeps its own sum has "
            f"{times(mean_speedup(measured))} the speed of the one that waits at a barrier at each step."
        )
    if not cases:
        conclusions.append("The two GPU kernels were not compared: they need OpenCL or CUDA.")
    cases += [_backward_cpu_case(task, plan) for task in tracked(tasks, "backward-filter")]
    return Results(cases, conclusions)


def _backward_device_case(task: BackwardFilter, device: Device) -> Case:
    barrier = convolution.prepare_backward_filter(device, task, reduction="barrier")
    private = convolution.prepare_backward_filter(device, task, reduction="private")
    variant = Variant.from_kernel("private", private, task, peak_gflops(device))
    return compare("backward-filter", str(task.shape), ("barrier", barrier.run), [variant])[0]


def _backward_cpu_case(task: BackwardFilter, plan: BenchPlan) -> Case:
    kernel = native.prepare_backward_filter(task, plan.settings)
    variant = Variant.from_kernel("native", kernel, task, plan.peak_gflops("native"))
    views = [window for _, _, window in reference.taps(task.shape, task.input)]
    einsum = stopwatch(lambda: [np.einsum("nchw,nchw->c", window, task.gradient) for window in views])
    return compare("backward-filter", str(task.shape), ("numpy", einsum), [variant])[0]


def run_sparse(plan: BenchPlan) -> Results:
    """Find how many weights must be zero to gain speed, with scattered zeros and with filters removed."""
    cases, conclusions = [], []
    for shape in plan.layers or _SPARSE_LAYERS:
        conv = Convolution.random(shape)
        percentages = tracked(_PERCENT_ZEROS, f"sparse, {shape}")
        rows = {zeros: _sparse_cases(conv, zeros, plan) for zeros in percentages}
        cases += [case for row in rows.values() for case in row]
        conclusions.append(f"{shape}: {crossover({zeros: row[0] for zeros, row in rows.items()})}")
    return Results(cases, conclusions)


def crossover(cases: Mapping[int, Case]) -> str:
    """Say from what percentage of zeros the sparse kernel is always faster. Keys are those percentages."""
    losses = [zeros for zeros, case in cases.items() if case.interval[0] <= 1]
    wins = [zeros for zeros in cases if zeros > max(losses, default=-1)]
    if not wins:
        return f"no crossover: the sparse kernel is not measurably faster at {max(cases)}% zeros."
    if not losses:
        return "no crossover: the sparse kernel is faster even with no zeros."
    return f"the sparse kernel overtakes the dense one between {max(losses)}% and {min(wins)}% zeros."


def _sparse_cases(conv: Convolution, zeros: int, plan: BenchPlan) -> list[Case]:
    scattered = _scatter_zeros(conv, zeros)
    dense = native.prepare(scattered, plan.settings)
    flops_per_weight = conv.shape.flops // conv.weight.size
    sparse = Variant.on_engine("sparse", scattered, plan)
    variants = [replace(sparse, flops=flops_per_weight * int(np.count_nonzero(scattered.weight)))]
    if zeros and conv.shape.groups == 1:
        narrower = Variant.on_engine("native", _remove_filters(conv, zeros), plan)
        variants.append(replace(narrower, name="pruned"))
    variants = [
        replace(v, theoretical_speedup=conv.shape.flops / v.flops if v.flops else None) for v in variants
    ]
    return compare("sparse", f"{conv.shape}, {zeros}% zeros", ("native", dense.run), variants)


def _scatter_zeros(conv: Convolution, zeros: int) -> Convolution:
    ranks = np.random.default_rng(1).permutation(conv.weight.size).reshape(conv.weight.shape)
    return replace(conv, weight=np.where(100 * ranks < zeros * conv.weight.size, np.float32(0), conv.weight))


def _remove_filters(conv: Convolution, zeros: int) -> Convolution:
    """Return the smaller layer that is left when `zeros` percent of the filters are removed."""
    kept = max(round(conv.shape.filters * (1 - zeros / 100)), 1)
    return Convolution(replace(conv.shape, filters=kept), conv.input, conv.weight[:kept], conv.bias[:kept])


def run_tune(plan: BenchPlan) -> Results:
    """Tune the GPU launch sizes for each layer and device, time them against the default, and cache them."""
    devices = plan.devices()
    if not devices:
        raise NothingToMeasure(
            "The tune suite needs the opencl or cuda engine, and a device for it. In a clone of layerlag, "
            'run: pip install ".[opencl]" or ".[cuda]"'
        )
    cases, conclusions, tunings = [], [], []
    for device in devices.values():
        found = [convolution.tune(device, shape) for shape in tracked(plan.layers or _TUNE_LAYERS, "tune")]
        measured = [_tune_case(device, tuning) for tuning in found]
        cases += measured
        tunings += found
        conclusions.append(
            f"On {device.label}, tuning gives {times(mean_speedup(measured))} the default speed."
        )
        conclusions += map(_describe_tuning, found)
    try:
        save_tunings(tunings)
    except OSError as error:
        conclusions.append(
            f"Not saved: {cache_file()}: {error.strerror}. Set LAYERLAG_CACHE to another folder."
        )
    return Results(cases, conclusions)


def _describe_tuning(tuning: Tuning) -> str:
    launch = tuning.launch
    tile = counted(launch.pixels, "pixel")
    if not tuning.shape.depthwise:
        tile += f" by {launch.filters} filters"
    return f"{tuning.shape}: tiles of {tile}, in work-groups of {launch.work_group or 'the default size'}."


def _tune_case(device: Device, tuning: Tuning) -> Case:
    conv = Convolution.random(tuning.shape)
    default = convolution.prepare(device, conv, launch=UNTUNED)
    tuned = convolution.prepare(device, conv, launch=tuning.launch)
    variant = Variant.from_kernel("tuned", tuned, conv, peak_gflops(device))
    return compare("tune", str(conv.shape), ("default", default.run), [variant])[0]


def run_census(plan: BenchPlan) -> Results:
    """Time `census`, layerlag's counter of subnormal values, against the usual NumPy expression."""
    arrays = tracked(_CENSUS_ARRAYS, "census")
    return Results([_census_case(np.dtype(name), size, plan) for name, size in arrays], [])


def _census_case(dtype: np.dtype, size: int, plan: BenchPlan) -> Case:
    smallest = floatbits.smallest_normal(dtype)
    pattern = np.random.default_rng(0).standard_normal(_CENSUS_PATTERN)
    pattern[::1000] *= smallest
    pattern = pattern.astype(dtype)
    copies = size // pattern.nbytes
    array = np.tile(pattern, copies)

    def with_numpy(values: np.ndarray) -> int:
        return int(np.count_nonzero((np.abs(values) < smallest) & (values != 0)))

    expected = with_numpy(pattern.astype(np.float64)) * copies
    variant = Variant(
        name="census",
        arm=stopwatch(lambda: census(array)),
        device=native.cpu_label(active_isa(), threads=1),
        max_error=abs(census(array).subnormal - expected) / expected,
        bytes=array.nbytes,
        peak=plan.machine.gb_per_second,
    )
    baseline = "numpy", stopwatch(lambda: with_numpy(array))
    return compare("census", f"{dtype}, {size >> 20} MiB", baseline, [variant])[0]
