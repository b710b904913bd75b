"""Finds the tensors in the pickles of TorchScript and .pt2 files, without torch.

A pickle is parsed into a tree of the calls that it would make. Nothing that it names is imported or called. A
storage is the buffer that holds a tensor's values. It is a separate member of the zip archive, and the pickle
refers to it by a key.
"""

import pickletools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from layerlag.diagnose.formats import archive, validation
from layerlag.diagnose.formats.archive import Member
from layerlag.diagnose.formats.torch.storages import check_readable_in_place, dtype_from_name, view_tensor
from layerlag.diagnose.formats.validation import check_limit, damaged, unknown_type
from layerlag.diagnose.model.checkpoint import Role, Tensor
from layerlag.diagnose.model.operators import names
from layerlag.diagnose.model.values import Shape

_MOST_OPERATIONS = 10_000_000
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_SEQUENCES = names("EMPTY_TUPLE EMPTY_LIST EMPTY_SET TUPLE1 TUPLE2 TUPLE3 TUPLE LIST FROZENSET")
_READ_MEMO, _WRITE_MEMO = ("GET", "BINGET", "LONG_BINGET"), ("PUT", "BINPUT", "LONG_BINPUT")


@dataclass(eq=False, repr=False)
class _Call:
    """A call of `name` that the pickle would make.

    A dict is also held as a call, with its items in `entries`, so that its keys need not be hashable.
    """

    name: str
    args: list[Any] = field(default_factory=list)
    entries: list[Any] = field(default_factory=list)  # keys and values, alternating
    state: Any = None


def _read_pickle(path: Path, member: archive.Member) -> Any:
    """Parse a pickle into lists, plain values and `_Call` records.

    Tuples and sets become lists. A persistent id, which refers to a storage, becomes a call named
    "persistent".
    """
    check_limit(path, "bytes of pickle", member.info.file_size, validation.MAX_TEXT_BYTES)
    with archive.open_member(path, member) as stream:
        data = stream.read()
    machine = _PickleMachine()
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
            check_limit(path, "steps of pickle or more", count, _MOST_OPERATIONS)
            machine.step(opcode, argument)
        return machine.stack.pop()
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, MemoryError, Warning):
        raise damaged(path, f"{member.info.filename} is truncated or malformed") from None


class _PickleMachine:
    """Follows pickle's stack instructions, but builds `_Call` records instead of objects."""

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._below: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def step(self, opcode: pickletools.OpcodeInfo, argument: Any) -> None:
        name, stack = opcode.name, self.stack
        if name == "MARK":
            self._below.append(stack)
            self.stack = []
        elif name in _WRITE_MEMO or name == "MEMOIZE":
            self._memo[len(self._memo) if argument is None else argument] = stack[-1]
        elif name not in ("PROTO", "FRAME", "STOP"):
            if pickletools.markobject in opcode.stack_before:
                taken, self.stack = stack, self._below.pop()
            else:
                taken = [stack.pop() for _ in opcode.stack_before][::-1]
            self.stack.append(self._result(name, argument, taken))

    def _result(self, name: str, argument: Any, taken: list[Any]) -> Any:
        match name:
            case "GLOBAL" | "STACK_GLOBAL":
                return _Call(".".join(taken or argument.split(" ")))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                return _Call(taken[0].name, _as_list(taken[1]))
            case "BINPERSID":
                return _Call("persistent", _as_list(taken[0]))
            case "EMPTY_DICT" | "DICT":
                return _Call("dict", entries=taken)
            case "BUILD":
                taken[0].state = taken[1]
                return taken[0]
            case "SETITEM" | "APPEND" | "SETITEMS" | "APPENDS" | "ADDITEMS":
                target = self.stack.pop() if name.endswith("S") else taken.pop(0)
                if name.startswith("SET"):
                    target.entries += taken
                else:
                    _as_list(target.args if isinstance(target, _Call) else target).extend(taken)
                return target
        if name in _SEQUENCES:
            return taken
        if name in _READ_MEMO:
            return self._memo[argument]
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if argument is None or taken:
            raise ValueError(name)
        return argument


