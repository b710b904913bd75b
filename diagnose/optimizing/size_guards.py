"""Makes the export of a torch module refuse every input size at which it would differ from the module.

A trace freezes each Python value that the module's code read from a tensor (a `Conversion`), and each branch
that it took. If such a value depends on the inputs' data, no export is possible. If it depends only on their
sizes, the export gets a guard: a few nodes that test whether the value has changed, and then raise an error.
The sample is the input that was traced. A test is a value in the graph that shows whether one conversion
still gives what it gave on the sample.
"""

import copy
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import onnx
from onnx import helper, numpy_helper

from layerlag.diagnose.base.wording import listed
from layerlag.diagnose.engines.live_source import Conversion, ModuleExport
from layerlag.diagnose.execution.constants import Constants
from layerlag.diagnose.experiments.check_inputs import Axis
from layerlag.diagnose.inputs import Sample
from layerlag.diagnose.model.graph import Constant, Graph, Node, Producers, rename_values, values_read
from layerlag.diagnose.model.values import Feeds, InputSpec, Shape, shapes_of
from layerlag.kernels.errors import LayerlagError

# An engine's error message shows the name of the node that failed.
_GUARD = "the_export_does_not_hold_for_this_input_size"
_LONGEST = 1 << 20  # the search for a refused length ends here
# The module is traced again only on inputs within one of these limits: in elements, or in times the sample.
_MOST_VALUES_TO_TRACE, _MOST_GROWTH_TO_TRACE = 4096, 4
# These operators' output shapes depend on the values of some inputs: those from this index on.
_FIRST_SHAPE_OPERAND = {
    **dict.fromkeys(("NonZero", "Unique", "NonMaxSuppression", "Range", "ConstantOfShape", "If", "Loop"), 0),
    **dict.fromkeys(("Compress", "Slice", "Reshape", "Expand", "Tile", "Pad", "Resize", "TopK", "OneHot"), 1),
    **dict.fromkeys(("Split", "SplitToSequence"), 1),
}
_LARGEST_SHAPE_OPERAND = 64  # shape inference is given the values of operands of up to this many elements
_LARGEST_VALUE = 1 << 22  # `_SizeArithmetic` computes no tensor with more elements than this

_Shapes = Mapping[str, Shape]


@dataclass(frozen=True)
class _Limit:
    """The length nearest to the sample's that is refused, in one direction."""

    length: int
    cause: Conversion
    is_final: bool  # whether each length that was tried beyond it is refused too


