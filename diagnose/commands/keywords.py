"""The keywords that the commands share. Each is the flag of the same name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from os import PathLike
from pathlib import Path
from typing import Any, TypedDict

from layerlag.diagnose.execution.options import Options, States
from layerlag.diagnose.inputs.options import ImageOptions, Inputs, Shapes, parse_factors, parse_lengths
from layerlag.diagnose.report.targets import DEFAULT_TARGET, resolve_target
from layerlag.kernels.errors import LayerlagError

_Path = str | PathLike[str] | None
_Factors = str | float | Sequence[float] | None


class ModelKeywords(TypedDict, total=False):
    """For every command that runs a model."""

    graph: _Path
    module: str | None
    trust: bool
    shape: Shapes
    text: str | Sequence[str] | None
    generate: int | None
    state: States
    steps: int | None
    image: ImageOptions | None  # the next five in one
    resize: str | int | tuple[int, int] | None
    layout: str | None
    mean: _Factors
    scale: _Factors
    bgr: bool
    target: str | PathLike[str]
    deploy: str | Sequence[str] | None


class VerdictKeywords(ModelKeywords, total=False):
    backward: bool
    optimizer: Any
    flushed: bool
    baseline: Any
    max_growth: float | None


class DiagnosisKeywords(VerdictKeywords, total=False):
    engines: Sequence[str]
    threshold: float
    exact: bool
    thorough: bool
    export: _Path
    export_layer: str | None


@dataclass(frozen=True)
class Request:
    graph: _Path
    module: str | None  # the factory
    options: Options


def request_for(inputs: Inputs, keywords: Mapping[str, Any], allowed: type, **fixed: Any) -> Request:
    """A keyword that is None takes its default. `fixed` are options that the command itself sets."""
    if unknown := keywords.keys() - allowed.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    given = {name: value for name, value in keywords.items() if value is not None}
    graph, module = given.pop("graph", None), given.pop("module", None)
    if module is not None and graph is not None:
        raise LayerlagError("--module and --graph each say what the model's graph is. Give one of them.")
    pixels = {entry.name: given.pop(entry.name) for entry in fields(ImageOptions) if entry.name in given}
    given["image"] = replace(given.get("image", ImageOptions()), **_parsed(pixels))
    given["target"] = resolve_target(given.get("target", DEFAULT_TARGET))
    given["export"] = Path(given["export"]) if given.get("export") else None
    given["text"] = [text] if isinstance(text := given.get("text", ()), str) else list(text)
    return Request(graph, module, Options(inputs=inputs, **given, **fixed))


def _parsed(pixels: dict[str, Any]) -> dict[str, Any]:
    if isinstance(size := pixels.get("resize"), str | int):
        lengths = parse_lengths(str(size), "--resize", "112x112")
        pixels["resize"] = lengths * 2 if len(lengths) == 1 else lengths
    for name in ("mean", "scale"):
        if isinstance(pixels.get(name), str):
            pixels[name] = parse_factors(pixels[name], f"--{name}")
    return pixels
