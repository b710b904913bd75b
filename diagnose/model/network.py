"""A model as its file describes it: a checkpoint (the stored tensors), and the network that uses them.

An engine is a runtime that runs models, such as onnxruntime or ncnn. Most networks can be "lowered", which
means converted to a graph of ONNX nodes. The others are described by a `NativeGraph`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from layerlag.diagnose.model.checkpoint import Checkpoint, Tensor
from layerlag.diagnose.model.values import InputSpec, Shape, Skipped
from layerlag.kernels.errors import LayerlagError

if TYPE_CHECKING:
    from onnx import ModelProto

    from layerlag.diagnose.model.graph import Graph


@dataclass(frozen=True)
class NativeLayer:
    """One layer of a `NativeGraph`."""

    name: str
    op: str  # the layer's type, as its format names it
    # The closest ONNX operator, or an empty string. `reads` follows that operator's order of inputs.
    onnx_op: str
    # The names of the layer's operands, which are activations or stored tensors. An omitted one is "".
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    index: int = 0  # the layer's position in the engine's own list
    body: tuple["NativeLayer", ...] = ()  # the layers of a loop or of branches
    epsilon: float = 0.0  # set only for a BatchNorm
    fixed_size: int = 0  # for an ncnn Reshape that states every length, the number of values that it takes


@dataclass(frozen=True)
class NativeGraph:
    """The layers of a TFLite, OpenVINO or ncnn model, which only its own engine can run.

    It records what each layer reads and writes, but not enough to simulate or rewrite the model.
    """

    operations: Sequence[NativeLayer]  # in an order in which they can run
    outputs: Mapping[str, str]  # maps each of the model's outputs to the name in some layer's `writes`
    channel_axis: int  # the axis of the channels in a convolution's activations, where axis 0 is the batch
    skipped: Sequence[Skipped] = ()


def with_bodies(operations: Iterable[NativeLayer]) -> Iterator[NativeLayer]:
    """Yields each layer, preceded by the layers inside it if it is a loop or a branch."""
    for operation in operations:
        yield from with_bodies(operation.body)
        yield operation


def onnx_equivalents(table: Mapping[str, str]) -> dict[str, str]:
    """Maps each of a format's layer types to the closest ONNX operator.

    `table` lists them the other way round, as in {"Conv": "CONV_2D DEPTHWISE_CONV_2D"}.
    """
    return {op: like for like, ops in table.items() for op in ops.split()}


@dataclass(frozen=True)
class Network:
    """A model's structure as read from its file, before the input shapes are known."""

    path: Path
    inputs: Sequence[InputSpec]
    # Builds the graph for the given input shapes. Raises LayerlagError if they or the weights don't fit.
    lower: Callable[[Mapping[str, Shape]], "Graph"]
    # True where the file has no weights, so that the graph gets random ones, from a fixed seed.
    seeded_weights: bool = False
    # The engine of the framework that wrote the file, if that is not the default engine.
    engine: str | None = None
    # An ONNX file's inputs, outputs and metadata, for writing a changed graph with the same interface.
    onnx_header: "ModelProto | None" = None
    # Set if only `engine` can run the model. `lower` then raises.
    native_graph: NativeGraph | None = None

    @classmethod
    def engine_only(
        cls, path: Path, inputs: Sequence[InputSpec], engine: str, native_graph: NativeGraph
    ) -> "Network":
        """A network that has no ONNX form, so that only `engine` can run it."""

        def lower(shapes: Mapping[str, Shape]) -> "Graph":
            raise LayerlagError(
                f"only {engine} runs it, so it has no ONNX graph here. "
                "Export the model that it was converted from to ONNX, and give that."
            )

        return cls(path, inputs, lower, engine=engine, native_graph=native_graph)


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    network: Network | None
    # What the reader had to assume, in sentences for the report.
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class WorkingLayer:
    """A layer of a `NativeGraph` that runs on every inference, unlike one that only prepares weights."""

    operation: NativeLayer
    # For each constant that the layer or its body reads, the stored tensors that it is computed from.
    constants: Mapping[str, Sequence[Tensor]]
    # The layers that compute those constants, such as a cast from float16, in the order in which they run.
    feeders: Sequence[NativeLayer]

    @property
    def stored(self) -> dict[str, Tensor]:
        return {tensor.name: tensor for tensors in self.constants.values() for tensor in tensors}

    @property
    def activations(self) -> list[str]:
        return [name for name in dict.fromkeys(self.operation.reads) if name and name not in self.constants]


def working_layers(model: Model) -> list[WorkingLayer]:
    """Lists the layers that run on every inference, each with the stored tensors that it depends on."""
    assert model.network and model.network.native_graph
    operations, tensors = model.network.native_graph.operations, model.checkpoint.tensors
    sources: dict[str, dict[str, Tensor]] = {name: {name: tensor} for name, tensor in tensors.items()}
    producers: dict[str, set[int]] = {}
    layers = []
    for at, operation in enumerate(operations):
        reads = [name for item in with_bodies([operation]) for name in item.reads if name]
        constants = {name: [*sources[name].values()] for name in reads if name in sources}
        feeders = {index for name in constants for index in producers.get(name, ())}
        layer = WorkingLayer(operation, constants, [operations[index] for index in sorted(feeders)])
        # A layer whose operands are all constant only prepares weights. The exceptions are a loop, a branch,
        # and a layer of an unknown type, which may draw random numbers.
        if reads and not layer.activations and operation.onnx_op and not operation.body:
            sources.update(dict.fromkeys(operation.writes, layer.stored))
            producers.update(dict.fromkeys(operation.writes, feeders | {at}))
        else:
            layers.append(layer)
    return layers
