"""Inputs that are lists of tensors. The elements of `x` are inputs of their own, `x[0]`, `x[1]` and so on."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from layerlag.diagnose.inputs.sources import sources
from layerlag.diagnose.model.values import InputSpec

_MOST_ELEMENTS = 1024
_SYNTHETIC_ELEMENTS = 2


def as_elements(specs: Sequence[InputSpec], inputs: Any) -> tuple[list[InputSpec], Any]:
    """The specs with as many elements as `inputs` gives, and `inputs` with its lists taken apart."""
    sequences = {spec.name: spec for spec in specs if spec.is_sequence}
    if not sequences:
        return list(specs), inputs
    listed: set[str] = set()

    def apart(given: Any) -> Any:
        if isinstance(given, list | tuple):
            return [apart(item) for item in given]
        if not isinstance(given, Mapping):
            return given
        lists = {
            key: value for key, value in given.items() if key in sequences and isinstance(value, list | tuple)
        }
        listed.update(lists)
        elements = {
            sequences[key].element(index).name: item for key in lists for index, item in enumerate(lists[key])
        }
        return {**{key: value for key, value in given.items() if key not in lists}, **elements}

    def spread(spec: InputSpec, count: int) -> list[InputSpec]:
        return [spec.element(index) for index in range(count)] if spec.is_sequence else [spec]

    inputs = apart(inputs)
    names = dict.fromkeys(part.name for spec in specs for part in spread(spec, _MOST_ELEMENTS))
    given = {name for source in (() if inputs is None else sources(inputs, names)) for name in source.values}
    result = []
    for spec in specs:
        fed = [*itertools.takewhile(lambda part: part.name in given, spread(spec, _MOST_ELEMENTS))]
        result += fed if fed or spec.name in listed else spread(spec, _SYNTHETIC_ELEMENTS)
    return result, inputs
