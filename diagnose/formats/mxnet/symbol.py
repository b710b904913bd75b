"""Reads MXNet's graph file (the symbol, in JSON), from every version since 0.5.

A variable is a node with no operator, whose value comes from outside the graph. The file doesn't say whether
a variable is an input, a weight, a label or an RNN's initial state, so `classify` works that out. This module
doesn't import ONNX, so that reading a checkpoint stays quick.
"""

import json
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

from layerlag.diagnose.formats.reader import read_json
from layerlag.diagnose.formats.validation import MAX_NODES, MAX_TEXT_BYTES, ascii_of, check_limit, damaged
from layerlag.diagnose.model.checkpoint import Role
from layerlag.diagnose.model.operators import names
from layerlag.kernels.text import decode, encode

# A reference to a value: the index of a node, and the index of one of its outputs.
Entry = tuple[int, int]


@dataclass(frozen=True)
class Attributes:
    """A node's options. A getter raises ValueError if one is malformed, or absent with no default."""

    strings: Mapping[str, str]

    def __contains__(self, key: str) -> bool:
        return self.strings.get(key, "None").strip() not in ("None", "")

    def text(self, key: str, default: str | None = None) -> str:
        if key in self:
            return self.strings[key].strip()
        if default is None:
            raise ValueError(f"it lacks the option {key}")
        return default

    def flag(self, key: str, default: bool = False) -> bool:
        return self.text(key, str(default)).lower() in ("true", "1")

    def number(self, key: str, default: float | None = None) -> float:
        text = self.text(key, None if default is None else repr(default))
        try:
            return float(text)
        except ValueError:
            raise ValueError(f"its {key} is {text[:40]!r}, which is not a number") from None

    def integer(self, key: str, default: int | None = None) -> int:
        values = self.integers(key, None if default is None else (default,))
        if len(values) != 1:
            raise ValueError(f"its {key} is not one whole number")
        return values[0]

    def integers(self, key: str, default: tuple[int, ...] | None = None) -> tuple[int, ...]:
        """Read a tuple of integers. An empty tuple counts as an absent option, as it does in MXNet."""
        values = tuple(value for value in self.bounds(key) if value is not None)
        if not values and default is None:
            raise ValueError(f"it lacks the option {key}")
        return values or default or ()

    def bounds(self, key: str) -> tuple[int | None, ...]:
        """Read a tuple of integers that may also hold None. Files from Python 2 write 3 as 3L."""
        text = self.text(key, "()")
        items = [item.strip() for item in text.strip("()[]").split(",")]
        try:
            return tuple(None if item == "None" else int(item.rstrip("L")) for item in items if item)
        except ValueError:
            raise ValueError(f"its {key} is {text[:40]!r}, which is not made of whole numbers") from None


@dataclass(frozen=True)
class SymbolNode:
    op: str
    name: str
    inputs: Sequence[Entry]
    options: Attributes

    @property
    def is_variable(self) -> bool:
        return self.op == "null"

    @property
    def inputs_at_inference(self) -> Sequence[Entry]:
        return self.inputs[:1] if self.op in _LOSSES else self.inputs


@dataclass(frozen=True)
class Symbol:
    """Nodes in topological order, and the entries that are the graph's outputs."""

    path: Path
    nodes: Sequence[SymbolNode]
    heads: Sequence[Entry]


# Where each version of MXNet keeps a node's options.
_OPTION_KEYS = ("param", "attr", "attrs")
_FIRST_KEY = re.compile(r'\s*\{\s*"(nodes|arg_nodes|node_row_ptr|heads|attrs)"\s*:')
_SYMBOL_KEYS = re.compile(r'"arg_nodes"\s*:|"op"\s*:\s*"null"')


def recognises_graph(path: Path, head: bytes) -> bool:
    """Whether the file is a symbol.

    If the JSON was reformatted, `head` may hold no key that is specific to MXNet. The whole file is then
    read.
    """
    text = ascii_of(head)
    if _SYMBOL_KEYS.search(text):
        return text.lstrip().startswith("{")
    if not _FIRST_KEY.match(text) or path.stat().st_size > MAX_TEXT_BYTES:
        return False
    return bool(_SYMBOL_KEYS.search(ascii_of(path.read_bytes())))


def read_symbol(path: Path) -> Symbol:
    """Parse the graph.

    Files from before MXNet 0.9 don't list a BatchNorm's mean and variance as inputs, so those are added.
    """
    document = read_json(path)
    listed = document.get("nodes") if isinstance(document, dict) else None
    if not isinstance(listed, list) or not listed:
        raise damaged(path, "it has no list of nodes")
    check_limit(path, "nodes", len(listed), MAX_NODES)
    nodes: list[SymbolNode] = []
    positions: list[int] = []
    for index, raw in enumerate(listed):
        if not isinstance(raw, dict) or not all(isinstance(raw.get(key), str) for key in ("op", "name")):
            raise damaged(path, f"node {index} has no operator or no name")
        # JSON can spell a lone surrogate, which no ONNX string can hold.
        op, name = decode(encode(raw["op"])), decode(encode(raw["name"]))
        inputs = _entries(path, raw.get("inputs", []), positions, f"the inputs of {name}")
        if op in _BATCH_NORMS and len(inputs) == 3:
            inputs += [(len(nodes), 0), (len(nodes) + 1, 0)]
            nodes += [SymbolNode("null", f"{name}_moving_{x}", (), Attributes({})) for x in ("mean", "var")]
        positions.append(len(nodes))
        nodes.append(SymbolNode(op, name, inputs, _options(path, raw, name)))
    return Symbol(path, nodes, _entries(path, document.get("heads"), positions, "its outputs"))


