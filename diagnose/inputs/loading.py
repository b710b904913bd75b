"""From the user's inputs and shapes to samples that the model can run."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from layerlag.diagnose.base.wording import listed
from layerlag.diagnose.inputs.fitting import Fitted, could_fit, fit, holds_pixels
from layerlag.diagnose.inputs.options import ImageOptions, Inputs, Shapes
from layerlag.diagnose.inputs.roles import role_of
from layerlag.diagnose.inputs.samples import Sample, Samples
from layerlag.diagnose.inputs.sequences import as_elements
from layerlag.diagnose.inputs.shapes import inferred_shape, spelt, stated_shapes
from layerlag.diagnose.inputs.sources import GivenValues, sources
from layerlag.diagnose.inputs.synthetic import synthesise
from layerlag.diagnose.model.values import InputSpec, Shape
from layerlag.kernels.errors import LayerlagError


class _Part(NamedTuple):
    """Some or all of one sample's inputs."""

    label: str
    feeds: Mapping[str, Fitted]


def load_samples(
    specs: Sequence[InputSpec],
    inputs: Inputs = None,
    shapes: Shapes = None,
    image: ImageOptions | None = None,
) -> Samples:
    """Each file or array is a sample, except that those for different inputs are joined into one."""
    image = image or ImageOptions()
    specs, inputs = as_elements(specs, inputs)
    stated = stated_shapes(specs, shapes)
    narrowed = {
        spec.name: dataclasses.replace(spec, shape=stated.get(spec.name, spec.shape)) for spec in specs
    }
    given = (
        [_with_name(source, narrowed) for source in sources(inputs, narrowed)] if inputs is not None else []
    )
    parts = _joined([part for source in given for part in _parts(source, narrowed, image)])
    samples = [_completed(part, specs, stated) for part in parts or [_Part("synthetic", {})]]
    notes = list(_notes(given, narrowed, image))
    if parts and (made_up := [name for name in narrowed if any(name not in part.feeds for part in parts)]):
        notes.append(f"No value was given for {listed(made_up)}, so a synthetic one is used.")
    if empty := list(dict.fromkeys(name for sample in samples for name in _empty_inputs(sample, specs))):
        notes.append(f"{listed(empty)} has no values, so the layers that read only that did no work.")
    return Samples(samples, not parts, notes)


def _empty_inputs(sample: Sample, specs: Sequence[InputSpec]) -> list[str]:
    """Leaves out a decoder's cache, which is rightly empty at its first step."""
    empty = [spec.name for spec in specs if not sample.feeds[spec.name].size and role_of(spec) != "state"]
    if empty and not any(value.size for value in sample.feeds.values()):
        raise LayerlagError(
            f"The input {listed(empty)} is empty ({sample.source}), so nothing would be computed. "
            "Give an --input with values, or a --shape with no 0."
        )
    return empty


def _with_name(source: GivenValues, specs: Mapping[str, InputSpec]) -> GivenValues:
    if "" not in source.values:
        return source
    value = source.values[""]
    takers = [spec for spec in specs.values() if len(specs) == 1 or _could_take(spec, value)]
    exact = [spec for spec in takers if spec.shape and len(spec.shape) == getattr(value, "ndim", 4)]
    takers = exact or takers
    takers = [spec for spec in takers if role_of(spec) in ("signal", "index")] or takers
    if len(takers) != 1:
        inputs = listed(f"{spec.name} ({spelt(spec.shape)})" for spec in specs.values()) or "it has none"
        raise LayerlagError(
            f"{source.label} fits {'several' if takers else 'none'} of the model's inputs: {inputs}. "
            "Name the one that it is for, as in --input NAME=FILE."
        )
    return dataclasses.replace(source, values={takers[0].name: value})


def _could_take(spec: InputSpec, value: np.ndarray | Path) -> bool:
    if isinstance(value, np.ndarray):
        return could_fit(value, spec)
    from layerlag.diagnose.inputs.images import takes_images

    return takes_images(spec)


def _parts(source: GivenValues, specs: Mapping[str, InputSpec], image: ImageOptions) -> list[_Part]:
    columns = [
        [_Part(source.label, {name: feed}) for feed in _feeds(value, specs[name], source.label, image)]
        for name, value in source.values.items()
    ]
    rows = _zipped(columns)
    return rows if len(rows) == 1 else [_Part(f"{row.label}[{n}]", row.feeds) for n, row in enumerate(rows)]


def _feeds(value: np.ndarray | Path, spec: InputSpec, label: str, image: ImageOptions) -> list[Fitted]:
    if isinstance(value, np.ndarray):
        return fit(value, spec, label, image)
    from layerlag.diagnose.inputs.images import read_image

    item = read_image(value, spec, image)
    batch = item if spec.shape and len(spec.shape) == 3 else item[None]
    return [Fitted(feed.array) for feed in fit(batch, spec, label, ImageOptions())]


def _joined(parts: list[_Part]) -> list[_Part]:
    """Parts for different inputs make samples together. Where any two overlap, each stands alone."""
    columns = defaultdict(list)
    for part in parts:
        columns[frozenset(part.feeds)].append(part)
    overlap = sum(map(len, columns)) > len(frozenset().union(*columns))
    return parts if overlap else _zipped(list(columns.values()))


def _zipped(columns: list[list[_Part]]) -> list[_Part]:
    """The nth of each column together. A column of one goes with every row."""
    count = max(map(len, columns), default=0)
    if any(len(column) not in (1, count) for column in columns):
        counts = ", ".join(f"{len(column)} for {listed(column[0].feeds)}" for column in columns)
        raise LayerlagError(
            f"The inputs have different numbers of values: {counts}. Give each one, or as many."
        )
    rows = [[column[index % len(column)] for column in columns] for index in range(count)]
    return [
        _Part(
            " + ".join(dict.fromkeys(p.label for p in row)), {k: v for p in row for k, v in p.feeds.items()}
        )
        for row in rows
    ]


def _completed(part: _Part, specs: Sequence[InputSpec], stated: Mapping[str, Shape]) -> Sample:
    shapes = {**stated, **{name: feed.array.shape for name, feed in part.feeds.items()}}
    for spec in specs:
        if spec.name not in shapes:
            shapes[spec.name] = inferred_shape(spec, specs, shapes)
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
