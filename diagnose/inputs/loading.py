"""Turns the values that given.py has read into samples. A sample has one array for each model input.

An input that the user gives no value for gets a synthetic one. A spec is an input's name, dtype and shape.
"""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from layerlag.diagnose.base.wording import listed
from layerlag.diagnose.inputs import options
from layerlag.diagnose.inputs.fitting import Fitted, could_fit, fit, holds_pixels
from layerlag.diagnose.inputs.given import GivenValues, sources
from layerlag.diagnose.inputs.options import ImageOptions, Inputs, Shapes, UnknownShape, format_shape
from layerlag.diagnose.inputs.samples import Sample, Samples, role_of, synthesise
from layerlag.diagnose.inputs.sizes import SizeSearch, has_open_size
from layerlag.diagnose.model.values import Feeds, InputSpec, Shape, SizeMismatch
from layerlag.kernels.errors import LayerlagError

# An input that is a list of tensors may have up to _MOST_ELEMENTS, and a synthetic one has
# _SYNTHETIC_ELEMENTS.
_MOST_ELEMENTS, _SYNTHETIC_ELEMENTS = 1024, 2


class _PartialSample(NamedTuple):
    label: str
    feeds: Mapping[str, Fitted]


def load_samples(
    specs: Sequence[InputSpec],
    inputs: Inputs = None,
    shapes: Shapes = None,
    image: ImageOptions | None = None,
    check: Callable[[Feeds, float], None] | None = None,
) -> Samples:
    """Makes a sample of each batch in the files or arrays. Values for different inputs share a sample.

    `check` raises SizeMismatch if the model can't run on the arrays that it is given. If there is a `check`,
    any input size that neither the model nor the user fixes is found by trying sizes until one runs. Its
    second argument is a limit on multiply-adds, beyond which it may raise TooMuchWork.
    """
    image = image or ImageOptions()
    specs, inputs = _expand_sequences(specs, inputs)
    stated = options.stated_shapes(specs, shapes)
    by_name = _with_shapes(specs, stated)
    unassigned = [] if inputs is None else sources(inputs, by_name)
    given = [_assign_to_input(source, by_name) for source in unassigned]
    if check:
        return _make_samples_that_run(specs, given, stated, image, check)
    return _make_samples(specs, given, stated, image)


def _with_shapes(specs: Sequence[InputSpec], shapes: Mapping[str, Shape]) -> dict[str, InputSpec]:
    return {spec.name: dataclasses.replace(spec, shape=shapes.get(spec.name, spec.shape)) for spec in specs}


def _make_samples_that_run(
    specs: Sequence[InputSpec],
    given: Sequence[GivenValues],
    stated: Mapping[str, Shape],
    image: ImageOptions,
    check: Callable[[Feeds, float], None],
) -> Samples:
    """Tries the size that the model's file or the user's image has, and searches for another if it fails."""
    values = [item for source in given for item in source.values.items()]
    images = [name for name, value in values if isinstance(value, Path) and not image.resize]
    sized = {*stated, *(name for name, _ in values if name not in images)}
    # An input needs no search if it has the same declared shape as one whose size is known. For example, an
    # attention mask takes the size of the token ids.
    sized_shapes = [spec.shape for spec in specs if spec.name in sized and spec.shape]
    unsized = [s for s in specs if has_open_size(s) and s.name not in sized and s.shape not in sized_shapes]
    if not unsized:
        return _make_samples(specs, given, stated, image)
    arrays = [GivenValues(source.label, own) for source in given if (own := _without(source.values, images))]

    def check_shapes(shapes: Mapping[str, Shape], most_products: float) -> None:
        check(_make_samples(specs, arrays, {**stated, **shapes}, image).samples[0].feeds, most_products)

    search = SizeSearch(unsized, images, image.layout, check_shapes)
    try:
        samples = _make_samples(specs, given, stated, image)
    except UnknownShape:
        pass
    else:
        distinct = {tuple(x.shape for x in item.feeds.values()): item.feeds for item in samples.samples}
        try:
            for feeds in distinct.values():
                check(feeds, math.inf)
        except SizeMismatch as error:
            search.failures[feeds[search.main.name].shape] = error
        else:
            if images or search.main.usual_shape:
                return samples
            note = search.note({spec.name: feeds[spec.name].shape for spec in unsized})
            return dataclasses.replace(samples, notes=[note, *samples.notes])
    samples = _make_samples(specs, given, {**stated, **(found := search.find())}, image)
    return dataclasses.replace(samples, notes=[search.note(found), *samples.notes])


