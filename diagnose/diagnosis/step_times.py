"""Times each step of a model that is called repeatedly. A step is one call.

`--generate` calls a language model once for each token. `--state` feeds a model's outputs back to its inputs.
"""

from dataclasses import replace

from layerlag.diagnose.base.progress import announce
from layerlag.diagnose.engines.deployment import Deployment
from layerlag.diagnose.engines.protocol import CannotRun
from layerlag.diagnose.execution.feedback import time_calls_of_one_run, time_fed_back_calls
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.report.diagnosis import Diagnosis
from layerlag.diagnose.subnormals.counted_model import CountedModel


def with_step_times(report: Diagnosis, case: CountedModel, options: Options) -> Diagnosis:
    """Adds the time of each step to the report, and for `--generate` the tokens a second."""
    if not report.steps or report.summary.seconds is None:
        return report
    announce("Timing each step")
    opened, feedback = case.opened, case.sample.feedback
    # Load the graph with both branches of each If, since different steps may take different branches.
    model = Deployment(opened.engine, opened.source, lambda feeds: opened.lowered(feeds).graph)
    try:
        with model.on_threads(options.threads, options.flushed) as engine:
            if feedback:
                seconds = engine.call(time_fed_back_calls, feedback.first, feedback, options.flushed)
            else:
                seconds = engine.call(time_calls_of_one_run, case.run.feeds, options.flushed)
    except CannotRun as error:
        return replace(report, notes=[*report.notes, f"The steps were not timed: {error}."])
    rate = len(seconds[1:]) / sum(seconds[1:]) if options.generate and seconds[1:] else None
    return replace(
        report,
        steps=[replace(step, seconds=seconds[step.step]) for step in report.steps],
        summary=replace(report.summary, tokens_per_second=rate),
    )
