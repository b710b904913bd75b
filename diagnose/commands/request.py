"""Turns the keyword arguments of the Python commands, such as `diagnose`, into `Options`.

Each keyword means the same as the command-line flag of that name.
"""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from os import PathLike
from pathlib import Path
from typing import Any, TypedDict

from layerlag.diagnose.advice.baseline import read_baseline
from layerlag.diagnose.execution.options import Options, States
from layerlag.diagnose.inputs.options import ImageOptions, Inputs, Shapes, parse_factors, parse_lengths
from layerlag.diagnose.opening import Request
from layerlag.diagnose.report.targets import DEFAULT_TARGET, resolve_target
from layerlag.kernels.errors import LayerlagError
from layerlag.probes.trap.counter import why_cannot_trap

_Path = str | PathLike[str] | None
_Factors = str | float | Sequence[float] | None


class ModelKeywords(TypedDict, total=False):
    """The keywords of every command that runs a model."""

    graph: _Path
    module: str | None
    trust: bool
    shape: Shapes
    text: str | Sequence[str] | None
    generate: int | None
    state: States
    steps: int | None
    # Holds the values of the next five keywords; any that are also given override it.
    image: ImageOptions | None
    resize: str | int | tuple[int, int] | None
    layout: str | None
    mean: _Factors
    scale: _Factors
    bgr: bool
    target: str | PathLike[str]
    deploy: str | Sequence[str] | None


class VerdictKeywords(ModelKeywords, total=False):
    """The keywords of `assert_fast`."""

    backward: bool
    optimizer: Any
    flushed: bool
    baseline: Any
    max_growth: float | None


class DiagnosisKeywords(VerdictKeywords, total=False):
    """The keywords of `diagnose` and `compare`."""

    engines: Sequence[str]
    threshold: float
    exact: bool
    thorough: bool
    threads: int
    export: _Path
    export_layer: str | None


def request_for(inputs: Inputs, keywords: Mapping[str, Any], allowed: type, **defaults: Any) -> Request:
    """Check and parse the keywords, so that a bad one is refused before any slow work starts.

    `allowed` is the class above that lists the command's keywords. A keyword that is None takes its default,
    and `defaults` overrides the defaults of `Options` for this command.
    """
    if unknown := keywords.keys() - allowed.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    given = {name: value for name, value in keywords.items() if value is not None}
    graph, module = given.pop("graph", None), given.pop("module", None)
    if module is not None and graph is not None:
        raise LayerlagError("--module and --graph each say what the model's graph is. Give one of them.")
    image = {entry.name: given.pop(entry.name) for entry in fields(ImageOptions) if entry.name in given}
    given["image"] = replace(given.get("image", ImageOptions()), **_parse_image_keywords(image))
    given["target"] = resolve_target(given.get("target", DEFAULT_TARGET))
    given["export"] = Path(given["export"]) if given.get("export") else None
    given["text"] = [text] if isinstance(text := given.get("text", ()), str) else list(text)
    if "baseline" in given:
        given["baseline_file"] = given["baseline"] if isinstance(given["baseline"], str | PathLike) else None
        given["baseline"] = read_baseline(given["baseline"])
    options = Options(inputs=inputs, **(defaults | given))
    _check_possible_here(options)
    return Request(graph, module, options)


def _check_possible_here(options: Options) -> None:
    folder = options.export
    if folder and folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise LayerlagError(f"--export {folder}: it exists and is not an empty folder. Choose another.")
    if (options.exact or options.flushed) and (reason := why_cannot_trap()):
        flag = "--exact" if options.exact else "--flushed"
        raise LayerlagError(f"{flag} can't count here: {reason}. Leave it out to use the simulation.")


def _parse_image_keywords(image: dict[str, Any]) -> dict[str, Any]:
    if isinstance(size := image.get("resize"), str | int):
        lengths = parse_lengths(str(size), "--resize", "112x112")
        image["resize"] = lengths * 2 if len(lengths) == 1 else lengths
    for name in ("mean", "scale"):
        if isinstance(image.get(name), str):
            image[name] = parse_factors(image[name], f"--{name}")
    return image
