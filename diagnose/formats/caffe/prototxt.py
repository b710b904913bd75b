"""Reads a Caffe prototxt, in the old or new syntax, and keeps the layers that run at inference.

A prototxt describes a "net" (a graph) in protobuf's text format.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, NoReturn

from layerlag.diagnose.formats.names import Names
from layerlag.diagnose.formats.reader import read_head, read_text
from layerlag.diagnose.formats.validation import (
    MAX_NESTING,
    MAX_NODES,
    MalformedField,
    ascii_of,
    check_limit,
    damaged,
)
from layerlag.diagnose.model.checkpoint import Role
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.text import decode

CONVOLUTIONS = ("Convolution", "ConvolutionDepthwise", "DepthwiseConvolution")
# protobuf's text format also accepts 1 and 0, in decimal, octal or hexadecimal.
_BOOLEAN = re.compile(r"(?P<true>true|True|t|(0[xX])?0*1)|false|False|f|(0[xX])?0+")


@dataclass(frozen=True)
class CaffeMessage:
    """A protobuf message that is parsed without a schema, so that fields from any Caffe fork are accepted.

    The getters raise MalformedField for a bad number, boolean or enum. `text`, `number` and `integer` also
    raise it for an absent field with no default.
    """

    fields: Mapping[str, Sequence[str | CaffeMessage]] = field(default_factory=dict)

    def __contains__(self, key: str) -> bool:
        return bool(self.fields.get(key))

    def messages(self, key: str) -> list[CaffeMessage]:
        return [value for value in self.fields.get(key, ()) if isinstance(value, CaffeMessage)]

    def message(self, key: str) -> CaffeMessage:
        return next(reversed(self.messages(key)), CaffeMessage())

    def texts(self, key: str) -> list[str]:
        return [value for value in self.fields.get(key, ()) if isinstance(value, str)]

    def text(self, key: str, default: str | None = None) -> str:
        if values := self.texts(key):
            return values[-1]
        if default is None:
            raise MalformedField(f"it lacks the field {key}")
        return default

    def choice(self, key: str, names: Sequence[str], default: str) -> str:
        """Read an enum, which the file may give by its name or by its index in `names`."""
        text = self.text(key, default)
        by_number = {str(number): name for number, name in enumerate(names)}
        if by_number.get(text, text) not in names:
            raise MalformedField(f"its {key} is {text[:40]!r}, which is not one of {', '.join(names)}")
        return by_number.get(text, text)

    def flag(self, key: str, default: bool = False) -> bool:
        text = self.text(key, str(default))
        if not (match := _BOOLEAN.fullmatch(text)):
            raise MalformedField(f"its {key} is {text[:40]!r}, which is neither true nor false")
        return bool(match["true"])

    def numbers(self, key: str) -> list[float]:
        try:
            return [float(text if text.endswith("inf") else text.rstrip("fF")) for text in self.texts(key)]
        except ValueError:
            raise MalformedField(f"its {key} is not a number") from None

    def number(self, key: str, default: float | None = None) -> float:
        self.text(key, None if default is None else "")  # raises if a required field is absent
        return next(reversed(self.numbers(key)), float(default or 0))

    def integers(self, key: str) -> tuple[int, ...]:
        numbers = self.numbers(key)
        if not all(number.is_integer() and abs(number) < 2**53 for number in numbers):
            raise MalformedField(f"its {key} is not a whole number")
        return tuple(map(int, numbers))

    def integer(self, key: str, default: int | None = None) -> int:
        self.text(key, None if default is None else "")  # raises if a required field is absent
        return next(reversed(self.integers(key)), default or 0)


@dataclass(frozen=True)
class NetLayer:
    """One layer. `bottoms` and `tops` name its inputs and outputs, and its blobs are its stored tensors."""

    name: str
    type: str
    bottoms: Sequence[str]
    tops: Sequence[str]
    message: CaffeMessage

    def blob(self, index: int) -> str:
        return blob_name(self.name, index)

    def options(self, group: str) -> CaffeMessage:
        return self.message.message(f"{group}_param")

    @property
    def blob_roles(self) -> list[Role]:
        """The role of each of the layer's stored tensors, in order.

        A layer of an unknown type is taken to have one tensor for each of its `param` or `blobs_lr` fields.
        """
        if self.type in (*CONVOLUTIONS, "Deconvolution"):
            filters: Role = "weight" if self.type == "Deconvolution" else "filters"
            return [filters, *self._bias("convolution", True)]
        match self.type:
            case "InnerProduct":
                return ["weight", *self._bias("inner_product", True)]
            case "Embed":
                return ["weight", *self._bias("embed", True)]
            case "BatchNorm":
                roles: list[Role] = ["statistic", "statistic", "statistic", "weight", "weight"]
                return roles if self.options("batch_norm").flag("scale_bias") else roles[:3]
            case "Scale":
                return [*self._weight_unless_given(), *self._bias("scale", False)]
            case "Bias":
                return self._weight_unless_given()
            case "PReLU" | "Normalize":
                return ["weight"]
            case "LSTM" | "RNN":
                return ["weight"] * (3 if self.type == "LSTM" else 5)
        return ["weight"] * max(len(self.message.fields.get(key, ())) for key in ("param", "blobs_lr"))

    def _bias(self, group: str, default: bool) -> list[Role]:
        return ["weight"] if self.options(group).flag("bias_term", default) else []

    def _weight_unless_given(self) -> list[Role]:
        return ["weight"] if len(self.bottoms) < 2 else []


@dataclass(frozen=True)
class NetInput:
    """An input. `declared` is its shape. It, or a length in it, is None if the file doesn't give it."""

    name: str
    declared: tuple[int | None, ...] | None


