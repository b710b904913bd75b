"""A module's inputs: the user's own example calls, or files and shapes as for any other model."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from layerlag.diagnose.engines.torch.calling import Arguments, argument_names, call_with, keyword_names, split
from layerlag.diagnose.inputs import ImageOptions, Inputs, Sample, Samples, Shapes, load_samples
from layerlag.diagnose.inputs.sources import sources
from layerlag.diagnose.model.values import InputSpec
from layerlag.kernels.errors import LayerlagError
from layerlag.probes.arrays import as_array


def module_samples(
    module: Any, inputs: Inputs, shape: Shapes, image: ImageOptions, main: str | None = None
) -> tuple[Arguments, Samples]:
    """A list is several examples. A tuple is the arguments of one call.

    With a `main` input, which need not be the first, files are passed by keyword.
    """
    examples = inputs if isinstance(inputs, list) else [inputs]
    if not examples or any(map(_needs_loading, examples)):
        return _loaded(module, inputs, shape, image, main)
    calls, feeds = zip(*(split(module, example, float_dtype(module)) for example in examples), strict=True)
    if any(call != calls[0] for call in calls[1:]):
        raise LayerlagError(
            "The examples differ in more than their tensors. Give each kind a run of its own."
        )
    labels = [f"example {number}" for number in range(1, len(feeds) + 1)] if feeds[1:] else ["the example"]
    return calls[0], Samples([*map(Sample, labels, feeds)], synthetic=False, notes=[])


def _needs_loading(example: Any) -> bool:
    if isinstance(example, Mapping | tuple):
        values = example.values() if isinstance(example, Mapping) else example
        return all(isinstance(value, str | os.PathLike) for value in values)
    return example is None or isinstance(example, str | os.PathLike)


def _loaded(
    module: Any, inputs: Inputs, shape: Shapes, image: ImageOptions, main: str | None
) -> tuple[Arguments, Samples]:
    """`forward` declares no types, and its optional arguments are used only where a file names them."""
    required = [main] if main else argument_names(module)
    found = sources(inputs, [*required, *keyword_names(module)]) if inputs else ()
    given = {name or required[0]: value for source in found for name, value in source.values.items()}
    names = list(dict.fromkeys([*required, *given]))
    specs = [InputSpec(name, _dtype(module, given.get(name), name, name == names[0]), None) for name in names]
    samples = load_samples(specs, inputs or None, shape, image)
    return call_with([], names) if main else call_with(required, names[len(required) :]), samples


def _dtype(module: Any, given: Any, name: str, is_first: bool) -> np.dtype:
    if isinstance(given, np.ndarray) and given.dtype.name in ("bool", "int32", "int64"):
        return np.dtype(given.dtype.name)
    first_layer = next((part for part in module.modules() if [*part.parameters(recurse=False)]), None)
    if given is None and (name == "input_ids" or (is_first and isinstance(first_layer, torch.nn.Embedding))):
        return np.dtype(np.int64)
    return float_dtype(module)


def float_dtype(module: Any) -> np.dtype:
    dtypes = (parameter.dtype for parameter in module.parameters() if parameter.is_floating_point())
    return as_array(torch.empty(0, dtype=next(dtypes, torch.float32))).dtype
