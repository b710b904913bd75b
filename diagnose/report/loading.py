"""Reads a saved report back into its types.

Within a schema, keys are only ever added. A field added later needs a default, so that older files
still open, and keys that this release doesn't know are ignored.
"""

import dataclasses
import json
import math
import types
import typing
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from layerlag.diagnose.report.base import SCHEMA, Report
from layerlag.kernels.errors import LayerlagError

# Each command's report type, as a module here and a class in it.
_REPORT_TYPES = {
    "bench": "bench.Bench",
    "clean": "cleaning.Cleaning",
    "compare": "diagnosis.Comparison",
    "demo": "diagnosis.Demo",
    "diagnose": "diagnosis.Diagnosis",
    "machine": "machine.MachineReport",
    "replay": "diagnosis.ReplayReport",
    "scan": "scan.Scan",
}
_NEXT_STEP = "Save a report with --json, as in `layerlag diagnose MODEL --json > report.json`."
_type_hints = cache(typing.get_type_hints)


class _MismatchError(Exception):
    pass


def load_report(path: Path) -> Report:
    saved = _read_json(path)
    if not isinstance(saved, dict) or type(saved.get("schema")) is not int:
        raise LayerlagError(f"{path}: not a layerlag report, as it has no schema number. {_NEXT_STEP}")
    if saved["schema"] != SCHEMA:
        raise LayerlagError(
            f"{path}: its schema is {saved['schema']} and this layerlag reads {SCHEMA}. Upgrade layerlag."
        )
    command = saved.get("command")
    if not isinstance(command, str) or command not in _REPORT_TYPES:
        raise LayerlagError(f"{path}: {command!r} is no command that this layerlag reports on. {_NEXT_STEP}")
    module, _, name = _REPORT_TYPES[command].partition(".")
    try:
        return _convert(saved, getattr(import_module(f"{__package__}.{module}"), name), "report")
    except _MismatchError as error:
        raise LayerlagError(f"{path}: the report is damaged: {error}. {_NEXT_STEP}") from None


def _read_json(path: Path) -> object:
    try:
        with path.open("rb") as file:
            start = file.read(256)
            # A model passed by mistake may be gigabytes long.
            return json.loads(start + file.read() if b"{" in start else b"")
    except OSError as error:
        raise LayerlagError(f"{path}: {error.strerror}. {_NEXT_STEP}") from None
    except (ValueError, RecursionError):
        raise LayerlagError(f"{path}: not a layerlag report, as it is not whole JSON. {_NEXT_STEP}") from None


def _convert(value: Any, hint: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return _convert_union(value, arguments, where)
    if dataclasses.is_dataclass(hint) and isinstance(value, dict):
        return _convert_record(value, hint, where)
    if origin in (list, tuple, Sequence) and isinstance(value, list):
        fixed = origin is tuple and arguments[-1] is not ...
        hints = arguments if fixed else arguments[:1] * len(value)
        if len(hints) == len(value):
            items = [_convert(item, hints[index], f"{where}[{index}]") for index, item in enumerate(value)]
            return tuple(items) if origin is tuple else items
    if origin in (dict, Mapping) and isinstance(value, dict):
        return {
            _convert_key(key, arguments[0], where): _convert(item, arguments[1], f"{where}.{key}")
            for key, item in value.items()
        }
    if hint is float and value is None:
        return math.nan  # strict JSON has only null for a figure that isn't finite
    if _is_plain_match(value, hint):
        return value
    raise _MismatchError(f"`{where}` can't be {json.dumps(value)[:40]}")


def _is_plain_match(value: Any, hint: Any) -> bool:
    if typing.get_origin(hint) is Literal:
        return value in typing.get_args(hint)
    if type(value) is int:
        return hint in (int, float) and abs(value) < 2**127
    return type(value) is hint


def _convert_union(value: Any, options: tuple[Any, ...], where: str) -> Any:
    if value is None and types.NoneType in options:
        return None
    *others, last = (option for option in options if option is not types.NoneType)
    for option in others:
        try:
            return _convert(value, option, where)
        except _MismatchError:
            continue
    return _convert(value, last, where)


def _convert_record(saved: dict[str, Any], record: Any, where: str) -> Any:
    values = {}
    for field in dataclasses.fields(record):
        if field.name in saved:
            hint = _type_hints(record)[field.name]
            values[field.name] = _convert(saved[field.name], hint, f"{where}.{field.name}")
        elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            raise _MismatchError(f"`{where}.{field.name}` is missing")
    return record(**values)


def _convert_key(key: str, hint: Any, where: str) -> int | str:
    try:
        return int(key) if hint is int else key
    except ValueError:
        raise _MismatchError(f"`{where}` can't have the key {key[:40]!r}") from None
