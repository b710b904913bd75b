"""Defines a sample (one array for each model input), guesses each input's role, and makes random values.

A role is what an input is for, such as a mask or a recurrent state. It decides which values suit the input.
"""

import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from layerlag.diagnose.model.values import Feeds, InputSpec, Shape
from layerlag.kernels import floatbits
from layerlag.kernels.fpmode import Flush, flush_mode
from layerlag.kernels.text import encode


@dataclass(frozen=True)
class Feedback:
    """A sequence of calls of a model, in which each call's inputs come from the outputs of the one before."""

    first: Feeds
    steps: int
    # For each input that is a state, the position of the output that gives its next value.
    wiring: Mapping[str, int]
    # Computes the next values of any other changing inputs from a call's inputs and outputs.
    next_inputs: Callable[[Feeds, Sequence[np.ndarray]], Feeds] | None = None


@dataclass(frozen=True)
class Sample:
    """One array for each model input, in the model's dtype, native byte order and C order, and aligned."""

    source: str  # where it came from, such as a file name, for reports
    feeds: dict[str, np.ndarray]
    # By input name, how the user's array differed from what the model takes: its dtype ("float64"),
    # "byte-swapped", "strided", "misaligned", or its layout ("nhwc", "nchw").
    conversions: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # For a model whose outputs are fed back as inputs: the index of this call, and for each call the number
    # of subnormal operations that the hardware counted (None where it is unknown).
    step: int | None = None
    history: tuple[int | None, ...] = ()
    feedback: Feedback | None = None  # the sequence that this call belongs to


@dataclass(frozen=True)
class Samples:
    samples: list[Sample]
    # True where the user gave no input at all.
    synthetic: bool
    notes: list[str]


Role = Literal["rate", "mask", "state", "position", "length", "size", "factor", "index", "signal"]

_BY_NAME: tuple[tuple[Role, str], ...] = (
    ("mask", r"masks?"),
    ("state", r"states?|hidden|cell|caches?|past|memory|^(initial )?[hc][xn]?( in)?$"),
    ("position", r"positions?|pos"),
)
# An input with one of these roles holds a setting or a length, so the name counts only if the input is small.
_SMALL_BY_NAME: tuple[tuple[Role, str], ...] = (
    ("rate", r"sr|sampl(e|ing) ?rate"),
    ("length", r"len|lens|lengths?"),
    ("size", r"shapes?|sizes?"),
    ("factor", r"scales?|factors?|temperature|speed"),
)


def role_of(spec: InputSpec) -> Role:
    """Guesses an input's purpose from its name and type. A "signal" is ordinary data, such as pixels."""
    words = " ".join(re.findall(r"[a-z]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", spec.name).lower()))
    is_small = spec.shape is not None and (
        len(spec.shape) < 2 or (len(spec.shape) == 2 and spec.shape[1] in (1, 2, 3))
    )
    for role, pattern in _SMALL_BY_NAME * is_small + _BY_NAME:
        # Despite its name, a transformer's `hidden_states` is its main input and not a recurrent state.
        if re.search(rf"\b({pattern})\b", words) and "hidden states" not in words:
            return role
    is_wide_integer = spec.dtype.kind in "iu" and spec.dtype.itemsize > 2
    return "index" if is_wide_integer or (spec.table_rows and len(spec.shape or ()) < 4) else "signal"


_SAMPLE_RATE = 16000
# Synthetic token ids stay below this, so that they are valid in nearly any vocabulary whose size is unknown.
_TOKEN_ID_LIMIT = 24


def synthesise(spec: InputSpec, shapes: Mapping[str, Shape]) -> np.ndarray:
    """Makes a value for one input. `shapes` has every input's shape, since this one may hold a length."""
    shape = shapes[spec.name]
    if spec.dtype.hasobject:
        return np.full(shape, "text", object)
    values = _values_for_role(spec, shape, max(shapes.values(), key=lambda other: np.prod(other)))
    return np.array(np.broadcast_to(values, shape), spec.dtype, order="C")


def generate_like(sample: Sample, seed: int, scale: float = 1.0) -> Sample:
    """A new sample whose floats have the mean and spread of `sample`'s, multiplied by `scale`.

    Integer inputs are copied unchanged. So are sizes and factors, if there are other inputs: a tiny `speed`,
    for example, would make a speech model need gigabytes.
    """
    feeds = dict(sample.feeds)
    signals = [name for name, array in feeds.items() if _role(name, array) not in ("factor", "size")]
    with flush_mode(Flush.OFF), np.errstate(all="ignore"):
        for name in signals or sample.feeds:
            if floatbits.is_float((array := feeds[name]).dtype) and array.size:
                feeds[name] = _floats_like(array, _generator(name, seed + 1), scale)
    return Sample(f"generated (seed {seed}, scale {scale:g})", feeds)


def shuffle_integers(feeds: Feeds, seed: int) -> dict[str, np.ndarray]:
    """Shuffles the tokens or integer pixels. Masks, positions and one-dimensional inputs stay in order."""
    return {
        name: _generator(name, seed).permutation(array.ravel()).reshape(array.shape)
        if array.dtype.kind in "iu" and array.ndim > 1 and _role(name, array) in ("index", "signal")
        else array
        for name, array in feeds.items()
    }


def _role(name: str, array: np.ndarray) -> Role:
    return role_of(InputSpec(name, array.dtype, array.shape))


def _floats_like(array: np.ndarray, generator: np.random.Generator, scale: float) -> np.ndarray:
    wide = array.astype(np.float64)
    finite = wide[np.isfinite(wide)]
    if not scale or not finite.size:
        return np.zeros_like(array)
    # Clip to the sample's own range, so that pixels, probabilities and lengths stay valid.
    values = np.clip(generator.normal(finite.mean(), finite.std(), array.shape), finite.min(), finite.max())
    return np.asarray(values * scale).astype(array.dtype)


def _values_for_role(spec: InputSpec, shape: Shape, largest: Shape) -> np.ndarray | int:
    generator, role = _generator(spec.name, 0), role_of(spec)
    if role == "rate":
        return _SAMPLE_RATE
    if role in ("mask", "factor"):
        return 1
    if spec.dtype.kind == "b":
        return 0
    if role == "length":
        return largest[1] if len(largest) > 1 else largest[0] if largest else 1
    if role == "size" and shape[-1:] == (2,) and len(largest) == 4:
        return np.array(largest[1:3] if largest[3] <= 4 else largest[2:])
    if spec.dtype.kind not in "iu" and not spec.table_rows:
        # A recurrent state is usually the output of a tanh, so it lies between -1 and 1.
        if role == "state":
            return np.tanh(generator.normal(0, 0.5, shape))
        return generator.standard_normal(shape, np.float32)
    if role == "signal" and spec.table_rows:
        return generator.integers(0, spec.table_rows, shape)
    if role == "signal":
        return generator.integers(np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max, shape, endpoint=True)
    if role == "position" and shape:
        return np.arange(shape[-1])
    is_segment_ids = any(word in spec.name.lower() for word in ("type", "segment"))
    is_tokens = role == "index" and len(shape) > 1 and not is_segment_ids
    limit = min(spec.table_rows or _TOKEN_ID_LIMIT, _TOKEN_ID_LIMIT)
    # The id 0 is avoided, since it usually means padding.
    return generator.integers(int(limit > 1), limit, shape) if is_tokens else int(role == "size")


def _generator(name: str, seed: int) -> np.random.Generator:
    return np.random.default_rng([zlib.crc32(encode(name)), seed])
