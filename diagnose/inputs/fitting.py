"""Converts a user's array to the shape, layout and dtype of a model input, and records each change."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from layerlag.diagnose.inputs.options import ImageOptions, check_size, fits, format_shape
from layerlag.diagnose.model.values import InputSpec
from layerlag.kernels import floatbits
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.fpmode import Flush, flush_mode


class Fitted(NamedTuple):
    array: np.ndarray
    conversions: tuple[str, ...] = ()  # how the user's array differed, such as "float64" or "nhwc"


def could_fit(array: np.ndarray, spec: InputSpec) -> bool:
    """Whether an array that the user gave without an input name could be meant for this input."""
    floats_for_integers = floatbits.is_float(array.dtype) and spec.dtype.kind in "biu"
    return not floats_for_integers and _as_batches(array, spec, ImageOptions()) is not None


def fit(array: np.ndarray, spec: InputSpec, source: str, options: ImageOptions) -> list[Fitted]:
    """Convert the array to one batch, or to several if it holds more items than the model's batch size."""
    if not array.size and not fits(array.shape, spec.shape):
        raise LayerlagError(f"{source} is an empty array. Give one with values.")
    if not (arranged := _as_batches(array, spec, options)):
        raise LayerlagError(
            f"{source} has the shape {format_shape(array.shape)}, and the input {spec.name} takes "
            f"{format_shape(spec.shape)}. Give an array of that shape."
        )
    batches, layout = arranged
    check_size(spec, batches.shape[1:])
    if options.changes_pixels and holds_pixels(array, spec):
        batches = _normalise_batches(batches, spec, options)
    conversions = (*_memory_conversions(array, spec), *layout)
    return [Fitted(cast(batches[index, ...], spec, source), conversions) for index in range(len(batches))]


def holds_pixels(array: np.ndarray, spec: InputSpec) -> bool:
    return array.dtype == np.uint8 and array.ndim > 1 and (spec.shape is None or len(spec.shape) in (3, 4))


def cast(array: np.ndarray, spec: InputSpec, source: str) -> np.ndarray:
    drops_imaginary_part = array.dtype.kind == "c" and spec.dtype.kind != "c"
    if (array.dtype.kind in "OSU") != spec.dtype.hasobject or drops_imaginary_part:
        raise LayerlagError(
            f"{source} holds {array.dtype} values, and the input {spec.name} takes {spec.dtype}."
        )
    with flush_mode(Flush.OFF), np.errstate(all="ignore"):
        result = np.require(array, spec.dtype, ["C", "A", "E"])
        if spec.dtype.kind in "biu":
            lost = not np.array_equal(result, array)
        else:
            lost = floatbits.is_float(spec.dtype) and bool((np.isfinite(array) > np.isfinite(result)).any())
    if lost:
        raise LayerlagError(
            f"{source} has values that the input {spec.name}, which is {spec.dtype}, can't hold. "
            f"Save it as {spec.dtype}."
        )
    return result


def _memory_conversions(array: np.ndarray, spec: InputSpec) -> Iterator[str]:
    if array.dtype.name != spec.dtype.name:
        yield array.dtype.name
    if not array.dtype.isnative:
        yield "byte-swapped"
    if not array.flags.c_contiguous:
        yield "strided"
    if not array.flags.aligned:
        yield "misaligned"


def _as_batches(
    array: np.ndarray, spec: InputSpec, options: ImageOptions
) -> tuple[np.ndarray, tuple[str, ...]] | None:
    """Splits the array into batches that fit the input, along a new first axis. Returns None if it can't.

    The second result names the array's original layout if it had to be transposed, and is otherwise empty.
    """
    declared = spec.shape
    if declared is None:
        return array[None], ()
    interpretations = list(_interpretations(array, declared, options))
    for candidate, layout in interpretations:
        if fits(candidate.shape, declared):
            return candidate[None], layout
    batch = declared[0] if len(declared) > 1 else None
    for candidate, layout in interpretations:
        if batch and fits(candidate.shape, (None, *declared[1:])):
            if len(candidate) == 1:
                return np.repeat(candidate, batch, axis=0)[None], layout
            if len(candidate) % batch == 0:
                return candidate.reshape(-1, batch, *candidate.shape[1:]), layout
    return (array, ()) if array.ndim and fits(array.shape[1:], declared) else None


def _interpretations(
    array: np.ndarray, declared: tuple[int | None, ...], options: ImageOptions
) -> Iterator[tuple[np.ndarray, tuple[str, ...]]]:
    """Yields the array with added or transposed axes, in each way that may fit, the likeliest first."""
    if array.size == 1 and len(declared) < 2:
        yield array.reshape((1,) * len(declared)), ()
    missing = len(declared) - array.ndim
    if missing not in (0, 1, 2):
        return
    full = array.reshape((1,) * missing + array.shape)
    if len(declared) != 4:
        yield full, ()
        return
    layout = (options.layout or "").lower()
    from_nhwc, from_nchw = (full.transpose(0, 3, 1, 2), ("nhwc",)), (full.transpose(0, 2, 3, 1), ("nchw",))
    first_is_colour, last_is_colour = full.shape[1] <= 4, full.shape[3] <= 4
    # Try what --layout says first, because an input with no fixed lengths would accept the wrong layout too.
    if layout == "nchw" and last_is_colour and not first_is_colour:
        yield from_nhwc
    if layout == "nhwc" and first_is_colour and not last_is_colour:
        yield from_nchw
    yield full, ()
    if last_is_colour:
        yield from_nhwc
    if first_is_colour:
        yield from_nchw
    # Try the array as grey images with no channel axis, unless it could be a single colour image.
    if missing == 1 and not (last_is_colour and None in declared[1:]):
        yield array[:, None], ()
        yield array[..., None], ()


def _normalise_batches(batches: np.ndarray, spec: InputSpec, options: ImageOptions) -> np.ndarray:
    from layerlag.diagnose.inputs.images import image_layout, normalise

    one_batch = InputSpec(spec.name, spec.dtype, batches.shape[1:])
    if batches.ndim < 4 or image_layout(one_batch, options).channels_last:
        return normalise(batches, options)
    return np.moveaxis(normalise(np.moveaxis(batches, -3, -1), options), -1, -3)
