"""The inputs on which two models are compared: the user's own, and others that real data could hold.

A sample is one set of the user's inputs. An open axis is one whose length the model does not fix.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from layerlag.diagnose.base import wording
from layerlag.diagnose.inputs import Sample, generate_like, shuffle_integers
from layerlag.diagnose.inputs.samples import Role, role_of
from layerlag.diagnose.model.values import Feeds, InputSpec, Shape, shapes_of
from layerlag.kernels import floatbits

Axis = tuple[str, int]  # an input's name, and one of its axes
# "given" inputs are the user's own, and "ordinary" ones resemble those.
# "extreme" ones are finite, with another scale or distribution.
Kind = Literal["given", "ordinary", "extreme", "empty", "nan", "infinity"]

_SEED = 1000
# A factor of 255 is the usual mistake in scaling pixels.
_SCALES = {"an input of zeros": 0.0, "an input 255× larger": 255.0, "an input 255× smaller": 1 / 255}
_MOST_AXIS_GROUPS = _MOST_NONFINITE_INPUTS = 4
# A network that merges feature maps of several resolutions needs lengths divisible by its total stride.
STRIDE = 32
# A sequence is also tried at the length _LONG, lowered to keep its number of values and its batch × length
# within the other two limits, but at least doubled.
# An image's side is only doubled, as attention over more pixels fills memory.
_LONG, _MOST_LONG_VALUES, _MOST_LONG_POSITIONS = 1024, 1 << 20, 4096


@dataclass(frozen=True, eq=False)
class CheckInput:
    name: str  # for a report
    feeds: Feeds
    kind: Kind = "given"
    scale: float = 1.0  # the magnitude of its values, relative to the user's
    # The model is called `steps` times. `state` maps an input's name to the index of the output that it gets
    # from the call before.
    state: Mapping[str, int] = field(default_factory=dict)
    steps: int = 1

    @property
    def is_finite(self) -> bool:
        return self.kind not in ("nan", "infinity")

    @property
    def size(self) -> str:
        return wording.size_of(shapes_of(self.feeds))


def given_inputs(samples: Sequence[Sample]) -> list[CheckInput]:
    return [CheckInput(sample.source, sample.feeds) for sample in samples]


def other_values(sample: Sample) -> list[CheckInput]:
    """Finite inputs with the sample's shapes. An input that would only repeat another is left out."""
    generator, floats = np.random.default_rng(_SEED), _data_inputs(sample.feeds)

    def drawn_from(choices: Mapping[str, Sequence[float]]) -> Feeds:
        drawn = {name: generator.choice(choices[name], x.shape) for name, x in floats.items()}
        return {**sample.feeds, **{name: np.asarray(x, floats[name].dtype) for name, x in drawn.items()}}

    ends = {name: (x[np.isfinite(x)].min(), x[np.isfinite(x)].max()) for name, x in floats.items()}
    fresh = shuffle_integers(generate_like(sample, _SEED).feeds, _SEED)
    candidates = [
        CheckInput("a generated input", fresh, "ordinary"),
        CheckInput("other tokens", _other_tokens(sample.feeds, generator), "ordinary"),
        *(
            CheckInput(name, generate_like(sample, seed, scale).feeds, "extreme", scale)
            for seed, (name, scale) in enumerate(_SCALES.items(), _SEED + 1)
        ),
        CheckInput("values at the ends of the sample's range", drawn_from(ends), "extreme"),
        CheckInput("an input of zeros and ones", drawn_from(dict.fromkeys(floats, (0, 1))), "extreme"),
    ]
    distinct = given_inputs([sample])
    for new in candidates:
        if not any(
            all(np.array_equal(x, old.feeds[key]) for key, x in new.feeds.items()) for old in distinct
        ):
            distinct.append(new)
    return distinct[1:]


