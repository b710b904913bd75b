"""Times layerlag's CUDA kernels beside cuDNN's, through PyTorch: in float32 without TF32, on the GPU's clock.

For a float32 depthwise layer in NCHW order, PyTorch runs a kernel of its own. So cuDNN is called directly,
and also through channels-last tensors. `backends` records which library PyTorch says that it uses.
PyTorch adds a bias with a second kernel, so the bias is zero here, and only layerlag's kernels add it.
"""

import statistics
from dataclasses import asdict, replace
from functools import partial

import torch

from layerlag.kernels.conv import reference
from layerlag.kernels.conv.operands import BackwardFilter, Convolution
from layerlag.kernels.gpu import convolution
from layerlag.kernels.gpu.tunings import UNTUNED
from layerlag.probes.timing import time_paired

_DEVICE = "cuda"
_CALLS_IN_GRAPH = 50
_ROUNDS = 30
_LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}

torch.backends.cudnn.benchmark = True  # cuDNN times its algorithms for each shape, and takes the fastest
torch.backends.cudnn.allow_tf32 = False


def is_available():
    return torch.cuda.is_available() and torch.backends.cudnn.is_available()


def forward(device, shape):
    conv = Convolution.random(shape)
    conv = replace(conv, bias=0 * conv.bias)
    tuned = convolution.tune(device, shape).launch
    launches = {"untuned": UNTUNED, "tuned": tuned}
    ours = {name: convolution.prepare(device, conv, launch=launch) for name, launch in launches.items()}
    theirs, backends = {}, {}
    for name, layout in _LAYOUTS.items():
        x, w = _tensors(layout, conv.input, conv.weight)
        theirs[name] = partial(
            torch.conv2d, x, w, None, shape.stride, shape.pads[:2], shape.dilation, shape.groups
        )
        backends[name] = _backend(x, w, shape)
    geometry = shape.pads[:2], shape.stride, shape.dilation, shape.groups
    modes = {"benchmark": True, "deterministic": False, "allow_tf32": False}
    operands = _tensors(torch.contiguous_format, conv.input, conv.weight)
    theirs["nchw, direct"] = partial(torch.cudnn_convolution, *operands, *geometry, **modes)
    backends["nchw, direct"] = "Cudnn"
    return _compare(ours, theirs, backends, reference.convolve(conv)) | {"tuning": asdict(tuned)}


def backward_filter(device, shape):
    task = BackwardFilter.random(shape)
    ours = {"untuned": convolution.prepare_backward_filter(device, task)}

    def gradient_of_weight(*tensors):
        wanted = [False, True, False]  # the gradients of the input, the weight and the bias
        return torch.ops.aten.convolution_backward(*tensors, None, *_geometry(shape), wanted)[1]

    theirs, backends = {}, {}
    for name, layout in _LAYOUTS.items():
        gradient, x, w = _tensors(layout, task.gradient, task.input, Convolution.random(shape).weight)
        theirs[name], backends[name] = partial(gradient_of_weight, gradient, x, w), _backend(x, w, shape)
    return _compare(ours, theirs, backends, reference.backward_filter(task))


def mean_speeds(measured):
    """The geometric mean of each of our kernels' speeds, over the layers that cuDNN ran."""
    speeds = [row["speed_over_cudnn"] for row in measured if row["speed_over_cudnn"]]
    return (
        {name: statistics.geometric_mean(row[name] for row in speeds) for name in speeds[0]} if speeds else {}
    )


def _tensors(layout, *arrays):
    return [torch.from_numpy(array).to(_DEVICE).contiguous(memory_format=layout) for array in arrays]


def _geometry(shape):
    transposed, output_padding = False, (0, 0)
    return shape.stride, shape.pads[:2], shape.dilation, transposed, output_padding, shape.groups


def _backend(x, w, shape):
    return torch._C._select_conv_backend(x, w, None, *_geometry(shape)).name


def _compare(ours, theirs, backends, expected):
    """Each speed is against the fastest way to call cuDNN. A way that fails is recorded and left out."""
    arms, outputs, failures = {name: kernel.run for name, kernel in ours.items()}, {}, {}
    for name, call in theirs.items():
        try:
            outputs[name] = call().cpu().numpy()
            arms[name] = _device_timed(call)
        except RuntimeError as error:
            failures[name] = str(error)
    # time_paired would repeat every arm up to 200 times if one reported microseconds. Each arm already
    # averages many launches, so it reports milliseconds, which time_paired takes for seconds.
    in_ms = {name: lambda arm=arm: 1000 * arm() for name, arm in arms.items()}
    timings = time_paired(in_ms, min_rounds=_ROUNDS, max_rounds=_ROUNDS)
    outputs |= {name: kernel.output() for name, kernel in ours.items()}
    errors = {name: reference.relative_error(output, expected) for name, output in outputs.items()}
    in_cudnn = [name for name in arms if backends.get(name) == "Cudnn"]
    fastest = min(in_cudnn, key=timings.seconds, default=None)
    row = {
        "speed_over_cudnn": {name: timings.ratio(fastest, name).value for name in ours} if fastest else {},
        "seconds": {name: timings.seconds(name) / 1000 for name in arms},
        "max_error": errors,
        "backends": backends,
    }
    failures |= {name: "Its output is wrong." for name in ours if errors[name] > reference.TOLERANCE}
    if not fastest:
        failures["cuDNN"] = "No call used it."
    return row | (
        {"error": "\n".join(f"{name}: {text}" for name, text in failures.items())} if failures else {}
    )


def _device_timed(call):
    """Return a function that replays a graph of many calls, and returns the GPU's seconds for one."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call()  # anything that is set up on a stream's first call must be there before the capture
    # The relaxed mode lets the garbage collector free one of our buffers during the capture.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
        for _ in range(_CALLS_IN_GRAPH):
            call()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def seconds():
        graph.replay()  # this keeps the GPU busy while Python queues the rest
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / _CALLS_IN_GRAPH

    return seconds
