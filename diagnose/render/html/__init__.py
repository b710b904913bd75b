"""A report as one self-contained page. Each command has a template, which is escaped throughout."""

import base64
import hashlib
from collections.abc import Callable
from functools import partial
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from layerlag.diagnose.base import wording
from layerlag.diagnose.render import diagnosis, run
from layerlag.diagnose.render.gains import Gain, gain_in, measured_gain, ranked
from layerlag.diagnose.render.html import charts
from layerlag.diagnose.render.html.course import course_of
from layerlag.diagnose.render.machine import machine_facts
from layerlag.diagnose.render.outline.blocks import Code
from layerlag.diagnose.render.outline.findings import Agenda, headline_of, steps_of
from layerlag.diagnose.report.base import SEVERITIES, Finding, Report
from layerlag.diagnose.report.diagnosis import Diagnosis

_MISSING = "–"


def render_page(report: Report) -> str:
    script = _asset("page.js")
    template = _environment().get_template(f"{report.command}.html")
    findings = report.findings
    gain_of: Callable[[Finding], Gain | None] = measured_gain
    if isinstance(report, Diagnosis):
        findings, gain_of = diagnosis.agenda(report), partial(gain_in, report)
    findings = ranked(findings, gain_of)
    return template.render(
        report=report,
        findings=findings,
        severity=max((finding.severity for finding in findings), key=SEVERITIES.index, default="note"),
        actions=Agenda(findings, False, gain_of).to_do,
        gain_of=gain_of,
        style=Markup(_asset("page.css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
    )
    environment.globals.update(charts=charts, run=run, machine_facts=machine_facts, counted=wording.counted)
    environment.globals.update(
        diagnosis=diagnosis, headline_of=headline_of, steps_of=steps_of, course_of=course_of
    )
    environment.tests.update(timed=diagnosis.is_timed, code=lambda step: isinstance(step, Code))
    environment.filters.update(
        duration=lambda seconds: _MISSING if seconds is None else wording.duration(seconds),
        times=lambda ratio: _MISSING if ratio is None else wording.times(ratio),
        percent=lambda share: _MISSING if share is None else wording.percent(share),
        number=lambda count: _MISSING if count is None else f"{count:,}",
        error=lambda error: _MISSING if error is None else f"{error:.1e}" if error else "0",
        shape=wording.shape,
    )
    return environment


def _shown(value: object) -> object:
    if isinstance(value, str) and not isinstance(value, Markup):
        return "\n".join(wording.printable(line) for line in value.split("\n"))
    return _MISSING if value is None else value


def _asset(name: str) -> str:
    return (files(__name__) / name).read_text(encoding="utf-8")