@dataclass(frozen=True)
class Net:
    """A whole net. `labels` names each data layer's second and later outputs, which only training uses."""

    path: Path
    inputs: Sequence[NetInput]
    labels: Sequence[str]
    layers: Sequence[NetLayer]


def blob_name(layer: str, index: int) -> str:
    return f"{layer}[{index}]"


_BLANK = r"(?:\s|#[^\r\n]*+)*+"
_NET_FIELD = "name|layers?|input|input_dim|input_shape|force_backward|state|debug_info|default_\\w+|mem_param"
_OPENING = re.compile(rf"{_BLANK}(?:(?:{_NET_FIELD})\s*[:{{<]|\Z)")
_LAYER = re.compile(r"\blayers?\s*:?\s*(\[\s*)?[{<]")
_INPUT = re.compile(r"""\binput\s*:[\s\[]*["'][^"']*+["'][\s\],;]*input_(dim|shape)\b""")
# A YAML file may also start with `name:`, but it usually has no quotes around the value.
_BARE_NAME = re.compile(r"\s*(name|input)\s*:\s*\w")
_SNIFFED_BYTES = 1 << 20

# The old `layers` syntax spells types in capitals. Most convert by a rule, as INNER_PRODUCT does to
# InnerProduct. These are the exceptions.
_IRREGULAR_TYPES = ("AbsVal", "ArgMax", "BNLL", "LRN", "MVN", "PReLU", "ReLU", "TanH")
_OLD_TYPES = {name.upper(): name for name in _IRREGULAR_TYPES}
_OLD_TYPES |= {"HDF5_DATA": "HDF5Data", "SOFTMAX_LOSS": "SoftmaxWithLoss"}
# Layer types that compute nothing that inference needs.
_IGNORED = ("Silence", "Accuracy")


def recognises_graph(path: Path, head: bytes) -> bool:
    """Whether the file is a net, and not a Caffe solver's settings or a YAML file.

    This may read beyond `head`, because a long comment can fill all of `head`.
    """
    if not _OPENING.match(ascii_of(head)):
        return False
    text = re.sub(r"#[^\r\n]*", "", ascii_of(read_head(path, _SNIFFED_BYTES)))
    if not _OPENING.match(text) or (_BARE_NAME.match(text) and path.suffix.lower() != ".prototxt"):
        return False
    return bool(_LAYER.search(text) or _INPUT.search(text))


