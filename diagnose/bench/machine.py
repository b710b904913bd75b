"""Builds the report of `layerlag machine`: this CPU, its peak rates, and what subnormals cost on it.

An instruction stalls if a subnormal operand or result makes it slow. layerlag projects slowdowns by counting
the instructions that a fixed rule expects to stall.
"""

import contextlib
import json
from dataclasses import replace
from importlib.util import find_spec

from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.engines.worker import run_in_worker
from layerlag.diagnose.report.base import Finding
from layerlag.diagnose.report.machine import MachineReport
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.gpu import devices_by_engine
from layerlag.probes.machine import DeviceLabel, Machine, cache_path, host_machine, write_cache
from layerlag.probes.microbenchmarks import Penalty

# The label of each detail in the report, and its key in py-cpuinfo.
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
    return MachineReport(
        machine=host, verdict=_describe_penalty(host), details=details, findings=_findings(host)
    )


def _devices(host: Machine) -> list[DeviceLabel]:
    """List the devices. A subprocess loads the GPU drivers, which may crash or turn on flush-to-zero."""
    labels = {"native": [f"CPU ({host.cpu})"]}
    if find_spec("pyopencl") or find_spec("nvidia"):
        with contextlib.suppress(LayerlagError):
            labels |= run_in_worker("devices", devices_by_engine)
    return [DeviceLabel(engine=engine, name=name) for engine, names in labels.items() for name in names]


def _details(refresh: bool) -> dict[str, str]:
    """Return the vendor, model and clock. They are cached, because py-cpuinfo is slow."""
    path = cache_path("cpuinfo")
    with contextlib.suppress(OSError, ValueError, AttributeError):
        if not refresh:
            return {name: str(value) for name, value in json.loads(path.read_text()).items()}
    import cpuinfo

    found = cpuinfo.get_cpu_info()
    details = {name: str(found[key]) for name, key in _DETAILS.items() if key in found}
    write_cache(path, details)
    return details


def _describe_penalty(host: Machine) -> str:
    if host.has_penalty:
        return (
            f"Subnormals are slow on this CPU: a multiply that stalls takes {host.ns_per_op:.0f} ns more "
            "(measured)."
        )
    return (
        f"Subnormals cost almost nothing on this CPU: {host.ns_per_op:.2f} ns more per multiply (measured). "
        "A model that is fast here can still be slow on Intel."
    )


def _disagreements(host: Machine) -> list[Finding]:
    """Report the instructions that stall on this CPU but aren't counted, and those counted that don't stall.

    The second kind is not reported on a CPU where subnormals cost almost nothing.
    """
    uncounted = [cost for cost in host.penalties if host.stalls_on(cost) and not cost.counted]
    overcounted = [cost for cost in host.penalties if cost.counted and not host.stalls_on(cost)]
    findings = []
    if uncounted:
        effect = "Projections for this CPU are too low, because they assume that these cases are free"
        findings.append(_disagreement("uncounted-penalty", effect, uncounted))
    if overcounted and host.has_penalty:
        effect = "Projections for this CPU are too high, because they assume that these cases stall"
        findings.append(_disagreement("overcounted-penalty", effect, overcounted))
    return findings


def _disagreement(code: str, effect: str, costs: list[Penalty]) -> Finding:
    cases = ", ".join(f"{cost.operation} with {cost.operand} ({cost.extra_ns:.0f} ns)" for cost in costs)
    message = f"This CPU doesn't stall on the same instructions that layerlag counts. {effect}: {cases}."
    return Finding(kind="subnormal", code=code, severity="suspect", message=message)


def _findings(host: Machine) -> list[Finding]:
    findings = _disagreements(host)
    if host.fp_mode != "ieee":
        message = (
            f"A library turned on {host.fp_mode} in this process before the measurement. "
            "The penalty was measured with it off."
        )
        findings.append(Finding(kind="subnormal", code="flushing", severity="note", message=message))
    return findings
