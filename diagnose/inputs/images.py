"""Image files as pixels of 0 to 255, and pixels as a model's input."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from layerlag.diagnose.inputs.options import ImageOptions
from layerlag.diagnose.inputs.shapes import checked_size, spelt
from layerlag.diagnose.model.values import InputSpec
from layerlag.kernels.errors import LayerlagError

# Pillow hands some other formats, such as EPS, to an outside program.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000")
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


class Frame(NamedTuple):
    """The pictures that an input takes. None is any length."""

    channels_last: bool
    channels: int | None
    height: int | None
    width: int | None


def is_image(path: Path) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS):
            return True
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        with path.open("rb") as file:
            return file.read(4).startswith(_SIGNATURES)


def takes_images(spec: InputSpec) -> bool:
    if spec.shape is None:
        return True
    return len(spec.shape) in (3, 4) and any(spec.shape[axis] in (None, *_MODES) for axis in (-3, -1))


def frame_of(spec: InputSpec, options: ImageOptions) -> Frame:
    first, middle, last = (spec.shape or (None,) * 4)[-3:]
    if options.layout:
        channels_last = options.layout.lower() == "nhwc"
    elif first in _MODES and last in _MODES and first != last:
        raise LayerlagError(
            f"Either end of the input {spec.name} ({spelt(spec.shape)}) could be its channels. "
            "Add --layout nchw or --layout nhwc."
        )
    else:
        channels_last = last in _MODES and first not in _MODES
    return Frame(True, last, first, middle) if channels_last else Frame(False, first, middle, last)


def read_image(path: Path, spec: InputSpec, options: ImageOptions) -> np.ndarray:
    """The image as one item of the input's batch, in float32."""
    frame = frame_of(spec, options) if takes_images(spec) else None
    if not frame or frame.channels not in (None, *_MODES):
        raise LayerlagError(
            f"{path} is an image, and the input {spec.name} has the shape {spelt(spec.shape)}. "
            "Check --layout, or give an array."
        )
    image = decode(path, _MODES[frame.channels or 3])
    height, width = _size(spec, frame, options, image.height, image.width)
    checked_size(spec, (len(image.getbands()), height, width))
    pixels = np.atleast_3d(np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)))
    values = normalised(pixels, options)
    return values if frame.channels_last else values.transpose(2, 0, 1)


def normalised(pixels: np.ndarray, options: ImageOptions) -> np.ndarray:
    """`pixels` has its channels last."""
    channels = pixels.shape[-1]
    values = pixels.astype(np.float32)
    if options.bgr and channels >= 3:
        values[..., :3] = values[..., 2::-1].copy()
    return (values - _factors(options.mean, 0, channels, "--mean")) * _factors(
        options.scale, 1, channels, "--scale"
    )


def decode(path: Path, mode: str) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as stored:
            image = ImageOps.exif_transpose(stored) or stored
            if image.mode == "F":  # `convert` would turn one of 0 to 1 black
                raise LayerlagError(
                    f"{path} has floating-point pixels, whose range is unknown. Give them as a .npy array."
                )
            if image.mode.startswith("I"):  # 16 bits, which `convert` would clip and not scale
                image = Image.fromarray(np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
            return image.convert(mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise LayerlagError(
            f"{path} is a truncated, damaged or oversized image ({error}). Give another."
        ) from None


def _size(spec: InputSpec, frame: Frame, options: ImageOptions, height: int, width: int) -> tuple[int, int]:
    if options.resize:
        if frame.height not in (None, options.resize[0]) or frame.width not in (None, options.resize[1]):
            raise LayerlagError(
                f"--resize {options.resize[0]}x{options.resize[1]} (height by width) doesn't fit the input "
                f"{spec.name}, whose shape is {spelt(spec.shape)}. Leave --resize out."
            )
        return options.resize[0], options.resize[1]
    if spec.usual_shape and len(spec.usual_shape) > 2:
        usual = spec.usual_shape[-3:-1] if frame.channels_last else spec.usual_shape[-2:]
        return frame.height or usual[0], frame.width or usual[1]
    # Where the model fixes one side only, as a text recogniser does, the other keeps the proportions.
    zoom = frame.height / height if frame.height else frame.width / width if frame.width else 1
    return frame.height or max(1, round(height * zoom)), frame.width or max(1, round(width * zoom))


def _factors(given: float | Sequence[float] | None, default: float, channels: int, flag: str) -> np.ndarray:
    values = np.ravel(np.asarray(default if given is None else given, np.float32))
    if values.size not in (1, channels):
        raise LayerlagError(
            f"{flag} has {values.size} values for {channels} channels. Give one, or one for each."
        )
    return values
