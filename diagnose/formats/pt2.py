"""Reads the tensors of a .pt2 file from torch.export.save. This module never reads or runs its program.

A .pt2 file is a zip archive. From torch 2.9 on, a JSON member lists the tensors, and each storage (a tensor's
buffer) is another member. In older files, and for a tensor subclass, a member is itself a whole torch.save
archive.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from layerlag.diagnose.formats import archive
from layerlag.diagnose.formats.archive import Member
from layerlag.diagnose.formats.names import uniquely_named
from layerlag.diagnose.formats.reader import parse_json
from layerlag.diagnose.formats.torch import storages
from layerlag.diagnose.formats.torch.pickles import pickled_tensors
from layerlag.diagnose.formats.validation import MAX_TEXT_BYTES, check_limit, damaged, unknown_type
from layerlag.diagnose.model.checkpoint import Checkpoint, Tensor
from layerlag.kernels.errors import LayerlagError

_IDENTIFYING_MEMBER = re.compile(
    r"[^/]*/(archive_format|data/(weights|constants|aotinductor)/.*)|serialized_exported_program\.json"
)
_TENSOR_LIST = re.compile(r"(data/(?:weights|constants)/)(.*)_(?:weights|constants)_config\.json")
_NESTED_ARCHIVE = re.compile(
    r"data/(?:weights|constants)/(.*)\.pt|serialized_(?:state_dict|constants)\.(?:pt|json)"
)
_DTYPES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64",
    9: "uint32", 10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16", 28: "uint16",
    29: "float8_e4m3fn", 30: "float8_e5m2", 31: "float8_e4m3fnuz", 32: "float8_e5m2fnuz",
    33: "float8_e8m0fnu", 34: "uint32", 35: "uint64",
}  # fmt: skip


def recognises(path: Path, head: bytes) -> bool:
    first = archive.first_member_name(head)
    names = [first, *archive.member_names(path)] if first else []
    return any(map(_IDENTIFYING_MEMBER.fullmatch, names)) and not first.endswith(".npy")


def read(path: Path) -> Checkpoint:
    contents = _Contents(path)
    tensors = uniquely_named(path, contents.tensors())
    notes = [f"{path.name}: {name} is an object, and was not read." for name in contents.objects]
    return Checkpoint(path, "pt2", tensors, notes=tuple(notes))


def write(checkpoint: Checkpoint, thresholds: Mapping[str, float], out: Path) -> list[Path]:
    contents = _Contents(checkpoint.path)
    uniquely_named(checkpoint.path, contents.tensors())  # fills `contents.nested`
    return archive.write_patched(checkpoint, thresholds, out, contents.nested)


class _Contents:
    """Lists the tensors. Iterating over `tensors()` also fills `nested` and `objects`."""

    def __init__(self, path: Path) -> None:
        self._path, self._records = path, storages.records(path)
        self.nested: list[Member] = []  # the members of torch.save archives inside this one
        self.objects: list[str] = []  # the names of entries that are not tensors

    def tensors(self) -> Iterator[Tensor]:
        if any(name.startswith("data/aotinductor/") for name in self._records):
            raise LayerlagError(
                f"{self._path} was compiled by AOTInductor, which puts the weights in machine code. Give the "
                ".pt2 from torch.export.save, or count the program that runs it: layerlag run -- COMMAND"
            )
        listings = [*filter(None, map(_TENSOR_LIST.fullmatch, self._records))]
        saved = [*filter(None, map(_NESTED_ARCHIVE.fullmatch, self._records))]
        if not listings and not saved:
            raise damaged(self._path, "it has no list of weights")
        several = len({*(match[2] for match in listings), *(match[1] for match in saved)}) > 1
        for match in listings:
            for name, entry in self._read_listing(self._records[match[0]]).items():
                yield from self._entry(match[1], f"{match[2]}/{name}" if several else name, entry)
        for match in saved:
            yield from self._pickled_tensors(self._records[match[0]], f"{match[1]}/" if several else "")

    def _read_listing(self, member: Member) -> dict[str, Any]:
        check_limit(self._path, "bytes of JSON", member.info.file_size, MAX_TEXT_BYTES)
        with archive.open_member(self._path, member) as stream:
            match parse_json(self._path, stream.read()):
                case {"config": dict(config)}:
                    return config
        raise damaged(self._path, f"{member.info.filename} lists no tensors")

    def _entry(self, folder: str, name: str, entry: Any) -> Iterator[Tensor]:
        match entry:
            case {"path_name": str(file), "tensor_meta": meta} if folder + file in self._records:
                member = self._records[folder + file]
            case _:
                raise damaged(self._path, f"the entry for {name} is malformed, or its storage is missing")
        if meta is None:
            self.objects.append(name)
        elif entry.get("use_pickle"):
            for tensor in self._pickled_tensors(member, ""):
                yield replace(tensor, name=".".join(filter(None, (name, tensor.name))))
        else:
            storages.check_readable_in_place(self._path, self._records, [member])
            yield self._raw_tensor(name, meta, member)

    def _raw_tensor(self, name: str, meta: Any, member: Member) -> Tensor:
        match meta:
            case {"dtype": int(code), "sizes": [*sizes], "strides": [*strides], "storage_offset": offset}:
                if not (dtype := storages.dtype_from_name(_DTYPES.get(code, "unknown"))):
                    raise unknown_type(self._path, name, f"dtype {code}")
                numbers: list[Any] = [
                    n.get("as_int") if isinstance(n, dict) else n for n in (offset, *sizes, *strides)
                ]
                if all(type(number) is int for number in numbers):
                    first, dims, steps = numbers[0], numbers[1 : len(sizes) + 1], numbers[len(sizes) + 1 :]
                    if not member.info.file_size and 0 not in dims:
                        raise LayerlagError(
                            f"{self._path} has no values for {name}, as when a model is exported with fake "
                            "tensors. Export it with its weights."
                        )
                    return storages.view_tensor(self._path, name, dtype, dims, steps, first, member.span)
        raise damaged(self._path, f"the entry for {name} is malformed")

    def _pickled_tensors(self, member: Member, prefix: str) -> Iterator[Tensor]:
        storages.check_readable_in_place(self._path, self._records, [member])
        if member.info.file_size:
            inner = storages.records(self._path, member)
            self.nested += inner.values()
            yield from pickled_tensors(self._path, inner, "data", prefix)
