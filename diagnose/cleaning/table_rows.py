"""Makes inputs that read the rows of a lookup table, such as an embedding, that cleaning would change.

The user's inputs read only a few rows. Zeroing the tiny values of another row can still change an output: the
model may treat a row of zeros as padding, or normalise a tiny row. To clean a tensor is to zero its values
below a threshold.
"""

import math
from typing import NamedTuple

import numpy as np

from layerlag.diagnose.experiments.check_inputs import CheckInput
from layerlag.diagnose.inputs.samples import role_of
from layerlag.diagnose.model.checkpoint import Tensor
from layerlag.diagnose.model.values import Feeds, InputSpec, Shape
from layerlag.diagnose.subnormals.counted_model import CountedModel
from layerlag.kernels.floatbits import nonzero_below

_MOST_INPUTS = 16


class RowInputs(NamedTuple):
    inputs: list[CheckInput]
    is_complete: bool  # whether they read every row that changes


def is_lookup(operator: str) -> bool:
    return operator.lower().lstrip("_").startswith(("embed", "gather", "index"))


def inputs_for_changed_rows(case: CountedModel, table: Tensor, threshold: float) -> RowInputs:
    """Copies of the user's input whose indices select changed rows, first those that keep the fewest values.

    There are none unless the model uses one of its inputs directly as the indices of the table's rows.
    """
    feeds = case.sample.feeds
    lookups = [item for item in case.run.operators if is_lookup(item.operator) and table.name in item.stored]
    name = next((name for item in lookups for name in item.inputs if name in feeds), None)
    if name is None or feeds[name].dtype.kind not in "iu" or not feeds[name].size or not table.shape:
        return RowInputs([], False)
    indices, values = feeds[name], table.load().reshape(table.shape[0], -1)
    rows = np.flatnonzero(nonzero_below(values, threshold).any(axis=1))
    rows = rows[np.argsort((np.abs(values[rows]) >= threshold).sum(axis=1), kind="stable")]
    groups = [rows[at : at + indices.size] for at in range(0, len(rows), indices.size)]
    chosen = (np.resize(group, indices.shape).astype(indices.dtype) for group in groups[:_MOST_INPUTS])
    unmasked = _without_padding(feeds, indices.shape)
    inputs = [CheckInput(f"the tiny rows of {table.name}", {**unmasked, name: x}, "ordinary") for x in chosen]
    # A lookup with another size of output takes only some of the indices, or selects along another axis.
    reads_all = all(
        name in item.inputs and math.prod(item.shape) == indices.size * values.shape[1] for item in lookups
    )
    return RowInputs(inputs, reads_all and len(groups) <= _MOST_INPUTS)


def _without_padding(feeds: Feeds, shape: Shape) -> Feeds:
    """Makes each mask of this shape keep every position, since a masked row doesn't affect the outputs.

    A mask's nonzero values mark the tokens, except in a padding mask, as torch's layers take.
    """
    return {
        name: np.full_like(x, "pad" not in name.lower())
        if x.shape == shape and role_of(InputSpec(name, x.dtype, shape)) == "mask"
        else x
        for name, x in feeds.items()
    }
