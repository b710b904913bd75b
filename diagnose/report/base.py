"""What every report has: a schema version, findings and a JSON form."""

import dataclasses
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

SCHEMA = 1

Kind = Literal["subnormal", "sparsity", "layout", "runtime"]
Severity = Literal["note", "advice", "suspect", "problem"]
SEVERITIES: tuple[Severity, ...] = ("note", "advice", "suspect", "problem")


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing that a command found. docs/reports.md explains the codes and the severities."""

    kind: Kind
    code: str
    severity: Severity
    message: str
    layers: list[str] = field(default_factory=list)
    fix: str | None = None
    headline: str | None = None  # the message in one short line
    speedup: float | None = None  # the measured speed-up of the whole model with the fix
    command: str | None = None  # the shell command or line of Python that applies the fix

    @property
    def is_fallback(self) -> bool:
        """Whether the advice is only to switch to another runtime."""
        return self.code == "faster-engine"


@dataclass(frozen=True, kw_only=True)
class Report:
    schema: int = SCHEMA
    command: str
    findings: list[Finding] = field(default_factory=list)

    def reaches(self, severity: Severity) -> bool:
        """Whether any finding is at least this severe."""
        level = SEVERITIES.index(severity)
        return any(SEVERITIES.index(finding.severity) >= level for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        return _to_json_value(self)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1, allow_nan=False)


def _to_json_value(value: Any) -> Any:
    """Convert to dicts and lists. NaN and infinity become None, because strict JSON has neither."""
    if dataclasses.is_dataclass(value):
        return {entry.name: _to_json_value(getattr(value, entry.name)) for entry in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
