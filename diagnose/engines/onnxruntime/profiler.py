"""Reads the time of each node of ONNX Runtime's optimised graph, and credits it to one of the user's layers.

The profiler's own overhead is measured and subtracted. A product is a convolution or a matrix product.
"""

import json
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from layerlag.diagnose.base.staging import scratch_folder
from layerlag.diagnose.engines.onnx_models import describe_value, make_model
from layerlag.diagnose.engines.onnxruntime import sessions
from layerlag.diagnose.engines.protocol import EngineNode, Profile
from layerlag.diagnose.model import operators
from layerlag.diagnose.model.graph import Graph, Node, standard_op, values_read
from layerlag.kernels.text import decode
from layerlag.probes.timing import cpu_stopwatch

_SUFFIX = "_kernel_time"
_IDLE_NODES, _IDLE_RUNS = 32, 8

_BLOCKED_NAME = re.compile(r"(.*?)(_bn|_mul)?_nchwc(_token_\d+)?", re.DOTALL)
# The runtime computes float16 in float32, and puts this before the name of each value that it widens.
_WIDENED = "InsertedPrecisionFreeCast_"
_NUMBERED = re.compile(r"(_token_\d+)+$")
_MOVERS = operators.VIEWS | {"Transpose"}
_CONVERSIONS = ("Cast", "ReorderInput", "ReorderOutput", "Transpose")
_PRODUCTS = operators.PRODUCTS | {"FusedConv", "FusedGemm", "FusedMatMul"}


@dataclass(frozen=True)
class ProfilerOverhead:
    """The seconds that a node takes when it has almost no work."""

    recorded: float  # as the profile shows it
    profiled: float  # as measured with the profiler on
    dispatch: float  # as measured with the profiler off
    call: float  # the time to start a run, once for all its nodes


def start_profiling(options: Any, folder: Path) -> None:
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")