def nonfinite_values(sample: Sample) -> list[CheckInput]:
    """The sample with one NaN, and with one infinity, in each of its first few float data inputs in turn."""
    values: dict[Kind, float] = {"nan": math.nan, "infinity": math.inf}
    found = []
    for name, array in [*_data_inputs(sample.feeds).items()][:_MOST_NONFINITE_INPUTS]:
        for kind, value in values.items():
            changed = array.copy()
            changed[tuple(length // 2 for length in array.shape)] = value
            label = f"one {'NaN' if kind == 'nan' else kind} in {name}"
            found.append(CheckInput(label, {**sample.feeds, name: changed}, kind))
    return found


def other_sizes(
    specs: Sequence[InputSpec], sample: Sample, growth: float = math.inf, few: bool = False
) -> Iterator[Iterator[CheckInput]]:
    """Yields groups of alternative inputs. The caller uses the first in each group that the model accepts.

    An open axis is tried longer, at an odd length, shorter, far longer, at 1 and at 0; a batch at n + 2, 1
    and 0. Here n is the sample's length. "Far longer" is at most max(2, `growth`) × n.
    With `few`, a batch grows only to n + 1, and "longer" is tried only if "far longer" is refused.
    """
    batch, groups = open_axes(specs, sample.feeds)
    for axes in filter(None, (batch, *groups)):
        name, axis = axes[0]
        n = sample.feeds[name].shape[axis]
        kinds: list[Sequence[int]] = [(n + 1 if few else n + 2,)]
        if axes is not batch:
            x = sample.feeds[name]
            room = min(
                _MOST_LONG_VALUES * n // max(x.size, 1), _MOST_LONG_POSITIONS // (len(x) if batch else 1)
            )
            longest = max(2 * n, min(_LONG, room) if x.ndim < 4 else 0)
            while longest > n * growth and longest > 2 * n:
                longest = max(longest // 2, 2 * n)
            far = [length for length in (longest >> by for by in range(5)) if length > n + STRIDE]
            longer, odd, shorter = (n + STRIDE, 2 * n, n + 8), (n + 5, n + 1), (n // 2, n - STRIDE)
            kinds = [(*far, *longer), odd, shorter] if few else [longer, odd, shorter, far]
        for lengths in kinds:
            yield _at_lengths(sample, axes, [length for length in lengths if 1 < length != n])
        yield from (_at_lengths(sample, axes, [length]) for length in (1, 0) if length != n)


def open_axes(specs: Sequence[InputSpec], feeds: Feeds) -> tuple[list[Axis], list[list[Axis]]]:
    """The axes that hold the batch, and the other open axes in groups that probably must change together."""
    declared = {spec.name: spec.shape for spec in specs}
    free = {
        name: [axis for axis in range(value.ndim) if (shape := declared.get(name)) is None or not shape[axis]]
        for name, value in feeds.items()
    }
    size = next(
        (feeds[name].shape[0] for name, axes in free.items() if 0 in axes and feeds[name].ndim > 1), 0
    )
    batch = [(name, axes[0]) for name, axes in free.items() if axes and feeds[name].shape[axes[0]] == size]
    groups = defaultdict[tuple[int, int], list[Axis]](list)
    for name, axes in free.items():
        for axis in (axis for axis in axes if (name, axis) not in batch):
            # Equal lengths in different inputs go together, as tokens and their mask do. The height and
            # the width of one square image stay apart.
            repeats = feeds[name].shape[axis + 1 :].count(feeds[name].shape[axis])
            groups[feeds[name].shape[axis], repeats].append((name, axis))
    return batch, [*groups.values()][:_MOST_AXIS_GROUPS]


def resized(sample: Sample, lengths: Mapping[Axis, int]) -> CheckInput:
    """An input with these lengths on these axes. Floats are redrawn and tokens shuffled, so items differ."""
    feeds = {
        name: _tile_to(name, x, tuple(lengths.get((name, i), n) for i, n in enumerate(x.shape)))
        for name, x in sample.feeds.items()
    }
    # An input such as `input_lengths` states the length of a sequence, and must change with that sequence.
    new_lengths = {sample.feeds[name].shape[axis]: n for (name, axis), n in lengths.items() if axis}
    for name, x in feeds.items():
        if x.size and x.dtype.kind in "iu" and _role(name, x) == "length" and x.max() in new_lengths:
            feeds[name] = np.full_like(x, new_lengths[x.max()])
    seed = _SEED + max(lengths.values())
    fresh = shuffle_integers(generate_like(Sample("", feeds), seed).feeds, seed)
    if "input_ids" in fresh:
        fresh["input_ids"] = _with_end_token(fresh["input_ids"], sample.feeds)
    changed = next(x.shape for name, x in feeds.items() if x.shape != sample.feeds[name].shape)
    return CheckInput(wording.shape(changed), fresh, "ordinary" if all(lengths.values()) else "empty")


def _with_end_token(tokens: np.ndarray, sample: Feeds) -> np.ndarray:
    """Puts the sample's last token at the end of each text and nowhere else, as a tokenizer does.

    BART's classifier, for one, refuses a batch whose texts have different numbers of end tokens.
    """
    given = sample["input_ids"]
    if given.ndim != 2 or not (given.size and tokens.size):
        return tokens
    mask = sample.get("attention_mask", given[:0])
    text = given[0][mask[0] != 0] if mask.shape == given.shape and mask[0].any() else given[0]
    tokens = np.where(tokens == text[-1], text[0], tokens)
    tokens[:, -1] = text[-1]
    return tokens


def _at_lengths(sample: Sample, axes: Collection[Axis], lengths: Sequence[int]) -> Iterator[CheckInput]:
    return (resized(sample, dict.fromkeys(axes, length)) for length in lengths)


def _tile_to(name: str, value: np.ndarray, shape: Shape) -> np.ndarray:
    if not value.size or 0 in shape:
        return np.zeros(shape, value.dtype)
    for axis, length in enumerate(shape):
        value = np.take(value, range(length), axis, mode="wrap")
    if value.ndim == 2 and len(value) > 1 and _role(name, value) == "mask":
        value[-1, (shape[1] + 1) // 2 :] = 0  # masks half of the last item, as padding does in a real batch
    return value


def _other_tokens(feeds: Feeds, generator: np.random.Generator) -> Feeds:
    """Draws other token ids, up to the highest in `feeds`, since higher ones may not be in the vocabulary."""
    return {
        name: generator.integers(0, max(x.max(), 0), x.shape, x.dtype, endpoint=True)
        if x.size and x.ndim > 1 and _role(name, x) == "index"
        else x
        for name, x in feeds.items()
    }


def _data_inputs(feeds: Feeds) -> dict[str, np.ndarray]:
    """The float inputs that hold data, unlike a mask or a setting such as a voice's speed."""
    return {
        name: x
        for name, x in feeds.items()
        if floatbits.is_float(x.dtype) and _role(name, x) in ("signal", "state") and np.isfinite(x).any()
    }


def _role(name: str, value: np.ndarray) -> Role:
    return role_of(InputSpec(name, value.dtype, value.shape))
