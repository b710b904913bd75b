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
    kind: Kind
    code: str
    severity: Severity
    message: str
    layers: list[str] = field(default_factory=list)
    fix: str | None = None
    headline: str | None = None  # the message in one short line
    speedup: float | None = None  # that the fix gave the whole model, measured
    command: str | None = None  # the shell command or line of Python that applies the fix

    @property
    def is_fallback(self) -> bool:
        """Another engine names no cause, so it comes after those that do, whatever it gains."""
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
        return _plain(self)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1, allow_nan=False)


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {entry.name: _plain(getattr(value, entry.name)) for entry in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