class SizeGuards:
    """Chooses the tests that the guard needs. Raises LayerlagError if a test depends on the inputs' data.

    `groups` are the dynamic axes, in groups whose lengths change together. `trace` exports the module on
    another input.
    """

    def __init__(
        self,
        export: ModuleExport,
        sample: Sample,
        groups: Sequence[Sequence[Axis]],
        trace: Callable[[Feeds], ModuleExport],
    ) -> None:
        self._export, self._sample, self._groups, self._trace = export, sample, groups, trace
        self._shapes = shapes_of(sample.feeds)
        self._arithmetic = _SizeArithmetic(export.graph)
        self._check_reads_no_data()
        self._failures: dict[tuple[Shape, ...], set[str]] = {}
        # A test whose result follows from the weights and the fixed axes can never fail, so it is left out.
        declared = {spec.name: spec.shape or () for spec in export.graph.inputs}
        decided = self._arithmetic.evaluate(export.conversions, declared)
        # The tests that the guard makes, each with the result that it must give.
        self._tests = {
            test: int(bool(conversion.branch))
            for test, conversion in export.conversions.items()
            if decided[test] is None and groups
        }
        self._same_graph_at: list[_Shapes] = [self._shapes]
        for step in (-1, 1):
            for axes in groups:
                while (limit := self._limit(axes, step)) and self._drop_harmless_tests(axes, limit.length):
                    pass

    def accepts(self, feeds: Feeds) -> bool:
        return not self._failing(shapes_of(feeds))

    def why_fixed(self, axes: Sequence[Axis]) -> Conversion | None:
        """The conversion that makes the guard refuse all the other lengths tried for these axes, if any."""
        length = self._length(axes)
        others = [*_lengths_from(length, -1), *_lengths_from(length, 1)]
        is_fixed = all(self._failing(_with_length(self._shapes, axes, other)) for other in others)
        return limit.cause if is_fixed and (limit := self._limit(axes, 1)) else None

    def notes(self) -> list[str]:
        """Which sizes the export refuses, and why."""
        notes, causes = [], set[Conversion]()
        for axes in self._groups:
            low, high = self._limit(axes, -1), self._limit(axes, 1)
            if not (limits := [limit for limit in (low, high) if limit]):
                continue
            if all(limit.is_final for limit in limits):
                bounds = [
                    f"below {low.length + 1:,}" if low else "",
                    f"above {high.length - 1:,}" if high else "",
                ]
                refused = f"lengths {' or '.join(filter(None, bounds))}"
            else:
                refused = f"some lengths, such as {' and '.join(f'{limit.length:,}' for limit in limits)},"
            places = " and at ".join(dict.fromkeys(str(limit.cause) for limit in limits))
            notes.append(
                f"The written model refuses {refused} on axis {axes[0][1]} of {axes[0][0]}: the module's "
                f"code treats those differently, at {places}."
            )
            causes.update(limit.cause for limit in limits)
        if others := {self._export.conversions[test] for test in self._tests} - causes:
            notes.append(
                "The written model refuses sizes at which the module takes another path. "
                f"The module's code reads sizes at {listed(sorted({each.place for each in others}))}."
            )
        return notes

    def graph(self) -> Graph:
        """The export's graph, with the guard on its smallest computed output if any test is needed."""
        graph = self._export.graph
        if self._tests:
            computed = (spec for spec in self._export.outputs if spec.name not in graph.constants)
            smallest = min(computed, key=lambda spec: math.prod(spec.usual_shape or ()))
            graph = _with_guard(graph, self._tests, smallest)
        return replace(graph, nodes=Producers(graph.nodes).needed_for(graph.outputs))

    def _check_reads_no_data(self) -> None:
        conversions = self._export.conversions
        suspects = conversions.keys() & _data_dependent(self._export.graph, through_shapes=True)
        # A suspect is harmless if the input sizes still determine it. For example, the shape of `x[mask]`
        # depends on the data, but the shape of its sum does not.
        results = self._arithmetic.evaluate(suspects, self._shapes)
        if found := next((conversions[x] for x in conversions if x in suspects and results[x] is None), None):
            action = "computes a Python value from" if found.branch is None else "chooses a branch by"
            raise LayerlagError(
                f"{self._export.name} was not optimized: its code {action} the input's data, at {found}. An "
                "export would repeat what happened on the first input, and give wrong outputs on others. "
                "Write that step with tensor operations such as torch.where, or optimize a submodule."
            )

    def _length(self, axes: Sequence[Axis]) -> int:
        name, axis = axes[0]
        return self._shapes[name][axis]

    def _failing(self, shapes: _Shapes) -> list[str]:
        """The tests that give another result for these shapes than for the sample."""
        if (key := tuple(shapes.values())) not in self._failures:
            results = self._arithmetic.evaluate(self._tests, shapes)
            self._failures[key] = {
                test for test, x in results.items() if x is not None and x != self._tests[test]
            }
        return [test for test in self._tests if test in self._failures[key]]

    def _limit(self, axes: Sequence[Axis], step: int) -> _Limit | None:
        """Searches downward from the sample's length if `step` is -1, and upward if it is 1."""

        def failing(length: int) -> list[str]:
            return self._failing(_with_length(self._shapes, axes, length))

        accepted = self._length(axes)
        lengths = _lengths_from(accepted, step)
        for refused in lengths:
            if failing(refused):
                while abs(refused - accepted) > 1:
                    middle = (refused + accepted) // 2
                    accepted, refused = (accepted, middle) if failing(middle) else (middle, refused)
                cause = self._export.conversions[failing(refused)[0]]
                return _Limit(refused, cause, all(map(failing, (max(refused + step, 1), *lengths))))
            accepted = refused
        return None

    def _drop_harmless_tests(self, axes: Sequence[Axis], length: int) -> bool:
        """Drops the tests that fail at this length, if the module's graph is the same there.

        For example, the test `length > 1` has no effect in `length > 1 and mask is None` if there is a mask.
        Two tests might matter only when both fail, so the module is also traced with this length at each size
        where tests were dropped before.
        """
        failing = self._failing(_with_length(self._shapes, axes, length))
        if any(self._export.conversions[test].branch is None for test in failing):
            return False
        combined = (_with_length(shapes, axes, length) for shapes in self._same_graph_at)
        sizes = list({tuple(shapes.values()): shapes for shapes in combined}.values())
        if not all(map(self._has_same_graph, sizes)):
            return False
        self._same_graph_at += sizes
        self._tests = {test: result for test, result in self._tests.items() if test not in failing}
        return True

    def _has_same_graph(self, shapes: _Shapes) -> bool:
        """Whether a trace at these shapes computes the same outputs with no new test. False if too large."""
        values, usual = (sum(map(math.prod, each.values())) for each in (shapes, self._shapes))
        if values > max(_MOST_VALUES_TO_TRACE, _MOST_GROWTH_TO_TRACE * usual):
            return False
        try:
            other = self._trace({name: np.resize(x, shapes[name]) for name, x in self._sample.feeds.items()})
        except LayerlagError:
            return False
        ours, theirs = _fingerprints(self._export.graph), _fingerprints(other.graph)
        new_tests = {theirs[x] for x in other.conversions} - {ours[x] for x in self._export.conversions}
        outputs = [ours[name] for name in self._export.graph.outputs]
        return not new_tests and outputs == [theirs[name] for name in other.graph.outputs]


