"""Reads a saved report back into its types.

Within a schema, keys are only ever added. A field added later needs a default, so that older files
still open, and keys that this release doesn't know are ignored.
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

# Each command's report type, as a module here and a class in it.
_REPORT_TYPES = {
    "bench": "bench.Bench",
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
_NEXT_STEP = "Save a report with --json, as in `layerlag diagnose MODEL --json > report.json`."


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
    record = getattr(import_module(f"{__package__}.{module}"), name)
    try:
        return msgspec.convert(_restored(saved, inspect.type_info(record)), record, str_keys=True)
    except msgspec.ValidationError as error:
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


def _restored(value: Any, kind: inspect.Type) -> Any:
    """Mends what a sound report may hold and msgspec would refuse. It checks all the rest."""
    match value, kind:
        case None, inspect.FloatType():
            return math.nan  # strict JSON has only null for a figure that isn't finite
        case str(), _:
            return decode(encode(value))  # a path that is not UTF-8 holds lone surrogates
        case int(), _ if abs(value) >= 2**127:
            return str(value)  # to be refused, since it would overflow a renderer's arithmetic
        case _, inspect.UnionType(types=(present, _)) if value is not None:
            return _restored(value, present)
        case dict(), inspect.DataclassType(fields=fields):
            return {f.name: _restored(value[f.name], f.type) for f in fields if f.name in value}
        case dict(), inspect.DictType(value_type=item):
            return {decode(encode(key)): _restored(each, item) for key, each in value.items()}
        case list(), inspect.ListType(item_type=item) | inspect.TupleType(item_types=(item, *_)):
            return [_restored(each, item) for each in value]
    return value
