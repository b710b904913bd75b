"""What a symbol and its weights reveal about the shapes of its inputs."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from layerlag.diagnose.formats.lowering.weights import FLOAT32
from layerlag.diagnose.formats.mxnet.lowering.linear import is_channels_last
from layerlag.diagnose.formats.mxnet.lowering.rules import BINARY, RULES, SHAPE_KEEPING
from layerlag.diagnose.formats.mxnet.lowering.symbol import Symbol, SymbolNode
from layerlag.diagnose.formats.mxnet.lowering.variables import CONVOLUTIONS, LOSSES, Kind
from layerlag.diagnose.model.values import InputSpec, Shape

OpenShape = tuple[int | None, ...]


def input_specs(
    symbol: Symbol, kinds: dict[str, Kind], shape_of: Callable[[SymbolNode], Shape | None]
) -> list[InputSpec]:
    """The inputs of the layers that can run. `shape_of` gives a weight's shape, where it is known."""
    demands = _demands(symbol, shape_of)
    specs = {}
    for index in _variables_read(symbol, kinds):
        node = symbol.nodes[index]
        if kinds[node.name] is Kind.INPUT:
            required, flat = demands[index].get("shape"), demands[index].get("flat")
            specs[node.name] = InputSpec(node.name, FLOAT32, required, _usual_shape(node, required, flat))
    return list(specs.values())


def _usual_shape(node: SymbolNode, required: OpenShape | None, flat: OpenShape | None) -> Shape | None:
    declared: Shape = ()
    with suppress(ValueError):
        declared = node.options.integers("__shape__", ())
    if len(declared) > 1 and min(declared[1:]) > 0:
        # A declared batch of images is the one used in training.
        return (1 if len(declared) > 3 or declared[0] < 1 else declared[0], *declared[1:])
    return (1, flat[1]) if flat and flat[1] and not required else None


def _variables_read(symbol: Symbol, kinds: dict[str, Kind]) -> list[int]:
    runs: list[bool] = []
    read: set[int] = set()
    for node in symbol.nodes:
        sources = [source for source, _ in (node.inputs[:1] if node.op in LOSSES else node.inputs)]
        if node.is_variable:
            runs.append(kinds[node.name] is not Kind.LABEL)
            continue
        runs.append(node.op in RULES and all(runs[source] for source in sources))
        read.update(sources if runs[-1] else ())
    return sorted(index for index in read if symbol.nodes[index].is_variable)


def _demands(
    symbol: Symbol, shape_of: Callable[[SymbolNode], Shape | None]
) -> dict[int, dict[str, OpenShape]]:
    """Carries each layer's demand on its input back through the layers that keep or transpose a shape.

    A "shape" is required. A "flat" one is the simplest of the many that a dense layer would flatten.
    """
    demands: dict[int, dict[str, OpenShape]] = defaultdict(dict)
    for index in reversed(range(len(symbol.nodes))):
        node = symbol.nodes[index]
        if not node.inputs:
            continue
        sources = [source for source, _ in node.inputs]
        if node.op in SHAPE_KEEPING or node.op in BINARY:
            broadcasts = node.op.startswith(("broadcast", "_npi")) or node.op in SHAPE_KEEPING
            for source in sources[:1] if broadcasts else sources:
                demands[source].update(demands[index])
            continue
        weight = shape_of(symbol.nodes[sources[1]]) if len(sources) > 1 else None
        with suppress(ValueError, IndexError):  # lowering reports a malformed layer, by name
            demands[sources[0]].update(_demand_of(node, weight, demands[index]))
    return demands


def _demand_of(node: SymbolNode, weight: Shape | None, after: dict[str, OpenShape]) -> dict[str, OpenShape]:
    if node.op in (*CONVOLUTIONS, "Deconvolution"):
        last, image = is_channels_last(node.options), (None,) * len(node.options.integers("kernel"))
        channels = None
        if weight and node.op == "Deconvolution":
            channels = weight[0]
        elif weight:
            channels = weight[-1 if last else 1] * node.options.integer("num_group", 1)
        return {"shape": (None, *image, channels) if last else (None, channels, *image)}
    if node.op == "FullyConnected" and weight:
        return {"flat": (None, weight[1])}
    if node.op in ("Flatten", "flatten") and "flat" in after:
        return {"flat": after["flat"]}
    on_output = after.get("shape")
    if on_output and node.op == "transpose":
        order = [axis % len(on_output) for axis in node.options.integers("axes")]
        return {"shape": tuple(on_output[order.index(axis)] for axis in range(len(on_output)))}
    if on_output and node.op in ("Pad", "pad", "Pooling"):
        return {"shape": on_output}
    return {}
