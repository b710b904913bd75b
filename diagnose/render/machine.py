"""A machine in words, for the terminal and the page."""

from layerlag.diagnose.base.wording import counted
from layerlag.probes.machine import Machine


def machine_facts(machine: Machine) -> dict[str, str]:
    resources = [
        counted(machine.cores, "core") if machine.cores else None,
        f"{counted(machine.allowed_cpus, 'CPU')} allowed" if machine.allowed_cpus else None,
        f"a quota of {machine.cpu_quota:g}" if machine.cpu_quota else None,
        f"{machine.memory_bytes / 2**30:.1f} GiB" if machine.memory_bytes else None,
    ]
    facts = {
        "CPU": ", ".join(filter(None, [machine.cpu, machine.isa, f"{machine.lanes} lanes"])),
        "Resources": ", ".join(filter(None, resources)),
        "One core": f"{machine.gflops:,.1f} GFLOP/s and {machine.gb_per_second:,.1f} GB/s, measured peaks",
        "FP mode": "subnormals are kept (ieee)" if machine.fp_mode == "ieee" else machine.fp_mode,
        "Devices": "; ".join(device.name for device in machine.devices),
    }
    return {name: fact for name, fact in facts.items() if fact}