def read_net(path: Path) -> Net:
    message = _Parser(path, read_text(path)).message("", depth=0)
    check_limit(path, "layers", len(message.messages("layer") + message.messages("layers")), MAX_NODES)
    try:
        layers = [layer for layer in _layers(path, message) if _runs_at_test(layer.message, message)]
        inputs = _header_inputs(message)
        labels: list[str] = []
        for layer in layers:
            if _is_input_layer(layer):
                inputs += _inputs_of(layer)
                labels += [] if layer.type in ("Input", "DummyData") else layer.tops[1:]
    except ValueError as error:
        raise damaged(path, f"an input or a layer's rule is malformed ({error})") from None
    computing = [layer for layer in layers if not _is_input_layer(layer) and layer.type not in _IGNORED]
    if not computing:
        raise damaged(path, "it has no layers")
    _check_bottoms(path, [*labels, *(each.name for each in inputs)], computing)
    # Make the names of layers with weights unique in the same way as caffemodel.read, so that they match.
    names = Names()
    unique = []
    for layer in computing:
        try:
            unique.append(replace(layer, name=names.fresh(layer.name)) if layer.blob_roles else layer)
        except MalformedField as error:
            raise error.in_layer(path, layer.name, layer.type) from None
    return Net(path, inputs, labels, unique)


def _layers(path: Path, net: CaffeMessage) -> list[NetLayer]:
    layers: list[NetLayer] = []
    for key in ("layer", "layers"):
        for message in net.messages(key):
            if "layer" in message:
                raise LayerlagError(
                    f"{path} is in Caffe's format of 2013. Convert it with Caffe's upgrade_net_proto_text."
                )
            name, kind = message.text("name", ""), message.text("type", "")
            if not kind:
                raise damaged(path, f"layer {name or len(layers)} has no type")
            if key == "layers" and kind.isupper():
                kind = _OLD_TYPES.get(kind, kind.title().replace("_", ""))
            layers.append(NetLayer(name, kind, message.texts("bottom"), message.texts("top"), message))
    return layers


def _runs_at_test(layer: CaffeMessage, net: CaffeMessage) -> bool:
    state = net.message("state")
    level, stages = state.integer("level", 0), set(state.texts("stage"))

    def applies(rule: CaffeMessage) -> bool:
        return (
            rule.choice("phase", ("TRAIN", "TEST"), "TEST") == "TEST"
            and rule.integer("min_level", level) <= level <= rule.integer("max_level", level)
            and stages.issuperset(rule.texts("stage"))
            and stages.isdisjoint(rule.texts("not_stage"))
        )

    if "include" in layer:
        return any(map(applies, layer.messages("include")))
    return not any(map(applies, layer.messages("exclude")))


def _is_input_layer(layer: NetLayer) -> bool:
    return not layer.bottoms and layer.type != "Parameter"


def _header_inputs(net: CaffeMessage) -> list[NetInput]:
    dims = net.integers("input_dim")
    shapes = [shape.integers("dim") for shape in net.messages("input_shape")]
    shapes = shapes or [dims[at : at + 4] for at in range(0, len(dims), 4)]
    return _inputs_with_shapes(net.texts("input"), shapes)


def _inputs_of(layer: NetLayer) -> list[NetInput]:
    if layer.type not in ("Input", "DummyData"):
        return [NetInput(name, _image_shape(layer)) for name in layer.tops[:1]]
    options = layer.options("input" if layer.type == "Input" else "dummy_data")
    shapes = [shape.integers("dim") for shape in options.messages("shape")]
    shapes = shapes or list(zip(*map(options.integers, ("num", "channels", "height", "width")), strict=False))
    return _inputs_with_shapes(layer.tops, shapes * len(layer.tops) if len(shapes) == 1 else shapes)


def _inputs_with_shapes(names: Sequence[str], shapes: Sequence[tuple[int, ...]]) -> list[NetInput]:
    known = [tuple(length if length > 0 else None for length in shape) or None for shape in shapes]
    return [NetInput(name, known[index] if index < len(known) else None) for index, name in enumerate(names)]


def _image_shape(layer: NetLayer) -> tuple[int | None, ...] | None:
    """The shape of one image from a data layer, or None if the file doesn't give its size."""
    transform, memory, images = map(layer.options, ("transform", "memory_data", "image_data"))
    crop = transform.integer("crop_size", layer.options("data").integer("crop_size", 0))
    height, width = (
        crop
        or memory.integer(side, 0)
        or images.integer(f"new_{side}", 0)
        or transform.message("resize_param").integer(side, 0)
        for side in ("height", "width")
    )
    channels = memory.integer("channels", 0) or (None if images.flag("is_color", True) else 1)
    return (1, channels, height, width) if min(height, width) > 0 else None


