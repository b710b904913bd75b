"""Types that describe a model's inputs, and the layers that could not run.

They are not in graph.py so that they can be used without importing onnx, which is slow.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from layerlag.kernels.errors import LayerlagError

Shape = tuple[int, ...]
Feeds = Mapping[str, np.ndarray]  # the arrays for one run of a model, by input name


@dataclass(frozen=True)
class InputSpec:
    """A model input as its file declares it.

    `shape` is None if the rank is unknown, and holds None for each unknown length.
    """

    name: str
    dtype: np.dtype
    shape: tuple[int | None, ...] | None
    # The shape that the file suggests, if it allows other shapes too.
    usual_shape: Shape | None = None
    # True for a list of such tensors. Each element is fed separately, under the name that `element` gives.
    is_sequence: bool = False
    # If the input holds indices into stored tables, the number of rows in the smallest of them.
    table_rows: int | None = None

    def element(self, index: int) -> "InputSpec":
        return replace(self, name=f"{self.name}[{index}]", is_sequence=False)


class SizeMismatch(LayerlagError):
    """A layer can't run on an input of this shape.

    `excess` is the number of values that the layer got, divided by the number that it needs, or 1 if that is
    unknown. `depends_on_size` is false if a larger or smaller image would not help, because the layer got the
    wrong number of channels.
    """

    def __init__(self, message: str, excess: float = 1.0, depends_on_size: bool = True) -> None:
        super().__init__(message)
        self.excess, self.depends_on_size = excess, depends_on_size


class TooMuchWork(LayerlagError):
    """A trial run of an input size was stopped, because it passed its limit of multiply-adds."""


@dataclass(frozen=True)
class Skipped:
    """A layer that was left out, because it can't run or depends on one that can't."""

    layer: str
    reason: str
    has_weights: bool


def shapes_of(feeds: Feeds) -> dict[str, Shape]:
    return {name: value.shape for name, value in feeds.items()}
