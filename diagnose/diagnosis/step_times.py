"""Times each step of `--generate` or `--state`. A step is one call of the model."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.engines.deployment import Deployment
from layerlag.diagnose.engines.protocol import CannotRun, Instance
from layerlag.diagnose.execution.opened_model import fed_back_calls
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.inputs.samples import Feedback
from layerlag.diagnose.model.values import Feeds
from layerlag.diagnose.report.diagnosis import Diagnosis
from layerlag.diagnose.subnormals.counted_model import CountedModel
from layerlag.kernels.fpmode import Flush, flush_mode

# The whole sequence of steps is repeated until it reaches one of these limits.
_MOST_REPEATS, _MOST_SECONDS = 5, 1.0


def with_step_times(report: Diagnosis, case: CountedModel, options: Options) -> Diagnosis:
    """Adds the time of each step to the report, and for `--generate` the tokens a second."""
    if not report.steps or report.summary.seconds is None:
        return report
    announce("Timing each step")
    opened, feedback = case.opened, case.sample.feedback
    # The lowered graph keeps both branches of an If, since later steps may take the other one.
    model = Deployment(opened.engine, opened.source, lambda feeds: opened.lowered(feeds).graph)
    try:
        with model.on_threads(options.threads, options.flushed) as engine:
            if feedback:
                seconds = engine.call(_time_fed_back_calls, feedback.first, feedback, options.flushed)
            else:
                seconds = engine.call(_time_calls_of_one_run, case.run.feeds, options.flushed)
    except CannotRun as error:
        return replace(report, notes=[*report.notes, f"The steps were not timed: {error}."])
    rate = len(seconds[1:]) / sum(seconds[1:]) if options.generate else None
    return replace(
        report,
        steps=[replace(step, seconds=seconds[step.step]) for step in report.steps],
        summary=replace(report.summary, tokens_per_second=rate),
    )


def _time_fed_back_calls(instance: Instance, feeds: Feeds, feedback: Feedback, flush: bool) -> list[float]:
    instance.infer(feeds)  # the first run after a load is slow
    return _medians(lambda: [seconds for *_, seconds in fed_back_calls(instance, feedback, flush)])


def _time_calls_of_one_run(instance: Instance, feeds: Feeds, flush: bool) -> list[float]:
    with flush_mode(Flush.ON if flush else Flush.OFF):
        return _medians(lambda: instance.time_calls(feeds))


def _medians(time_sequence: Callable[[], Sequence[float]]) -> list[float]:
    """Each step's median time over the repeats of the sequence."""
    repeats = [time_sequence()]
    while len(repeats) < _MOST_REPEATS and sum(map(sum, repeats)) < _MOST_SECONDS:
        repeats.append(time_sequence())
    return [statistics.median(times) for times in zip(*repeats, strict=True)]
