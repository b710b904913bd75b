"""Reads a report that was saved as JSON back into its dataclasses.

As long as the schema number stays the same, keys are only ever added. A field added later needs a default, so
that older files still open. Keys that this release doesn't know are ignored.
"""

import json
import math
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from layerlag.diagnose.report.base import SCHEMA, Report
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.text import decode, encode

# Each command's report type, as MODULE.CLASS within this package.
_REPORT_TYPES = {
    "bench": "machine.Bench",
    "clean": "cleaning.Cleaning",
    "compare": "diagnosis.Comparison",
    "demo": "diagnosis.Demo",
    "diagnose": "diagnosis.Diagnosis",
    "machine": "machine.MachineReport",
    "optimize": "optimization.Optimization",
    "replay": "diagnosis.ReplayReport",
    "run": "run.RunReport",
    "scan": "scan.Scan",
}
_HOW_TO_SAVE = "Save a report with --json, as in `layerlag diagnose MODEL --json > report.json`."


def load_report(path: Path) -> Report:
    return report_from(read_json(path), path)


def report_from(saved: object, path: Path) -> Report:
    """`saved` is the parsed JSON of the file at `path`."""
    if not isinstance(saved, dict) or type(saved.get("schema")) is not int:
        raise LayerlagError(f"{path}: not a layerlag report, as it has no schema number. {_HOW_TO_SAVE}")
    if saved["schema"] != SCHEMA:
        raise LayerlagError(
            f"{path}: its schema is {saved['schema']} and this layerlag reads {SCHEMA}. Upgrade layerlag."
        )
    command = saved.get("command")
    if not isinstance(command, str) or command not in _REPORT_TYPES:
        raise LayerlagError(f"{path}: {command!r} is not a command that this layerlag knows. {_HOW_TO_SAVE}")
    module, _, name = _REPORT_TYPES[command].partition(".")
    record = getattr(import_module(f"{__package__}.{module}"), name)
    try:
        return msgspec.convert(_repair(saved, inspect.type_info(record)), record, str_keys=True)
    except msgspec.ValidationError as error:
        raise LayerlagError(f"{path}: the report is damaged: {error}. {_HOW_TO_SAVE}") from None


def read_json(path: Path) -> object:
    try:
        with path.open("rb") as file:
            start = file.read(256)
            # Don't read on unless it looks like JSON: a model passed by mistake may be gigabytes long.
            return json.loads(start + file.read() if b"{" in start else b"")
    except OSError as error:
        raise LayerlagError(f"{path}: {error.strerror}. {_HOW_TO_SAVE}") from None
    except (ValueError, RecursionError):
        raise LayerlagError(
            f"{path}: not a layerlag report, as it is not valid JSON. {_HOW_TO_SAVE}"
        ) from None


def _repair(value: Any, kind: inspect.Type) -> Any:
    """Prepare parsed JSON for msgspec, which converts it to the type `kind` and checks it."""
    match value, kind:
        case None, inspect.FloatType():
            return math.nan  # strict JSON stores a NaN or an infinity as null
        case str(), _:
            return decode(encode(value))  # escape lone surrogates, as in a path that is not UTF-8
        case int(), _ if abs(value) >= 2**127:
            return str(value)  # make msgspec refuse a number that would overflow when the report is shown
        case _, inspect.UnionType(types=(present, _)) if value is not None:
            return _repair(value, present)
        case dict(), inspect.DataclassType(fields=fields):
            return {f.name: _repair(value[f.name], f.type) for f in fields if f.name in value}
        case dict(), inspect.DictType(value_type=item):
            return {decode(encode(key)): _repair(each, item) for key, each in value.items()}
        case list(), inspect.ListType(item_type=item) | inspect.TupleType(item_types=(item, *_)):
            return [_repair(each, item) for each in value]
    return value
