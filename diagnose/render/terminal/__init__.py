"""Reports in the terminal. Each module here has `render(console, report, everything)`."""

from importlib import import_module

from rich.console import Console

from layerlag.diagnose.report.base import Report

_MODULES = {"diagnose": "diagnosis"}


def print_report(console: Console, report: Report, everything: bool = False) -> None:
    """Print one screen, or with `everything` the layers and tensors that are fine as well."""
    module = import_module(f"{__name__}.{_MODULES.get(report.command, report.command)}")
    module.render(console, report, everything)