def _without(values: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}


def _make_samples(
    specs: Sequence[InputSpec], given: Sequence[GivenValues], stated: Mapping[str, Shape], image: ImageOptions
) -> Samples:
    by_name = _with_shapes(specs, stated)
    parts = _join([part for source in given for part in _partial_samples(source, by_name, image)])
    samples = [_complete(part, specs, stated) for part in parts or [_PartialSample("synthetic", {})]]
    notes = list(_notes(given, by_name, image))
    if parts and (made_up := [name for name in by_name if any(name not in part.feeds for part in parts)]):
        notes.append(f"No value was given for {listed(made_up)}, so a synthetic one is used.")
    if empty := list(dict.fromkeys(name for sample in samples for name in _empty_inputs(sample, specs))):
        notes.append(f"{listed(empty)} has no values, so the layers that depend only on it did no work.")
    return Samples(samples, not parts, notes)


def _empty_inputs(sample: Sample, specs: Sequence[InputSpec]) -> list[str]:
    """The inputs with no elements. If there are some, and no input has elements, raises LayerlagError.

    States are not listed, since a decoder's cache is meant to start empty.
    """
    empty = [spec.name for spec in specs if not sample.feeds[spec.name].size and role_of(spec) != "state"]
    if empty and not any(value.size for value in sample.feeds.values()):
        raise LayerlagError(
            f"The input {listed(empty)} is empty ({sample.source}), so nothing would be computed. "
            "Give an --input with values, or a --shape with no 0."
        )
    return empty


def _assign_to_input(source: GivenValues, specs: Mapping[str, InputSpec]) -> GivenValues:
    if "" not in source.values:
        return source
    value = source.values[""]
    candidates = [spec for spec in specs.values() if len(specs) == 1 or _could_take(spec, value)]
    exact = [spec for spec in candidates if spec.shape and len(spec.shape) == getattr(value, "ndim", 4)]
    candidates = exact or candidates
    candidates = [spec for spec in candidates if role_of(spec) in ("signal", "index")] or candidates
    if len(candidates) != 1:
        inputs = listed(f"{spec.name} ({format_shape(spec.shape)})" for spec in specs.values())
        raise LayerlagError(
            f"{source.label} fits {'several' if candidates else 'none'} of the model's inputs: "
            f"{inputs or 'it has none'}. Name the one that it is for, as in --input NAME=FILE."
        )
    return dataclasses.replace(source, values={candidates[0].name: value})


def _could_take(spec: InputSpec, value: np.ndarray | Path) -> bool:
    if isinstance(value, np.ndarray):
        return could_fit(value, spec)
    from layerlag.diagnose.inputs.images import takes_images

    return takes_images(spec)


def _partial_samples(
    source: GivenValues, specs: Mapping[str, InputSpec], image: ImageOptions
) -> list[_PartialSample]:
    columns = []
    for name, value in source.values.items():
        feeds = _fit_value(value, specs[name], source.label, image)
        columns.append([_PartialSample(source.label, {name: feed}) for feed in feeds])
    rows = _zip_columns(columns)
    if len(rows) == 1:
        return rows
    return [_PartialSample(f"{row.label}[{n}]", row.feeds) for n, row in enumerate(rows)]


def _fit_value(value: np.ndarray | Path, spec: InputSpec, label: str, image: ImageOptions) -> list[Fitted]:
    if isinstance(value, np.ndarray):
        return fit(value, spec, label, image)
    from layerlag.diagnose.inputs.images import read_image

    item = read_image(value, spec, image)
    batch = item if spec.shape and len(spec.shape) == 3 else item[None]
    return [Fitted(feed.array) for feed in fit(batch, spec, label, ImageOptions())]


