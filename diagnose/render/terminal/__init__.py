"""Reports in the terminal: one screen, unless `everything` is asked for."""

from typing import TYPE_CHECKING

from layerlag.diagnose.render.outline import outline_of
from layerlag.diagnose.render.terminal.screen import lay_out
from layerlag.diagnose.report.base import Report

if TYPE_CHECKING:
    from rich.console import Console

_STYLES = {
    "strong": "bold",
    "faint": "dim",
    "good": "green",
    "warning": "bold yellow",
    "bad": "bold red",
    "heading": "bold cyan",
}


def render_text(report: Report, width: int, everything: bool = False) -> str:
    """Without colour, and so without the time that Rich takes to import."""
    lines = lay_out(outline_of(report, everything), width, everything)
    return "".join(f"{line.margin}{line.text}\n" for line in lines)


def print_report(console: "Console", report: Report, everything: bool = False) -> None:
    """In colour, where the console has it."""
    from rich.text import Text

    for line in lay_out(outline_of(report, everything), console.width, everything):
        text = Text.assemble((line.margin, "dim"), (line.text, _STYLES.get(line.tone, "")))
        console.print(text, soft_wrap=True)
