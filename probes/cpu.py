"""What the operating system says about the CPU, and how much of it this process may use."""

import contextlib
import os
import platform
import subprocess
from pathlib import Path, PurePosixPath

from layerlag.kernels.text import decode

_NAME_KEYS = ("model name", "Hardware", "CPU part")
_MODEL_KEYS = ("vendor_id", "cpu family", "model", "stepping", "CPU implementer", "CPU part")


def cpu_name() -> str:
    """Return the CPU's model name. This takes a millisecond, where py-cpuinfo takes more than a second."""
    fields = _first_processor()
    if name := next((fields[key] for key in _NAME_KEYS if key in fields), None):
        return f"{platform.machine()} part {name}" if name.startswith("0x") else name
    if platform.system() == "Darwin":
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            return subprocess.check_output(
                ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True
            ).strip()
    return platform.machine()


def cpu_identity() -> str:
    """Return a string that differs between CPU models, even if a hypervisor gives them the same name."""
    fields = _first_processor()
    return "|".join([platform.machine(), cpu_name(), *(fields.get(key, "") for key in _MODEL_KEYS)])


def allowed_cpus() -> int:
    """Return the number of logical CPUs in this process's affinity mask, or in the machine without one."""
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def cpu_quota(root: Path = Path("/")) -> float | None:
    """Return how many CPUs' worth of time the strictest enclosing cgroup allows, or None for no limit."""
    quotas = [quota for folder in _cgroup_folders(root) if (quota := _quota_in(folder))]
    return min(quotas, default=None)


def _first_processor() -> dict[str, str]:
    lines = _read(Path("/proc/cpuinfo")).split("\n\n")[0].splitlines()
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def _cgroup_folders(root: Path) -> list[Path]:
    folders = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            mount, inner = root / "sys/fs/cgroup" / controllers, PurePosixPath(group.lstrip("/"))
            folders += [mount / folder for folder in (inner, *inner.parents)]
    return folders


def _quota_in(folder: Path) -> float | None:
    words = _read(folder / "cpu.max").split() or [
        _read(folder / f"cpu.cfs_{name}_us").strip() for name in ("quota", "period")
    ]
    if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
        return int(words[0]) / int(words[1])
    return None


def _read(path: Path) -> str:
    try:
        return decode(path.read_bytes())
    except OSError:
        return ""
