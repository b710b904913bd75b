"""`--exact`: the hardware's own count, in the real engine."""

from dataclasses import dataclass, replace

from layerlag.diagnose.analysis import operators
from layerlag.diagnose.analysis.counting import Count
from layerlag.diagnose.analysis.survey import Survey, survey
from layerlag.diagnose.analysis.walk import calls
from layerlag.diagnose.engines.onnxruntime import ENGINE, SessionRunner
from layerlag.diagnose.engines.ort_session import Session
from layerlag.diagnose.engines.protocol import Runner
from layerlag.diagnose.progress import announce
from layerlag.kernels.isa import host_lanes
from layerlag.probes import count_subnormal_ops

# Each event is a trap, of some ten microseconds.
MOST_EVENTS = 3_000_000


@dataclass(frozen=True)
class Confirmation:
    ops: int
    capped: bool
    simulated: int  # at this host's lane count

    def sentence(self) -> str:
        return (
            f"The hardware counted {'at least ' * self.capped}{self.ops:,} "
            "subnormal operations in onnxruntime; "
            f"the simulation gives {self.simulated:,} at this CPU's {host_lanes()} lanes."
        )


def confirm(ran: Survey, session: Session) -> Confirmation:
    announce("Counting in hardware")
    total, capped = _count(SessionRunner(session, ran.feeds, flush=False), MOST_EVENTS)
    at_host = survey(ran.plan, ran.feeds, host_lanes())
    return Confirmation(total, capped, at_host.subnormal_ops)


def with_hardware_counts(simulated: Survey) -> Survey:
    """Recounts products and estimated layers. The others run differently alone than inside the model."""
    chosen = {
        reading.step
        for reading in simulated.readings
        if reading.flags
        and (reading.step.op_type in operators.PRODUCTS or reading.count.basis == "estimated")
    }
    counts, allowance = {}, MOST_EVENTS
    for call in calls(simulated.plan.leading_to(chosen), simulated.feeds, "Counting each layer in hardware"):
        if call.step in chosen and allowance > 0:
            total, capped = _count(ENGINE.prepare(simulated.plan.case(call), flush=False), allowance)
            allowance -= total
            if not capped:
                counts[call.step] = Count(total, "hardware")
    return replace(
        simulated, readings=[replace(r, count=counts.get(r.step, r.count)) for r in simulated.readings]
    )


def _count(runner: Runner, cap: int) -> tuple[int, bool]:
    runner.run()
    with count_subnormal_ops(cap=cap) as counted:
        runner.run()
    return counted.total, counted.capped
