"""Decodes image files, and resizes and normalises their pixels for a model's input."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from layerlag.diagnose.formats.reader import read_head
from layerlag.diagnose.inputs.options import ImageOptions, check_size, format_shape
from layerlag.diagnose.model.values import InputSpec
from layerlag.kernels.errors import LayerlagError

# Only these formats are opened, because Pillow runs an external program for some others, such as EPS.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000")
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


class ImageLayout(NamedTuple):
    """The shape of the images that an input takes. None means that any length is allowed."""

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
        return read_head(path, 4).startswith(_SIGNATURES)


def takes_images(spec: InputSpec) -> bool:
    if spec.shape is None:
        return True
    return len(spec.shape) in (3, 4) and any(spec.shape[axis] in (None, *_MODES) for axis in (-3, -1))


def image_layout(spec: InputSpec, options: ImageOptions) -> ImageLayout:
    first, middle, last = (spec.shape or (None,) * 4)[-3:]
    if options.layout:
        channels_last = options.layout.lower() == "nhwc"
    elif first in _MODES and last in _MODES and first != last:
        raise LayerlagError(
            f"The input {spec.name} ({format_shape(spec.shape)}) could have its channels first or last. "
            "Add --layout nchw or --layout nhwc."
        )
    else:
        channels_last = last in _MODES and first not in _MODES
    if channels_last:
        return ImageLayout(True, last, first, middle)
    return ImageLayout(False, first, middle, last)


def read_image(path: Path, spec: InputSpec, options: ImageOptions) -> np.ndarray:
    """Reads an image as float32, in the input's layout and without the batch axis."""
    layout = image_layout(spec, options) if takes_images(spec) else None
    if not layout or layout.channels not in (None, *_MODES):
        raise LayerlagError(
            f"{path} is an image, and the input {spec.name} has the shape {format_shape(spec.shape)}. "
            "Check --layout, or give an array."
        )
    image = decode(path, _MODES[layout.channels or 3])
    height, width = _target_size(spec, layout, options, image.height, image.width)
    check_size(spec, (len(image.getbands()), height, width))
    pixels = np.atleast_3d(np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)))
    values = normalise(pixels, options)
    return values if layout.channels_last else values.transpose(2, 0, 1)


def normalise(pixels: np.ndarray, options: ImageOptions) -> np.ndarray:
    """Applies --bgr, --mean and --scale to pixels whose last axis is the channels."""
    channels = pixels.shape[-1]
    values = pixels.astype(np.float32)
    if options.bgr and channels >= 3:
        values[..., :3] = values[..., 2::-1].copy()
    values -= _per_channel(options.mean, 0, channels, "--mean")
    return values * _per_channel(options.scale, 1, channels, "--scale")


def decode(path: Path, mode: str) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as stored:
            image = ImageOps.exif_transpose(stored) or stored
            # The brightest value of such pixels may be 1, 255 or billions. A wrong guess could make the image
            # black.
            if image.mode == "F" or (image.mode == "I" and stored.format == "TIFF"):
                kind = "floating-point" if image.mode == "F" else "32-bit or signed integer"
                raise LayerlagError(
                    f"{path} has {kind} pixels, whose range is unknown. "
                    "Save it with 8 or 16 bits, or give the pixels as a .npy array."
                )
            if image.mode.startswith("I"):  # `convert` would clip 16-bit pixels to 255, so scale them here
                image = Image.fromarray(np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
            return image.convert(mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise LayerlagError(
            f"{path} is a truncated, damaged or oversized image ({error}). Give another."
        ) from None


def _target_size(
    spec: InputSpec, layout: ImageLayout, options: ImageOptions, height: int, width: int
) -> tuple[int, int]:
    if options.resize:
        if layout.height not in (None, options.resize[0]) or layout.width not in (None, options.resize[1]):
            raise LayerlagError(
                f"--resize {options.resize[0]}x{options.resize[1]} (height by width) doesn't fit the input "
                f"{spec.name}, whose shape is {format_shape(spec.shape)}. Leave --resize out."
            )
        return options.resize[0], options.resize[1]
    if spec.usual_shape and len(spec.usual_shape) > 2:
        usual = spec.usual_shape[-3:-1] if layout.channels_last else spec.usual_shape[-2:]
        return layout.height or usual[0], layout.width or usual[1]
    # If the model fixes only one side, as an OCR model does its height, keep the aspect ratio.
    zoom = layout.height / height if layout.height else layout.width / width if layout.width else 1
    return layout.height or max(1, round(height * zoom)), layout.width or max(1, round(width * zoom))


def _per_channel(
    given: float | Sequence[float] | None, default: float, channels: int, flag: str
) -> np.ndarray:
    values = np.ravel(np.asarray(default if given is None else given, np.float32))
    if values.size not in (1, channels):
        raise LayerlagError(
            f"{flag} has {values.size} values for {channels} channels. Give one, or one for each."
        )
    return values
