"""The whole explanation of a profiled model. Runs in the onnxruntime worker."""

from collections.abc import Iterable, Mapping, Sequence

from layerlag.diagnose.advice import allocation, arrays, roofline, sparsity, threads
from layerlag.diagnose.advice.outcome import Outcome, findings_of
from layerlag.diagnose.advice.profiled import Profiled
from layerlag.diagnose.advice.proposals import PROPOSERS
from layerlag.diagnose.advice.screening import Screening
from layerlag.diagnose.advice.stopwatch import ENGINE, Stopwatch
from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.inputs.caller import Caller
from layerlag.diagnose.report.base import Finding
from layerlag.diagnose.report.explanation import Explanation


def explain(
    model: Profiled, conversions: Mapping[str, Sequence[str]], caller: Caller, thorough: bool
) -> tuple[Explanation, list[Finding]]:
    """`conversions` are the sample's. Findings come in the order of the time that they save."""
    announce("Looking at sparsity and layout")
    stopwatch = Stopwatch(model, thorough)
    points = roofline.roofline(model)
    buffers = allocation.buffer_cost(stopwatch)
    outcomes = [
        *_unless_refused(arrays.awkward_inputs(stopwatch, conversions, caller.layouts)),
        *sparsity.scattered_zeros(stopwatch),
        *Screening(stopwatch).run([each for propose in PROPOSERS for each in propose(model)]),
        *_unless_refused(allocation.fresh_outputs(stopwatch)),
        *_unless_refused(allocation.engine_pool(stopwatch, buffers)),
    ]
    sweep, on_threads = threads.thread_sweep(stopwatch, caller)
    outcomes += [*on_threads, *roofline.low_efficiency(model, points, stopwatch.busy)]
    outcomes += threads.busy_machine(stopwatch)
    explanation = Explanation(
        engine=ENGINE,
        account=roofline.time_account(model, points),
        roofline=points,
        sparsity=sparsity.sparsity_table(model),
        experiments=[trial for outcome in outcomes for trial in outcome.experiments],
        threads=sweep,
        buffers=buffers,
        busy=stopwatch.busy,
    )
    return explanation, findings_of(outcomes)


def _unless_refused(outcomes: Iterable[Outcome]) -> list[Outcome]:
    """A model with random outputs, for one, can't be checked against itself."""
    try:
        return list(outcomes)
    except CannotRun:
        return []
