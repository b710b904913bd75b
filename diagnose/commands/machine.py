"""`machine`: this CPU, its peaks and its subnormal penalty."""

import contextlib
import json
from dataclasses import replace
from importlib.util import find_spec

from layerlag.diagnose.engines.worker import run_in_worker
from layerlag.diagnose.progress import announce
from layerlag.diagnose.report.base import Finding
from layerlag.diagnose.report.machine import MachineReport
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.gpu import devices_by_engine
from layerlag.probes.machine import PENALTY_NS, Device, Machine, cache_path, host_machine, store

_DETAILS = {
    "Brand": "brand_raw",
    "Vendor": "vendor_id_raw",
    "Family": "family",
    "Model": "model",
    "Stepping": "stepping",
    "Clock": "hz_advertised_friendly",
}


def machine(*, refresh: bool = False) -> MachineReport:
    announce("Measuring this CPU")
    host = host_machine(refresh=refresh)
    details = _details(refresh)
    announce("Looking for devices")
    host = replace(host, devices=_devices(host))
    return MachineReport(machine=host, verdict=_verdict(host), details=details, findings=_findings(host))


def _devices(host: Machine) -> list[Device]:
    """A driver may change the FP mode or crash as it loads, so a worker looks for them."""
    labels = {"native": [f"CPU ({host.cpu})"]}
    if find_spec("pyopencl") or find_spec("cuda"):
        with contextlib.suppress(LayerlagError):
            labels |= run_in_worker("devices", devices_by_engine)
    return [Device(engine=engine, name=name) for engine, names in labels.items() for name in names]


def _details(refresh: bool) -> dict[str, str]:
    path = cache_path("cpuinfo")
    with contextlib.suppress(OSError, ValueError, AttributeError):
        if not refresh:
            return {name: str(value) for name, value in json.loads(path.read_text()).items()}
    import cpuinfo

    found = cpuinfo.get_cpu_info()
    details = {name: str(found[key]) for name, key in _DETAILS.items() if key in found}
    store(path, details)
    return details


def _verdict(host: Machine) -> str:
    if host.has_penalty:
        return (
            f"Subnormals are slow on this CPU: a multiply that meets one takes {host.ns_per_op:.0f} ns more "
            "(measured)."
        )
    return (
        f"Subnormals cost this CPU next to nothing: {host.ns_per_op:.2f} ns more for a multiply (measured). "
        "A model that is fast here can still be slow on Intel."
    )


def _findings(host: Machine) -> list[Finding]:
    findings = []
    uncounted = [cost for cost in host.penalties if not cost.counted and cost.extra_ns >= PENALTY_NS]
    if uncounted:
        cases = ", ".join(
            f"{cost.operation} with {cost.operand} ({cost.extra_ns:.0f} ns)" for cost in uncounted
        )
        message = f"Projections for this CPU are too low, as they take these to be free: {cases}."
        findings.append(Finding(kind="subnormal", code="uncounted-penalty", severity="note", message=message))
    if host.fp_mode != "ieee":
        message = (
            f"This process started its work with {host.fp_mode} on: a library that it loaded turned it on. "
            "The penalty was measured with it off."
        )
        findings.append(Finding(kind="subnormal", code="flushing", severity="note", message=message))
    return findings
