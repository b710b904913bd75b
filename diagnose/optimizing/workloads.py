"""Chooses the input sizes at which `optimize` times a model. A gain at one size can be a loss at another.

The sample is the user's first input. An open axis is one whose length the model does not fix. In the
functions below, `batch` lists the open batch axis of each input. Each item of `groups` lists other open axes
that are resized together, such as the sequence axes of the token ids and of their mask.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from layerlag.diagnose.experiments.check_inputs import STRIDE, Axis, CheckInput, open_axes, resized
from layerlag.diagnose.inputs import Sample
from layerlag.diagnose.model.values import Feeds, InputSpec, shapes_of

MOST_GIVEN_SIZES = 8
# The small input's sequences shrink to a quarter, but not below _SHORT_SEQUENCE. The large input's grow to
# at most _LONG_SEQUENCE or twice their length, whichever is more. An image's sides are halved and doubled.
_SHORT_SEQUENCE, _LONG_SEQUENCE, _LARGE_BATCH = 8, 128, 16
# An input is not worth timing as the small one unless the user's has this many times as many values.
_LEAST_SHRINKING = 1.5

Lengths = Mapping[Axis, int]


def of_each_size(inputs: Sequence[CheckInput]) -> list[CheckInput]:
    """Drops each input that has the same shapes as an earlier one."""
    firsts: dict[tuple, CheckInput] = {}
    for each in inputs:
        firsts.setdefault(tuple(shapes_of(each.feeds).items()), each)
    return [*firsts.values()]


def evenly_spread(inputs: Sequence[CheckInput]) -> list[CheckInput]:
    """The first input, and others from the smallest to the largest: at most MOST_GIVEN_SIZES in all."""
    others = sorted(inputs[1:], key=lambda each: _values(each.feeds))
    places = np.linspace(0, len(others) - 1, min(len(others), MOST_GIVEN_SIZES - 1)).round()
    return [inputs[0], *(others[int(place)] for place in places)]


def small_inputs(specs: Sequence[InputSpec], sample: Sample) -> Iterator[CheckInput]:
    """Alternatives for the small input. The caller uses the first that the model accepts."""
    batch, groups = open_axes(specs, sample.feeds)
    lengths = dict.fromkeys(batch, 1)
    for axes in groups:
        n = _length(sample, axes)
        shorter = n // 2 if _is_image(sample, axes) else max(n // 4, _SHORT_SEQUENCE)
        shorter = shorter if n % STRIDE or shorter < STRIDE else shorter - shorter % STRIDE
        lengths |= dict.fromkeys(axes, min(n, max(shorter, 1)))
    for each in _alternatives(sample, lengths, batch, groups):
        if _LEAST_SHRINKING * _values(each.feeds) <= _values(sample.feeds):
            yield each


def large_inputs(specs: Sequence[InputSpec], sample: Sample, growth: float) -> Iterator[CheckInput]:
    """Alternatives for the large input, which aims for up to `growth` times the sample's number of values.

    Lengths are doubled round-robin, each up to its own limit: first the last group (usually the sequence, or
    an image's width), then the batch, then the other groups. The first doubling ignores `growth`. So does the
    last alternative, which doubles only the batch.
    """
    batch, groups = open_axes(specs, sample.feeds)
    turns = [axes for axes in (*groups[-1:], batch, *groups[:-1]) if axes]
    lengths = given = {axis: _length(sample, axes) for axes in turns for axis in axes}
    for axes in turns * _LONG_SEQUENCE.bit_length():
        n, now = _length(sample, axes), lengths[axes[0]]
        limit = (
            _LARGE_BATCH if axes is batch else max(2 * n, 0 if _is_image(sample, axes) else _LONG_SEQUENCE)
        )
        longer = lengths | dict.fromkeys(axes, min(2 * now, limit))
        is_first = lengths == given
        if 0 < now < limit and (is_first or _values(sample.feeds, longer) <= growth * _values(sample.feeds)):
            lengths = longer
    yield from _alternatives(sample, lengths, batch, groups)
    if batch and (n := _length(sample, batch)):  # for a model that refuses longer sequences or larger images
        yield resized(sample, dict.fromkeys(batch, 2 * n))


def _alternatives(
    sample: Sample, lengths: Lengths, batch: Sequence[Axis], groups: Sequence[Sequence[Axis]]
) -> Iterator[CheckInput]:
    """Yields the sample resized to `lengths`, and then two fallbacks that resize fewer of its axes.

    One resizes only the batch and the last group, and the other only the batch. An input is skipped if it has
    the shapes of the sample or of an earlier one.
    """
    changed = {axis: n for axis, n in lengths.items() if n != _length(sample, [axis])}
    choices = [*lengths], [*batch, *(groups[-1] if groups else ())], batch
    for axes in dict.fromkeys(frozenset(axes).intersection(changed) for axes in choices):
        if axes:
            yield resized(sample, {axis: changed[axis] for axis in axes})


def _length(sample: Sample, axes: Sequence[Axis]) -> int:
    name, axis = axes[0]
    return sample.feeds[name].shape[axis]


def _is_image(sample: Sample, axes: Sequence[Axis]) -> bool:
    return sample.feeds[axes[0][0]].ndim >= 4


def _values(feeds: Feeds, lengths: Lengths | None = None) -> int:
    """The number of values in the feeds, if the axes in `lengths` had those lengths."""
    return sum(
        math.prod((lengths or {}).get((name, axis), n) for axis, n in enumerate(value.shape))
        for name, value in feeds.items()
    )
