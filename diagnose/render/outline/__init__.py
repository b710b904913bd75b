"""What a report says, in order, for the terminal and for Markdown. Each command's module has `outline`."""

from importlib import import_module

from layerlag.diagnose.render.outline.blocks import Block
from layerlag.diagnose.report.base import Report


def outline_of(report: Report, everything: bool) -> list[Block]:
    """With `everything`, also the detail, and the layers and tensors that are fine."""
    return list(import_module(f"{__name__}.{report.command}").outline(report, everything))
