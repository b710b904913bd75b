"""The report of `machine`. Saved, it is the profile that `--target` reads."""

from dataclasses import dataclass, field

from layerlag.diagnose.report.base import Report
from layerlag.probes.machine import Machine


@dataclass(frozen=True, kw_only=True)
class MachineReport(Report):
    command: str = "machine"
    machine: Machine
    verdict: str = ""
    details: dict[str, str] = field(default_factory=dict)  # the vendor, clock and caches, where known
