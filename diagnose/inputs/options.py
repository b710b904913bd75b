"""The options that describe inputs (--shape, --resize, --mean and others), and the shapes that they imply.

An input's shape comes from the model, from --shape, or from the other inputs. In a model's declared shape,
None is a length that the model leaves open.
"""

import math
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from layerlag.diagnose.base.wording import listed
from layerlag.diagnose.formats.validation import MAX_ACTIVATION_BYTES, MAX_RANK
from layerlag.diagnose.inputs.samples import role_of
from layerlag.diagnose.model.values import InputSpec, Shape
from layerlag.kernels.errors import LayerlagError

# A path as `[NAME=]FILE[:KEY]`, an array, a dict of those by input name, or a list of any of them.
Inputs = str | os.PathLike[str] | Any | None
Shapes = str | Sequence[int] | Sequence[str] | Mapping[str, str | Sequence[int]] | None


@dataclass(frozen=True)
class ImageOptions:
    """How pixels become an input: resized, put in BGR order if asked, then `(pixel - mean) * scale`."""

    resize: tuple[int, int] | None = None  # height, width
    layout: str | None = None  # the layout that the model takes: "nchw" or "nhwc"
    mean: float | Sequence[float] | None = None
    scale: float | Sequence[float] | None = None
    bgr: bool = False

    def __post_init__(self) -> None:
        if self.layout is not None and self.layout.lower() not in ("nchw", "nhwc"):
            raise LayerlagError(f"--layout {self.layout} is not known. Give nchw or nhwc.")
        if self.resize is not None and (len(self.resize) != 2 or min(self.resize) < 1):
            raise LayerlagError("--resize takes a height and a width, as in --resize 112x112.")

    @property
    def changes_pixels(self) -> bool:
        return self.mean is not None or self.scale is not None or self.bgr


def parse_lengths(text: str, flag: str = "--shape", example: str = "1,3,112,112") -> tuple[int, ...]:
    """Reads `1,3,112,112`, `1x3x112x112` and `(1, 3, 112, 112)`. `()` is a scalar's shape."""
    words = [word for word in re.split(r"[\s,;x×*，]+", text.strip().strip("()[]").lower()) if word]
    if not text.strip() or not all(word.isdecimal() and len(word) < 19 for word in words):
        raise LayerlagError(f"{flag} {text} is not a list of positive whole numbers, such as {example}.")
    return tuple(map(int, words))


def parse_factors(text: str, flag: str) -> tuple[float, ...]:
    """Reads one number, or one for each channel. `1/255` is a number too."""
    try:
        fractions = [word.partition("/") for word in re.split(r"[\s,;]+", text.strip().strip("()[]").strip())]
        values = tuple(float(top) / (float(bottom) if slash else 1) for top, slash, bottom in fractions)
    except (ValueError, ZeroDivisionError):
        values = (math.nan,)
    if not all(map(math.isfinite, values)):
        raise LayerlagError(f"{flag} {text} is not a number or a list of numbers, such as 127.5 or 1/255.")
    return values


# The usual frame of a streaming audio model, in audio samples. This is 32 ms at 16 kHz.
_AUDIO_FRAME = 512
# By rank, the shape that an error message suggests.
_EXAMPLES = {1: (128,), 2: (1, 128), 3: (1, 80, 128), 4: (1, 3, 224, 224), 5: (1, 3, 16, 112, 112)}


def fits(shape: Sequence[int], declared: Sequence[int | None] | None) -> bool:
    if declared is None:
        return True
    return len(shape) == len(declared) and all(n in (None, m) for m, n in zip(shape, declared, strict=True))


def format_shape(shape: Sequence[int | None] | None) -> str:
    if shape is None:
        return "any shape"
    return ",".join("?" if length is None else str(length) for length in shape) or "()"


def _spec_named(specs: Sequence[InputSpec], name: str) -> InputSpec:
    for spec in specs:
        if spec.name == name:
            return spec
    raise LayerlagError(
        f"--shape names {name!r}, and the model's inputs are {listed(s.name for s in specs)}."
    )


def stated_shapes(specs: Sequence[InputSpec], shapes: Shapes) -> dict[str, Shape]:
    """The user's shapes by input name, checked against the model."""
    stated: dict[str, Shape] = {}
    for name, shape in _parse_shapes(shapes):
        matches = [_spec_named(specs, name)] if name else _inputs_matching(specs, shape, stated)
        for spec in matches:
            stated[spec.name] = check_size(spec, _with_batch(spec, shape))
    return stated