def _as_list(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise TypeError
    return value


_TENSOR_CONSTRUCTOR = re.compile(r"torch\._utils\._rebuild_(tensor(_v\d)?|qtensor)")
_STORAGE_TYPES = {
    "double": "float64", "float": "float32", "half": "float16", "long": "int64", "int": "int32",
    "short": "int16", "char": "int8", "byte": "uint8",
    "complexfloat": "complex64", "complexdouble": "complex128",
}  # fmt: skip
# These types pack several values into a byte, so their tensors are read as plain bytes.
_SUB_BYTE_TYPES = ("quint4x2", "quint2x4")
_LONGEST_NAME = 1000


def pickled_tensors(
    path: Path, records: Mapping[str, Member], record: str, prefix: str = ""
) -> Iterator[Tensor]:
    """Yield the tensors of the member `{record}.pkl`. `records` has the archive's members by name.

    A tensor's name is `prefix`, followed by the keys that lead to it, joined with dots.
    """
    if f"{record}.pkl" not in records:
        raise damaged(path, f"it has no {record}.pkl")
    storages = {name.partition("/")[2]: m for name, m in records.items() if name.startswith(f"{record}/")}
    check_readable_in_place(path, records, storages.values())
    content = _read_pickle(path, records[f"{record}.pkl"])
    for name, call, role in _find_tensors(path, content, "", None, 0, set()):
        yield _tensor(path, prefix + name, call, storages, role)


def _find_tensors(
    path: Path, value: Any, name: str, role: Role | None, depth: int, seen: set[int]
) -> Iterator[tuple[str, _Call, Role | None]]:
    """Yield the name, the call and the role of each tensor at any depth in `value`."""
    if not isinstance(value, _Call | list):
        return
    if is_tensor := isinstance(value, _Call) and _TENSOR_CONSTRUCTOR.fullmatch(value.name):
        yield name, value, role
    if id(value) in seen:
        return
    seen.add(id(value))
    # Each nested module adds two levels: the object, and the dict of its state.
    check_limit(path, "levels of nesting", depth // 2, validation.MAX_NESTING)
    if isinstance(value, list):
        children: list[tuple[Any, Any]] = [*enumerate(value)]
    elif is_tensor:  # a quantised tensor's fifth argument holds its scales and zero points
        children, role = [("quantiser", item) for item in value.args[4:5]], "scale"
    else:
        entries = zip(value.entries[::2], value.entries[1::2], strict=False)
        args = [] if id(value.args) in seen else value.args
        seen.add(id(value.args))
        children = [*(("", item) for item in (*args, value.state)), *entries]
    for key, item in children:
        is_key = isinstance(key, str) or (isinstance(key, int) and key.bit_length() <= 64)
        inner = ".".join(filter(None, (name, str(key)[:_LONGEST_NAME] if is_key else "")))[:_LONGEST_NAME]
        yield from _find_tensors(path, item, inner, role, depth + 1, seen)


def pickled_dtypes_and_shapes(path: Path, member: Member) -> list[tuple[np.dtype, Shape]]:
    """The dtype and shape of each tensor, for a pickle whose storages were left empty."""
    found = _find_tensors(path, _read_pickle(path, member), "", None, 0, set())
    layouts = [_layout(path, name, call) for name, call, _ in found]
    return [(layout.dtype, tuple(layout.dims)) for layout in layouts if layout.dtype is not None]


class _Layout(NamedTuple):
    key: str  # the key of the tensor's storage
    # None for a type with several values in a byte
    dtype: np.dtype | None
    dims: list[int]
    strides: list[int]
    first: int  # the index of its first value in the storage


def _tensor(path: Path, name: str, call: _Call, storages: Mapping[str, Member], role: Role | None) -> Tensor:
    key, dtype, dims, strides, first = _layout(path, name, call)
    if key not in storages:
        raise damaged(path, f"the storage of {name} is missing")
    if dtype is None:
        dtype, dims, strides, first = np.dtype("u1"), [len(storages[key].span)], [1], 0
    return view_tensor(path, name, dtype, dims, strides, first, storages[key].span, role)


def _layout(path: Path, name: str, call: _Call) -> _Layout:
    match call.args:
        case [_Call("persistent", [_, _Call(kind), str(key), *_]), first, [*dims], [*strides], *rest] if all(
            type(number) is int and number.bit_length() < 64 for number in (first, *dims, *strides)
        ):
            # Newer dtypes use a storage of plain bytes, and give the real dtype in a later argument.
            if call.name.endswith("_v3") and len(rest) > 2 and isinstance(rest[2], _Call):
                kind = rest[2].name
            kind = kind.rpartition(".")[2].removesuffix("Storage").lower()
            dtype = dtype_from_name(_STORAGE_TYPES.get(kind, kind))
            if dtype is None and kind not in _SUB_BYTE_TYPES:
                raise unknown_type(path, name, f"dtype {kind}")
            return _Layout(key, dtype, dims, strides, first)
    raise damaged(path, f"the record of {name} is malformed")
