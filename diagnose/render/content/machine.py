"""The sentences and tables in the reports of `machine` (this CPU's speed) and `bench` (kernel benchmarks).

It also builds the section of other reports that describes this computer and the target, which is the CPU for
which slowdowns are projected. A penalty is the extra time that an instruction takes on a subnormal.
"""

from collections.abc import Iterator, Sequence

from layerlag.diagnose.base.wording import counted, times
from layerlag.diagnose.render.blocks import Block, Fact, Facts, Number, Prose, Section, Table, Verdict
from layerlag.diagnose.render.content.findings import FindingBlocks, verdict_tone
from layerlag.diagnose.report.machine import Bench, Case, MachineReport
from layerlag.diagnose.report.targets import Target
from layerlag.probes.machine import Machine

_MAX_PENALTIES = 8
_BENCH_LEGEND = (
    "Times and rates are measured; “in theory” is counted from FLOPs. ≈ marks no measurable difference. "
    "Errors are relative to float64."
)


def machine_blocks(report: MachineReport, full: bool) -> Iterator[Block]:
    machine, findings = report.machine, FindingBlocks(report.findings, full)
    yield Verdict(report.verdict, verdict_tone(report, has_doubt=machine.has_penalty), machine.cpu)
    yield from findings.actions()
    facts = _machine_facts(machine)
    if full:
        facts += [Fact(name, text) for name, text in report.details.items()]
        facts += [
            Fact("measured", "extra for a multiply with a subnormal", f"{machine.ns_per_op:.2f} ns"),
            Fact("measured", "peak arithmetic of one core", f"{machine.gflops:.1f} GFLOP/s"),
            Fact("measured", "from main memory to one core", f"{machine.gb_per_second:.1f} GB/s"),
        ]
    yield Facts(facts)
    rows = [
        (
            case.operation,
            case.operand,
            *(Number.of(ns, ".2f") for ns in (case.ns, case.normal_ns, case.flushed_ns)),
            "yes" if case.counted else "no",
        )
        for case in machine.penalties
    ]
    headings = "instruction", "with", "measured ns", "ordinary", "flushed", "counted"
    yield Section(
        "penalties",
        "Nanoseconds per instruction",
        [Table(headings, rows, _MAX_PENALTIES, "case", droppable=("flushed",))],
        "Each case was also timed with ordinary numbers, and with flush-to-zero. "
        "The last column says whether layerlag counts the case as a subnormal operation. "
        "In an underflow to zero, the result is too small even for a subnormal. In a deep underflow, it is "
        "smaller still. A case that is onto a subnormal adds its product to one.",
    )
    yield findings.notes()


def setup_section(machine: Machine, target: Target | None = None, facts: Sequence[Fact] = ()) -> Section:
    rows = list(facts)
    if target:
        text = (
            f"{target.name}: {target.lanes} vector lanes, {target.ns_per_op:g} ns per subnormal operation, "
            f"and a sustained {target.gflops:.0f} GFLOP/s and {target.gb_per_second:.0f} GB/s "
            f"({'assumed' if target.assumed else 'from a measured profile'})"
        )
        if target.contention > 1:
            text += f". Another thread shared the profiled core, slowing it about {target.contention:g}×"
        rows.append(Fact("target", text))
    return Section("setup", "How this was run", [Facts(rows + _machine_facts(machine))])


def _machine_facts(machine: Machine) -> list[Fact]:
    resources = [
        counted(machine.cores, "core") if machine.cores else None,
        f"{counted(machine.allowed_cpus, 'CPU')} allowed" if machine.allowed_cpus else None,
        f"a CPU quota of {machine.cpu_quota:g}" if machine.cpu_quota else None,
        f"{machine.memory_bytes / 2**30:.1f} GiB" if machine.memory_bytes else None,
    ]
    facts = {
        "CPU": ", ".join(filter(None, [machine.cpu, machine.isa, f"{machine.lanes} vector lanes"])),
        "resources": ", ".join(filter(None, resources)),
        "one core": f"{machine.gflops:,.1f} GFLOP/s and {machine.gb_per_second:,.1f} GB/s, measured peaks",
        "FP mode": "subnormals are kept (ieee)" if machine.fp_mode == "ieee" else machine.fp_mode,
        "devices": "; ".join(device.name for device in machine.devices),
    }
    return [Fact(label, text) for label, text in facts.items() if text]


def bench_blocks(report: Bench, full: bool) -> Iterator[Block]:
    machine, findings = report.machine, FindingBlocks(report.findings, full)
    faster = [case.speedup > 1 for case in report.cases if case.measurable]
    verdict = (
        f"Of {counted(len(report.cases), 'variant')}, {sum(faster)} measured faster than the baseline "
        f"and {len(faster) - sum(faster)} slower."
    )
    yield Verdict(verdict if report.cases else "Nothing was measured.", verdict_tone(report), machine.cpu)
    if report.cases:
        peaks = f"{machine.gflops:.0f} GFLOP/s and {machine.gb_per_second:.0f} GB/s"
        yield Prose(f"{machine.cpu}: one core peaks at {peaks}. {_BENCH_LEGEND}", "faint")
    yield from map(Prose, report.notes)
    yield from findings.actions()
    for suite in dict.fromkeys([*report.conclusions, *(case.suite for case in report.cases)]):
        cases = [case for case in report.cases if case.suite == suite]
        blocks: list[Block] = []
        for device in dict.fromkeys(case.device for case in cases):
            blocks += [Prose(f"on {device}", "faint"), _bench_table([c for c in cases if c.device == device])]
        blocks += [Prose(conclusion, "strong") for conclusion in report.conclusions.get(suite, [])]
        yield Section(suite, suite, blocks, title_in_summary=True)
    if full:
        yield setup_section(machine)


def _bench_table(cases: Sequence[Case]) -> Table:
    rows = [
        (
            case.name,
            case.variant,
            case.baseline,
            Number.time(case.seconds),
            Number(f"{'' if case.measurable else '≈'}{times(case.speedup)}", case.speedup),
            Number.ratio(*case.interval),
            Number.ratio(case.theoretical_speedup),
            Number.of(case.gflops, ",.1f"),
            Number.of(case.gb_per_second, ",.1f"),
            Number.percent(case.peak_share),
            Number.of(case.max_error, ".0e") or Number("not finite"),
        )
        for case in cases
    ]
    speedups, rates = ("speed-up", "95% interval", "in theory"), ("GFLOP/s", "GB/s", "of peak")
    return Table(
        ("case", "variant", "baseline", "time", *speedups, *rates, "error"),
        rows,
        droppable=("GB/s", "of peak", "GFLOP/s", "error", "time"),
        detail=("95% interval",),
    )
