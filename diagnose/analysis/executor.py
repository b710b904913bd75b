"""Runs single nodes in ONNX Runtime."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from layerlag.diagnose.engines import ort_session
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.graph import subgraphs, values_read
from layerlag.kernels.fpmode import Flags, flags_raised_by

# An array, or whatever else ONNX can pass between nodes: a list of arrays, a list of maps.
Value = Any


class NodeFailed(Exception):
    """The runtime has the operator, and it refused these values."""


@dataclass(frozen=True)
class Result:
    outputs: dict[str, Value]
    flags: Flags


class Executor:
    """Weights go in as inputs, so nodes with the same operator and attributes share one session."""

    def __init__(self, opsets: Mapping[str, int], functions: Sequence[onnx.FunctionProto] = ()) -> None:
        self.opsets = opsets
        self._functions = functions
        self._sessions: dict[tuple, ort_session.Session] = {}
        self._need_shapes: set[bytes] = set()  # they didn't load without, as MatMulNBits with a bias doesn't

    def run(self, node: onnx.NodeProto, values: Mapping[str, Value]) -> Result:
        """Raises CannotRun for an operator that the runtime lacks, and NodeFailed for unfit values."""
        if _has_body(node):  # subgraphs read the outer scope by name
            anonymous, feeds = node, {name: values[name] for name in values_read(node)}
        else:
            anonymous = _without_names(node)
            feeds = {
                slot: values[name] for slot, name in zip(anonymous.input, node.input, strict=True) if name
            }
        session = self._session(anonymous, feeds)
        runs: list[list[Value]] = []  # aarch64 needs a second, flushed run to learn its flags
        try:
            feeds = {slot: ort_session.as_feed(value) for slot, value in feeds.items()}
            flags = flags_raised_by(lambda: runs.append(session.run(None, feeds)))
        except Exception as error:
            if "numpy" in str(error).lower():
                raise CannotRun("it reads or writes a type that can't be passed between layers") from None
            raise NodeFailed(ort_session.runtime_message(error)) from None
        return Result(dict(zip(filter(None, node.output), runs[0], strict=True)), flags)

    def _session(self, node: onnx.NodeProto, feeds: Mapping[str, Value]) -> ort_session.Session:
        operator = node.SerializeToString()
        # A loop sizes its outputs from what the runtime can infer of its body, and that needs shapes.
        with_shapes = _has_body(node) or operator in self._need_shapes
        shapes = [getattr(value, "shape", None) for value in feeds.values()] if with_shapes else []
        key = operator, *(_type_of(value) for value in feeds.values()), *shapes
        if key not in self._sessions:
            inputs = [ort_session.describe_value(name, value, with_shapes) for name, value in feeds.items()]
            options = ort_session.session_options(optimise=False, hoard=False)
            try:
                model = ort_session.make_model([node], inputs, [], self.opsets, self._functions)
            except ValueError as error:
                raise CannotRun(str(error)) from None
            try:
                self._sessions[key] = ort_session.open_session(model, options)
            except CannotRun as error:
                if with_shapes or "ShapeInferenceError" not in str(error):
                    raise
                self._need_shapes.add(operator)
                return self._session(node, feeds)
        return self._sessions[key]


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