def inferred_shape(spec: InputSpec, specs: Sequence[InputSpec], known: Mapping[str, Shape]) -> Shape:
    """The shape of an input that has no --shape or value. `known` has the other inputs' shapes."""
    if spec.shape is not None and None not in spec.shape:
        return check_size(spec, tuple(length or 0 for length in spec.shape))
    alike = [known[other.name] for other in specs if other.name in known and other.shape == spec.shape]
    # Reuse the shape of an input that is declared alike. A shape with a 0 belongs to a decoder's empty cache,
    # so only another state input may reuse it.
    alike = [shape for shape in alike if all(shape) or role_of(spec) == "state"]
    if spec.usual_shape or (alike and spec.shape):
        return check_size(spec, spec.usual_shape or alike[0])
    lengths = list(spec.shape or [None, None])
    open_batches = [known[s.name] for s in specs if s.name in known and s.shape and s.shape[0] is None]
    batch = (open_batches[0][0] if open_batches else 0) or 1
    if spec.name.startswith("past_key_values") and spec.shape:  # a decoder's cache starts empty
        return check_size(spec, (lengths[0] or batch, *(length or 0 for length in lengths[1:])))
    if role_of(spec) == "state" and spec.shape:
        lengths = [length or batch for length in lengths]
    elif len(lengths) > 1 or not _is_waveform(spec, specs):
        lengths[0] = lengths[0] or batch
    if _is_waveform(spec, specs):
        lengths[-1] = lengths[-1] or _AUDIO_FRAME
    if None in lengths:
        raise _unknown_shape_error(spec, len(specs) > 1)
    return check_size(spec, tuple(filter(None, lengths)))


class UnknownShape(LayerlagError):
    """Neither the model nor the user gives an input's shape."""


def _unknown_shape_error(spec: InputSpec, needs_name: bool) -> UnknownShape:
    declared = spec.shape or (None,) * 4
    example = _EXAMPLES.get(len(declared), (1,) * len(declared))
    if len(declared) == 4 and declared[3] in (1, 3, 4):
        example = (1, 224, 224, 3)
    flag = format_shape([length or usual for length, usual in zip(declared, example, strict=True)])
    flag = shlex.quote(f"{spec.name}={flag}" if needs_name else flag)
    return UnknownShape(
        f"The model doesn't fix the shape of its input {spec.name} ({format_shape(spec.shape)}). "
        f"Add the one that you use, as in --shape {flag}, or give --input FILE."
    )


def check_size(spec: InputSpec, shape: Shape) -> Shape:
    size = math.prod(length or 1 for length in shape) * spec.dtype.itemsize
    if len(shape) > MAX_RANK or size > MAX_ACTIVATION_BYTES:
        raise LayerlagError(
            f"An input {spec.name} of shape {format_shape(shape)} exceeds the limit of "
            f"{MAX_ACTIVATION_BYTES >> 30} GiB and {MAX_RANK} axes for an activation. Give a smaller --shape."
        )
    return shape


def _is_waveform(spec: InputSpec, specs: Sequence[InputSpec]) -> bool:
    has_rate = any(role_of(other) == "rate" for other in specs)
    return has_rate and role_of(spec) == "signal" and spec.shape is not None and len(spec.shape) <= 3


def _parse_shapes(shapes: Any) -> list[tuple[str, Shape]]:
    if isinstance(shapes, Mapping):
        return [(name, _lengths(shape)) for name, shape in shapes.items()]
    if isinstance(shapes, str):
        name, _, text = shapes.rpartition("=")
        return [(name.strip(), parse_lengths(text))]
    if shapes is None or not len(shapes):
        return []
    if all(isinstance(length, Integral) for length in shapes):
        return [("", _lengths(shapes))]
    return [entry for shape in shapes for entry in _parse_shapes(shape)]


def _lengths(shape: str | Sequence[int]) -> Shape:
    return parse_lengths(shape if isinstance(shape, str) else f"({','.join(map(str, shape))})")


def _inputs_matching(
    specs: Sequence[InputSpec], shape: Shape, stated: Mapping[str, Shape]
) -> list[InputSpec]:
    """The inputs that an unnamed --shape is for. Several may share it, as token ids and their mask do."""
    if len(specs) == 1:
        return list(specs)
    fitting = [spec for spec in specs if spec.name not in stated and fits(shape, spec.shape)]
    matches = [spec for spec in fitting if spec.shape is None or None in spec.shape] or fitting
    if not matches or len({spec.shape for spec in matches}) > 1:
        inputs = listed(f"{spec.name} ({format_shape(spec.shape)})" for spec in specs)
        raise LayerlagError(
            f"--shape {format_shape(shape)} fits {'several' if matches else 'none'} of the model's inputs: "
            f"{inputs}. Name the one that it is for, as in --shape NAME={format_shape(shape)}."
        )
    return matches


def _with_batch(spec: InputSpec, shape: Shape) -> Shape:
    for candidate in (shape, (1, *shape)):
        if fits(candidate, spec.shape):
            return candidate
    raise LayerlagError(
        f"--shape {format_shape(shape)} doesn't fit the input {spec.name}, "
        f"whose shape is {format_shape(spec.shape)}. Give one that agrees with it."
    )
