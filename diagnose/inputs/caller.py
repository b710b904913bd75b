"""Records the thread settings of the program that calls layerlag, and its input arrays' memory layouts.

The worker process that runs the model can't see either: it has its own settings, and gets copied arrays.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from layerlag.diagnose.model.values import Shape

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MXNET_CPU_WORKER_NTHREADS",
)


@dataclass(frozen=True)
class ArrayLayout:
    shape: Shape
    dtype: np.dtype
    strides: tuple[int, ...]
    offset: int  # how many bytes the first value lies past a multiple of the item size

    @classmethod
    def of(cls, array: np.ndarray) -> "ArrayLayout":
        return cls(array.shape, array.dtype, array.strides, array.ctypes.data % max(array.itemsize, 1))

    def holding(self, values: np.ndarray) -> np.ndarray:
        """A new array that has this memory layout and contains `values`."""
        reaches = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        start = -sum(min(reach, 0) for reach in reaches) + self.offset
        memory = np.empty(start + sum(max(reach, 0) for reach in reaches) + self.dtype.itemsize, np.uint8)
        array: np.ndarray = np.ndarray(self.shape, self.dtype, memory, start, self.strides)
        array[...] = values.reshape(self.shape)
        return array


@dataclass(frozen=True)
class Caller:
    thread_settings: Mapping[str, int] = field(default_factory=dict)
    layouts: tuple[ArrayLayout, ...] = ()


def observe_caller(inputs: object) -> Caller:
    """Record the settings and layouts. `inputs` is the argument of `diagnose`, in any of its forms."""
    settings = {name: os.environ.get(name, "").partition(",")[0].strip() for name in _THREAD_VARIABLES}
    return Caller(
        {name: int(value) for name, value in settings.items() if value.isdecimal()},
        tuple(dict.fromkeys(ArrayLayout.of(array) for array in _arrays(inputs))),
    )


def _arrays(inputs: object) -> Iterator[np.ndarray]:
    if isinstance(inputs, np.ndarray):
        yield inputs
    elif isinstance(inputs, dict | list | tuple):
        for item in inputs.values() if isinstance(inputs, dict) else inputs:
            yield from _arrays(item)