def symbol_json(path: Path) -> str:
    """The file's JSON without `\\u` escapes, which MXNet's own parser doesn't understand."""
    return json.dumps(read_json(path), ensure_ascii=False)


def _entries(path: Path, listed: Any, positions: list[int], what: str) -> list[Entry]:
    if not isinstance(listed, list):
        raise damaged(path, f"{what} are not listed")
    entries = []
    for entry in listed:
        match entry:
            case [int(source), int(output), *_] if 0 <= source < len(positions) and output >= 0:
                entries.append((positions[source], output))
            case _:
                raise damaged(path, f"{what} refer to a node that is missing or comes later")
    return entries


def _options(path: Path, raw: dict[str, Any], name: str) -> Attributes:
    groups = [raw.get(key) or {} for key in _OPTION_KEYS]
    if not all(isinstance(group, dict) for group in groups):
        raise damaged(path, f"the options of {name} are not a mapping")
    return Attributes({key: str(value) for group in groups for key, value in group.items()})


_BATCH_NORMS = names(
    "BatchNorm BatchNorm_v1 CuDNNBatchNorm _contrib_SyncBatchNorm _contrib_BatchNormWithReLU"
)
CONVOLUTIONS = names("Convolution Convolution_v1")
_REGRESSIONS = names("LinearRegressionOutput LogisticRegressionOutput MAERegressionOutput")
# Loss operators. Their second input is a label, which inference never reads.
_LOSSES = names("SoftmaxOutput Softmax SVMOutput") | _REGRESSIONS
# Operators whose inputs after the first are all weights.
_WEIGHTED = _BATCH_NORMS | CONVOLUTIONS
_WEIGHTED |= names("Deconvolution FullyConnected Embedding InstanceNorm LayerNorm GroupNorm LeakyReLU")
_DATA_NAME = re.compile(r"data\d*")
_WEIGHT_NAME = re.compile(r".*(weight|bias|gamma|beta|(moving|running)_(mean|var))")
_PARAMETER_OPTIONS = ("__init__", "__lr_mult__", "__wd_mult__")


class Kind(Enum):
    INPUT = auto()
    WEIGHT = auto()
    LABEL = auto()
    STATE = auto()


def classify(symbol: Symbol, stored: Container[str] = ()) -> dict[str, Kind]:
    """The kind of each variable, by name. `stored` has the names in the weights file."""
    by_use = {name: kind for name, node, slot in _uses(symbol) if (kind := _kind_of_slot(node, slot))}
    variables = [node for node in symbol.nodes if node.is_variable]
    return {node.name: _kind_of(node, by_use.get(node.name), node.name in stored) for node in variables}


def weight_roles(symbol: Symbol) -> dict[str, Role]:
    special = {name: role for name, node, slot in _uses(symbol) if (role := _role_of_slot(node, slot))}
    weights = [name for name, kind in classify(symbol).items() if kind is Kind.WEIGHT]
    return {name: special.get(name, "weight") for name in weights}


def _uses(symbol: Symbol) -> Iterator[tuple[str, SymbolNode, int]]:
    """Yield each use of a variable: its name, the node that reads it, and its place in the node's inputs."""
    for node in symbol.nodes:
        for slot, (source, _) in enumerate(node.inputs):
            if symbol.nodes[source].is_variable:
                yield symbol.nodes[source].name, node, slot


def _role_of_slot(node: SymbolNode, slot: int) -> Role | None:
    if node.op in CONVOLUTIONS and slot == 1:
        return "filters"
    # With fix_gamma, MXNet uses 1 instead of the stored gamma, which weight decay may still have made tiny.
    # Tiny values there cost nothing, so gamma gets the role "statistic", like the mean and variance.
    if node.op in _BATCH_NORMS and (slot > 2 or (slot == 1 and node.options.flag("fix_gamma", True))):
        return "statistic"
    return None


def _kind_of_slot(node: SymbolNode, slot: int) -> Kind | None:
    if slot == 0:
        return None
    if node.op in _LOSSES:
        return Kind.LABEL
    if node.op == "RNN":
        return Kind.WEIGHT if slot == 1 else Kind.STATE
    bilinear = node.op == "UpSampling" and node.options.text("sample_type", "") == "bilinear"
    return Kind.WEIGHT if node.op in _WEIGHTED or bilinear else None


def _kind_of(variable: SymbolNode, by_use: Kind | None, is_stored: bool) -> Kind:
    # Test the name before `is_stored`: some training scripts save the last batch and labels with the weights.
    if _DATA_NAME.fullmatch(variable.name):
        return Kind.INPUT
    if variable.name == "label" or variable.name.endswith("_label"):
        return Kind.LABEL
    if is_stored:
        return Kind.WEIGHT
    if by_use:
        return by_use
    if "begin_state" in variable.name and "__shape__" in variable.options:
        return Kind.STATE
    if _WEIGHT_NAME.fullmatch(variable.name) or any(key in variable.options for key in _PARAMETER_OPTIONS):
        return Kind.WEIGHT
    return Kind.INPUT
