"""A pickle as a tree of what it would do. Nothing that it names is imported or called."""

import pickletools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from layerlag.diagnose.formats import archive
from layerlag.diagnose.formats.limits import MAX_TEXT_BYTES, check_limit, damaged

_MOST_OPERATIONS = 10_000_000
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_SEQUENCES = (
    "EMPTY_TUPLE",
    "EMPTY_LIST",
    "EMPTY_SET",
    "TUPLE1",
    "TUPLE2",
    "TUPLE3",
    "TUPLE",
    "LIST",
    "FROZENSET",
)
_READ_MEMO, _WRITE_MEMO = ("GET", "BINGET", "LONG_BINGET"), ("PUT", "BINPUT", "LONG_BINPUT")


@dataclass(eq=False, repr=False)
class Made:
    """What calling `name` would make. Mappings are these too, so nothing is ever hashed."""

    name: str
    args: list[Any] = field(default_factory=list)
    entries: list[Any] = field(default_factory=list)  # keys and values in turn
    state: Any = None


def read_pickle(path: Path, member: archive.Member) -> Any:
    """Tuples, lists and sets become lists. A persistent id is a `Made` called "persistent"."""
    check_limit(path, "bytes of pickle", member.info.file_size, MAX_TEXT_BYTES)
    with archive.opened(path, member) as stream:
        data = stream.read()
    machine = _Machine()
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
            check_limit(path, "steps of pickle or more", count, _MOST_OPERATIONS)
            machine.step(opcode, argument)
        return machine.stack.pop()
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, MemoryError, Warning):
        raise damaged(path, f"{member.info.filename} is truncated or malformed") from None


class _Machine:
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
                return Made(".".join(taken or argument.split(" ")))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                return Made(taken[0].name, _listed(taken[1]))
            case "BINPERSID":
                return Made("persistent", _listed(taken[0]))
            case "EMPTY_DICT" | "DICT":
                return Made("dict", entries=taken)
            case "BUILD":
                taken[0].state = taken[1]
                return taken[0]
            case "SETITEM" | "APPEND" | "SETITEMS" | "APPENDS" | "ADDITEMS":
                target = self.stack.pop() if name.endswith("S") else taken.pop(0)
                if name.startswith("SET"):
                    target.entries += taken
                else:
                    _listed(target.args if isinstance(target, Made) else target).extend(taken)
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


def _listed(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise TypeError
    return value