def _join(parts: list[_PartialSample]) -> list[_PartialSample]:
    """Joins values for different inputs into samples, such as the nth image with the nth mask.

    Nothing is joined if two parts have sets of inputs that differ but overlap.
    """
    columns = defaultdict(list)
    for part in parts:
        columns[frozenset(part.feeds)].append(part)
    overlap = sum(map(len, columns)) > len(frozenset().union(*columns))
    return parts if overlap else _zip_columns(list(columns.values()))


def _zip_columns(columns: list[list[_PartialSample]]) -> list[_PartialSample]:
    """Joins the nth entry of every list into one sample. A list with one entry is used in every sample."""
    count = max(map(len, columns), default=0)
    if any(len(column) not in (1, count) for column in columns):
        counts = ", ".join(f"{len(column)} for {listed(column[0].feeds)}" for column in columns)
        raise LayerlagError(
            f"The inputs have different numbers of values: {counts}. "
            "Give each input either one value or the same number as the others."
        )
    rows = [[column[index % len(column)] for column in columns] for index in range(count)]
    return [
        _PartialSample(
            " + ".join(dict.fromkeys(p.label for p in row)), {k: v for p in row for k, v in p.feeds.items()}
        )
        for row in rows
    ]


def _complete(part: _PartialSample, specs: Sequence[InputSpec], stated: Mapping[str, Shape]) -> Sample:
    shapes = {**stated, **{name: feed.array.shape for name, feed in part.feeds.items()}}
    for spec in specs:
        if spec.name not in shapes:
            shapes[spec.name] = options.inferred_shape(spec, specs, shapes)
    feeds = {
        s.name: part.feeds[s.name].array if s.name in part.feeds else synthesise(s, shapes) for s in specs
    }
    return Sample(part.label, feeds, {name: f.conversions for name, f in part.feeds.items() if f.conversions})


def _notes(
    given: Sequence[GivenValues], specs: Mapping[str, InputSpec], image: ImageOptions
) -> Iterator[str]:
    values = [(specs[name], value) for source in given for name, value in source.values.items()]
    has_images = any(isinstance(value, Path) for _, value in values)
    has_pixels = has_images or any(holds_pixels(v, spec) for spec, v in values if isinstance(v, np.ndarray))
    if has_images and image.mean is None and image.scale is None:
        yield "Images are fed as pixels of 0 to 255. For another range, add --mean and --scale."
    if image.changes_pixels and not has_pixels:
        yield "--mean, --scale and --bgr had no effect: they apply to images and to uint8 arrays."
    if image.resize and not has_images:
        yield "--resize had no effect: it applies to image files."
    if unused := list(dict.fromkeys(key for source in given for key in source.unused)):
        yield f"The model has no input named {listed(unused)}, so those arrays were not used."


def _expand_sequences(specs: Sequence[InputSpec], inputs: Any) -> tuple[list[InputSpec], Any]:
    """Replaces each input `x` that is a list of tensors by separate inputs `x[0]`, `x[1]` and so on."""
    sequences = {spec.name: spec for spec in specs if spec.is_sequence}
    if not sequences:
        return list(specs), inputs
    given_as_list: set[str] = set()

    def flatten(given: Any) -> Any:
        if isinstance(given, list | tuple):
            return [flatten(item) for item in given]
        if not isinstance(given, Mapping):
            return given
        lists = {
            key: value for key, value in given.items() if key in sequences and isinstance(value, list | tuple)
        }
        given_as_list.update(lists)
        elements = {
            sequences[key].element(index).name: item for key in lists for index, item in enumerate(lists[key])
        }
        return {**{key: value for key, value in given.items() if key not in lists}, **elements}

    def elements_of(spec: InputSpec, count: int) -> list[InputSpec]:
        return [spec.element(index) for index in range(count)] if spec.is_sequence else [spec]

    inputs = flatten(inputs)
    names = dict.fromkeys(part.name for spec in specs for part in elements_of(spec, _MOST_ELEMENTS))
    given = {name for source in (() if inputs is None else sources(inputs, names)) for name in source.values}
    result = []
    for spec in specs:
        fed = [*itertools.takewhile(lambda part: part.name in given, elements_of(spec, _MOST_ELEMENTS))]
        result += fed if fed or spec.name in given_as_list else elements_of(spec, _SYNTHETIC_ELEMENTS)
    return result, inputs
