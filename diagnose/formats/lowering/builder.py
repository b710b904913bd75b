"""Assembles the layers of an MXNet or Caffe model into one graph of ONNX nodes.

To lower a layer is to translate it into ONNX nodes, and a rule is a function that lowers one type of layer. A
layer that can't be lowered is skipped, and so is every layer that depends on it.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from layerlag.diagnose.base.wording import listed
from layerlag.diagnose.formats.lowering.layer import (
    FLOAT32,
    OPSET,
    LayerBuilder,
    Parameter,
    Unsupported,
    Value,
    Weights,
    format_shape,
)
from layerlag.diagnose.formats.names import Names
from layerlag.diagnose.formats.validation import MalformedField
from layerlag.diagnose.model.checkpoint import Checkpoint
from layerlag.diagnose.model.graph import Constant, Graph, Node
from layerlag.diagnose.model.values import InputSpec, Shape, SizeMismatch, Skipped
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.floatbits import is_float


@dataclass(frozen=True)
class CannotLower:
    """A placeholder for a value that is not computed.

    A layer that reads it is skipped, with the reason "depends on {origin}".
    """

    origin: str


Operand = Value | Parameter | CannotLower
Rule = Callable[[LayerBuilder], Value | Sequence[Value]]


class GraphBuilder:
    """Builds a graph from layers that are added in topological order.

    `stored` holds the weights, under the names that the graph uses. If it is None, the weights are seeded
    random values.
    """

    def __init__(self, path: Path, stored: Checkpoint | None, shapes: Mapping[str, Shape]) -> None:
        self._path = path
        self._stored = stored
        self._weights = Weights(stored.tensors if stored else None)
        self._value_names = Names()
        self._layer_names = Names()
        self._nodes: list[Node] = []
        self._constants: dict[str, Constant] = {}
        self._skipped: list[Skipped] = []
        self._inputs_of_skipped: list[Value] = []
        self.inputs = {
            name: Value(self._value_names.fresh(name), tuple(shape)) for name, shape in shapes.items()
        }

    def add(
        self, name: str, op: str, operands: Sequence[Operand], rule: Rule | Unsupported, has_weights: bool
    ) -> Sequence[Value] | CannotLower:
        """Lower one layer by `rule`, or skip it, and return its outputs."""
        ready = [operand for operand in operands if not isinstance(operand, CannotLower)]
        layer = LayerBuilder(self._layer_names.fresh(name or op), op, ready, self._weights, self._value_names)
        if isinstance(rule, Unsupported):
            return self._skip(layer, str(rule), has_weights)
        for operand in operands:
            if isinstance(operand, CannotLower):
                self._skip(layer, f"depends on {operand.origin}", has_weights)
                return operand
        try:
            result = rule(layer)
        except Unsupported as reason:
            return self._skip(layer, str(reason), has_weights)
        except MalformedField as error:
            raise error.in_layer(self._path, layer.name, layer.op) from None
        except (ValueError, IndexError, ArithmeticError) as error:
            self._check_weights()
            raise SizeMismatch(
                f"{self._path}: with {self._describe_inputs()}, layer {layer.name} ({layer.op}) can't run: "
                f"{error}. Give the size that the model was made for with --shape, or check the graph file."
            ) from error
        outputs = [result] if isinstance(result, Value) else list(result)
        if not layer.nodes:  # emit Identity, so that a layer that changes nothing still appears in the report
            outputs = [v if v.name in layer.constants else layer.emit("Identity", v) for v in outputs]
        self._nodes += layer.nodes
        self._constants.update(layer.constants)
        return outputs

    def finish(self, results: Sequence[Operand]) -> Graph:
        """Return the graph.

        Its outputs are those of `results` that are computed, followed by the computed inputs of skipped
        layers, so that everything before a skipped layer still runs.
        """
        self._check_weights()
        computed = {name for node in self._nodes for name in node.proto.output}
        wanted = [value.name for value in (*results, *self._inputs_of_skipped) if isinstance(value, Value)]
        outputs = list(dict.fromkeys(name for name in wanted if name in computed))
        if not outputs:
            cause = f": at {self._skipped[0].layer}, {self._skipped[0].reason}" if self._skipped else ""
            raise LayerlagError(
                f"{self._path} has no layer that can run{cause}. "
                "`layerlag scan` checks the weights without running them."
            )
        inputs = [InputSpec(value.name, FLOAT32, value.shape) for value in self.inputs.values()]
        read = {name for node in self._nodes for name in node.proto.input}
        constants = {name: constant for name, constant in self._constants.items() if name in read}
        return Graph(self._nodes, constants, inputs, outputs, {"": OPSET}, skipped=self._skipped)

    def _skip(self, layer: LayerBuilder, reason: str, has_weights: bool) -> CannotLower:
        self._skipped.append(Skipped(layer.name, reason, has_weights))
        self._inputs_of_skipped += [operand for operand in layer.operands if isinstance(operand, Value)]
        return CannotLower(f"{layer.name}, which is skipped")

    def _describe_inputs(self) -> str:
        return ", ".join(f"{name} of {format_shape(value.shape)}" for name, value in self.inputs.items())

    def _check_weights(self) -> None:
        missing, misshapen = listed(self._weights.missing), listed(self._weights.misshapen.values())
        if self._stored is None or not (missing or misshapen):
            return
        other_graph = "the graph that these weights were trained with, using --graph"
        if not missing:
            raise SizeMismatch(
                f"With {self._describe_inputs()}, the layers in {self._path} don't fit the weights in "
                f"{self._stored.path}: {misshapen}. Most often the model was made for another input size. "
                f"Give that size with --shape, or name {other_graph}.",
                self._weights.excess,
            )
        also = f"; with {self._describe_inputs()}, {misshapen}" if misshapen else ""
        raise LayerlagError(
            f"{self._stored.path} does not match the graph in {self._path}: it lacks {missing}{also}. "
            f"Name {other_graph}."
        )


def output_of(layer: str, outputs: Sequence[Operand] | CannotLower, index: int) -> Operand:
    """Return a layer's output number `index`. Some outputs, such as a pooling mask, are not lowered."""
    if isinstance(outputs, CannotLower):
        return outputs
    if index < len(outputs):
        return outputs[index]
    return CannotLower(f"output {index} of {layer}, which is not computed")


def notes_on_unused_tensors(graph: Path, checkpoint: Checkpoint | None, read: Container[str]) -> list[str]:
    """Return a note for the report if the graph has no layer for some of the stored tensors.

    Usually such tensors belong to a head that only training used. But a graph file that was cut off between
    two layers looks the same and still runs, so the user should know.
    """
    if not checkpoint or not (unread := [name for name in checkpoint.tensors if name not in read]):
        return []
    return [
        f"{graph.name} has no layer for {len(unread):,} of the {len(checkpoint.tensors):,} stored tensors, "
        f"starting with {unread[0]}, so they were not run."
    ]


def notes_on_weights(stored: Checkpoint | None) -> list[str]:
    if stored is None:
        return [
            "The graph has no weights, so it ran on seeded random ones. That shows its layout and speed, "
            "but not whether trained weights make subnormals."
        ]
    widths = {tensor.dtype.name for tensor in stored.tensors.values() if is_float(tensor.dtype)} - {"float32"}
    return [f"Its {' and '.join(sorted(widths))} weights were run in float32."] if widths else []
