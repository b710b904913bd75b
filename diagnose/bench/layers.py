"""The layer shapes to measure: the suites' defaults, those given with `--layer`, and those of a model."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from layerlag.diagnose.formats.source import Source
from layerlag.diagnose.inputs import Shapes
from layerlag.kernels.conv.operands import ConvShape
from layerlag.kernels.errors import LayerlagError

_EXAMPLE = "channels=64,filters=128,size=56,kernel=3,stride=2"
_COUNTS = ("batch", "channels", "filters", "groups")
_PAIRS = ("size", "kernel", "stride", "pad", "dilation")
# How many of a model's shapes to time. Depthwise layers have few FLOPs but still take much time, so they are
# ranked separately.
_MOST_DENSE, _MOST_DEPTHWISE = 8, 4


def dense(channels: int, filters: int, size: int, kernel: int, stride: int = 1, groups: int = 1) -> ConvShape:
    """Return a square layer, padded by half its kernel."""
    pad = kernel // 2
    return ConvShape(
        channels=channels,
        filters=filters,
        size=(size, size),
        kernel=(kernel, kernel),
        stride=(stride, stride),
        pads=(pad, pad, pad, pad),
        groups=groups,
    )


def depthwise(channels: int, size: int, stride: int = 1) -> ConvShape:
    return dense(channels, channels, size, 3, stride, groups=channels)


# An early layer of a face recogniser, where subnormals were reported to make MXNet 13 times slower.
FACE_LAYER = dense(64, 64, 112, 3, stride=2)

RESNET_50 = (
    dense(3, 64, 224, 7, stride=2),
    dense(64, 64, 56, 3),
    dense(64, 256, 56, 1),
    dense(256, 64, 56, 1),
    dense(256, 512, 56, 1, stride=2),
    dense(128, 128, 28, 3),
    dense(512, 128, 28, 1),
    dense(256, 256, 14, 3),
    dense(256, 1024, 14, 1),
    dense(512, 512, 7, 3),
    dense(2048, 512, 7, 1),
)

MOBILENET_DENSE = (
    dense(3, 32, 224, 3, stride=2),
    dense(32, 64, 112, 1),
    dense(128, 128, 56, 1),
    dense(512, 512, 14, 1),
    dense(1024, 1024, 7, 1),
)

MOBILENET_DEPTHWISE = (
    depthwise(32, 112),
    depthwise(64, 112, stride=2),
    depthwise(128, 56),
    depthwise(128, 56, stride=2),
    depthwise(256, 28),
    depthwise(256, 28, stride=2),
    depthwise(512, 14),
    depthwise(512, 14, stride=2),
    depthwise(1024, 7),
)


def parse_layer(text: str) -> ConvShape:
    """Parse a `--layer` value. `pad` defaults to half the kernel, and `filters` to `channels`."""
    try:
        return _shape_from_options(_parse_options(text))
    except LayerlagError as error:
        raise LayerlagError(f"--layer {text}: {error}") from None


def _parse_options(text: str) -> dict[str, tuple[int, int]]:
    options = {}
    for part in text.split(","):
        found = re.fullmatch(r"\s*(\w+)=([0-9]{1,9})(?:x([0-9]{1,9}))?\s*", part)
        if not found or found[1] not in (_PAIRS if found[3] else _COUNTS + _PAIRS):
            raise LayerlagError(
                f"can't read {part!r}. Write it like {_EXAMPLE}. The keys are {', '.join(_COUNTS)}, and "
                f"{', '.join(_PAIRS)}, which also take a pair such as 3x5."
            )
        options[found[1]] = int(found[2]), int(found[3] or found[2])
    if missing := [key for key in ("channels", "size") if key not in options]:
        raise LayerlagError(f"it gives no {' or '.join(missing)}. Write it like {_EXAMPLE}.")
    return options


def _shape_from_options(options: dict[str, tuple[int, int]]) -> ConvShape:
    one = 1, 1
    kernel, dilation = options.get("kernel", (3, 3)), options.get("dilation", one)
    pad = options.get("pad", ((kernel[0] - 1) * dilation[0] // 2, (kernel[1] - 1) * dilation[1] // 2))
    return ConvShape(
        batch=options.get("batch", one)[0],
        channels=options["channels"][0],
        filters=options.get("filters", options["channels"])[0],
        groups=options.get("groups", one)[0],
        size=options["size"],
        kernel=kernel,
        stride=options.get("stride", one),
        pads=(*pad, *pad),
        dilation=dilation,
    )


def heaviest_shapes(source: Source, shape: Shapes) -> tuple[list[ConvShape], str]:
    """Return the shapes with the most FLOPs, summed over their layers, and a note about that choice."""
    flops: Counter[ConvShape] = Counter()
    for found in _convolution_shapes(source, shape):
        flops[found] += found.flops
    if not flops:
        raise LayerlagError(f"{source.name} has no float32 convolution that runs. Name a shape with --layer.")
    ranked = [found for found, _ in flops.most_common()]
    chosen = [found for found in ranked if not found.depthwise][:_MOST_DENSE]
    chosen += [found for found in ranked if found.depthwise][:_MOST_DEPTHWISE]
    share = sum(flops[found] for found in chosen) / flops.total()
    return chosen, (
        f"Chose {len(chosen)} of the {len(flops)} convolution shapes in {source.name}, which have "
        f"{share:.0%} of its convolutions' FLOPs. They are timed on random values."
    )


def _convolution_shapes(source: Source, shape: Shapes) -> Iterator[ConvShape]:
    # These modules import onnxruntime, which must stay out of the main process. This runs in a subprocess.
    from layerlag.diagnose.engines.onnx_models import as_convolution
    from layerlag.diagnose.engines.protocol import CannotRun, LayerCase
    from layerlag.diagnose.execution.opened_model import OpenedModel
    from layerlag.diagnose.execution.options import Options
    from layerlag.diagnose.execution.walk import Walk

    opened = OpenedModel(source)
    feeds = opened.samples(Options(shape=shape)).samples[0].feeds
    for call, _ in Walk(opened.plan(feeds), feeds, "Finding the layers", on_skip=lambda _step, _why: None):
        with suppress(CannotRun):
            yield as_convolution(LayerCase(call.step.layer, call.step.proto, {}, call.values)).shape
