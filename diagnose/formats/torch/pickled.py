"""The tensors that one of torch's pickles describes, found without torch."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from layerlag.diagnose.formats.archive import Member
from layerlag.diagnose.formats.limits import MAX_NESTING, check_limit, damaged, unknown_type
from layerlag.diagnose.formats.torch.pickles import Made, read_pickle
from layerlag.diagnose.formats.torch.storages import check_raw
from layerlag.diagnose.formats.torch.views import dtype_named, viewed
from layerlag.diagnose.model.checkpoint import Role, Tensor
from layerlag.diagnose.model.values import Shape

_REBUILDS = re.compile(r"torch\._utils\._rebuild_(tensor(_v\d)?|qtensor)")
_STORAGE_TYPES = {
    "double": "float64", "float": "float32", "half": "float16", "long": "int64", "int": "int32",
    "short": "int16", "char": "int8", "byte": "uint8",
    "complexfloat": "complex64", "complexdouble": "complex128",
}  # fmt: skip
# Listed as the bytes that they are.
_PACKED = ("quint4x2", "quint2x4")
_LONGEST_NAME = 1000


def pickled_tensors(
    path: Path, records: Mapping[str, Member], record: str, prefix: str = ""
) -> Iterator[Tensor]:
    """Those of RECORD.pkl, whose storages are under RECORD/. Each is named by `prefix` and its keys."""
    if f"{record}.pkl" not in records:
        raise damaged(path, f"it has no {record}.pkl")
    storages = {name.partition("/")[2]: m for name, m in records.items() if name.startswith(f"{record}/")}
    check_raw(path, records, storages.values())
    for name, made, role in _rebuilt(path, read_pickle(path, records[f"{record}.pkl"]), "", None, 0, set()):
        yield _tensor(path, prefix + name, made, storages, role)


def _rebuilt(
    path: Path, value: Any, name: str, role: Role | None, depth: int, seen: set[int]
) -> Iterator[tuple[str, Made, Role | None]]:
    if not isinstance(value, Made | list):
        return
    if is_tensor := isinstance(value, Made) and _REBUILDS.fullmatch(value.name):
        yield name, value, role
    if id(value) in seen:
        return
    seen.add(id(value))
    # A module is two levels: itself, and its state.
    check_limit(path, "levels of nesting", depth // 2, MAX_NESTING)
    if isinstance(value, list):
        children: list[tuple[Any, Any]] = [*enumerate(value)]
    elif is_tensor:  # a quantised one holds its scales and zero points
        children, role = [("quantiser", item) for item in value.args[4:5]], "scale"
    else:
        entries = zip(value.entries[::2], value.entries[1::2], strict=False)
        args = [] if id(value.args) in seen else value.args
        seen.add(id(value.args))
        children = [*(("", item) for item in (*args, value.state)), *entries]
    for key, item in children:
        is_key = isinstance(key, str) or (isinstance(key, int) and key.bit_length() <= 64)
        inner = ".".join(filter(None, (name, str(key)[:_LONGEST_NAME] if is_key else "")))[:_LONGEST_NAME]
        yield from _rebuilt(path, item, inner, role, depth + 1, seen)


def pickled_kinds(path: Path, member: Member) -> list[tuple[np.dtype, Shape]]:
    """The dtype and shape of each tensor, for a pickle whose storages were left empty."""
    found = _rebuilt(path, read_pickle(path, member), "", None, 0, set())
    layouts = [_layout(path, name, made) for name, made, _ in found]
    return [(layout.dtype, tuple(layout.dims)) for layout in layouts if layout.dtype is not None]


class _Layout(NamedTuple):
    key: str  # of its storage
    dtype: np.dtype | None  # None where a byte has several values
    dims: list[int]
    strides: list[int]
    first: int


def _tensor(path: Path, name: str, made: Made, storages: Mapping[str, Member], role: Role | None) -> Tensor:
    key, dtype, dims, strides, first = _layout(path, name, made)
    if key not in storages:
        raise damaged(path, f"the storage of {name} is missing")
    if dtype is None:
        dtype, dims, strides, first = np.dtype("u1"), [len(storages[key].span)], [1], 0
    return viewed(path, name, dtype, dims, strides, first, storages[key].span, role)


def _layout(path: Path, name: str, made: Made) -> _Layout:
    match made.args:
        case [Made("persistent", [_, Made(kind), str(key), *_]), first, [*dims], [*strides], *rest] if all(
            type(number) is int and number.bit_length() < 64 for number in (first, *dims, *strides)
        ):
            # Newer types have a storage of plain bytes, and say what they are further on.
            if made.name.endswith("_v3") and len(rest) > 2 and isinstance(rest[2], Made):
                kind = rest[2].name
            kind = kind.rpartition(".")[2].removesuffix("Storage").lower()
            dtype = dtype_named(_STORAGE_TYPES.get(kind, kind))
            if dtype is None and kind not in _PACKED:
                raise unknown_type(path, name, f"dtype {kind}")
            return _Layout(key, dtype, dims, strides, first)
    raise damaged(path, f"the record of {name} is malformed")
