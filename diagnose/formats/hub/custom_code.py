"""Refuses a folder whose model is defined by code that comes with it, before any library reads it."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

from layerlag.diagnose.formats.hub.layout import ModelFolder
from layerlag.kernels.errors import LayerlagError


def check_needs_no_code(folder: ModelFolder, classes: Container[str]) -> None:
    """`classes` are those of transformers. A model that it has since adopted keeps its `auto_map`."""
    if reason := next(_reasons(folder, classes), None):
        raise needs_code(folder, reason)


def needs_code(folder: ModelFolder, reason: str) -> LayerlagError:
    return LayerlagError(
        f"{folder.name} needs code of its own ({reason}), and layerlag never runs a folder's code. "
        "If you trust it, build the model in a function and name that with --module package.file:factory."
    )


def _reasons(folder: ModelFolder, classes: Container[str]) -> Iterator[str]:
    for entry in folder.modules:
        if not str(entry["type"]).startswith("sentence_transformers."):
            yield f"modules.json names {entry['type']}"
    for key, value in _settings(folder.config):
        if key == "auto_map" and isinstance(value, dict):
            for name in value.values():
                if isinstance(name, str) and name.rpartition(".")[2] not in classes:
                    yield f"auto_map names {name}"
        elif key.endswith("_implementation") and "/" in str(value):
            yield f"{key} names the hub kernel {value}"


def _settings(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        yield key, value
        yield from _settings(value) if isinstance(value, dict) else ()