def _check_bottoms(path: Path, inputs: Sequence[str], layers: Sequence[NetLayer]) -> None:
    made = set(inputs)
    for layer in layers:
        for name in layer.bottoms:
            if name not in made:
                raise LayerlagError(
                    f"{path}: layer {layer.name} reads {name}, which is neither an input nor the top of an "
                    "earlier layer at inference. Name the deploy prototxt with --graph."
                )
        made.update(layer.tops)


_TOKEN = re.compile(
    r"""(?P<blank>\s+|\#[^\r\n]*)
      | (?P<string>"(?:[^"\\\r\n]|\\.)*+"|'(?:[^'\\\r\n]|\\.)*+')
      | (?P<word>[\w.+-]+)
      | (?P<mark>.)""",
    re.VERBOSE,
)
_CLOSERS = {"{": "}", "<": ">"}


class _Token(NamedTuple):
    kind: str
    text: str
    offset: int


class _Parser:
    """Parses protobuf's text format without a schema."""

    def __init__(self, path: Path, text: str) -> None:
        self._path = path
        self._text = text
        self._tokens = _tokens(text)
        self._next = next(self._tokens)

    def message(self, closer: str, depth: int) -> CaffeMessage:
        """Reads up to and including `closer`, which is empty for the end of the text."""
        if depth > MAX_NESTING:
            raise damaged(self._path, f"its braces are nested more than {MAX_NESTING} deep")
        fields: dict[str, list[str | CaffeMessage]] = {}
        while not self._accept(closer):
            if self._next.kind != "word":
                self._fail("a field's name")
            values = fields.setdefault(self._take().text, [])
            if not self._accept(":") and self._next.text not in (*_CLOSERS, "["):
                self._fail("a colon or a brace")
            values += self._list(depth) if self._accept("[") else [self._value(depth)]
            self._accept(",", ";")
        return CaffeMessage(fields)

    def _list(self, depth: int) -> list[str | CaffeMessage]:
        values = []
        while not self._accept("]"):
            values.append(self._value(depth))
            self._accept(",")
        return values

    def _value(self, depth: int) -> str | CaffeMessage:
        if self._next.text in _CLOSERS:
            return self.message(_CLOSERS[self._take().text], depth + 1)
        if self._next.kind == "word":
            return self._take().text
        if self._next.kind != "string":
            self._fail("a value")
        pieces = []
        while self._next.kind == "string":
            pieces.append(self._take().text[1:-1])
        return _unescape("".join(pieces))

    def _take(self) -> _Token:
        token, self._next = self._next, next(self._tokens, self._next)
        return token

    def _accept(self, *marks: str) -> bool:
        found = self._next.text in marks
        if found:
            self._take()
        return found

    def _fail(self, expected: str) -> NoReturn:
        token = self._next
        unclosed = token.text in ("'", '"') and "\n" not in self._text[token.offset :].rstrip()
        if not token.text or unclosed:
            raise damaged(self._path, "its text is truncated, or lacks a closing brace")
        line = self._text.count("\n", 0, token.offset) + 1
        raise damaged(self._path, f"line {line} has {token.text[:40]!r} where {expected} should be")


def _tokens(text: str) -> Iterator[_Token]:
    for match in _TOKEN.finditer(text):
        if match.lastgroup != "blank":
            yield _Token(match.lastgroup or "", match.group(), match.start())
    yield _Token("end", "", len(text))


def _unescape(text: str) -> str:
    """Decode backslash escapes as UTF-8 bytes, since protobuf prints a non-ASCII name as octal bytes."""

    def replace(escape: re.Match[bytes]) -> bytes:
        octal, hexadecimal, letter = escape.groups()
        if letter:
            return {b"n": b"\n", b"r": b"\r", b"t": b"\t"}.get(letter, letter)
        return bytes([(int(octal, 8) if octal else int(hexadecimal, 16)) & 0xFF])

    return decode(re.sub(rb"\\(?:([0-7]{1,3})|x([0-9a-fA-F]{1,2})|(.))", replace, text.encode()))