def node_seconds(session: sessions.Session, nodes: Sequence[onnx.NodeProto], runs: int) -> dict[str, float]:
    """Each node's seconds per run, estimated from the last `runs` runs.

    This ends the profiling. Nodes that have no name are given the names that the profile uses for them.
    """
    idle, durations, operators = profiler_overhead(), defaultdict(list), {}
    for event, inner in _outermost(session):
        name = event["name"].removesuffix(_SUFFIX)
        durations[name].append(event["dur"] / 1e6 - idle.recorded - inner * (idle.profiled - idle.dispatch))
        operators[name] = event["args"]["op_name"]
    spare = defaultdict(list)
    named = {node.name for node in nodes}
    for name in reversed([name for name in operators if name not in named]):
        spare[operators[name]].append(name)
    for node in (node for node in nodes if not node.name and spare[node.op_type]):
        node.name = spare[node.op_type].pop()
    # Noise only ever adds time, so take the lower quartile.
    observed = {name: sorted(each[-runs:]) for name, each in durations.items()}
    return {name: max(each[len(each) // 4], idle.dispatch / 2) for name, each in observed.items()}


@cache
def profiler_overhead() -> ProfilerOverhead:
    """Measures the overhead on a chain of Add nodes that each add a single number."""
    feeds = {"0": np.zeros((1, 1, 1, 1), np.float32)}
    chain = [helper.make_node("Add", [str(at), "0"], [str(at + 1)], str(at)) for at in range(_IDLE_NODES)]

    def open_chain(length: int, options: Any) -> sessions.Session:
        inputs = [describe_value("0", feeds["0"], with_shape=True)]
        return sessions.open_session(make_model(chain[:length], inputs, [], {"": 17}), options)

    def quickest(session: sessions.Session) -> float:
        return min(cpu_stopwatch(lambda: session.run(None, feeds))() for _ in range(_IDLE_RUNS))

    options = sessions.session_options(optimise=False)
    call = quickest(open_chain(1, options))
    with scratch_folder() as folder:
        start_profiling(options, folder)
        profiled = quickest(session := open_chain(_IDLE_NODES, options))
        recorded = sorted(event["dur"] / 1e6 for event, _ in _outermost(session))
    # The profile rounds to whole microseconds, so a trimmed mean is more precise than a median.
    typical = statistics.fmean(recorded[: len(recorded) * 3 // 4])
    each, plain = (max(seconds - call, 1e-9) / _IDLE_NODES for seconds in (profiled, quickest(session)))
    return ProfilerOverhead(typical, each, plain, call)


def _outermost(session: sessions.Session) -> list[tuple[Any, int]]:
    """The events of the main graph's nodes, each with the number of nodes that ran in its subgraphs."""
    events = json.loads(decode(Path(session.end_profiling()).read_bytes()), strict=False)
    found: list[tuple[Any, int]] = []
    for event in (each for each in events if each.get("cat") == "Node" and each["name"].endswith(_SUFFIX)):
        inner = 0
        while found and found[-1][0]["ts"] > event["ts"]:  # an event is written when it ends
            inner += 1 + found.pop()[1]
        found.append((event, inner))
    return found


class Attribution:
    """Matches optimised nodes with the original ones, through the value names that survive optimisation."""

    def __init__(self, graph: Graph, optimised: Sequence[onnx.NodeProto]) -> None:
        self._optimised = optimised
        self._by_name = {node.proto.name: node for node in graph.nodes}
        # The original node that writes each value. Nodes that read only constants never run, so are left out.
        self._producers: dict[str, Node] = {}
        inputs = {spec.name for spec in graph.inputs}
        for node in graph.nodes:
            if any(name in inputs or name in self._producers for name in values_read(node.proto)):
                self._producers.update(dict.fromkeys(filter(None, node.proto.output), node))
        self._order = {name: index for index, name in enumerate(self._by_name)}
        self._writers = {name: node for node in optimised for name in node.output}
        self._readers = {name: node for node in reversed(optimised) for name in node.input}
        self._owners: dict[str, str] = {}  # the layer that does each original node's work

    def profile(self, seconds: Mapping[str, float]) -> Profile:
        anchors = {node.name: anchor for node in self._optimised if (anchor := self._anchor(node))}
        self._owners = {anchor.proto.name: anchor.layer for anchor in anchors.values()}
        expanded = self._expansions(anchors)
        self._owners |= {original.proto.name: original.layer for original in expanded.values()}
        for node in self._optimised:
            anchor = anchors.get(node.name)
            if anchor and node.op_type != anchor.proto.op_type and not node.name.endswith("_nchwc"):
                self._claim_upstream(anchor, {name.removeprefix(_WIDENED) for name in node.input})
        own = {name: anchor.layer for name, anchor in (anchors | expanded).items()}
        layers = self._with_conversions(own)
        nodes = [
            EngineNode(n.name, n.op_type, seconds.get(n.name, 0.0), layers.get(n.name), n.name not in own)
            for n in self._optimised
        ]
        totals: defaultdict[str, float] = defaultdict(float)
        for timed in (timed for timed in nodes if timed.name in own):
            totals[own[timed.name]] += timed.seconds
        return Profile(dict(totals), self._fusions(totals), nodes)

    def _anchor(self, node: onnx.NodeProto) -> Node | None:
        """Returns the node's anchor: the node of the original graph that its time is credited to."""
        if _is_conversion(node):
            return None
        if node.name in self._by_name:
            return self._by_name[node.name]
        # A node that the runtime rebuilt, as it does for channels-last kernels, has a number after its name.
        named = self._by_name.get(_NUMBERED.sub("", node.name))
        if named and named.proto.op_type.removeprefix("QLinear") in node.op_type:
            return named
        named = self._by_name.get(node.name.partition("/")[0])
        # A fused product's name may begin with that of the product, or of a node that it absorbed.
        if named and node.op_type in _PRODUCTS and standard_op(named.proto) in _PRODUCTS:
            return named
        blocked = _BLOCKED_NAME.fullmatch(node.name.removeprefix(_WIDENED))
        names = [blocked[1], blocked[1] + (blocked[2] or "")] if blocked else []
        names += [name.removeprefix(_WIDENED) for name in node.output]
        last = next((self._producers[name] for name in names if name in self._producers), None)
        if last and node.op_type == "Transpose" and last.proto.op_type not in _MOVERS:
            return None  # the runtime added this Transpose, to return to the original layout
        if last is None or node.op_type not in _PRODUCTS or (blocked and blocked[2]):
            return last
        # A fused product is named after the last node that it absorbed, so go back to the product itself.
        first: Node | None = last
        while first and standard_op(first.proto) not in _PRODUCTS:
            first = self._latest_producer(first)
        return first or last

    def _latest_producer(self, node: Node) -> Node | None:
        producers = [self._producers[name] for name in values_read(node.proto) if name in self._producers]
        return max(producers, key=lambda producer: self._order[producer.proto.name], default=None)

    def _claim_upstream(self, anchor: Node, boundary: set[str]) -> None:
        """Assigns to the anchor's layer all the original nodes that a fused node, such as Gelu, replaced."""
        waiting = [anchor] if any(name in self._producers for name in boundary) else []
        while waiting:
            for name in set(waiting.pop().proto.input) - boundary:
                producer = self._producers.get(name)
                if producer and producer.proto.name not in self._owners:
                    self._owners[producer.proto.name] = anchor.layer
                    waiting.append(producer)

    def _expansions(self, anchors: Mapping[str, Node]) -> dict[str, Node]:
        """Where the runtime split a node such as HardSwish into several, maps each part to that node."""
        found: dict[str, Node] = {}
        for node in reversed(self._optimised):
            if node.name in anchors or node.op_type in _CONVERSIONS or _is_conversion(node):
                continue
            value = node.output[0]
            while (reader := self._readers.get(value)) and _is_conversion(reader):
                value = reader.output[0]
            original = self._producers.get(value.removeprefix(_WIDENED))
            if reader and not original and (anchor := anchors.get(reader.name)):
                sources = (self._producers.get(name) for name in anchor.proto.input)
                whole = reader.name in self._by_name or reader.op_type in _PRODUCTS
                unowned = (s for s in sources if whole and s and s.proto.name not in self._owners)
                original = max(unowned, key=lambda source: self._order[source.proto.name], default=anchor)
            if original := original or (found.get(reader.name) if reader else None):
                found[node.name] = original
        return found

    def _with_conversions(self, own: Mapping[str, str]) -> dict[str, str]:
        """Extends `own`, which maps nodes to layers. Other nodes, such as casts, get a neighbour's layer."""
        layers = dict(own)
        for node in [*self._optimised, *reversed(self._optimised)]:
            before = [self._writers[name] for name in node.input if name in self._writers]
            after = [self._readers[name] for name in node.output if name in self._readers]
            follows = node.op_type == "ReorderOutput" or node.name.startswith("gemm_output")
            neighbours = before + after if follows else after + before
            if known := [layers[other.name] for other in neighbours if other.name in layers]:
                layers.setdefault(node.name, known[0])
        return layers

    def _fusions(self, timed: Mapping[str, float]) -> dict[str, str]:
        fused = {}
        for node in self._producers.values():
            producer = self._latest_producer(node)
            if node.proto.name not in self._owners and producer and producer.proto.name in self._owners:
                self._owners[node.proto.name] = self._owners[producer.proto.name]
            owner = self._owners.get(node.proto.name)
            if owner and node.layer not in timed and standard_op(node.proto) not in operators.VIEWS:
                fused[node.layer] = owner
        return fused


def _is_conversion(node: onnx.NodeProto) -> bool:
    prefixes = ("gemm_input_reshape", "gemm_output_reshape", *[_WIDENED] * (node.op_type == "Cast"))
    return node.op_type.startswith("Reorder") or node.name.startswith(prefixes)
