"""Finds the inputs that hold indices into a stored table, as token ids do for an embedding.

A synthetic value for such an input must be a whole number below the table's number of rows. The input's type
doesn't show this, since Keras and MXNet pass token ids as floats.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from layerlag.diagnose.model.network import Model, working_layers
from layerlag.diagnose.model.values import InputSpec


class Use(NamedTuple):
    """A layer that reads the value `source`, and copies its elements to `copies` or looks them up."""

    source: str
    copies: Sequence[str] = ()
    table_rows: int | None = None


def with_table_rows(inputs: Sequence[InputSpec], uses: Iterable[Use]) -> list[InputSpec]:
    """Sets `table_rows` in each input that is looked up. `uses` must be in the order in which layers run."""
    origins = {spec.name: spec.name for spec in inputs}
    rows: dict[str, int] = {}
    for use in uses:
        if origin := origins.get(use.source):
            origins.update(dict.fromkeys(use.copies, origin))
            if use.table_rows:
                rows[origin] = min(use.table_rows, rows.get(origin, use.table_rows))
    return [replace(spec, table_rows=rows.get(spec.name)) for spec in inputs]


def with_native_lookups(model: Model) -> Model:
    """Sets `table_rows` in the inputs of a model that has a `NativeGraph`."""
    assert model.network
    inputs = with_table_rows(model.network.inputs, _native_uses(model))
    return replace(model, network=replace(model.network, inputs=inputs))


def _native_uses(model: Model) -> Iterator[Use]:
    for layer in working_layers(model):
        operation = layer.operation
        if operation.onnx_op not in ("Cast", "Gather", "Reshape") or not operation.reads:
            continue
        first, second = (*operation.reads, "")[:2]
        if operation.op == "EMBEDDING_LOOKUP":  # TFLite puts its indices first
            first, second = second, first
        if tensors := layer.constants.get(first):
            table = max(tensors, key=lambda tensor: tensor.size)  # the others are its quantisation scales
            yield Use(second, table_rows=table.shape[0] if table.shape else None)
        else:
            yield Use(first, operation.writes)
