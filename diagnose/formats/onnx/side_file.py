"""The external data of the ONNX files that layerlag writes."""

from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import onnx
from onnx import helper, numpy_helper

from layerlag.diagnose.model.graph import Constant, Graph

# Shape inference reads shapes, scales and pads, and can't from a side file.
_LARGEST_INLINE = 4096
_ALIGNMENT = 64


class SideFile:
    """It only grows, and takes each constant once, so variants of a model share what they have in common."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._placed = WeakKeyDictionary[Constant, tuple[onnx.TensorProto, int]]()

    def tensor(self, constant: Constant) -> onnx.TensorProto:
        """With no name. A small one holds its values."""
        return self._place(constant)[0]

    def size(self, graph: Graph) -> int:
        """Of all its constants, in bytes."""
        return sum(self._place(constant)[1] for constant in graph.constants.values())

    def _place(self, constant: Constant) -> tuple[onnx.TensorProto, int]:
        if constant not in self._placed:
            value = constant.load()
            inline = value.nbytes <= _LARGEST_INLINE or value.dtype.kind in "OSU"
            self._placed[constant] = (
                numpy_helper.from_array(value) if inline else self._append(value),
                value.nbytes,
            )
        return self._placed[constant]

    def _append(self, value: np.ndarray) -> onnx.TensorProto:
        # ONNX packs some of the types that NumPy itself lacks.
        is_plain = value.dtype.isbuiltin == 1
        data = np.ascontiguousarray(value).data if is_plain else numpy_helper.from_array(value).raw_data
        with self.path.open("ab") as file:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            place = {"location": self.path.name, "offset": file.tell(), "length": file.write(data)}
        return onnx.TensorProto(
            dims=value.shape,
            data_type=helper.np_dtype_to_tensor_dtype(value.dtype),
            data_location=onnx.TensorProto.EXTERNAL,
            external_data=[onnx.StringStringEntryProto(key=key, value=str(at)) for key, at in place.items()],
        )
