"""Runs single nodes in ONNX Runtime, and records the floating-point status flags that each raises.

A `Step` is one operator as the engine runs it, and a `Call` is one run of a step with its inputs and outputs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from layerlag.diagnose.engines.onnx_models import case_model, describe_value, make_model
from layerlag.diagnose.engines.onnxruntime import sessions
from layerlag.diagnose.engines.onnxruntime.engine import SessionInstance
from layerlag.diagnose.engines.protocol import CannotRun, Instance, LayerCase
from layerlag.diagnose.engines.runner import CpuRunner
from layerlag.diagnose.formats.validation import MAX_RANK
from layerlag.diagnose.model.graph import Graph, Node, attribute, subgraphs, values_read
from layerlag.kernels.fpmode import Flags, flags_raised_by

# An array, or whatever else ONNX can pass between nodes: a list of arrays, a list of maps.
Value = Any


@dataclass(frozen=True, eq=False)
class Step:
    node: Node
    constants: frozenset[str]  # the values it reads that are constant
    folded: tuple[Node, ...] = ()  # the later layers that were folded into its weights
    overridable: frozenset[str] = frozenset()  # constants that the file also lists as inputs

    @property
    def layer(self) -> str:
        return self.node.layer

    @property
    def proto(self) -> onnx.NodeProto:
        return self.node.proto

    @cached_property
    def op_type(self) -> str:
        return self.node.op_type

    @cached_property
    def reads(self) -> list[str]:
        return self.node.reads

    @cached_property
    def activations(self) -> list[str]:
        return [name for name in self.reads if name not in self.constants]

    @cached_property
    def writes(self) -> list[str]:
        return self.node.writes

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.proto, name, default)

    def is_constant(self, index: int) -> bool:
        """Whether the engine knows this input's value at load time, and so may fold or rearrange it."""
        return self.proto.input[index] in self.constants - self.overridable


@dataclass(frozen=True)
class Call:
    step: Step
    values: Mapping[str, Value]
    outputs: Mapping[str, Value]
    flags: Flags
    executor: "Executor"  # the executor that ran the step

    def operand(self, index: int) -> Value:
        """The node's input at `index`, or None where it has none."""
        inputs = self.step.proto.input
        return self.values.get(inputs[index]) if index < len(inputs) else None

    @property
    def output(self) -> Value:
        return next(iter(self.outputs.values()), None)

    @property
    def arrays(self) -> list[np.ndarray]:
        """Every tensor that the call reads or writes."""
        return [v for v in (*self.values.values(), *self.outputs.values()) if isinstance(v, np.ndarray)]


class NodeFailed(Exception):
    """The runtime supports the operator, but refused the values that it was given."""


@dataclass(frozen=True)
class Result:
    outputs: dict[str, Value]
    flags: Flags


class _Detail(IntEnum):
    """How much a session is told about its inputs. With less detail, more nodes can share one session.

    Functions and loop bodies need more detail, because the runtime must infer their shapes to load them.
    """

    TYPES = 0
    SHAPES = 1
    AXES = 2  # also the values of short integer inputs, such as axes


