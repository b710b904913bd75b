"""The target, which is the CPU that a slowdown is projected for.

A target is built in, is this host, or comes from a profile: the JSON that `layerlag machine --save` writes. A
subnormal operation is an instruction that takes the CPU's slow path on a subnormal float. An FMA is a fused
multiply-add, and an engine is a runtime, such as onnxruntime.
"""

import json
import statistics
import sys
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import msgspec

from layerlag.diagnose.report.base import SCHEMA
from layerlag.kernels.errors import LayerlagError

if TYPE_CHECKING:
    from layerlag.probes.machine import Machine

DEFAULT_TARGET = "intel-avx512"
PROBLEM_SLOWDOWN = 1.10  # a projected slowdown from this ratio upwards is reported as a problem
# The fraction of the peak FMA rate that a good engine sustains over a whole dense network.
_SUSTAINED_SHARE = 0.6
_FMA_UNITS = 2
# The extra cycles of one subnormal operation. On Intel cores from Haswell to Emerald Rapids, it is 120 to
# 129.
_STALL_CYCLES = 128
# The next three are for `_contention`. The FMA loop behind a profile's `penalties` is at most this many times
# slower than the core's peak rate, unless another hardware thread shares the core.
_UNSHARED_LIMIT = 1.25
# If that loop is r times slower than the peak, a model is r ** _CONTENTION_EXPONENT times slower. The model
# loses more than the loop, because the other thread also takes cache space.
_CONTENTION_EXPONENT = 1.25
# A second hardware thread takes at most half of a core.
_MOST_CONTENTION = 2.0
_MAX_PROFILE_BYTES = 1 << 20
_Rate = Annotated[float, msgspec.Meta(ge=0.01, le=sys.float_info.max)]


@dataclass(frozen=True, kw_only=True)
class Target:
    """A CPU's figures. `gflops` and `gb_per_second` are what one core sustains in a good engine."""

    name: str
    lanes: int  # the float32 values in one vector register
    ns_per_op: float  # the extra time that one subnormal operation takes
    gflops: float
    gb_per_second: float
    assumed: bool  # False if the figures come from a measured machine
    contention: float = 1.0  # how many times slower a model runs because another thread shares the core
    file: str | None = field(default=None, compare=False)  # the saved profile that it was read from

    @property
    def gigahertz(self) -> float:
        """The clock rate, inferred from the peak rate and two FMA units, since a profile records none."""
        return self.gflops / _SUSTAINED_SHARE / _peak_flops_per_cycle(self.lanes)

    @property
    def argument(self) -> str | None:
        """The value of --target that gives this target. None for the default, and for one made in Python."""
        is_named = self.name != DEFAULT_TARGET and self.name in (*BUILT_IN, "host")
        return self.file or (self.name if is_named else None)

    def penalty_seconds(self, subnormal_ops: float) -> float:
        return subnormal_ops * self.ns_per_op / 1e9


class _Instruction(msgspec.Struct):
    operation: str
    normal_ns: Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)]


class _Profile(msgspec.Struct):
    """The fields of a saved `machine` report that a target needs."""

    lanes: Literal[4, 8, 16]
    ns_per_op: Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)]
    gflops: _Rate
    gb_per_second: _Rate
    cpu: str | None = None
    penalties: list[_Instruction] = []


class _MachineReport(msgspec.Struct):
    machine: _Profile


def _peak_flops_per_cycle(lanes: int) -> int:
    return 2 * lanes * _FMA_UNITS


def _assumed_target(name: str, lanes: int, gigahertz: float) -> Target:
    return Target(
        name=name,
        lanes=lanes,
        ns_per_op=round(_STALL_CYCLES / gigahertz, 1),
        gflops=round(gigahertz * _peak_flops_per_cycle(lanes) * _SUSTAINED_SHARE, 1),
        gb_per_second=20.0,
        assumed=True,
    )


def _measured_target(name: str, machine: "_Profile | Machine") -> Target:
    return Target(
        name=name,
        lanes=machine.lanes,
        ns_per_op=machine.ns_per_op,
        gflops=round(machine.gflops * _SUSTAINED_SHARE, 3),
        gb_per_second=machine.gb_per_second,
        assumed=False,
        contention=_contention(machine),
    )


def _contention(machine: "_Profile | Machine") -> float:
    """How much another hardware thread, such as a neighbouring virtual machine's, slowed the profiled core.

    A profile times FMAs in two loops. The one that measures the peak rate is hardly slowed by such a thread.
    The one behind `penalties` runs twice as many instructions for each FMA, and is slowed. So the ratio of
    their rates shows the sharing.
    """
    loops = [item.normal_ns for item in machine.penalties if item.operation == "fma"]
    ratio = statistics.median(loops) * machine.gflops / (2 * machine.lanes) if loops else 1.0
    return round(min(ratio**_CONTENTION_EXPONENT, _MOST_CONTENTION), 2) if ratio > _UNSHARED_LIMIT else 1.0


# These come from `layerlag machine` on a 2.8 GHz and a 2.0 GHz Xeon, each in a shared virtual machine.
_ICE_LAKE = _Profile(16, 41.94, 206.2, 13.4, penalties=[_Instruction("fma", 0.172)])
_SKYLAKE = _Profile(16, 99.208, 110.5, 8.1, penalties=[_Instruction("fma", 0.485)])

BUILT_IN = {
    target.name: target
    for target in (
        _measured_target("intel-avx512", _ICE_LAKE),
        _assumed_target("intel-avx2", 8, 3.0),
        _measured_target("intel-icelake", _ICE_LAKE),
        _measured_target("intel-skylake", _SKYLAKE),
    )
}


def resolve_target(target: "str | PathLike[str] | Target" = DEFAULT_TARGET) -> Target:
    """Return the target for `host`, a built-in name, or the path of a file from `layerlag machine --save`."""
    if isinstance(target, Target):
        return target
    if target == "host":
        from layerlag.probes.machine import host_machine  # it imports NumPy, which `run` does not need

        return _measured_target("host", host_machine())
    if isinstance(target, str) and target in BUILT_IN:
        return BUILT_IN[target]
    return replace(_from_file(Path(target)), file=str(target))


def _from_file(path: Path) -> Target:
    if not path.is_file():
        raise LayerlagError(
            f"--target {path}: no such target or file. "
            f"Use host, {', '.join(BUILT_IN)}, or a file from `layerlag machine --save FILE`."
        )
    try:
        machine = _read_profile(path)
    except (ValueError, msgspec.ValidationError) as error:
        raise LayerlagError(
            f"{path}: not a usable machine profile: {error}. "
            "Make one on the target with `layerlag machine --save FILE`."
        ) from None
    return _measured_target(f"{machine.cpu or 'profile'} ({path.name})", machine)


def _read_profile(path: Path) -> _Profile:
    try:
        with path.open("rb") as file:
            saved = json.loads(file.read(_MAX_PROFILE_BYTES))
    except (ValueError, RecursionError):
        raise ValueError("it is not the JSON of a profile") from None
    if isinstance(saved, dict) and saved.get("schema", SCHEMA) != SCHEMA:
        raise ValueError(f"its schema is {saved['schema']!r} and this layerlag reads {SCHEMA}")
    return msgspec.convert(saved, _MachineReport).machine
