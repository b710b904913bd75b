"""This machine's profile: its CPU, peak rates and subnormal penalty, measured once and cached.

The penalty is the extra time of an instruction that stalls, which means that it is slow on a subnormal.
"""

import contextlib
import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated

import msgspec
import psutil

from layerlag.kernels.atomic import write_atomically
from layerlag.kernels.cache import cache_folder
from layerlag.kernels.fpmode import Flush, get_flush
from layerlag.kernels.isa import active_isa, host_lanes
from layerlag.probes.cpu import allowed_cpus, cpu_identity, cpu_name, cpu_quota
from layerlag.probes.microbenchmarks import (
    Penalty,
    host_cases,
    measure_penalties,
    peak_gb_per_second,
    peak_gflops,
    typical_penalty,
)
from layerlag.probes.trap.handlers import suspend_probes

# Increase this when the way of measuring changes, so that older cache files are ignored.
_CACHE_VERSION = 2
# The least extra time that counts as a penalty. A CPU that falls back to microcode on a subnormal adds tens
# of nanoseconds, while one that handles subnormals in hardware adds less than one.
PENALTY_NS = 2.0
_FP_MODES = {Flush.OFF: "ieee", Flush.RESULTS: "ftz", Flush.OPERANDS: "daz", Flush.ON: "ftz+daz"}


@dataclass(frozen=True, kw_only=True)
class DeviceLabel:
    engine: str
    name: str


@dataclass(frozen=True, kw_only=True)
class Machine:
    """A machine's profile. `gflops` and `gb_per_second` are the measured peaks of one core."""

    cpu: str
    lanes: int  # how many float32 values fit in the widest vector
    ns_per_op: float  # the extra time of a multiply or FMA that stalls
    gflops: float
    gb_per_second: float
    # The devices, such as GPUs, that the engines can use. Only `layerlag machine` looks for them.
    devices: list[DeviceLabel] = field(default_factory=list)
    isa: str = ""  # the vector instruction set that the measurements used, such as "avx2"
    fp_mode: str = "ieee"  # the calling thread's flush-to-zero mode
    cores: int | None = None
    allowed_cpus: int | None = None  # the CPUs in the affinity mask
    cpu_quota: float | None = None  # the container's limit, in CPUs
    memory_bytes: int | None = None
    penalties: list[Penalty] = field(default_factory=list)

    @property
    def has_penalty(self) -> bool:
        return self.ns_per_op >= PENALTY_NS

    def stalls_on(self, case: Penalty) -> bool:
        """Whether the extra time of `case` is long enough to be a stall.

        It must be at least PENALTY_NS, a quarter of this CPU's typical stall, and three times the normal
        time. The last is because a divide can be a few times slower on a subnormal without stalling.
        """
        return case.extra_ns >= max(PENALTY_NS, self.ns_per_op / 4, 3 * case.normal_ns)


@dataclass(frozen=True)
class _Measurements:
    gflops: Annotated[float, msgspec.Meta(gt=0)]
    gb_per_second: Annotated[float, msgspec.Meta(gt=0)]
    penalties: list[Penalty]


# An in-memory cache, so that a process gets the same figures each time even if the file can't be written.
_known: dict[Path, _Measurements] = {}


def host_machine(*, refresh: bool = False) -> Machine:
    """Return this machine's profile from the cache, or measure it (in half a second) if it is not there.

    `refresh` forces a new measurement.
    """
    path = cache_path("machine")
    if refresh or path not in _known:
        _known[path] = (None if refresh else _load(path)) or _measure_and_store(path)
    measured = _known[path]
    return Machine(
        cpu=cpu_name(),
        lanes=host_lanes(),
        ns_per_op=round(typical_penalty(measured.penalties), 3),
        gflops=measured.gflops,
        gb_per_second=measured.gb_per_second,
        isa=active_isa(),
        fp_mode=_FP_MODES[get_flush()],
        cores=psutil.cpu_count(logical=False),
        allowed_cpus=allowed_cpus(),
        cpu_quota=cpu_quota(),
        memory_bytes=psutil.virtual_memory().total,
        penalties=measured.penalties,
    )


def cache_path(name: str) -> Path:
    """Return the path of a cache file for this CPU model, since machines may share a home folder."""
    key = hashlib.sha256(f"{cpu_identity()}|{active_isa()}".encode()).hexdigest()[:16]
    return cache_folder() / f"{name}-v{_CACHE_VERSION}-{key}.json"


def write_cache(path: Path, content: dict) -> None:
    """Write a cache file as JSON, and ignore a failure to write it."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(content, indent=1))


def _measure_and_store(path: Path) -> _Measurements:
    # The benchmarks use subnormals on purpose. An enclosing no_subnormals() would fail on them, and the traps
    # of an enclosing count_subnormal_ops() would be measured as a penalty.
    with suspend_probes():
        measured = _Measurements(peak_gflops(), peak_gb_per_second(), measure_penalties())
    write_cache(path, asdict(measured))
    return measured


def _load(path: Path) -> _Measurements | None:
    """Return the cached measurements, or None if they are missing, damaged or of other test cases."""
    try:
        measured = msgspec.json.decode(path.read_bytes(), type=_Measurements)
    except (OSError, ValueError, msgspec.DecodeError):
        return None
    rows = [(penalty.operation, penalty.operand, penalty.counted) for penalty in measured.penalties]
    expected = [(case.operation, case.operand, case.counted) for case in host_cases()]
    return measured if rows == expected else None
