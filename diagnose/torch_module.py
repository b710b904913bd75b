"""`diagnose` and `clean` for torch modules, with their options as one object."""

from pathlib import Path
from typing import Any

from layerlag.diagnose.commands.clean import clean_model
from layerlag.diagnose.commands.diagnose import diagnose_model
from layerlag.diagnose.engines.torch.engine import require_torch
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.report.cleaning import Cleaning
from layerlag.diagnose.report.diagnosis import Diagnosis

__all__ = [
    "clean_module",
    "clean_stored_module",
    "diagnose_module",
    "diagnose_stored_module",
    "require_torch",
]


def diagnose_module(module: Any, options: Options) -> Diagnosis:
    return diagnose_model(module, None, options)


def diagnose_stored_module(factory: str, weights: Path, options: Options) -> Diagnosis:
    return diagnose_model(weights, None, options, factory)


def clean_module(
    module: Any, output: Path | None, options: Options, threshold: float | None, tolerance: float, force: bool
) -> Cleaning:
    return clean_model(module, None, output, options, threshold, tolerance, force)


def clean_stored_module(
    factory: str,
    weights: Path,
    output: Path,
    options: Options,
    threshold: float | None,
    tolerance: float,
    force: bool,
) -> Cleaning:
    return clean_model(weights, None, output, options, threshold, tolerance, force, factory)
