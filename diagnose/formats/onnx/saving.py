"""Writes a Graph as an ONNX file, with its large tensors in an external data file if needed."""

from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import onnx
from onnx import helper, numpy_helper

from layerlag.diagnose.formats.names import Names
from layerlag.diagnose.formats.onnx.contents import read_entries
from layerlag.diagnose.formats.onnx.equal_lengths import declarations
from layerlag.diagnose.formats.onnx.network import as_header, read_skeleton
from layerlag.diagnose.model.graph import Constant, Graph, Producers

# Before this IR version, every initializer had to be listed as an input too.
_LEAST_IR_VERSION = 4
# Small tensors stay in the model, because shape inference can't read shapes or pads from external data.
_LARGEST_INLINE = 4096
_ALIGNMENT = 64


class SideFile:
    """An external data file. Each constant is appended once, so several saved graphs can share weights."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._written = WeakKeyDictionary[Constant, tuple[onnx.TensorProto, int]]()

    def tensor(self, constant: Constant) -> onnx.TensorProto:
        """An unnamed TensorProto that points into this file, or holds the values if they are few."""
        return self._write_once(constant)[0]

    def size(self, graph: Graph) -> int:
        """The total bytes of the graph's constants. Any that are not yet in this file are appended."""
        return sum(self._write_once(constant)[1] for constant in graph.constants.values())

    def _write_once(self, constant: Constant) -> tuple[onnx.TensorProto, int]:
        if constant not in self._written:
            value = constant.load()
            inline = value.nbytes <= _LARGEST_INLINE or value.dtype.kind in "OSU"
            tensor = numpy_helper.from_array(value) if inline else self._append(value)
            self._written[constant] = tensor, value.nbytes
        return self._written[constant]

    def _append(self, value: np.ndarray) -> onnx.TensorProto:
        # ONNX bit-packs some types that NumPy lacks, such as int4, so onnx must encode those.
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


def read_header(path: Path) -> onnx.ModelProto:
    """The model's inputs, outputs and metadata, without nodes or weights, for passing to `save`."""
    return as_header(read_skeleton(path, read_entries(path)))


def save(graph: Graph, header: onnx.ModelProto, path: Path, side: SideFile | None = None) -> None:
    """Write `graph`, with the inputs, outputs and metadata of `header`, which comes from `read_header`.

    If `side` is given, large tensors go into that file, which must be in the same folder as `path`. A model
    over 2 GB needs one.
    """
    model = onnx.ModelProto()
    model.CopyFrom(header)
    model.opset_import.extend(helper.make_opsetid(*entry) for entry in graph.opsets.items())
    needed = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    model.ir_version = max(header.ir_version, needed, _LEAST_IR_VERSION)
    model.functions.extend(graph.functions)
    declared = {value.name for value in header.graph.input}
    nodes = Producers(graph.nodes).needed_for(graph.outputs, given=declared)
    # Each node is named after its original layer, so that a profile of the new file shows familiar names.
    names = Names()
    for node in nodes:
        model.graph.node.append(node.proto)
        model.graph.node[-1].name = names.fresh(node.layer)
    model.graph.value_info.extend(declarations(graph, nodes))
    read = {name for node in nodes for name in node.reads}.union(graph.outputs, graph.optional_inputs)
    for name in filter(read.__contains__, graph.constants):
        constant, tensor = graph.constants[name], model.graph.initializer.add()
        tensor.CopyFrom(side.tensor(constant) if side else numpy_helper.from_array(constant.load()))
        tensor.name = name
        if name in graph.overridable and name not in declared:
            model.graph.input.append(helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))
    path.write_bytes(model.SerializeToString())


def checker_error(path: Path) -> str | None:
    """The error of onnx's full check on the file, or None if it passes."""
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return " ".join(str(error).split())[:200].rstrip(". ")
    return None