def _lengths_from(length: int, step: int) -> Iterator[int]:
    """The lengths to try: the next one in the direction `step`, and then ever more distant ones."""
    if step < 0:
        return (each for each in dict.fromkeys((length - 1, length // 2, 1)) if 0 < each < length)
    lengths = (length + 1, *(length * factor for factor in (2, 16, 256)), _LONGEST)
    return iter(sorted({each for each in lengths if length < each <= max(_LONGEST, 2 * length)}))


def _with_length(shapes: _Shapes, axes: Sequence[Axis], length: int) -> _Shapes:
    return {
        name: tuple(length if (name, axis) in axes else n for axis, n in enumerate(shape))
        for name, shape in shapes.items()
    }


def _fingerprints(graph: Graph) -> dict[str, int]:
    """A hash of how each value is computed, which ignores the names of the values on the way."""
    hashes = {spec.name: hash(spec.name) for spec in graph.inputs}
    for name, constant in graph.constants.items():
        hashes[name] = hash(constant.tensor or numpy_helper.from_array(constant.load()).SerializeToString())
    for proto in (node.proto for node in graph.nodes):
        attributes = (entry.SerializeToString() for entry in proto.attribute)
        operands = (hashes.get(name) for name in (*proto.input, *values_read(proto)))
        call = proto.op_type, *attributes, *operands
        hashes.update({name: hash((call, index)) for index, name in enumerate(proto.output) if name})
    return hashes


def _with_guard(graph: Graph, tests: Mapping[str, int], output: InputSpec) -> Graph:
    """Adds the dot product of `zeros(1 + failed tests)` and `[1]` to the output.

    The product is 0 if every test gives its result. Otherwise the lengths differ, and the engine raises an
    error. No optimiser can remove the guard, since the output depends on it. The constant is the MatMul's
    first operand, since a quantiser would take a constant second operand for a layer's weights.
    """
    nodes = [replace(node, proto=copy.deepcopy(node.proto)) for node in graph.nodes]
    for node in nodes:
        rename_values(node.proto, {output.name: "guard.unguarded"})
    element_type = helper.np_dtype_to_tensor_dtype(output.dtype)
    add = "Or" if output.dtype == bool else "Add"
    protos = [
        helper.make_node("Concat", ["guard.one", *tests], ["guard.results"], axis=0),
        helper.make_node("Sub", ["guard.results", "guard.expected"], ["guard.errors"]),
        helper.make_node("Abs", ["guard.errors"], ["guard.counts"]),
        helper.make_node("ReduceSum", ["guard.counts"], ["guard.length"]),
        helper.make_node("ConstantOfShape", ["guard.length"], ["guard.zeros"]),
        helper.make_node("MatMul", ["guard.vector", "guard.zeros"], ["guard.sum"]),
        helper.make_node("Cast", ["guard.sum"], ["guard.zero"], to=element_type),
        helper.make_node(add, ["guard.unguarded", "guard.zero"], [output.name]),
    ]
    constants = {
        "guard.one": Constant(np.ones(1, np.int64).copy),
        "guard.expected": Constant(np.array([0, *tests.values()], np.int64).copy),
        "guard.vector": Constant(np.ones(1, "f").copy),
    }
    guard = [Node(_GUARD, "SizeGuard", proto) for proto in protos]
    return replace(graph, nodes=[*nodes, *guard], constants={**graph.constants, **constants})


def _data_dependent(graph: Graph, through_shapes: bool) -> set[str]:
    """The values that may differ between two inputs of the same size.

    `through_shapes` adds those that are computed from a shape that depends on data, as NonZero's does.
    """
    values, shapes = {spec.name for spec in graph.inputs}, set[str]()
    for proto in (node.proto for node in graph.nodes):
        read = values_read(proto)
        shape_operands = proto.input[_FIRST_SHAPE_OPERAND.get(proto.op_type, len(proto.input)) :]
        if through_shapes and (shapes.intersection(read) or values.intersection(shape_operands)):
            shapes.update(filter(None, proto.output))
        if (shapes if proto.op_type in ("Shape", "Size") else values).intersection(read):
            values.update(filter(None, proto.output))
    return values


class _SizeArithmetic:
    """Computes the values of a graph that depend only on its inputs' sizes, without running the model."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._producers = graph, Producers(graph.nodes)
        self._constants, self._data = Constants(graph.constants), _data_dependent(graph, through_shapes=False)

    def evaluate(
        self, names: Collection[str], shapes: Mapping[str, tuple[int | None, ...]]
    ) -> dict[str, np.ndarray | None]:
        """The named values for inputs of these shapes, or None for each that the shapes don't determine."""
        from onnx.reference import ReferenceEvaluator  # slow to import, and only exports need it

        opset = self._graph.opsets[""]
        types = {spec.name: _tensor_type(spec.dtype, shapes[spec.name]) for spec in self._graph.inputs}

        @cache
        def value(name: str) -> np.ndarray | None:
            if name in self._constants:
                return self._constants.value(name)
            if name in self._data or (node := self._producers.of(name)) is None:
                return None
            proto, first = node.proto, node.proto.input[0]
            if proto.op_type == "Shape" and not proto.attribute:
                lengths = _lengths(types.get(first))
                return None if lengths is None or None in lengths else np.array(lengths, np.int64)
            source = self._producers.of(first)
            if proto.op_type == "Gather" and source and source.proto.op_type == "Shape":
                with suppress(TypeError, IndexError):  # one length can be known where the others are open
                    lengths = _lengths(types.get(source.proto.input[0]))
                    return np.array(np.array(lengths, object)[value(proto.input[1])], np.int64)
            if _size(types.get(name)) > _LARGEST_VALUE:
                return None
            operands = {each: value(each) for each in values_read(proto)}
            if any(operand is None for operand in operands.values()):
                return None
            with suppress(Exception), np.errstate(all="ignore"):  # an operator may refuse these sizes
                (result,) = ReferenceEvaluator(proto, {"": opset}).run([name], operands)
                return np.asarray(result)
            return None

        for proto in (node.proto for node in self._producers.needed_for(names)):
            read = values_read(proto)
            for name in filter(self._constants.__contains__, read):
                types[name] = _tensor_type(self._constants.spec(name).dtype, self._constants.shape(name))
            small = {name: value(name) for name in read if _size(types.get(name)) <= _LARGEST_SHAPE_OPERAND}
            known = {name: numpy_helper.from_array(x) for name, x in small.items() if x is not None}
            with suppress(Exception):  # the shape then stays unknown
                schema = onnx.defs.get_schema(proto.op_type, opset)
                given = {name: types[name] for name in read}
                types.update(onnx.shape_inference.infer_node_outputs(schema, proto, given, known))
        return {name: value(name) for name in names}


def _tensor_type(dtype: np.dtype, shape: tuple[int | None, ...]) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), shape)


def _lengths(kind: onnx.TypeProto | None) -> list[int | None] | None:
    if kind is None or not kind.tensor_type.HasField("shape"):
        return None
    return [axis.dim_value if axis.HasField("dim_value") else None for axis in kind.tensor_type.shape.dim]


def _size(kind: onnx.TypeProto | None) -> float:
    """The number of values, which is infinite where it is unknown."""
    lengths = _lengths(kind)
    return math.inf if lengths is None else math.prod(math.inf if n is None else n for n in lengths)
