"""Draws a report's sentences, tables and charts (its blocks) as one self-contained HTML page."""

import base64
import hashlib
import re
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from layerlag.diagnose.base.wording import counted, printable
from layerlag.diagnose.render import charts
from layerlag.diagnose.render.blocks import Number, Section, Verdict, verdict_in
from layerlag.diagnose.render.content import report_blocks
from layerlag.diagnose.report.base import Report


def render_page(report: Report) -> str:
    """Return the HTML. Blocks that are in no section go into the header, under the report's conclusion."""
    blocks, script = report_blocks(report, full=True), _read_asset("page.js")
    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_finalize,
    )
    environment.globals.update(charts=charts, counted=counted, type_name=lambda block: type(block).__name__)
    environment.filters.update(with_code=_with_code)
    environment.tests.update(numeric=lambda cell: isinstance(cell, Number))
    return environment.get_template("page.html").render(
        command=report.command,
        verdict=verdict_in(blocks),
        header=[block for block in blocks if not isinstance(block, Section | Verdict)],
        sections=[block for block in blocks if isinstance(block, Section)],
        style=Markup(_read_asset("page.css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _finalize(value: object) -> object:
    """Jinja calls this on each value. It escapes control characters, and rounds floats to save space."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return "\n".join(printable(line) for line in value.split("\n"))
    return f"{value:.6g}" if isinstance(value, float) else value


def _with_code(text: str) -> Markup:
    """Escape a sentence, and show each part that is between backticks as code."""
    return Markup(re.sub(r"(?<!\S)`([^`]+)`", r"<code>\1</code>", str(escape(_finalize(text)))))


def _read_asset(name: str) -> str:
    return (files(__name__) / name).read_text(encoding="utf-8")