class Executor:
    """Runs one node at a time. Weights are fed as inputs, so that similar nodes can share one session."""

    def __init__(self, opsets: Mapping[str, int], functions: Sequence[onnx.FunctionProto] = ()) -> None:
        self.opsets = opsets
        self._functions = functions
        self._sessions: dict[tuple, sessions.Session] = {}
        self._needs: dict[bytes, _Detail] = {}

    def run(self, node: onnx.NodeProto, values: Mapping[str, Value]) -> Result:
        """Raises CannotRun if the runtime lacks the operator, and NodeFailed if it refuses the values."""
        if _has_body(node):  # subgraphs read the outer scope by name
            anonymous, feeds = node, {name: values[name] for name in values_read(node)}
        else:
            anonymous = _without_names(node)
            feeds = {
                slot: values[name] for slot, name in zip(anonymous.input, node.input, strict=True) if name
            }
        operator = anonymous.SerializeToString()
        least = self._needs.get(operator, _Detail.SHAPES if _has_body(node) else _Detail.TYPES)
        errors: list[Exception] = []
        for detail in (detail for detail in _Detail if detail >= least):
            try:
                outputs, flags = self._run(anonymous, operator, feeds, detail)
            except (CannotRun, NodeFailed) as error:
                errors.append(error)
            else:
                self._needs[operator] = detail
                return Result(dict(zip(filter(None, node.output), outputs, strict=True)), flags)
        # Prefer the error of a session that loaded, which is more specific.
        raise next((error for error in errors if isinstance(error, NodeFailed)), errors[-1]) from None

    def call(self, step: Step, values: Mapping[str, Value]) -> Call:
        result = self.run(step.proto, values) if step.writes else Result({}, Flags.NONE)
        return Call(step, values, result.outputs, result.flags, self)

    def _run(
        self, node: onnx.NodeProto, operator: bytes, values: Mapping[str, Value], detail: _Detail
    ) -> tuple[list[Value], Flags]:
        stored = {name: value for name, value in values.items() if detail == _Detail.AXES and _is_axes(value)}
        feeds = {name: value for name, value in values.items() if name not in stored}
        shapes = [getattr(value, "shape", None) for value in values.values() if detail >= _Detail.SHAPES]
        key = operator, *map(_type_of, values.values()), *shapes, *(v.tobytes() for v in stored.values())
        if key not in self._sessions:
            self._sessions[key] = self._session(node, feeds, stored, bool(shapes))
        session = self._sessions[key]
        runs: list[list[Value]] = []  # on aarch64, flags_raised_by runs twice; the first run is kept
        try:
            feeds = {slot: sessions.as_feed(value) for slot, value in feeds.items()}
            flags = flags_raised_by(lambda: runs.append(session.run(None, feeds)))
        except Exception as error:
            if "numpy" in str(error).lower():
                raise CannotRun("it reads or writes a type that can't be passed between layers") from None
            raise NodeFailed(sessions.runtime_message(error)) from None
        return runs[0], flags

    def _session(
        self, node: onnx.NodeProto, feeds: Mapping[str, Value], stored: Mapping[str, Value], with_shapes: bool
    ) -> sessions.Session:
        inputs = [describe_value(name, value, with_shapes) for name, value in feeds.items()]
        tensors = [numpy_helper.from_array(value, name) for name, value in stored.items()]
        try:
            model = make_model([node], inputs, tensors, self.opsets, self._functions)
        except ValueError as error:
            raise CannotRun(str(error)) from None
        return sessions.open_session(model, sessions.session_options(optimise=False, memory_pool=False))


def layer_runner(case: LayerCase, blocked: bool = False) -> CpuRunner:
    """Loads one layer with its weights as constants, so onnxruntime picks the same kernel as in a model.

    With `blocked`, the layer receives its input in the blocked (NCHWc) layout. Raises CannotRun.
    """
    model = case_model(case)
    if blocked:  # a 1×1 MaxPool does no arithmetic, but makes the runtime convert its input to NCHWc
        (node,) = model.graph.node
        pool = onnx.helper.make_node("MaxPool", node.input[:1], ["::blocked"], kernel_shape=[1, 1])
        node.input[0] = pool.output[0]
        model.graph.node.insert(0, pool)
    return CpuRunner.of(SessionInstance(sessions.open_session(model)), case.feeds)


def load_graph(graph: Graph, folder: Path) -> tuple[Instance, dict[str, str]]:
    """Loads a graph in onnxruntime, and also returns its output types. Keep `folder` while it is loaded."""
    path = sessions.write_model(graph, folder)
    session = sessions.open_session(path, sessions.session_options(memory_pool=False))
    return SessionInstance(session), {output.name: output.type for output in session.get_outputs()}


def _is_axes(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.int64 and value.size <= MAX_RANK


def _has_body(node: onnx.NodeProto) -> bool:
    return next(subgraphs(node), None) is not None


def _without_names(node: onnx.NodeProto) -> onnx.NodeProto:
    return onnx.NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        overload=node.overload or None,
        attribute=node.attribute,
        input=[name and f"in{index}" for index, name in enumerate(node.input)],
        output=[name and f"out{index}" for index, name in enumerate(node.output)],
    )


def _type_of(value: Value) -> object:
    if isinstance(value, list):
        return tuple(_type_of(item) for item in value[:1])
    return value.dtype if isinstance(value, np.ndarray) else type(value)
